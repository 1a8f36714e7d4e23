"""Chooses the steady steps of a trace or a log, leaving out warm-up, skipped steps and incomplete ones."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tracekit.evidence.spans import NS_PER_MS
from tracekit.timing.step_time import NO_TRAINING, NOTHING_RAN, PARTIAL, SKIPPED, WARM_UP, LeftOut

# A step this many times as long as the later ones is warm-up whatever the cause; by the smaller figure, only with a
# cause. Both are chosen: the first to lie beyond a steady job's jitter, and the second at about its edge.
_FAR_SLOWER = 1.5
_SLOWER = 1.05
# With more than this many times the allocator calls of any later step, a step is filling the cache. It is chosen.
_MORE_ALLOCATOR_CALLS = 2


class Window(NamedTuple):
    """One step as the profiler or a log counts them, and what ran in it. It may be only a micro-batch."""

    name: str
    start_ns: int
    end_ns: int
    trained: bool = True  # A backward pass ran.
    stepped: bool = True  # The optimizer ran.
    checked_overflow: bool = False  # Something was tested for inf or NaN, as gradients are under fp16.
    allocator_calls: int = 0
    first_of_job: bool = False
    ends_with_check: bool = False  # That test came after backward, so the optimizer was due.
    is_empty: bool = False  # No operator or kernel started in it.
    # `start_ns` and `end_ns` are the GPU's. The host's came this many nanoseconds earlier.
    start_lag: int = 0
    end_lag: int = 0

    @property
    def length(self) -> int:
        return self.end_ns - self.start_ns

    def left_out(self, reason: str) -> LeftOut:
        return LeftOut(self.name, reason, self.length / NS_PER_MS)


def choose_steady(windows: Sequence[Window]) -> tuple[list[Window], list[LeftOut]]:
    """Returns the steady steps, of which there is at least one, and the others with the reason for each."""
    kept, left_out = _whole_steps(windows)
    # The optimizer makes its state in the first step that it takes, however late that comes.
    state_is_due = any(window.first_of_job for window in windows)
    while len(kept) > 1:
        first, later = kept[0], kept[1:]
        slowness = first.length / max(1, median(window.length for window in later))
        usual_calls = max(window.allocator_calls for window in later)
        has_cause = state_is_due or first.allocator_calls > _MORE_ALLOCATOR_CALLS * usual_calls
        if slowness < (_SLOWER if has_cause else _FAR_SLOWER):
            break
        left_out.append(kept.pop(0).left_out(WARM_UP))
        state_is_due = False
    return kept, left_out


def _whole_steps(windows: Sequence[Window]) -> tuple[list[Window], list[LeftOut]]:
    """Merges windows into steps that each end with the optimizer, and lists the windows that belong to none.

    A profiler stepped on each micro-batch sees the optimizer only in every so many of its steps.
    """
    busy = [window for window in windows if not window.is_empty] or list(windows)
    trained = [window for window in windows if window.trained or window.stepped] or busy
    counted = set(trained)
    left_out = [one.left_out(NOTHING_RAN if one.is_empty else NO_TRAINING) for one in windows if one not in counted]
    stepped = [index for index, window in enumerate(trained) if window.stepped]
    if not stepped:
        return trained, left_out
    # A skipped step was due all the same. But where every window ends in a check, it may be the user's own.
    due = [index for index, window in enumerate(trained) if window.stepped or window.ends_with_check]
    gaps = [later - earlier for earlier, later in pairwise(stepped)]
    regular = len(gaps) > 1 and len(set(gaps)) == 1
    period = min((later - earlier for earlier, later in pairwise(stepped if regular else due)), default=None)
    if period is None:
        # The optimizer was due only once. The other windows were all skipped, or else led up to it.
        all_skipped = all(window.checked_overflow for window in trained if not window.stepped)
        period = 1 if all_skipped else stepped[0] + 1
    groups = [trained[index + 1 - period : index + 1] for index in stepped if index + 1 >= period]
    used = {window for group in groups for window in group}
    for index, window in enumerate(trained):
        if window not in used:
            skipped = (
                period == 1
                or stepped[0] < index < stepped[-1]
                or (not regular and index <= due[-1] and due[0] < stepped[0])
            )
            left_out.append(window.left_out(SKIPPED if skipped else PARTIAL))
    return [_merge(group) for group in groups], left_out


def _merge(group: Sequence[Window]) -> Window:
    calls = sum(window.allocator_calls for window in group)
    return group[0]._replace(end_ns=group[-1].end_ns, end_lag=group[-1].end_lag, stepped=True, allocator_calls=calls)
