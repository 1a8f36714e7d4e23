"""Finds where a run became slower, and stayed so for long.

Medians decide throughout, so that a pause for evaluation or saving counts for nothing however long it is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median

import polars as pl

from tracekit.evidence.series import Series

# All of these are chosen. Host speed moves by a tenth on a shared machine, so less than a fifth is not reported.
LEAST_RATIO = 1.2
# The run needs so many rows and steps before the change and after it.
LEAST_ROWS, LEAST_STEPS = 5, 20
# A level is the median of such a share of the rows. The wider ones see past a stall that the narrower stop at.
_WINDOWS_ONE_IN = (100, 20, 5)
# A slow stretch that ends before the run does must be this share of its steps.
LEAST_PASSING_SHARE = 0.05
# This share of the steps must be on the right side, inside the stretch and outside. Otherwise the times only swing.
_CONSISTENT_SHARE = 0.8
# A change is gradual if the levels on either side of its middle are less than this share of it apart.
_SUDDEN_SHARE = 0.5
_STILL_LEVEL = 1.03  # A gradual change starts where the level is this much above its lowest.


@dataclass(frozen=True, eq=False)
class Slowdown:
    before: pl.DataFrame  # These are rows of the series at the old speed, and the next at the new one.
    after: pl.DataFrame
    first_step: int
    last_step: int | None  # It is None if the run ends slow.
    is_gradual: bool
    lost_ms: float

    def levels(self, column: str) -> tuple[float, float] | None:
        """Returns a column's median before and after, if it has both."""
        before, after = (rows[column].median() for rows in (self.before, self.after))
        return (before, after) if isinstance(before, float) and isinstance(after, float) else None


def can_be_judged(series: Series) -> bool:
    rows = series.timed
    return len(rows) >= 2 * LEAST_ROWS and rows["steps"].sum() >= 2 * LEAST_STEPS


def find_slowdown(series: Series) -> Slowdown | None:
    """Returns the longest slow stretch of a series that has no warm-up, or None if there is none."""
    if not can_be_judged(series):
        return None
    rows = series.timed.filter(pl.col("median_ms") > 0)
    found = _find(rows, rows["median_ms"])
    # Steps that do more work, as under a ramp of the batch or the length, are not slower.
    work = next((rows[name] for name in ("tokens", "samples") if (rows[name].fill_null(0) > 0).all()), None)
    return found if work is None or (found and _find(rows, rows["median_ms"] / work)) else None


def _find(rows: pl.DataFrame, costs: pl.Series) -> Slowdown | None:
    windows = dict.fromkeys(max(LEAST_ROWS, len(rows) // parts) for parts in _WINDOWS_ONE_IN)
    return next(filter(None, (_find_by_levels(rows, costs, window) for window in windows)), None)


def _find_by_levels(rows: pl.DataFrame, costs: pl.Series, window: int) -> Slowdown | None:
    levels = costs.rolling_median(window).drop_nulls()  # Each is of the rows from its own index on.
    highest = (levels / levels.cum_min()).arg_max()
    if highest is None:
        return None
    low, high = levels.cum_min()[highest], levels[highest]
    if high < LEAST_RATIO * low:
        return None
    is_slow = (costs > math.sqrt(low * high)).to_list()
    start, end = _slowest_stretch(is_slow)
    if len(rows) - end < LEAST_ROWS:
        end = len(rows)
    if not _is_lasting(rows["steps"].to_list(), is_slow, start, end):
        return None
    just_before = median(costs[max(0, start - window) : start])
    jump = median(costs[start : min(end, start + window)]) - just_before
    is_gradual = jump < _SUDDEN_SHARE * (high - low) and just_before > _STILL_LEVEL * low
    before, after = rows[:start], rows[start:end]
    if is_gradual:
        start = max(window, max(index for index in range(highest) if levels[index] <= _STILL_LEVEL * low))
        before, after = rows[:start], rows[highest : highest + window]
    usual, slow = median(before["median_ms"]), median(after["median_ms"])
    if slow < LEAST_RATIO * usual:
        return None
    lost = rows[start:end].select(((pl.col("median_ms") - usual) * pl.col("steps")).sum()).item()
    last_step = rows["step"][end] - 1 if end < len(rows) else None
    first_step = rows["step"][start] if is_gradual else _first_slow_step(rows[start - 1 : start + 1], usual, slow)
    return Slowdown(before, after, first_step, last_step, is_gradual, lost)


def _first_slow_step(around: pl.DataFrame, usual: float, slow: float) -> int:
    """Places the change within the two rows around it. One that stands for many steps may have both kinds."""
    share = ((pl.col("step_ms") - usual) / (slow - usual)).clip(0, 1)
    slow_steps = around.select(pl.when(pl.col("steps") > 1).then(share * pl.col("steps")).sum()).item()
    first, count = around["step"][1], around["steps"][1]
    return int(first if count == 1 else first + count - round(slow_steps))


def _slowest_stretch(is_slow: list[bool]) -> tuple[int, int]:
    """Returns the start and the end of the stretch in which slow rows outnumber the others by most."""
    best, found, start, lead = 0, (0, 0), 0, 0
    for index, slow in enumerate(is_slow):
        if lead <= 0:
            start, lead = index, 0
        lead += 1 if slow else -1
        if lead > best:
            best, found = lead, (start, index + 1)
    return found


def _is_lasting(steps: list[int], is_slow: list[bool], start: int, end: int) -> bool:
    inside = sum(steps[start:end])
    if min(start, end - start) < LEAST_ROWS or min(sum(steps[:start]), inside) < LEAST_STEPS:
        return False
    if end < len(steps) and inside < LEAST_PASSING_SHARE * sum(steps):
        return False
    slow_inside = sum(is_slow[start:end])
    slow_outside = sum(is_slow) - slow_inside
    is_slow_within = slow_inside >= _CONSISTENT_SHARE * (end - start)
    # Slow stretches of the same kind elsewhere make this one a part of the job's rhythm.
    return is_slow_within and slow_outside <= min((1 - _CONSISTENT_SHARE) * (len(steps) - end + start), 2 * slow_inside)
