"""From A's total to B's, one part's change at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from matplotlib.axes import Axes

from tracekit.changes import MemoryChange, TimeChange
from tracekit.report.layout import unit_for
from tracekit.report.palette import BETTER, MUTED, WORSE, colour_of
from tracekit.report.plots.style import SMALL, dress, plain
from tracekit.units import format_bytes, format_ms, signed

HEIGHT = 3.2
_PARTS_SHOWN = 8
_REST = "everything else"


def memory(ax: Axes, change: MemoryChange) -> None:
    before, after = change.before.size, change.after.size
    unit, unit_name = unit_for(max(before, after))
    names = [f"{side}{', out of memory' * device.failed}" for side, device in (("A", change.a), ("B", change.b))]
    _draw(ax, names, before, change.by_category, unit, format_bytes, lambda name, _: colour_of(name))
    dress(
        ax, f"Peak memory from A to B: {signed(format_bytes(change.delta)) if change.delta else 'no change'}", unit_name
    )


def step_time(ax: Axes, change: TimeChange) -> None:
    _draw(ax, ["A", "B"], change.before.step, change.by_part, 1, format_ms, lambda _, ms: WORSE if ms > 0 else BETTER)
    verdict = "" if change.significant else ", which is within noise"
    dress(ax, f"Step time from A to B: {signed(format_ms(change.delta))}{verdict}", "ms per step")


def _draw(
    ax: Axes,
    sides: list[str],
    start: float,
    deltas: Mapping[str, float],
    unit: float,
    worded: Callable[[float], str],
    colour: Callable[[str, float], str],
) -> None:
    """`deltas` come largest first."""
    end = start + sum(deltas.values())
    shown = [name for name in list(deltas)[:_PARTS_SHOWN] if abs(deltas[name]) > max(start, end) / 1000]
    steps = [(name, deltas[name], colour(name, deltas[name])) for name in shown]
    if rest := sum(delta for name, delta in deltas.items() if name not in shown):
        steps.append((_REST, rest, MUTED))
    rows, level = [(sides[0], 0.0, start, worded(start), MUTED)], start
    for name, delta, shade in steps:
        rows.append((name, level, level + delta, signed(worded(delta)), shade))
        level += delta
    rows.append((sides[1], 0.0, end, worded(end), MUTED))
    top = max(row[2] for row in rows)
    for index, (_, low, high, text, shade) in enumerate(rows):
        ax.barh(index, (high - low) / unit, 0.62, low / unit, color=shade)
        # A fall is labelled where it ends, if there is room.
        end, gap, side = (high, -4, "right") if low > high > top / 8 else (max(low, high), 4, "left")
        ax.annotate(text, (end / unit, index), (gap, 0), textcoords="offset points", ha=side, va="center", size=SMALL)
        if index < len(rows) - 1:
            ax.plot([high / unit] * 2, [index - 0.31, index + 1.31], color=MUTED, linewidth=0.6)
    ax.set_yticks(range(len(rows)), [plain(row[0]) for row in rows])
    ax.set_xlim(0, 1.12 * top / unit or 1)
    ax.set_ylim(max(len(rows), 5) - 0.4, -0.6)
