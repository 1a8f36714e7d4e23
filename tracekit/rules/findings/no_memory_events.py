"""A capture made without memory recording."""

from __future__ import annotations

from tracekit.device import Device
from tracekit.rules.findings.finding import Check, Claim

_EXPLANATION = """\
The capture holds no allocation events, so there is no timeline to rebuild. A trace has them only with

    torch.profiler.profile(..., profile_memory=True, record_shapes=True, with_stack=True)

and a snapshot only after

    torch.cuda.memory._record_memory_history()

A snapshot without them still shows the blocks that were in use when it was dumped."""


def _check(device: Device) -> Claim | None:
    if device.missing_history is None:
        return None
    shown = "only the state at the dump is known" if device.peak else "there is nothing to say about memory"
    # Many traces are made for their timings alone.
    return Claim(
        "info" if device.time and device.time.kernels and len(device.time.steps) > 1 else "warning",
        "Allocations were not recorded",
        (shown,),
        (device.missing_history,),
    )


CHECK = Check("no-memory-events", "The capture was made without memory recording", _EXPLANATION, _check)
