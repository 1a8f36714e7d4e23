"""Where the live blocks lay in the allocator's segments, laid out as the page and the plot both draw it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracekit.memory.levels import in_stacking_order
from tracekit.memory.segments import Segment
from tracekit.oom.accounting import Account
from tracekit.prose import plural
from tracekit.units import format_bytes

# These are chosen by eye, and the shares are of a row's width.
ROWS = 12
_OUTLINED_SHARE = 1 / 250  # Narrower segments get no outline, since those would paint the map black.
_LEGEND_SHARE = 1 / 1000  # Smaller categories are not in the legend.


class Box(NamedTuple):
    """A stretch of one row, in bytes from the row's start."""

    row: int
    left: int
    right: int


@dataclass(frozen=True)
class SegmentMap:
    """The segments run on like lines of text, largest first, so that thousands fit and all are to one scale."""

    width: int  # These are the bytes in a row.
    segments: list[Box]
    blocks: dict[str, list[Box]]  # These are by category.
    summary: str
    request: int | None

    @property
    def rows(self) -> int:
        return self.segments[-1].row + 1 if self.segments else 0

    @property
    def outlined(self) -> list[Box]:
        return [box for box in self.segments if box.right - box.left > _OUTLINED_SHARE * self.width]

    @property
    def visible_categories(self) -> list[str]:
        sizes = {name: sum(box.right - box.left for box in boxes) for name, boxes in self.blocks.items()}
        return in_stacking_order([name for name, size in sizes.items() if size > _LEGEND_SHARE * self.width])


def lay_out(segments: Sequence[Segment], failure: Account | None) -> SegmentMap:
    """Lays the segments out in rows that are wide enough for the failed request, if there is one."""
    total = sum(segment.size for segment in segments)
    width = max(-(-total // ROWS), min(failure.request, total) if failure else 0, 1)

    def boxes(start: int, size: int) -> list[Box]:
        """Returns a box for each row that a stretch of bytes touches."""
        rows = range(start // width, (start + size - 1) // width + 1)
        return [Box(row, max(start - row * width, 0), min(start + size - row * width, width)) for row in rows]

    blocks: dict[str, list[Box]] = {}
    outlines, start = [], 0
    for segment in sorted(segments, key=lambda segment: -segment.size):
        outlines += boxes(start, segment.size)
        for offset, size, category in segment.blocks:
            blocks.setdefault(category, []).extend(boxes(start + offset, size))
        start += segment.size
    summary = f"{format_bytes(total)} reserved in {plural(len(segments), 'segment')}"
    if failure:
        summary += f", {format_bytes(failure.cached or 0)} cached"
        if failure.largest_hole is not None:
            summary += f", largest hole {format_bytes(failure.largest_hole)}"
    return SegmentMap(width, outlines, blocks, summary, failure.request if failure else None)
