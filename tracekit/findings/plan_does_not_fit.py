"""A planned job that is not sure to fit its GPU or its host."""

from __future__ import annotations

from tracekit.device import Device
from tracekit.findings.finding import Check, Claim
from tracekit.findings.needs import Need
from tracekit.fix_catalogue import for_room
from tracekit.units import format_bytes

_EXPLANATION = """\
The input is a plan, saved by `tracekit plan -o` with a GPU named, and the simulated job is not sure
to fit. It is an error if the job does not fit, and a warning if it may. The fixes are those that
need no dry run: `tracekit plan` also tries LoRA and 4-bit weights."""


def _verdict_is_known(device: Device) -> bool:
    return device.facts.simulation is not None and device.ranked_fixes is not None


def _on_device(device: Device) -> Claim | None:
    priced = device.ranked_fixes
    if not _verdict_is_known(device) or priced is None or priced.need is None or priced.need.fits:
        return None
    need = priced.need
    evidence = [f"its simulated peak is {format_bytes(need.peak)}, and PyTorch can have {need.room}"]
    if need.host and need.host.shortage:
        evidence.append(f"the host lacks {format_bytes(need.host.shortage)} of RAM")
    fixes = priced.ranked or ([] if need.is_unprovable and need.fits is None else [for_room.SHRINK_THE_JOB()])
    if need.fits is None:
        return Claim("warning", "The planned job is not sure to fit", [*evidence, *map(str, need.notes[:1])], fixes)
    return Claim("error", "The planned job does not fit", evidence, fixes)


CHECK = Check(
    "plan-does-not-fit",
    "A planned job is not sure to fit",
    _EXPLANATION,
    on_device=_on_device,
    needs=Need("plan", "a plan for a GPU", "Save one with `tracekit plan --gpu NAME -o DIR`", _verdict_is_known),
)
