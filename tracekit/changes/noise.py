"""How large a change must be before it is more than the runs' own spread between steps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from statistics import fmean, median, variance

from tracekit.units import MIB

# Two runs of one job differ by more than the steps of either, which no capture can show. So a change must also
# exceed a share of the smaller figure. The shares are chosen, and larger where less is known.
TIME_FLOOR = 0.03
TIME_FLOOR_WITHOUT_SPREAD = 0.10
MEMORY_FLOOR = 0.01
# A trace counts whole blocks, and a snapshot the bytes that were asked for.
MEMORY_FLOOR_ACROSS_KINDS = 0.05
# A change of memory must also exceed this size, or in a tiny job its peak divided by the next. Both are chosen.
_LEAST_BYTES = MIB
_TINY_JOB_DIVISOR = 10
# This is Student's t for 95%, two-sided, by degrees of freedom. One degree's true 12.7 would let no change count.
_STUDENT_T = {1: 6.0, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.0}
# Degrees of freedom are first rounded to this many decimals, so that float error cannot tip an exact half.
_FREEDOM_DECIMALS = 6


def time_floor(a: Sequence[float], b: Sequence[float]) -> float:
    """Returns the least change in step time that counts, however steady the steps of both runs are."""
    share = TIME_FLOOR if max(len(a), len(b)) > 1 else TIME_FLOOR_WITHOUT_SPREAD
    return share * min(fmean(a), fmean(b))


def time_noise(a: Sequence[float], b: Sequence[float]) -> float:
    """Returns half of Welch's interval for the means' difference. A run of one step borrows the other's spread."""
    spreads = [(variance(run), len(run) - 1) for run in (a, b) if len(run) > 1]
    if not any(spread for spread, _ in spreads):
        return 0
    (variance_a, degrees_a), (variance_b, degrees_b) = spreads[0], spreads[-1]
    error_a, error_b = variance_a / len(a), variance_b / len(b)
    total = error_a + error_b
    freedom = 1 / ((error_a / total) ** 2 / degrees_a + (error_b / total) ** 2 / degrees_b)
    freedom = min(round(freedom, _FREEDOM_DECIMALS), sum(degrees for _, degrees in spreads))
    tabulated = max(degrees for degrees in _STUDENT_T if degrees <= max(1, round(freedom)))
    return _STUDENT_T[tabulated] * sqrt(total)


def memory_spread(step_peaks: Sequence[Sequence[int]]) -> int:
    """Returns half the median difference between neighbouring steps' peaks, in the run where that is larger.

    Memory repeats exactly unless batches vary. Steps are compared with their neighbours, so growth is no noise.
    """
    jitter = [
        median(abs(later - earlier) for earlier, later in pairwise(run)) / 2 for run in step_peaks if len(run) > 1
    ]
    return round(max(jitter, default=0))


def memory_floor(a: int, b: int, measured_alike: bool) -> int:
    """Returns the least difference between two peaks that counts, however steady the steps are."""
    share = MEMORY_FLOOR if measured_alike else MEMORY_FLOOR_ACROSS_KINDS
    return round(max(share * min(a, b), min(_LEAST_BYTES, max(a, b) / _TINY_JOB_DIVISOR)))
