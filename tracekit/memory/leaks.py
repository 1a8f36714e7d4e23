"""Memory that is kept from one forward pass to the next, and piles up."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from tracekit.evidence.log import Reading
from tracekit.frameworks.predicates import (
    AFTER_BACKWARD,
    FREED_IN_BACKWARD,
    HAS_STACK,
    IN_FORWARD,
    RECORDED,
    has_role,
    labelled,
)
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.holders import LEAST_PASSES, HoldingVariable
from tracekit.memory.labelled import Memory, Site
from tracekit.units import MIB
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING
from tracekit.vocabulary.labels import Role

# All of these thresholds are chosen, not measured.
# A list of loss scalars grows too, and harms nobody.
LEAST_BYTES_PER_PASS = MIB // 4
_MADE_ONCE = (
    categories.CHECKPOINT,
    categories.PARAMETER,
    categories.MASTER_WEIGHT,
    categories.OPTIMIZER_STATE,
    categories.WORKSPACE,
)
# Growth goes on if the later half of the passes raises the level by the kept bytes divided by this.
_STILL_RISING_DIVISOR = 4
# A pass that leaves more blocks than this has left its graph, and not only its outputs.
_MAX_OUTPUTS_PER_PASS = 5
# The later half of a log's readings must rise this often, since one rise may be a longer batch.
_MIN_LATE_RISES = 2


@dataclass(frozen=True)
class Growth:
    """Memory that rose from pass to pass."""

    kept: int  # bytes that earlier passes left behind
    per_pass: int
    passes: int
    sites: tuple[Site, ...]
    # No backward pass freed these graphs: evaluation with autograd on, or losses summed for later.
    whole_graphs: bool
    rows: tuple[int, ...] = ()  # These number the kept blocks in the device's table, where there is one.
    unit: str = "forward pass"  # What `passes` counts. A log's readings are some steps apart, or an unknown number.
    kept_by: HoldingVariable | None = None  # The variable that has most of the kept bytes, if the recorder saw it.


def find_growth(memory: Memory, instant: int) -> Growth | None:
    """Returns what has piled up by `instant`: blocks from one site that are alive from several passes at once."""
    current, micro_step = memory.steps.at(instant)[1], pl.col("micro_step")
    live = memory.live(instant).filter(~labelled(*_MADE_ONCE, categories.KV_CACHE), ~has_role(Role.AVERAGED_WEIGHT))
    recorded = live.filter(RECORDED & ((micro_step >= 0) | (AFTER_BACKWARD & HAS_STACK)))
    older = _from_passes_before(live, recorded) if current > 0 else recorded.clear()
    live = pl.concat([older, recorded])
    piled = live.filter(micro_step.n_unique().over("stack", "category") >= LEAST_PASSES)
    earlier = piled.filter(micro_step < current)
    if earlier.is_empty():
        return None
    kept, passes = bytes_of(earlier), earlier["micro_step"].n_unique()
    intervals = memory.steps.intervals.filter(micro_step.is_between(earlier["micro_step"][0], current))
    # A bounded queue holds several passes too, but then the level at the start of a pass has stopped rising.
    starts = intervals.filter(pl.col("phase") == phases.FORWARD)["start"]
    levels = [memory.lifetimes.allocated_at(start - 1) for start in starts]
    seen = bytes_of(earlier.filter(RECORDED))
    if kept < passes * LEAST_BYTES_PER_PASS or len(levels) < (LEAST_PASSES if seen == kept else 1):
        return None
    if levels[-1] - levels[max(0, len(levels) // 2 - 1)] < seen / _STILL_RISING_DIVISOR:
        return None
    whole_graphs = _are_whole_graphs(earlier, intervals)
    variable = memory.walked.main_variable(earlier)
    if variable and variable.passes <= 1:  # A loop's own variable holds only the last pass's blocks.
        variable = None
    rows = tuple(earlier["row"])
    return Growth(kept, kept // passes, passes, memory.sites(earlier), whole_graphs, rows, kept_by=variable)


def _are_whole_graphs(kept: pl.DataFrame, intervals: pl.DataFrame) -> bool:
    """Tells whether most of the kept bytes are graphs of forward passes that no backward pass followed."""
    backward_passes = intervals.filter(pl.col("phase") == phases.BACKWARD)["micro_step"]
    unconsumed = kept.filter(RECORDED & IN_FORWARD & ~pl.col("micro_step").is_in(backward_passes.implode()))
    is_most = bytes_of(unconsumed) > bytes_of(kept.filter(RECORDED)) / 2
    return is_most and unconsumed.height > _MAX_OUTPUTS_PER_PASS * unconsumed["micro_step"].n_unique()


def _from_passes_before(live: pl.DataFrame, recorded: pl.DataFrame) -> pl.DataFrame:
    """Gives a pass to each block that is older than a wrapped history, and still has its stack.

    Each earlier pass is taken to have left as many blocks from that stack as the most that a recorded pass did.
    """
    each = recorded.group_by("stack", "category", "micro_step").len().group_by("stack", "category").agg(pl.max("len"))
    older = live.filter(~RECORDED & HAS_STACK).drop("category").join(each, "stack", maintain_order="left")
    back = pl.int_range(pl.len()).over("stack", "category") // pl.col("len")
    older = older.with_columns(micro_step=(-2 - back).cast(live.schema["micro_step"]))
    return older.unique("row", keep="first", maintain_order=True).select(live.columns)


def find_lasting_growth(memory: Memory) -> Growth | None:
    """Returns the growth in a run that did not fail: at its last pass, or else piled up at its peak."""
    starts = memory.steps.starts(phases.FORWARD)
    if len(starts) < LEAST_PASSES or _has_settled(memory):
        return None
    end = memory.lifetimes.events.height - 1
    found = find_growth(memory, end) or find_growth(memory, starts[-1])
    if found and not found.whole_graphs:
        return found
    # Pipelines also run several passes ahead, but a backward pass then frees each of them.
    peak = memory.lifetimes.peak()
    found = found or _growth_that_was_freed(memory, peak, starts)
    piled = memory.live(peak).filter(IN_FORWARD & labelled(categories.ACTIVATION))
    consumed = bytes_of(piled.filter(FREED_IN_BACKWARD)) > bytes_of(piled) / 2
    return None if found and found.whole_graphs and consumed else found


def _has_settled(memory: Memory) -> bool:
    """Tells whether a job that only trains starts its last steps at one level, as a pipeline does once it is full."""
    if any(stretch.activity in OUTSIDE_TRAINING for stretch in memory.activities.stretches):
        return False
    firsts = memory.steps.intervals.filter(phase=phases.FORWARD).unique("step", keep="first", maintain_order=True)
    levels = [memory.lifetimes.allocated_at(start - 1) for start in firsts["start"][1:]]
    return len(levels) > 1 and max(levels) - levels[0] < LEAST_BYTES_PER_PASS


def _growth_that_was_freed(memory: Memory, peak: int, starts: list[int]) -> Growth | None:
    """Returns the growth at the peak, if the memory was freed afterwards or the history ends there.

    An evaluation loop's outputs are freed when it ends. A bounded queue that has filled up stays, and is no leak.
    """
    found = find_growth(memory, peak)
    levels = [memory.lifetimes.allocated_at(start - 1) for start in starts]
    at_peak = bisect_right(starts, peak)
    if found and at_peak < len(levels) and min(levels[at_peak:]) > levels[at_peak - 1] - found.kept / 2:
        return None
    return found


def growth_in_readings(readings: Sequence[Reading]) -> Growth | None:
    """Returns the growth in a log's readings at one point of the step, if they keep rising after the first step."""
    label = max(Counter(reading.label for reading in readings).items(), key=lambda entry: entry[1])[0]
    series = [reading for reading in readings if reading.label == label][1:]
    rises = [later.allocated - earlier.allocated for earlier, later in pairwise(series)]
    if (
        len(rises) < LEAST_PASSES
        or min(rises) < 0
        or sum(rise > 0 for rise in rises[len(rises) // 2 :]) < _MIN_LATE_RISES
    ):
        return None
    first, last = series[0].step, series[-1].step
    if first is None or last is None or last - first < len(rises):
        return Growth(sum(rises), sum(rises) // len(rises), len(rises), (), False, unit="reading")
    return Growth(sum(rises), sum(rises) // (last - first), last - first, (), False, unit="step")
