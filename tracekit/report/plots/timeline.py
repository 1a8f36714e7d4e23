"""Memory stacked by category: over a device's history, or over the nodes of a graph profile."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tracekit.evidence.graph_profile import Node
from tracekit.memory.graph_nodes import levels_by_node
from tracekit.memory.levels import TOTALS
from tracekit.report.blocks import unit_for
from tracekit.report.limits import Bounds, bounds_of
from tracekit.report.palette import ACTIVITIES, ALARM, INK, MUTED, PHASES, colour_of
from tracekit.report.plots.style import (
    SMALL,
    TICK_SIZE,
    VISIBLE_SHARE,
    category_handles,
    label_axes,
    legend,
    mark_if_simulated,
)
from tracekit.runs.timeline import MemoryTimeline
from tracekit.units import format_bytes
from tracekit.vocabulary import phases
from tracekit.vocabulary.activities import NOUNS, OUTSIDE_TRAINING

HEIGHT = 5.0
NODES_HEIGHT = 3.6
# A long history is cut into this many stretches, about one for each pixel, and only their extremes are drawn.
_STRETCHES = 1200
# The rest are chosen by eye.
_STEP_LABELS = 12
_SHADE_OPACITY = 0.45
_BAND_OPACITIES = (0.45, 0.25, 0.1)
_LAST_TICK = 1.08  # This is a multiple of the data's top.
# These are shares of the axes' height. The data stay under the labels, and those under the phases and steps.
_DATA_TOP, _POINTER_TOP, _LABEL_BOTTOM = 0.82, 0.85, 0.855
_BAND_BOTTOM, _BAND_TOP, _STEP_LABEL_BOTTOM, _STEP_LINE_TOP = 0.915, 0.95, 0.958, 0.99
# These are shares of the axes' width.
_LAST_STATE_HELD = 0.025
_LABELS_COLLIDE_WITHIN = 0.45
_CENTRED_FROM, _CENTRED_TO = 0.3, 0.7
_STEP_LABEL_WIDTH = 0.05
# This gives the x coordinate of an event.
_XOfEvent = Callable[[int], float]


def draw(axes: Axes, history: MemoryTimeline, by_time: bool = False) -> None:
    """Draws the categories as stacked bands, against the allocator's events or else against seconds."""
    rows, bounds = history.thinned(_STRETCHES), bounds_of(history)
    top = bounds.top
    unit, unit_name = unit_for(top)
    x_of = _seconds(history) if by_time else float
    xs = [*map(x_of, rows["event"])]
    # The last state is held for a while, or a failure would be a sliver at the edge.
    xs.append(x_of(history.last + 1) + _LAST_STATE_HELD * ((xs[-1] - xs[0]) or 1))

    def series(column: str) -> list[float]:
        return [size / unit for size in (*rows[column], rows[column][-1])]

    # Bands too thin to see would only lengthen the legend.
    visible = [name for name in history.categories if history.levels[name].top_k(1)[0] > top * VISIBLE_SHARE]
    if history.categories:
        colours = [colour_of(name) for name in history.categories]
        axes.stackplot(xs, *map(series, history.categories), colors=colours, step="post", linewidth=0)
    # A spike narrower than a pixel would not show without an outline.
    axes.step(xs, series("allocated_bytes"), where="post", color=MUTED, linewidth=0.35)
    handles = category_handles(reversed(visible))
    if not rows["reserved_bytes"].has_nulls():
        handles += axes.step(xs, series("reserved_bytes"), where="post", color=INK, linewidth=0.9, label="reserved")
    handles += _mark_limits(axes, bounds, unit)
    axes.set_xlim(xs[0], xs[-1])
    axes.set_ylim(0, top / unit / _DATA_TOP)
    axes.set_yticks([tick for tick in axes.get_yticks() if tick <= _LAST_TICK * top / unit])
    if not by_time:
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
    _mark_peak_and_failure(axes, history, bounds, x_of, unit)
    _mark_steps(axes, history, x_of)
    legend(axes, handles + _mark_activities(axes, history, x_of) + _mark_phases(axes, history, x_of))
    across = "seconds since the first event" if by_time else "allocator events, in order"
    label_axes(axes, f"Memory by category on {history.device.label()}", across, unit_name)
    mark_if_simulated(axes, history.device)


def draw_nodes(axes: Axes, nodes: Sequence[Node]) -> None:
    """Draws the memory of a graph profile as stacked bands, with one node after another along the x axis."""
    levels, top = levels_by_node(nodes), max(nodes, key=lambda node: node.peak)
    names, (unit, unit_name) = levels.columns[len(TOTALS) :], unit_for(top.peak)
    # The last value is repeated, so that the last node is as wide as the others.
    bands = [[size / unit for size in (*levels[name], levels[name][-1])] for name in names]
    axes.stackplot(range(len(nodes) + 1), *bands, colors=[colour_of(name) for name in names], step="post", linewidth=0)
    axes.set_xlim(0, len(nodes))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes, category_handles(reversed(names)))
    title = f"Memory by node: {format_bytes(top.peak)} at {top.name}"
    label_axes(axes, title, "the graph's nodes, in order", unit_name)


def _seconds(history: MemoryTimeline) -> _XOfEvent:
    """Returns a function that gives an event's time since the first, and never runs backwards."""
    times = history.levels.select((pl.col("time_ns") - pl.col("time_ns").first()).cum_max() / 1e9).to_series()
    return lambda event: times[min(event + 1, len(times) - 1)]


def _mark_limits(axes: Axes, bounds: Bounds, unit: int) -> list[Artist]:
    """Draws the limits and what PyTorch could not have, and returns their entries for the legend."""
    handles: list[Artist] = []
    for band, opacity in zip(bounds.bands, _BAND_OPACITIES, strict=False):
        foot, head = (min(level, bounds.top) / unit for level in (band.start, band.start + band.size))
        label = f"{band.name}\n{format_bytes(band.size)}"
        handles.append(axes.axhspan(foot, head, facecolor=(MUTED, opacity), zorder=0, label=label))
    for limit, dashes in zip(bounds.limits, ("--", ":"), strict=False):
        if limit.size <= bounds.top:
            handles.append(axes.axhline(limit.size / unit, color=ALARM, ls=dashes, linewidth=1, label=limit.label))
        else:
            handles.append(Line2D([], [], linestyle="", label=f"{limit.label},\noff the scale"))
    return handles


def _mark_peak_and_failure(axes: Axes, history: MemoryTimeline, bounds: Bounds, x_of: _XOfEvent, unit: int) -> None:
    """Marks the peak and the failure. Their labels go in a line above the data, where nothing runs through them."""
    level, shortage = history.memory.lifetimes.allocated_at, bounds.shortage
    left, right = axes.get_xlim()
    peak = history.peak
    axes.plot(x_of(peak), level(peak) / unit, "o", color="white", markeredgecolor=INK, markersize=6, zorder=5)
    marks = [(x_of(peak), level(peak), f"peak {format_bytes(level(peak))}", INK)]
    if shortage and history.failure is not None:
        position, held, request = x_of(history.failure), shortage.reserved, shortage.request
        reach = min(held + shortage.wanted, bounds.top)
        axes.plot(
            [position, position],
            [held / unit, reach / unit],
            color=ALARM,
            linewidth=2.5,
            solid_capstyle="butt",
            zorder=6,
        )
        axes.plot(position, reach / unit, "X", color=ALARM, markeredgecolor="white", markersize=9, zorder=7)
        marks.append((position, reach, f"out of memory: wanted {format_bytes(request)}", ALARM))
        if abs(position - x_of(peak)) < _LABELS_COLLIDE_WITHIN * (right - left):
            marks = [(position, reach, f"{marks[0][2]}; {marks[1][2]}", ALARM)]
    for position, size, text, colour in marks:
        side = _alignment((position - left) / (right - left))
        axes.plot([position, position], [size / unit, _POINTER_TOP * axes.get_ylim()[1]], color=colour, linewidth=0.6)
        axes.text(
            position,
            _LABEL_BOTTOM,
            text,
            transform=axes.get_xaxis_transform(),
            ha=side,
            va="bottom",
            color=colour,
            fontsize=TICK_SIZE,
        )


def _alignment(share: float) -> str:
    """Returns the alignment that keeps a label inside the axes, at this share of their width."""
    if share > _CENTRED_TO:
        return "right"
    return "left" if share < _CENTRED_FROM else "center"


def _mark_phases(axes: Axes, history: MemoryTimeline, x_of: _XOfEvent) -> list[Artist]:
    """Draws the strip of phases along the top, and returns its entries for the legend."""
    handles: list[Artist] = []
    for phase, colour in PHASES.items():
        extents = [(x_of(start), x_of(end) - x_of(start)) for start, end, name in history.phases if name == phase]
        if extents and phase != phases.BETWEEN:
            band = _BAND_BOTTOM, _BAND_TOP - _BAND_BOTTOM
            axes.broken_barh(extents, band, transform=axes.get_xaxis_transform(), facecolor=colour, linewidth=0)
            handles.append(Patch(color=colour, label=phase))
    return [Line2D([], [], linestyle="", label="\nPhases, along the top:"), *handles] if handles else []


def _mark_activities(axes: Axes, history: MemoryTimeline, x_of: _XOfEvent) -> list[Artist]:
    """Shades what is neither set-up nor training behind the data, and returns its entries for the legend."""
    handles: list[Artist] = []
    for activity in OUTSIDE_TRAINING:
        extents = [(x_of(start), x_of(end) - x_of(start)) for start, end, one in history.activities if one is activity]
        if extents:
            shade = ACTIVITIES[activity], _SHADE_OPACITY
            axes.broken_barh(
                extents, (0, _BAND_BOTTOM), transform=axes.get_xaxis_transform(), facecolor=shade, zorder=0
            )
            handles.append(Patch(facecolor=shade, label=NOUNS[activity]))
    return handles


def _mark_steps(axes: Axes, history: MemoryTimeline, x_of: _XOfEvent) -> None:
    """Marks the start of each step along the top, and skips those whose labels would collide."""
    left, right = axes.get_xlim()
    free_from, along_top = left, axes.get_xaxis_transform()
    for start, number in history.steps:
        if (position := x_of(start)) >= free_from:
            axes.plot(
                [position, position], [_BAND_BOTTOM, _STEP_LINE_TOP], transform=along_top, color=MUTED, linewidth=0.7
            )
            if position < right - _STEP_LABEL_WIDTH * (right - left):
                axes.text(
                    position, _STEP_LABEL_BOTTOM, f" step {number}", transform=along_top, fontsize=SMALL, color=MUTED
                )
            free_from = position + (right - left) / _STEP_LABELS
