"""A capture made without memory recording."""

from __future__ import annotations

from tracekit.device import Device
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_evidence
from tracekit.fixes import candidates
from tracekit.vocabulary.note import NoteKind

_EXPLANATION = """\
The capture holds no allocation events, so there is no timeline to rebuild. A trace has them only with

    torch.profiler.profile(..., profile_memory=True, record_shapes=True, with_stack=True)

and a snapshot only while its history is recorded. This records both, with a bounded history:

    tracekit record -o DIR -- python train.py

A snapshot without them still shows the blocks that were in use when it was dumped."""

NO_WORK = NoteKind(
    "The trace holds no operators and no kernels, so it shows no step. Record again, with the work inside the "
    "profiler's active steps."
)


def _on_device(device: Device) -> Claim | None:
    if not device.lacks_history:
        return None
    if NO_WORK() in device.notes and not device.peak:
        evidence = ("it shows neither memory nor a step",)
        return Claim("warning", "The trace recorded nothing of the job", evidence, (for_evidence.RECORD_HISTORY(),))
    shown = "only the state at the dump is known" if device.peak else "there is nothing to say about memory"
    # Many traces are made for their timings alone.
    return Claim(
        "info" if device.time and device.time.kernels and len(device.time.steps) > 1 else "warning",
        "Allocations were not recorded",
        (shown,),
        (candidates.for_missing_history(device.contents),),
    )


CHECK = Check(
    "no-memory-events",
    "The capture was made without memory recording",
    _EXPLANATION,
    on_device=_on_device,
    needs=needs.CAPTURE,
)
