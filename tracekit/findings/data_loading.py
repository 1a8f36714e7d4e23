"""The step waits for its batch."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.timing.step_time import Timing
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
Time inside a DataLoader's __next__ in which the GPU has nothing to run. One run raises this when it is
{_SHARE_OF_STEP:.0%} of a step. The trace shows whether the loader has worker processes. Loading that does not go
through torch's DataLoader is not marked in a trace, and counts as `other`."""


def _advice(time: Timing) -> tuple[str, Fix]:
    """Returns why the loader is late, and what to do."""
    if time.loader_has_workers:
        return "the loader's workers do not keep up", for_speed.MORE_WORKERS()
    return "the loader has no worker processes", for_speed.USE_WORKERS()


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := time.of(step_parts.DATA_LOADING)) <= _SHARE_OF_STEP * time.step:
        return None
    reason, fix = _advice(time)
    return Claim(
        "warning",
        f"The step waits for its batch: {wording.of_step(waiting, time)}",
        (reason,),
        (with_gain(fix, waiting),),
        ms=waiting,
    )


def _on_time_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := time.rise(step_parts.DATA_LOADING)):
        return None
    reason, fix = _advice(time.after)
    before, after = (format_ms(one.of(step_parts.DATA_LOADING)) for one in (time.before, time.after))
    evidence = f"waiting grew from {before} to {after}", reason
    return Claim(
        "warning",
        "The step now waits for its batch",
        evidence,
        (with_gain(fix, time.after.of(step_parts.DATA_LOADING)),),
        ms=rise,
    )


CHECK = Check(
    "data-loading",
    "The step waits for the data loader",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
)
