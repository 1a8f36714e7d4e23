"""The segment map as plain SVG, so that it follows the page's theme and width and needs no script."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tracekit.report.palette import themed_colour_of
from tracekit.report.segment_map import Box, SegmentMap
from tracekit.units import format_bytes
from tracekit.vocabulary import categories

# Edges are rounded to so many columns, about two for each pixel, which bounds the size of a map of many blocks.
COLUMNS = 2400
_THICKNESS = 0.78  # This is a share of a row's height, chosen by eye.


class Layer(NamedTuple):
    name: str
    colour: str
    path: str


class SegmentChart(NamedTuple):
    """Its paths are drawn in a box of `columns` by `rows`."""

    columns: int
    rows: int
    segments: str
    outlines: str
    layers: list[Layer]
    legend: dict[str, str]
    request_percent: float
    request_label: str
    caption: str


def segment_chart(found: SegmentMap) -> SegmentChart:
    def path(boxes: Iterable[Box]) -> str:
        edges = [
            (row, round(COLUMNS * left / found.width), round(COLUMNS * right / found.width))
            for row, left, right in boxes
        ]
        return "".join(f"M{left},{row}H{right}v{_THICKNESS}H{left}Z" for row, left, right in edges if left < right)

    request = found.request or 0
    label = f"The request, {format_bytes(request)}, {'is longer than this' if request > found.width else 'to scale'}"
    return SegmentChart(
        COLUMNS,
        found.rows,
        path(found.segments),
        path(found.outlined),
        [Layer(categories.in_words(name), themed_colour_of(name), path(boxes)) for name, boxes in found.blocks.items()],
        {categories.in_words(name): themed_colour_of(name) for name in found.visible_categories},
        round(100 * min(1, request / found.width), 3),
        label,
        f"{found.summary}. They run on from row to row, largest first, and a row is {format_bytes(found.width)}.",
    )
