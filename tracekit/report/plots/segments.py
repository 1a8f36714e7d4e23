"""The segment map: where the live blocks lay in the allocator's memory, and the holes between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch, Rectangle

from tracekit.history import History
from tracekit.report.layout import unit_for
from tracekit.report.palette import ALARM, IDLE, INK, colour_of
from tracekit.report.plots.style import dress, legend, swatches
from tracekit.segments import Segment
from tracekit.timeline import in_stacking_order
from tracekit.units import format_bytes, plural

HEIGHT = 4.0
_ROWS = 12
_THICKNESS = 0.72
_Box = list[tuple[float, float]]


def draw(ax: Axes, history: History, segments: Sequence[Segment], instant: int) -> None:
    """Segments run on like lines of text, largest first, so that thousands fit and all are to one scale."""
    oom = history.device.oom if instant == history.failure else None
    total = sum(segment.size for segment in segments)
    width = max(-(-total // _ROWS), min(oom.account.request, total) if oom else 0, 1)
    unit, unit_name = unit_for(width)

    def boxes(start: int, size: int) -> list[_Box]:
        found = []
        for row in range(start // width, (start + size - 1) // width + 1):
            a, b = max(start - row * width, 0) / unit, min(start + size - row * width, width) / unit
            found.append([(a, row), (b, row), (b, row + _THICKNESS), (a, row + _THICKNESS)])
        return found

    filled: defaultdict[str, list[_Box]] = defaultdict(list)
    outlines, at = [], 0
    for segment in sorted(segments, key=lambda segment: -segment.size):
        outlines += boxes(at, segment.size)
        for offset, size, category in segment.blocks:
            filled[category] += boxes(at + offset, size)
        at += segment.size
    ax.add_collection(PolyCollection(outlines, facecolors=IDLE, linewidths=0))
    for category, found in filled.items():
        ax.add_collection(PolyCollection(found, facecolors=colour_of(category), linewidths=0))
    # Outlines of segments narrower than the line would paint the map black.
    wide = [box for box in outlines if box[1][0] - box[0][0] > width / unit / 250]
    ax.add_collection(PolyCollection(wide, facecolors="none", edgecolors=INK, linewidths=0.5))
    visible = [name for name, found in filled.items() if sum(b[0] - a[0] for a, b, *_ in found) > width / unit / 1000]
    handles = swatches(reversed(in_stacking_order(visible)))
    handles.append(Patch(facecolor=IDLE, edgecolor=INK, linewidth=0.5, label="idle, within a segment"))
    title = f"{plural(len(segments), 'segment')} {'at the failure' if oom else f'at event {instant:,}'}"
    title += f": {format_bytes(total)} reserved"
    if oom:
        request, hole = oom.account.request, oom.account.largest_hole
        wanted = Rectangle((0, -1.3), min(request, width) / unit, _THICKNESS, facecolor="white", edgecolor=ALARM)
        wanted.set(hatch="////", label=f"the request, {format_bytes(request)}" + ",\ncut off" * (request > width))
        handles.append(ax.add_patch(wanted))
        title += f", {format_bytes(oom.account.cached or 0)} idle"
        title += "" if hole is None else f", largest hole {format_bytes(hole)}"
    ax.set_xlim(-0.003 * width / unit, 1.003 * width / unit)
    ax.set_ylim(max(-(-total // width), _ROWS // 2), -1.5 if oom else -0.2)
    ax.set_yticks([])
    legend(ax, handles)
    dress(ax, title, f"{unit_name}; segments run on from row to row, largest first")
    ax.spines["left"].set_visible(False)
