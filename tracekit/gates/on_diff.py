"""Judges a gate on the change from one run to another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tracekit.changes.deltas import TimeChange
from tracekit.changes.noise import memory_floor
from tracekit.findings.finding import Check, needs_of
from tracekit.findings.needs import MEMORY_OR_TIME, Need
from tracekit.gates import doubts
from tracekit.gates.doubts import Doubt
from tracekit.gates.gate import HOST_PEAK, PEAK, RESERVED, STEP_TIME, Gate, Limit, Measure, Outcome, Result
from tracekit.gates.on_run import finding_with_code, found_in, highest
from tracekit.prose import signed
from tracekit.runs.compare import ComparedRuns
from tracekit.runs.run import Run

_RECORD_ALIKE = "Record both runs in the same way, or drop this gate"
_RECORD_LONGER = "Record more steps of both runs: `tracekit record` times all that a job takes"


class _Rise(NamedTuple):
    """How much a figure went up from A to B."""

    before: float
    amount: float
    is_proven: bool  # It is beyond the noise, and A was not cut short by a failure.
    floor: float = 0  # Up to this much is no regression, however steady the steps are.


def judge_diff(gate: Gate, comparison: ComparedRuns) -> Outcome:
    """Judges a gate that `gate_for_diff` has parsed. A is the baseline, and B the run that is judged."""
    a, b = comparison.runs
    if comparison.newly_fails:
        return Outcome(gate, Result.FAILED, comparison.trade)
    # An error that the gate names fails it, even if A has the same error.
    in_b = finding_with_code(gate.check.code, b.findings) if gate.check else None
    if in_b and in_b.claim.severity == "error":
        return Outcome(gate, Result.FAILED, in_b.claim.title)
    # A missing rank may be the fullest of either run, so not even a rise is certain without it.
    missing = (
        *doubts.on_storage(b, gate.check),
        *doubts.on_storage(a, gate.check),
        *doubts.on_files(b),
        *doubts.on_files(a),
        *doubts.on_ranks_of_other(b, a),
        *doubts.on_ranks_of_other(a, b),
    )
    if missing:
        return missing[0].not_judged(gate)
    if gate.limit:
        return _judge_limit(gate, gate.limit, comparison)
    if gate.check:
        return _judge_finding(gate, gate.check, comparison)
    return _judge_regression(gate, comparison)


def _judge_regression(gate: Gate, comparison: ComparedRuns) -> Outcome:
    (a, b), change = comparison.runs, comparison.change
    if doubt := next(doubts.on_failure(b), None):
        return doubt.not_judged(gate)
    if comparison.regression:
        return Outcome(gate, Result.FAILED, comparison.trade)
    if not (change.memory or change.time or comparison.rate):
        return Doubt(f"the runs do not both give {MEMORY_OR_TIME.what}", _RECORD_ALIKE).not_judged(gate)
    for measure in (PEAK, STEP_TIME):
        past_limit = [rise for rise in _rises(measure, comparison) if rise.amount > rise.floor]
        if outcome := _judge_rises(gate, measure, past_limit, comparison):
            return outcome
    if doubt := next(chain(doubts.on_log_gaps(b), doubts.on_log_gaps(a)), None):
        return doubt.not_judged(gate)
    # What the baseline measured and B did not may be just where B is worse.
    for need in (PEAK.need, STEP_TIME.need):
        is_in_baseline = not any(doubts.on_evidence(a, [need]))
        if is_in_baseline and (doubt := next(doubts.on_evidence(b, [need]), None)):
            return doubt.not_judged(gate)
    return Outcome(gate, Result.PASSED, comparison.trade + doubts.one_rank_caveat(b))


def _judge_limit(gate: Gate, limit: Limit, comparison: ComparedRuns) -> Outcome:
    measure, (a, b) = limit.measure, comparison.runs
    if doubt := next(_doubts(comparison, [measure.need]), None):
        return doubt.not_judged(gate)
    rises = list(_rises(measure, comparison))
    if not rises:
        return Doubt(f"the runs do not measure {measure.need.what} in the same way", _RECORD_ALIKE).not_judged(gate)
    past_limit = [
        rise for rise in rises if rise.amount > (limit.amount * rise.before if limit.relative else limit.amount)
    ]
    if outcome := _judge_rises(gate, measure, past_limit, comparison):
        return outcome
    if doubt := next(chain(doubts.on_log_gaps(b), doubts.on_log_gaps(a)), None):
        return doubt.not_judged(gate)
    reason = f"{measure.name} changed by {signed(measure.format(rises[0].amount))}{_percentage(rises[0])}"
    if past_limit:
        reason += ", from a run that failed"
    return Outcome(gate, Result.PASSED, reason + doubts.one_rank_caveat(b))


def _judge_rises(gate: Gate, measure: Measure, past_limit: Sequence[_Rise], comparison: ComparedRuns) -> Outcome | None:
    """Judges the rises that are past a gate's limit. Returns None if there are none, or none that counts."""
    if not past_limit:
        return None
    rise, a = max(past_limit, key=lambda one: one.is_proven), comparison.runs[0]
    rose = f"{measure.name} rose by {measure.format(rise.amount)}{_percentage(rise)}"
    if rise.is_proven:
        return Outcome(gate, Result.FAILED, rose)
    if measure in (PEAK, RESERVED) and a.devices[0].failed:
        return None  # A needed more than the GPU has, and B did not.
    if a.ending:
        return Doubt(f"{rose}, from a run that ends in {a.ending}", "Record a baseline that ends well").not_judged(gate)
    return Doubt(f"{rose}, which the noise between steps could explain", _RECORD_LONGER).not_judged(gate)


def _percentage(rise: _Rise) -> str:
    return f" ({rise.amount / rise.before:.1%})" if rise.before else ""


def _rises(measure: Measure, comparison: ComparedRuns) -> Iterator[_Rise]:
    """Yields the rise between the two captures, and then the rise between the whole jobs.

    A capture covers only some steps. The recorder's clock, a log's timers and torch's counters cover the others too.
    """
    (a, b), memory = comparison.runs, comparison.change.memory
    if measure is STEP_TIME:
        for time in filter(None, (*_step_changes(comparison.change.time), _logged_change(a, b))):
            yield _Rise(time.before.step, time.delta, time.worse, time.floor)
        return
    noise = floor = 0
    if measure is not HOST_PEAK:
        if memory is None:
            return
        # Memory is the same in every run, so a limit counts even if it is below what a diff takes for noise.
        noise = memory.spread if memory.measured_alike or measure is RESERVED else memory.noise
        floor = memory_floor(memory.before.size, memory.after.size, memory.measured_alike)
    if measure is PEAK and memory:
        yield _Rise(memory.before.size, memory.delta, memory.delta > noise and not a.ending, floor)
    before, after = highest(measure, a), highest(measure, b)
    if before and after and (measure is not PEAK or (before[1].counted_peak and after[1].counted_peak)):
        yield _Rise(before[0], after[0] - before[0], after[0] - before[0] > noise and not a.ending, floor)


def _step_changes(time: TimeChange | None) -> list[TimeChange | None]:
    """Returns each change that a limit on step time must hold for, since a smaller one must not hide a larger."""
    if time is None:
        return []
    # One pause more or less is chance, so the mean counts only where its rise is proven.
    with_pauses = time.with_pauses if time.with_pauses and time.with_pauses.worse else None
    return [time.overall, time.untraced, with_pauses]


def _logged_change(a: Run, b: Run) -> TimeChange | None:
    """Returns the change in step time by the logs' timers, if both runs have them."""
    first, second = (next((device for device in run.devices if device.logged_time), None) for run in (a, b))
    if first and first.logged_time and second and second.logged_time:
        return TimeChange(first, second, first.logged_time, second.logged_time, ranks_before=(), ranks_after=())
    return None


def _judge_finding(gate: Gate, check: Check, comparison: ComparedRuns) -> Outcome:
    """Fails if the diff gives the finding as a cause, or if B has it and A does not."""
    (a, b), needs = comparison.runs, needs_of(check)
    if cause := finding_with_code(check.code, comparison.findings):
        return Outcome(gate, Result.FAILED, cause.claim.title)
    in_a, in_b = (found_in(run, check) for run in (a, b))
    if in_b and not in_a and not any(doubts.on_evidence(a, needs)):
        return Outcome(gate, Result.FAILED, f"new in B: {in_b.claim.title}")
    if doubt := next(_doubts(comparison, needs), None):
        return doubt.not_judged(gate)
    looks_at_change = check.on_change or check.on_time_change or check.on_memory_change
    if looks_at_change and not all(need.compared(comparison.explicable) for need in needs):
        cause_of_doubt = "the runs differ too much in their models, GPUs or recordings for a cause to be named"
        return Doubt(cause_of_doubt, "Gate on a limit instead, or record a new baseline").not_judged(gate)
    reason = "both runs have it, and it is no cause of a regression" if in_b else "not found"
    return Outcome(gate, Result.PASSED, reason + doubts.one_rank_caveat(b))


def _doubts(comparison: ComparedRuns, needs: Sequence[Need]) -> Iterator[Doubt]:
    a, b = comparison.runs
    yield from doubts.on_failure(b)
    yield from doubts.on_evidence(b, needs)
    yield from doubts.on_evidence(a, needs)
