"""Run B holds more activations than run A."""

from __future__ import annotations

from tracekit import advice
from tracekit import categories as cat
from tracekit.changes import MemoryChange
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.units import format_bytes

_EXPLANATION = """\
Raised by `tracekit diff` when the peak rose, and a step's activations and their gradients did. Their
own high points are compared, so a peak that merely moved into the backward pass is not growth.
The usual causes are a larger micro-batch, longer sequences, and checkpointing that was turned off or
does not take effect."""

_CATEGORIES = (cat.ACTIVATION, cat.ACTIVATION_GRADIENT, cat.INPUT)


def _on_change(memory: MemoryChange) -> Claim | None:
    rise, a, b = memory.rise(*_CATEGORIES), memory.a, memory.b
    kept_from_earlier = b.growth.kept - (a.growth.kept if a.growth else 0) if b.growth else 0
    if not (a.footprint and b.footprint and memory.matters(rise - kept_from_earlier)):
        return None
    before, after = (footprint.highs.get(cat.ACTIVATION, 0) for footprint in (a.footprint, b.footprint))
    evidence = [f"activations reach {format_bytes(after)}, against {format_bytes(before)}"]
    if (flowing := memory.rise(cat.ACTIVATION_GRADIENT)) > after - before:
        evidence.append(f"their gradients reach {format_bytes(flowing)} more")
    batches = [device.settings.config.micro_batch if device.settings.config else None for device in (a, b)]
    if all(batches) and batches[0] != batches[1]:
        evidence.append(f"train_micro_batch_size_per_gpu went from {batches[0]} to {batches[1]}")
    if a.settings.checkpointing and not b.settings.checkpointing:
        evidence.append("A recomputes its activations, and B does not")
    title = f"Activations grew {after / before:.1f}x" if after > 1.1 * before > 0 else "Activations grew"
    title = title if after > before else "Activations' gradients grew"
    evidence += wording.grown_sites(memory, *_CATEGORIES)
    at_peak = memory.after.of(*_CATEGORIES, cat.TEMPORARY) - memory.before.of(*_CATEGORIES, cat.TEMPORARY)
    if at_peak <= 0:  # they grew, but the peak is elsewhere
        return None
    return Claim(
        "warning",
        title,
        tuple(evidence),
        tuple(advice.for_activations(b.settings)),
        size=min(rise, at_peak),
    )


CHECK = Check("activation-growth", "B holds more activations than A", _EXPLANATION, on_memory_change=_on_change)
