"""The time of the steps that the recorder did not slow, from those that it noted."""

from __future__ import annotations

import re
from dataclasses import replace
from math import isqrt
from statistics import median
from typing import NamedTuple

import polars as pl

from tracekit.evidence.recorded_steps import RecordedSteps
from tracekit.timing.step_time import Timing, UntracedSteps
from tracekit.vocabulary import step_parts

# The recorder takes a stack at each allocation, in every step. That makes the host's work take this many times as long.
# docs/measurements.md has the jobs that it was measured on.
STACKS_SLOWDOWN = 1.18

# All of these are chosen.
# A median needs this many steps to ignore one pause, as for an evaluation.
_LEAST_STEPS = 3
# Neighbouring steps are alike, since a machine's speed drifts. So the spread is that of stretches of the run: as many
# as each has steps, and at most this many.
MOST_STRETCHES = 10
# The first steps are warm-up for as long as they take this many times the usual, and for at most so many rows.
_WARM_UP_RATIO = 1.25
_MOST_WARM_UP_ROWS = 10
# The trace is set beside this many rows around it, since a job may run at another pace much later or earlier.
_ROWS_NEAR_THE_TRACE = 200
# A step is like the traced ones if its input's size and its calls of modules are within this share of theirs.
_SAME_SIZE = 0.1


class LaunchGaps(NamedTuple):
    """The milliseconds of a traced step's launch gaps, by whose they are. All but the first are estimates."""

    profiler: float
    stacks: float  # the recorder's, of allocations
    own: float
    own_step: float  # the whole step, with the job's own gaps alone


def divide_launch_gaps(time: Timing) -> LaunchGaps | None:
    """Takes what the traced step lasts longer than an untraced one out of its launch gaps, if both are known."""
    if time.untraced is None or (untraced := time.untraced.like_traced) is None:
        return None
    gaps = time.other_by_cause[step_parts.LAUNCH]
    profiler = min(gaps, max(0, time.step - untraced))
    # The host issues work during the kernels too, and not while it steps an optimizer or loads data.
    issuing = min(untraced, gaps - profiler + time.of(step_parts.COMPUTE))
    stacks = min(gaps - profiler, issuing * (1 - 1 / STACKS_SLOWDOWN))
    return LaunchGaps(profiler, stacks, gaps - profiler - stacks, untraced - stacks)


def with_untraced_steps(traced: Timing | None, recorded: RecordedSteps) -> Timing | None:
    """Adds the untraced steps to a trace's timing. Without a trace, they are the timing."""
    rows = _steady_rows(recorded.rows)
    count = int(rows["untraced_steps"].sum())
    if count < _LEAST_STEPS:
        return traced
    stretch_count = max(1, min(MOST_STRETCHES, isqrt(len(rows)), len(rows) // _LEAST_STEPS))
    stretches = rows.group_by(pl.int_range(pl.len()) * stretch_count // pl.len(), maintain_order=True).agg(
        median=pl.median("median_ms"), mean=pl.sum("untraced_ms") / pl.sum("untraced_steps")
    )
    module_calls = rows.select((pl.col("module_calls") / pl.col("steps")).median()).item()
    untraced = UntracedSteps(
        count, tuple(stretches["median"]), tuple(stretches["mean"]), module_calls=module_calls or 0
    )
    if traced is None:
        return Timing.of_untraced(untraced)
    return replace(traced, untraced=replace(untraced, like_traced=_like_traced(traced, recorded.rows, rows)))


def _steady_rows(rows: pl.DataFrame) -> pl.DataFrame:
    timed = rows.filter(pl.col("median_ms") > 0)
    lengths = timed["median_ms"].to_list()
    if not lengths:
        return timed
    longest_steady = _WARM_UP_RATIO * median(lengths)
    first = next(index for index, length in enumerate(lengths) if length <= longest_steady)
    return timed.slice(min(first, _MOST_WARM_UP_ROWS))


def _like_traced(traced: Timing, every_row: pl.DataFrame, steady: pl.DataFrame) -> float | None:
    """Returns the median of the untraced steps near the traced ones, of those that were given as much to do."""
    # The profiler counts its steps from 0.
    numbers = [int(match[1]) + 1 for name in traced.step_names if (match := re.search(r"#(\d{1,12})$", name))]
    if not numbers:
        return None
    step, steps = pl.col("step"), pl.col("steps")
    in_trace = every_row.filter(step <= max(numbers), step + steps > min(numbers))
    # A trace of steps that the recorder did not slow is another run's, or the job's own with other numbers.
    if not (in_trace["untraced_steps"] < in_trace["steps"]).any():
        return None
    # A step that holds an evaluation calls more modules, and one that replays a CUDA graph calls none.
    for size in (pl.coalesce("tokens", "samples") / steps, pl.col("module_calls") / steps):
        if (traced_size := in_trace.select(size.mean()).item()) is not None:
            steady = steady.filter((size - traced_size).abs() <= _SAME_SIZE * traced_size)
    near = steady.sort((step - min(numbers)).abs(), maintain_order=True).head(_ROWS_NEAR_THE_TRACE)
    return float(median(near["median_ms"])) if near["untraced_steps"].sum() >= _LEAST_STEPS else None
