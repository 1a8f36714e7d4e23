"""Waterfall charts, which lead from A's total to B's with one bar for each part's change."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from matplotlib.axes import Axes

from tracekit.changes.deltas import MemoryChange, TimeChange
from tracekit.prose import signed
from tracekit.report.blocks import unit_for
from tracekit.report.labels import part_in_words, side_names
from tracekit.report.palette import BETTER, MUTED, WORSE, colour_of
from tracekit.report.plots.style import SMALL, label_axes, safe_text
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary import categories

HEIGHT = 3.2
# These are chosen by eye. The shares are of the longest bar, and the thickness is of a row.
_PARTS_SHOWN = 8
_FEWEST_ROWS = 5
_SHOWN_SHARE = 1 / 1000
_LABEL_SHARE = 1 / 8
_ROWS_END = 1.12
_THICKNESS = 0.62
_LABEL_GAP_POINTS = 4


class _Bar(NamedTuple):
    name: str
    start: float
    end: float
    label: str
    colour: str


def memory(axes: Axes, change: MemoryChange) -> None:
    """Draws the change from A's peak to B's, by category."""
    before, after = change.before.size, change.after.size
    unit, unit_name = unit_for(max(before, after))
    names = side_names(change)
    deltas = {categories.in_words(name): delta for name, delta in change.by_category.items()}
    colours = {categories.in_words(name): colour_of(name) for name in change.by_category}
    _draw(axes, names, before, deltas, unit, format_bytes, lambda name, _: colours[name])
    difference = signed(format_bytes(change.delta)) if change.delta else "no change"
    label_axes(axes, f"Peak memory from A to B: {difference}", unit_name)


def step_time(axes: Axes, change: TimeChange) -> None:
    """Draws the change from A's step time to B's, by part."""
    _draw(
        axes,
        ["A", "B"],
        change.before.step,
        {part_in_words(part): delta for part, delta in change.breakdown.items()},
        1,
        format_ms,
        lambda _, delta: WORSE if delta > 0 else BETTER,
    )
    verdict = "" if change.significant else ", which is within noise"
    label_axes(axes, f"Step time from A to B: {signed(format_ms(change.delta))}{verdict}", "ms per step")


def _draw(
    axes: Axes,
    sides: list[str],
    start: float,
    deltas: Mapping[str, float],
    unit: float,
    format_amount: Callable[[float], str],
    colour: Callable[[str, float], str],
) -> None:
    """Draws a bar for each side's total, and between them one for each of the `deltas`, which come largest first."""
    end = start + sum(deltas.values())
    shown = [name for name in list(deltas)[:_PARTS_SHOWN] if abs(deltas[name]) > _SHOWN_SHARE * max(start, end)]
    steps = [(name, deltas[name], colour(name, deltas[name])) for name in shown]
    # The report's own "everything else" is a larger sum, so this one has another name.
    smaller = [name for name in deltas if name not in shown]
    if rest := sum(deltas[name] for name in smaller):
        steps.append((smaller[0] if len(smaller) == 1 else f"{len(smaller)} smaller changes", rest, MUTED))
    bars, level = [_Bar(sides[0], 0.0, start, format_amount(start), MUTED)], start
    for name, delta, shade in steps:
        bars.append(_Bar(name, level, level + delta, signed(format_amount(delta)), shade))
        level += delta
    bars.append(_Bar(sides[1], 0.0, end, format_amount(end), MUTED))
    top = max(bar.end for bar in bars)
    for row, bar in enumerate(bars):
        axes.barh(row, (bar.end - bar.start) / unit, _THICKNESS, bar.start / unit, color=bar.colour)
        # A fall is labelled where it ends, if there is room.
        if bar.start > bar.end > _LABEL_SHARE * top:
            edge, gap, side = bar.end, -_LABEL_GAP_POINTS, "right"
        else:
            edge, gap, side = max(bar.start, bar.end), _LABEL_GAP_POINTS, "left"
        axes.annotate(
            bar.label, (edge / unit, row), (gap, 0), textcoords="offset points", ha=side, va="center", size=SMALL
        )
        if row < len(bars) - 1:
            joint = [row - _THICKNESS / 2, row + 1 + _THICKNESS / 2]
            axes.plot([bar.end / unit] * 2, joint, color=MUTED, linewidth=0.6)
    axes.set_yticks(range(len(bars)), [safe_text(bar.name) for bar in bars])
    axes.set_xlim(0, _ROWS_END * top / unit or 1)
    axes.set_ylim(max(len(bars), _FEWEST_ROWS) - 0.4, -0.6)
