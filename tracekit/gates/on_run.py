"""Judges a gate on one run. Part of the input is enough to fail a gate, but passing it takes all the evidence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from tracekit.device import Device, shown_devices
from tracekit.findings.finding import Check, Finding, needs_of
from tracekit.findings.needs import Need
from tracekit.gates import doubts
from tracekit.gates.doubts import Doubt
from tracekit.gates.gate import PEAK, Gate, Limit, Measure, Outcome, Result
from tracekit.runs import caveats
from tracekit.runs.run import Run


def judge_run(gate: Gate, run: Run) -> Outcome:
    """Judges a gate that `gate_for_run` has parsed."""
    if gate.limit:
        return _judge_limit(gate, gate.limit, run)
    assert gate.check
    return _judge_finding(gate, gate.check, run)


def highest(measure: Measure, run: Run) -> tuple[float, Device] | None:
    """Returns the run's highest figure, with the device that has it."""
    figures = [
        (figure, device) for device in shown_devices(run.devices) if (figure := measure.figure_of(device)) is not None
    ]
    return max(figures, key=lambda found: found[0], default=None)


def finding_with_code(code: str, findings: Sequence[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.code == code), None)


def found_in(run: Run, check: Check) -> Finding | None:
    """Returns the check's finding, also where the report leaves it out because another one explains it."""
    shown = finding_with_code(check.code, run.findings)
    return shown if shown or check.is_last_resort else finding_with_code(check.code, run.raised_by(check))


def _judge_limit(gate: Gate, limit: Limit, run: Run) -> Outcome:
    measure, reason = limit.measure, ""
    if found := highest(measure, run):
        figure, device = found
        reason = f"{measure.name} is {measure.format(figure)} on {device.label()}"
        if figure > limit.amount:
            return Outcome(gate, Result.FAILED, f"{reason}, {measure.format(figure - limit.amount)} over the limit")
    if doubt := next(chain(_doubts(run, [measure.need]), doubts.on_log_gaps(run)), None) or _undercount(measure, run):
        return doubt.not_judged(gate)
    return Outcome(gate, Result.PASSED, reason + doubts.one_rank_caveat(run))


def _judge_finding(gate: Gate, check: Check, run: Run) -> Outcome:
    if finding := found_in(run, check):
        return Outcome(gate, Result.FAILED, finding.claim.title)
    if doubt := next(_doubts(run, needs_of(check)), None):
        return doubt.not_judged(gate)
    return Outcome(gate, Result.PASSED, "not found" + doubts.one_rank_caveat(run))


def _doubts(run: Run, needs: Sequence[Need]) -> Iterator[Doubt]:
    yield from doubts.on_files(run)
    yield from doubts.on_failure(run)
    yield from doubts.on_evidence(run, needs)


def _undercount(measure: Measure, run: Run) -> Doubt | None:
    """Returns a doubt if the peak leaves out memory that was allocated before the capture began.

    Such a peak can be compared with another run's, but not with a limit in bytes.
    """
    if measure is PEAK and any(note.kind == caveats.OLDER_NOT_COUNTED for note in run.notes):
        return Doubt(f"{run.name} does not count memory that is older than the capture", "Record a snapshot")
    return None
