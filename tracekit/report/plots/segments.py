"""The segment map: where the live blocks lay in the allocator's memory, and the holes between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch, Rectangle

from tracekit.memory.levels import in_stacking_order
from tracekit.memory.segments import Segment
from tracekit.prose import plural
from tracekit.report.blocks import unit_for
from tracekit.report.palette import ALARM, IDLE, INK, colour_of
from tracekit.report.plots.style import category_handles, label_axes, legend
from tracekit.runs.timeline import MemoryTimeline
from tracekit.units import format_bytes

HEIGHT = 4.0
# These are chosen by eye, and are in rows.
_ROWS = 12
_THICKNESS = 0.72
_REQUEST_ROW = -1.3  # The failed request is drawn above the first row.
# These are shares of a row's width.
_OUTLINED_SHARE = 1 / 250  # Narrower segments get no outline, since those would paint the map black.
_LEGEND_SHARE = 1 / 1000  # Smaller categories are not in the legend.
_MARGIN = 0.003
_Box = list[tuple[float, float]]


def draw(axes: Axes, history: MemoryTimeline, segments: Sequence[Segment], instant: int) -> None:
    """Draws the segments as they were at an instant, under the failed request if it is the failure.

    They run on like lines of text, largest first, so that thousands fit and all are to one scale.
    """
    oom = history.device.oom if instant == history.failure else None
    total = sum(segment.size for segment in segments)
    width = max(-(-total // _ROWS), min(oom.account.request, total) if oom else 0, 1)
    unit, unit_name = unit_for(width)

    def boxes(start: int, size: int) -> list[_Box]:
        """Returns a rectangle for each row that a stretch of bytes touches."""
        found = []
        for row in range(start // width, (start + size - 1) // width + 1):
            left, right = max(start - row * width, 0) / unit, min(start + size - row * width, width) / unit
            found.append([(left, row), (right, row), (right, row + _THICKNESS), (left, row + _THICKNESS)])
        return found

    filled: defaultdict[str, list[_Box]] = defaultdict(list)
    outlines, start = [], 0
    for segment in sorted(segments, key=lambda segment: -segment.size):
        outlines += boxes(start, segment.size)
        for offset, size, category in segment.blocks:
            filled[category] += boxes(start + offset, size)
        start += segment.size
    axes.add_collection(PolyCollection(outlines, facecolors=IDLE, linewidths=0))
    for category, found in filled.items():
        axes.add_collection(PolyCollection(found, facecolors=colour_of(category), linewidths=0))
    wide = [box for box in outlines if _length(box) > _OUTLINED_SHARE * width / unit]
    axes.add_collection(PolyCollection(wide, facecolors="none", edgecolors=INK, linewidths=0.5))
    visible = [name for name, found in filled.items() if sum(map(_length, found)) > _LEGEND_SHARE * width / unit]
    handles = category_handles(reversed(in_stacking_order(visible)))
    handles.append(Patch(facecolor=IDLE, edgecolor=INK, linewidth=0.5, label="idle, within a segment"))
    when = "at the failure" if oom else f"at event {instant:,}"
    title = f"{plural(len(segments), 'segment')} {when}: {format_bytes(total)} reserved"
    if oom:
        request, hole = oom.account.request, oom.account.largest_hole
        wanted = Rectangle(
            (0, _REQUEST_ROW), min(request, width) / unit, _THICKNESS, facecolor="white", edgecolor=ALARM
        )
        label = f"the request, {format_bytes(request)}"
        if request > width:
            label += ",\ncut off"
        wanted.set(hatch="////", label=label)
        handles.append(axes.add_patch(wanted))
        title += f", {format_bytes(oom.account.cached or 0)} idle"
        if hole is not None:
            title += f", largest hole {format_bytes(hole)}"
    axes.set_xlim(-_MARGIN * width / unit, (1 + _MARGIN) * width / unit)
    axes.set_ylim(max(-(-total // width), _ROWS // 2), -1.5 if oom else -0.2)
    axes.set_yticks([])
    legend(axes, handles)
    label_axes(axes, title, f"{unit_name}; segments run on from row to row, largest first")
    axes.spines["left"].set_visible(False)


def _length(box: _Box) -> float:
    (left, _), (right, _), *_ = box
    return right - left
