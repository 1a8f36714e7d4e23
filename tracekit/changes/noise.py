"""How large a change must be before it is more than the runs' own spread between steps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from statistics import fmean, median, variance

from tracekit.units import MIB

# Two runs of one job differ by more than the steps of either, which no capture can show.
_TIME_FLOOR = 0.03
_TIME_FLOOR_WITHOUT_SPREAD = 0.10
_MEMORY_FLOOR = 0.01
# A trace counts whole blocks, and a snapshot the bytes that were asked for.
_MEMORY_FLOOR_ACROSS_KINDS = 0.05
# Student's t for 95%, two-sided, by degrees of freedom. One degree's true 12.7 would let no change count.
_T = {1: 6.0, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.0}


def time_floor(a: Sequence[float], b: Sequence[float]) -> float:
    share = _TIME_FLOOR if max(len(a), len(b)) > 1 else _TIME_FLOOR_WITHOUT_SPREAD
    return share * min(fmean(a), fmean(b))


def time_noise(a: Sequence[float], b: Sequence[float]) -> float:
    """Half of Welch's interval for the difference of the means. A run of one step borrows the other's spread."""
    spreads = [(variance(run), len(run) - 1) for run in (a, b) if len(run) > 1]
    if not spreads or not any(spread for spread, _ in spreads):
        return 0
    errors = [spreads[0][0] / len(a), spreads[-1][0] / len(b)]
    total = sum(errors)
    freedom = 1 / sum((error / total) ** 2 / n for error, (_, n) in zip(errors, (spreads[0], spreads[-1]), strict=True))
    freedom = min(round(freedom, 6), sum(n for _, n in spreads))
    return _T[max(degrees for degrees in _T if degrees <= max(1, round(freedom)))] * sqrt(total)


def memory_spread(step_peaks: Sequence[Sequence[int]]) -> int:
    """Memory repeats exactly unless batches vary. Steps are compared with their neighbours, so growth is no noise."""
    jitter = [median(abs(b - a) for a, b in pairwise(run)) / 2 for run in step_peaks if len(run) > 1]
    return round(max(jitter, default=0))


def memory_floor(a: int, b: int, measured_alike: bool) -> int:
    share = _MEMORY_FLOOR if measured_alike else _MEMORY_FLOOR_ACROSS_KINDS
    return round(max(share * min(a, b), min(MIB, max(a, b) / 10)))
