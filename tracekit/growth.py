"""Memory that is kept from one forward pass to the next, and piles up."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.lifetimes import bytes_of
from tracekit.logged import Reading
from tracekit.memory import Holder, Memory
from tracekit.rules.categories import rule as r
from tracekit.units import MIB

# A loop's variables keep the previous pass's outputs beside the current ones, so two passes prove nothing.
_MIN_PASSES = 3
# A list of loss scalars grows too, and harms nobody.
_MIN_BYTES_PER_PASS = MIB // 4
_MADE_ONCE = (cat.PARAMETER, cat.MASTER_WEIGHT, cat.OPTIMIZER_STATE, cat.WORKSPACE)


@dataclass(frozen=True)
class Growth:
    kept: int  # bytes that earlier passes left behind
    per_pass: int
    passes: int
    holders: tuple[Holder, ...]
    # No backward pass freed these graphs: evaluation with autograd on, or losses summed for later.
    whole_graphs: bool


def find_growth(memory: Memory, instant: int) -> Growth | None:
    """What has piled up by `instant`: blocks from one site that are alive from several passes at once."""
    current, micro_step = memory.steps.at(instant)[1], pl.col("micro_step")
    live = memory.live(instant).filter(~r.labelled(*_MADE_ONCE))
    recorded = live.filter(r.RECORDED & ((micro_step >= 0) | (r.AFTER_BACKWARD & r.HAS_STACK)))
    older = _from_passes_before(live, recorded) if current > 0 else recorded.clear()
    live = pl.concat([older, recorded])
    piled = live.filter(micro_step.n_unique().over("stack", "category") >= _MIN_PASSES)
    earlier = piled.filter(micro_step < current)
    if earlier.is_empty():
        return None
    kept, passes = bytes_of(earlier), earlier["micro_step"].n_unique()
    intervals = memory.steps.intervals.filter(micro_step.is_between(earlier["micro_step"][0], current))
    # A bounded queue holds several passes too, but then the level at the start of a pass has stopped rising.
    starts = intervals.filter(pl.col("phase") == s.FORWARD)["start"]
    levels = [memory.lifetimes.allocated_at(start - 1) for start in starts]
    seen = bytes_of(earlier.filter(r.RECORDED))
    if kept < passes * _MIN_BYTES_PER_PASS or len(levels) < (_MIN_PASSES if seen == kept else 1):
        return None
    if levels[-1] - levels[max(0, len(levels) // 2 - 1)] < seen / 4:
        return None
    backward_passes = intervals.filter(pl.col("phase") == s.BACKWARD)["micro_step"]
    unconsumed = earlier.filter(r.RECORDED & r.IN_FORWARD & ~micro_step.is_in(backward_passes.implode()))
    whole_graphs = bytes_of(unconsumed) > seen / 2 and unconsumed.height > 5 * unconsumed["micro_step"].n_unique()
    return Growth(kept, kept // passes, passes, memory.holders(earlier), whole_graphs)


def _from_passes_before(live: pl.DataFrame, recorded: pl.DataFrame) -> pl.DataFrame:
    """A wrapped history's older blocks keep their stacks. They are dealt out to passes, as many as a pass keeps."""
    each = recorded.group_by("stack", "category", "micro_step").len().group_by("stack", "category").agg(pl.max("len"))
    older = live.filter(~r.RECORDED & r.HAS_STACK).drop("category").join(each, "stack", maintain_order="left")
    back = pl.int_range(pl.len()).over("stack", "category") // pl.col("len")
    older = older.with_columns(micro_step=(-2 - back).cast(live.schema["micro_step"]))
    return older.unique("row", keep="first", maintain_order=True).select(live.columns)


def find_lasting_growth(memory: Memory) -> Growth | None:
    """Growth in a run that did not fail: at its last pass, or else piled up at its peak."""
    starts = memory.steps.starts(s.FORWARD)
    if len(starts) < _MIN_PASSES:
        return None
    end = memory.lifetimes.events.height - 1
    found = find_growth(memory, end) or find_growth(memory, starts[-1])
    if found and not found.whole_graphs:
        return found
    # Pipelines also run several passes ahead, but a backward pass then frees each of them.
    peak = memory.lifetimes.peak()
    found = found or _pile_that_was_dropped(memory, peak, starts)
    piled = memory.live(peak).filter(r.IN_FORWARD & r.labelled(cat.ACTIVATION))
    consumed = bytes_of(piled.filter(r.FREED_IN_BACKWARD)) > bytes_of(piled) / 2
    return None if found and found.whole_graphs and consumed else found


def _pile_that_was_dropped(memory: Memory, peak: int, starts: list[int]) -> Growth | None:
    """An evaluation loop's outputs go when it ends. A queue that has filled up stays as it is."""
    found = find_growth(memory, peak)
    levels = [memory.lifetimes.allocated_at(start - 1) for start in starts]
    at_peak = bisect_right(starts, peak)
    if found and at_peak < len(levels) and min(levels[at_peak:]) > levels[at_peak - 1] - found.kept / 2:
        return None
    return found


def growth_in_readings(readings: Sequence[Reading]) -> Growth | None:
    """A log's readings at one point of the step, rising from each to the next once the first step is over."""
    label = max(Counter(reading.label for reading in readings).items(), key=lambda entry: entry[1])[0]
    levels = [reading.allocated for reading in readings if reading.label == label][1:]
    rises = [later - earlier for earlier, later in pairwise(levels)]
    if len(rises) < _MIN_PASSES or min(rises) < 0 or sum(rise > 0 for rise in rises[len(rises) // 2 :]) < 2:
        return None
    return Growth(sum(rises), sum(rises) // len(rises), len(rises), (), False)
