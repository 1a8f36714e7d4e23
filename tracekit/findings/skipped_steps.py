"""Steps that fp16 overflow made the optimizer skip."""

from __future__ import annotations

from tracekit.device import Device
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_speed
from tracekit.prose import plural
from tracekit.timing.step_time import SKIPPED
from tracekit.units import format_ms

_EXPLANATION = """\
With fp16, a step whose gradients overflow skips the optimizer and lowers the loss scale. A few at the
start are normal. They are much faster than real steps, above all with offload, and they make no
optimizer state, so a job can seem to slow down or run out of memory "after a few steps". tracekit
leaves them out of step time."""


def _on_device(device: Device) -> Claim | None:
    skipped = [step.length for step in device.time.left_out if step.reason == SKIPPED] if device.time else []
    count = max(len(skipped), device.log.overflows if device.log else 0)
    if not count:
        return None
    evidence = "they take less time and memory than a real step"
    if skipped and device.time:
        evidence = f"the fastest took {format_ms(min(skipped))}; a real step takes {format_ms(device.time.step)}"
    fix = for_speed.SKIP_FEWER_STEPS()
    return Claim(
        "info", f"The optimizer skipped {plural(count, 'step')}, as it does on fp16 overflow", (evidence,), (fix,)
    )


CHECK = Check(
    "skipped-steps",
    "fp16 overflow made the optimizer skip steps",
    _EXPLANATION,
    on_device=_on_device,
    needs=needs.STEPS_OR_LOG,
)
