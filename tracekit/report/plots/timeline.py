"""Memory over time, stacked by category."""

from __future__ import annotations

from collections.abc import Callable

import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tracekit import steps as s
from tracekit.history import History
from tracekit.report.layout import unit_for
from tracekit.report.palette import ALARM, INK, MUTED, PHASES, colour_of
from tracekit.report.plots.style import SMALL, dress, legend, swatches
from tracekit.units import format_bytes

HEIGHT = 5.0
_STRETCHES = 1200
_STEP_LABELS = 12
# Shares of the axes' height. The data stay under the labels, and those under the phases and steps.
_DATA_TOP, _BAND_BOTTOM, _BAND_TOP = 0.82, 0.915, 0.95
_Place = Callable[[int], float]


def draw(ax: Axes, history: History, by_time: bool = False) -> None:
    rows, ceilings, top = history.thinned(_STRETCHES), history.ceilings(), history.top
    unit, unit_name = unit_for(top)
    place = _seconds(history) if by_time else float
    x = [*map(place, rows["event"])]
    # The last state is held for a while, or a failure would be a sliver at the edge.
    x.append(place(history.last + 1) + 0.025 * ((x[-1] - x[0]) or 1))

    def drawn(column: str) -> list[float]:
        return [size / unit for size in (*rows[column], rows[column][-1])]

    # Bands too thin to see would only lengthen the legend.
    visible = [name for name in history.categories if history.levels[name].top_k(1)[0] > top / 2000]
    if history.categories:
        colours = [colour_of(name) for name in history.categories]
        ax.stackplot(x, *map(drawn, history.categories), colors=colours, step="post", linewidth=0)
    # A spike narrower than a pixel would not show without an outline.
    ax.step(x, drawn("allocated_bytes"), where="post", color=MUTED, linewidth=0.35)
    handles = swatches(reversed(visible))
    if not rows["reserved_bytes"].has_nulls():
        handles += ax.step(x, drawn("reserved_bytes"), where="post", color=INK, linewidth=0.9, label="reserved")
    for (name, size, near), dashes in zip(ceilings, ("--", ":"), strict=False):
        label = f"{name} {format_bytes(size)}"
        if near:
            handles.append(ax.axhline(size / unit, color=ALARM, linestyle=dashes, linewidth=1, label=label))
        else:
            handles.append(Line2D([], [], linestyle="", label=f"{label},\noff the scale"))
    ax.set_xlim(x[0], x[-1])
    ax.set_ylim(0, top / unit / _DATA_TOP)
    ax.set_yticks([tick for tick in ax.get_yticks() if tick <= 1.08 * top / unit])
    if not by_time:
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter("{x:,.0f}")
    _mark_peak_and_failure(ax, history, place, unit)
    _mark_steps(ax, history, place)
    legend(ax, handles + _mark_phases(ax, history, place))
    across = "seconds since the first event" if by_time else "allocator events, in order"
    dress(ax, f"Memory by category on {history.device.label()}", across, unit_name)


def _seconds(history: History) -> _Place:
    times = history.levels.select((pl.col("time_ns") - pl.col("time_ns").first()).cum_max() / 1e9).to_series()
    return lambda event: times[min(event + 1, len(times) - 1)]


def _mark_peak_and_failure(ax: Axes, history: History, place: _Place, unit: int) -> None:
    """One line of text above the data, where nothing can run through it."""
    level, oom = history.memory.lifetimes.allocated_at, history.device.oom
    left, right = ax.get_xlim()
    peak = history.peak
    ax.plot(place(peak), level(peak) / unit, "o", color="white", markeredgecolor=INK, markersize=6, zorder=5)
    marks = [(place(peak), level(peak), f"peak {format_bytes(level(peak))}", INK)]
    if oom and history.failure is not None:
        at, held, request = place(history.failure), level(history.failure), oom.account.request
        reach = min(held + request, history.highest)
        ax.plot([at, at], [held / unit, reach / unit], color=ALARM, linewidth=2.5, solid_capstyle="butt", zorder=6)
        ax.plot(at, reach / unit, "X", color=ALARM, markeredgecolor="white", markersize=9, zorder=7)
        marks.append((at, reach, f"out of memory: wanted {format_bytes(request)}", ALARM))
        if abs(at - place(peak)) < 0.45 * (right - left):  # two labels might collide
            marks = [(at, reach, f"{marks[0][2]}; {marks[1][2]}", ALARM)]
    for at, size, text, colour in marks:
        share = (at - left) / (right - left)
        side = "right" if share > 0.7 else "left" if share < 0.3 else "center"
        ax.plot([at, at], [size / unit, 0.85 * ax.get_ylim()[1]], color=colour, linewidth=0.6)
        ax.text(at, 0.855, text, transform=ax.get_xaxis_transform(), ha=side, va="bottom", color=colour, fontsize=9)


def _mark_phases(ax: Axes, history: History, place: _Place) -> list[Artist]:
    handles: list[Artist] = []
    for phase, colour in PHASES.items():
        extents = [(place(a), place(b) - place(a)) for a, b, name in history.phases if name == phase]
        if extents and phase != s.BETWEEN:
            band = _BAND_BOTTOM, _BAND_TOP - _BAND_BOTTOM
            ax.broken_barh(extents, band, transform=ax.get_xaxis_transform(), facecolor=colour, linewidth=0)
            handles.append(Patch(color=colour, label=phase))
    return [Line2D([], [], linestyle="", label="\nPhases, along the top:"), *handles] if handles else []


def _mark_steps(ax: Axes, history: History, place: _Place) -> None:
    left, right = ax.get_xlim()
    free_from, along_top = left, ax.get_xaxis_transform()
    for start, number in history.steps:
        if (at := place(start)) >= free_from:
            ax.plot([at, at], [_BAND_BOTTOM, 0.99], transform=along_top, color=MUTED, linewidth=0.7)
            if at < right - 0.05 * (right - left):
                ax.text(at, 0.958, f" step {number}", transform=along_top, fontsize=SMALL, color=MUTED)
            free_from = at + (right - left) / _STEP_LABELS
