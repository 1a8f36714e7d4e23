"""The segment map: where the live blocks lay in the allocator's memory, and the holes between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch, Rectangle

from tracekit.memory.segments import Segment
from tracekit.report.blocks import unit_for
from tracekit.report.palette import ALARM, IDLE, INK, colour_of
from tracekit.report.plots.style import category_handles, label_axes, legend, mark_if_simulated
from tracekit.report.segment_map import ROWS, Box, lay_out
from tracekit.runs.timeline import MemoryTimeline
from tracekit.units import format_bytes

HEIGHT = 4.0
# These are chosen by eye, and are in rows.
_THICKNESS = 0.72
_REQUEST_ROW = -1.3  # The failed request is drawn above the first row.
_MARGIN = 0.003  # This is a share of a row's width.


def draw(axes: Axes, history: MemoryTimeline, segments: Sequence[Segment], instant: int) -> None:
    """Draws the segments as they were at an instant, under the failed request if it is the failure."""
    oom = history.device.oom if instant == history.failure else None
    found = lay_out(segments, oom.account if oom else None)
    unit, unit_name = unit_for(found.width)

    def corners(boxes: Iterable[Box]) -> list[list[tuple[float, float]]]:
        edges = [(row, row + _THICKNESS, left / unit, right / unit) for row, left, right in boxes]
        return [[(left, top), (right, top), (right, bottom), (left, bottom)] for top, bottom, left, right in edges]

    axes.add_collection(PolyCollection(corners(found.segments), facecolors=IDLE, linewidths=0))
    for category, boxes in found.blocks.items():
        axes.add_collection(PolyCollection(corners(boxes), facecolors=colour_of(category), linewidths=0))
    axes.add_collection(PolyCollection(corners(found.outlined), facecolors="none", edgecolors=INK, linewidths=0.5))
    handles = category_handles(reversed(found.visible_categories))
    handles.append(Patch(facecolor=IDLE, edgecolor=INK, linewidth=0.5, label="cached"))
    if found.request:
        length = min(found.request, found.width) / unit
        label = f"the request, {format_bytes(found.request)}" + (",\ncut off" if found.request > found.width else "")
        wanted = Rectangle((0, _REQUEST_ROW), length, _THICKNESS, facecolor="white", edgecolor=ALARM, hatch="////")
        wanted.set_label(label)
        handles.append(axes.add_patch(wanted))
    axes.set_xlim(-_MARGIN * found.width / unit, (1 + _MARGIN) * found.width / unit)
    axes.set_ylim(max(found.rows, ROWS // 2), -1.5 if oom else -0.2)
    axes.set_yticks([])
    legend(axes, handles)
    title = f"Segments at {'the failure' if oom else f'event {instant:,}'}: {found.summary}"
    label_axes(axes, title, f"{unit_name}; segments run on from row to row, largest first")
    axes.spines["left"].set_visible(False)
    mark_if_simulated(axes, history.device)
