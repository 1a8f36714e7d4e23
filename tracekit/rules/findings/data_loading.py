"""The step waits for its batch."""

from __future__ import annotations

from tracekit.changes import TimeChange
from tracekit.device import Device
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m
from tracekit.units import format_ms

_EXPLANATION = """\
Time inside a DataLoader's __next__ in which the GPU has nothing to run. One run raises this when it is
a tenth of a step. The trace shows whether the loader has worker processes. Loading that does not go
through torch's DataLoader is not marked in a trace, and counts as `other`."""

_SHARE = 0.1


def _advice(time: m.Timing) -> tuple[str, str]:
    if time.loader_has_workers:
        return (
            "the loader's workers do not keep up",
            "raise num_workers or prefetch_factor, or preprocess the data once",
        )
    return "the loader has no worker processes", "set num_workers above 0 (dataloader_num_workers, in the Trainer)"


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := time.of(m.DATA_LOADING)) <= _SHARE * time.step:
        return None
    reason, fix = _advice(time)
    return Claim(
        "warning", f"The step waits for its batch: {wording.of_step(waiting, time)}", (reason,), (fix,), ms=waiting
    )


def _on_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := time.rise(m.DATA_LOADING)):
        return None
    reason, fix = _advice(time.after)
    before, after = (format_ms(one.of(m.DATA_LOADING)) for one in (time.before, time.after))
    evidence = f"waiting grew from {before} to {after}", reason
    return Claim("warning", "The step now waits for its batch", evidence, (fix,), ms=rise)


CHECK = Check("data-loading", "The step waits for the data loader", _EXPLANATION, _on_device, on_time_change=_on_change)
