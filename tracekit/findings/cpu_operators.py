"""The host computes on tensors of its own, and the GPU has nothing to run meanwhile."""

from __future__ import annotations

from collections.abc import Mapping

from tracekit.changes.deltas import TimeChange, differences
from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.timing.idle import COMPUTING_NS
from tracekit.vocabulary.step_parts import CPU_OPERATOR, OTHER

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
An operator runs where its tensors are, and a tensor that is made without a device is on the CPU. One
that takes {COMPUTING_NS / 1e6:g} ms or more and makes no call to the GPU counts as such work. One run raises this
when the GPU is idle during them for {_SHARE_OF_STEP:.0%} of a step, and a diff when that time grew.

An optimizer on the host and a DataLoader have findings of their own."""

_OPERATORS_NAMED = 3


def _fixes(operators: Mapping[str, float], gain: float) -> list[Fix]:
    longest = next(iter(operators), "that work")
    return [with_gain(for_speed.COMPUTE_ON_THE_GPU(operator=longest), gain), for_speed.COMPUTE_IN_THE_LOADER()]


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := time.other_by_cause[CPU_OPERATOR]) <= _SHARE_OF_STEP * time.step:
        return None
    operators = time.gaps_of(CPU_OPERATOR)
    title = f"The GPU waits for operators that run on the CPU: {wording.of_step(waiting, time)}"
    evidence = (wording.lengths(operators, _OPERATORS_NAMED),)
    # A trace without steps may be mostly set-up, where weights are initialised on the CPU.
    return Claim("warning" if time.marked else "info", title, evidence, _fixes(operators, waiting), ms=waiting)


def _on_time_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := min(time.rise_in_gaps(CPU_OPERATOR), time.rise(OTHER))):
        return None
    changes = differences(time.before.gaps_of(CPU_OPERATOR), time.after.gaps_of(CPU_OPERATOR))
    grown = {operator: change for operator, change in changes.items() if change > 0}
    evidence = (wording.lengths(grown, _OPERATORS_NAMED, change=True),)
    title = "The GPU waits longer for operators that run on the CPU"
    return Claim("warning", title, evidence, _fixes(grown, rise), ms=rise)


CHECK = Check(
    "cpu-operators",
    "The GPU waits for operators that run on the CPU",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
    symptoms=("host-slowdown",),
    needs=needs.TRACE,
)
