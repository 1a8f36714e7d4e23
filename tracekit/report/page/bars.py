"""Bar charts in plain HTML, so that they follow the page's theme and width and need no script."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tracekit.changes.deltas import MemoryChange, TimeChange
from tracekit.device import Device
from tracekit.memory.levels import in_stacking_order
from tracekit.prose import plural, signed
from tracekit.report.blocks import ms_places
from tracekit.report.labels import part_in_words, side_names
from tracekit.report.limits import Limit
from tracekit.report.palette import colour_of_part, themed_colour_of
from tracekit.timing.step_time import Timing
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary import categories, step_parts

# These are the style sheet's colours.
NEUTRAL, BETTER, WORSE, ALLOCATED = "var(--neutral)", "var(--better)", "var(--worse)", "var(--allocated)"
_VISIBLE_SHARE = 1 / 2000  # A smaller share of the longest bar is thinner than a pixel.
_LEGEND_SHARE = 1 / 200  # A smaller part would only lengthen the legend.
_MOST_DEVICES = 64  # This is chosen to fit a screen or two. The table of ranks has them all.


class Part(NamedTuple):
    """A named amount of bytes or of milliseconds, with its colour and its `figure` in words."""

    name: str
    size: float
    colour: str
    figure: str


class Piece(NamedTuple):
    """One coloured stretch of a bar. `words` is its tooltip, and `shape` its class in the style sheet."""

    start: float
    length: float
    colour: str
    words: str = ""
    shape: Literal["", "rises", "falls", "beyond", "range"] = ""


class Bar(NamedTuple):
    """One row of a chart, with its name on the left and its `figure` on the right."""

    name: str
    pieces: Sequence[Piece]
    figure: str
    style: Literal["", "part", "strong"] = ""  # A part belongs to the bar above it.


@dataclass(frozen=True)
class Chart:
    bars: Sequence[Bar]
    caption: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)  # The colour of each name.
    limit: Limit | None = None  # It is drawn as a line through all the bars.

    @cached_property
    def _longest(self) -> float:
        ends = [piece.start + piece.length for bar in self.bars for piece in bar.pieces]
        return max([*ends, self.limit.size if self.limit else 0]) or 1

    def percent(self, length: float) -> float:
        """Returns a length as a percentage of the chart's width."""
        return round(100 * length / self._longest, 3)


def stacked(parts: Iterable[Part]) -> list[Piece]:
    """Returns a piece for each part, one after the other."""
    pieces, start = [], 0.0
    for part in parts:
        if part.size > 0:
            pieces.append(Piece(start, part.size, part.colour, f"{part.name}: {part.figure}"))
            start += part.size
    return pieces


def category_parts(sizes: Mapping[str, int]) -> list[Part]:
    """Returns the categories in the order in which a timeline stacks them."""
    return [
        Part(categories.in_words(name), sizes[name], themed_colour_of(name), format_bytes(sizes[name]))
        for name in in_stacking_order(sizes)
    ]


def step_parts_of(time: Timing) -> list[Part]:
    """Returns the parts of a mean step. The GPU's idle time is divided by its causes, where any are known."""
    lengths = {part_in_words(part): (part, length) for part, length in time.breakdown.items()}
    if time.is_traced and time.idle_by_cause:
        idle = part_in_words(step_parts.OTHER)
        del lengths[idle]
        lengths |= {f"{idle}: {part_in_words(cause)}": (cause, ms) for cause, ms in time.other_by_cause.items()}
    return [Part(name, length, colour_of_part(part), format_ms(length)) for name, (part, length) in lengths.items()]


def legend_of(stacks: Iterable[Sequence[Part]]) -> dict[str, str]:
    """Returns the colour of each part that is large enough to see in any of several bars."""
    return {
        part.name: part.colour
        for parts in stacks
        for part in parts
        if part.size > _LEGEND_SHARE * sum(one.size for one in parts)
    }


def peaks(devices: Sequence[Device]) -> Chart:
    """Returns a bar for each device, with the categories at its peak."""
    bars, stacks = [], []
    for device in _by_rank(devices[:_MOST_DEVICES]):
        if peak := device.peak:
            stacks.append(category_parts(peak.by_category))
            figure = format_bytes(peak.size) + (", out of memory" if device.oom else "")
            bars.append(Bar(device.label(), stacked(stacks[-1]), figure))
    caption = f"The first {_MOST_DEVICES} of {len(devices):,}, failed and fullest first."
    return Chart(bars, caption if len(devices) > _MOST_DEVICES else "", legend_of(stacks))


def steps_by_rank(devices: Sequence[Device], named: Device | None = None, most: int = _MOST_DEVICES) -> Chart:
    """Returns a bar for each device's mean step. The one that is `named` is always among them, and stands out."""
    chosen = sorted(devices, key=lambda device: device is not named)[:most]
    bars, stacks = [], []
    for device in _by_rank(chosen):
        if time := device.steady_time:
            stacks.append(step_parts_of(time))
            style: Literal["", "strong"] = "strong" if device is named else ""
            bars.append(Bar(device.label(), stacked(stacks[-1]), format_ms(time.step), style))
    caption = f"{len(chosen)} of {len(devices):,} devices are shown." if len(devices) > most else ""
    return Chart(bars, caption, legend_of(stacks))


def _by_rank(devices: Iterable[Device]) -> list[Device]:
    return sorted(devices, key=lambda device: (device.rank or 0, device.name))


def step_time(time: Timing) -> Chart:
    """Returns a bar for each part of the step, longest first, and under the idle time one for each of its causes."""
    format_amount = _ms_formatter(time.step)

    def longest_first(lengths: Mapping[str, float]) -> Iterator[tuple[str, float, str]]:
        for part, length in sorted(lengths.items(), key=lambda entry: -entry[1]):
            if length > _VISIBLE_SHARE * time.step:
                yield part, length, f"{format_amount(length)}, {length / time.step:.1%}"

    bars = []
    for part, length, figure in longest_first(time.breakdown):
        bars.append(Bar(part_in_words(part), [Piece(0, length, colour_of_part(part))], figure))
        if part == step_parts.OTHER and time.idle_by_cause:
            start = 0.0
            for cause, gap, words in longest_first(time.other_by_cause):
                bars.append(Bar(part_in_words(cause), [Piece(start, gap, colour_of_part(cause))], words, "part"))
                start += gap
    return Chart(bars, f"A step takes {format_amount(time.step)}, as the mean of {plural(time.count, 'step')}.")


def memory_change(change: MemoryChange) -> Chart:
    """Returns the waterfall from A's peak to B's, by category."""
    deltas = {categories.in_words(name): delta for name, delta in change.by_category.items()}
    return Chart(_waterfall(side_names(change), change.before.size, deltas, format_bytes))


def time_change(change: TimeChange) -> Chart:
    """Returns the waterfall from A's step time to B's, by part."""
    deltas = {part_in_words(part): delta for part, delta in change.breakdown.items()}
    bars = _waterfall(["A", "B"], change.before.step, deltas, _ms_formatter(max(change.before.step, change.after.step)))
    return Chart(bars, "" if change.significant else "The change is within noise.")


def _waterfall(
    sides: Sequence[str], start: float, deltas: Mapping[str, float], format_amount: Callable[[float], str]
) -> list[Bar]:
    """Returns a bar for each side's total, and between them an arrow for each change, with the smallest in one."""
    end = start + sum(deltas.values())
    shown = {name: delta for name, delta in deltas.items() if abs(delta) > _LEGEND_SHARE * max(start, end)}
    smaller = [name for name in deltas if name not in shown]
    if smaller:
        name = smaller[0] if len(smaller) == 1 else f"{len(smaller)} smaller changes"
        shown[name] = sum(deltas[name] for name in smaller)
    bars, level = [Bar(sides[0], [Piece(0, start, NEUTRAL)], format_amount(start), "strong")], start
    for name, delta in shown.items():
        if format_amount(abs(delta)) != format_amount(0):
            rise, fall = Piece(level, delta, WORSE, shape="rises"), Piece(level + delta, -delta, BETTER, shape="falls")
            bars.append(Bar(name, [rise if delta > 0 else fall], signed(format_amount(delta))))
        level += delta
    return [*bars, Bar(sides[1], [Piece(0, end, NEUTRAL)], format_amount(end), "strong")]


def _ms_formatter(step: float) -> Callable[[float], str]:
    """Returns a function that formats a part of a step with as many decimals as the report's tables give it."""
    return lambda length: f"{length:,.{ms_places(step)}f} ms"
