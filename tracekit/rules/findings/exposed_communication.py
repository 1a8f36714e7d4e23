"""Collectives that no compute overlaps."""

from __future__ import annotations

from tracekit.changes import TimeChange
from tracekit.device import Device
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.settings import DDP, DEEPSPEED
from tracekit.timing import model as m
from tracekit.units import format_ms

_EXPLANATION = """\
Time in which a collective runs and no kernel does, leaving aside the gathering of weights, which has
a finding of its own. One run raises this when it is a quarter of a step.

A collective also lasts until the slowest rank joins it, so one rank's trace cannot tell a slow
network from a straggler. Give the traces of all ranks for that."""

_SHARE = 0.25


def _waiting(time: m.Timing) -> float:
    return time.of(m.COMMUNICATION) - time.moved(m.COMMUNICATION, fetch=True).exposed


def _fixes(device: Device) -> tuple[str, ...]:
    settings, fixes = device.settings, []
    overlaps = settings.config.overlap_comm if settings.config else settings.zero_stage == 3 or None
    if settings.framework in (DEEPSPEED, None) and not overlaps:
        where = "" if settings.framework else "under DeepSpeed, "
        fixes.append(f"{where}set zero_optimization.overlap_comm to true" + ", if it is not" * (overlaps is None))
    fewer = "accumulate gradients under no_sync()" if settings.framework == DDP else "raise the micro-batch size"
    fixes.append(f"{fewer}, for more compute with each reduction")
    if device.job.ranks_seen < (settings.world_size or 2):
        fixes.append("analyse all ranks' traces, to rule out a straggler")
    return tuple(fixes)


def _overlap(time: m.Timing) -> list[str]:
    traffic = time.moved(m.COMMUNICATION, fetch=False)
    if not traffic.busy:
        return []
    hidden = max(0, 1 - traffic.exposed / traffic.busy)
    return [f"{traffic.count:.0f} collectives take {format_ms(traffic.busy)} a step; {hidden:.0%} overlaps compute"]


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := _waiting(time)) <= _SHARE * time.step:
        return None
    evidence = (*_overlap(time), wording.lengths(time.operators_of(m.COMMUNICATION), 3))
    title = f"Compute waits for collectives: {wording.of_step(waiting, time)}"
    return Claim("warning", title, evidence, _fixes(device), ms=waiting)


def _on_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := _waiting(time.after) - _waiting(time.before)):
        return None
    evidence = (*_overlap(time.after), wording.lengths(time.risers(m.COMMUNICATION), 3, change=True))
    return Claim("warning", "Compute waits longer for collectives", evidence, _fixes(time.b), ms=rise)


CHECK = Check(
    "exposed-communication", "Compute waits for collectives", _EXPLANATION, _on_device, on_time_change=_on_change
)
