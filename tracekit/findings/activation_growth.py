"""Run B holds more activations than run A."""

from __future__ import annotations

from tracekit.changes.deltas import MemoryChange
from tracekit.findings import wording
from tracekit.findings.finding import Check, Claim
from tracekit.fixes import candidates
from tracekit.units import format_bytes
from tracekit.vocabulary import categories

_EXPLANATION = """\
Raised by `tracekit diff` when the peak rose, and a step's activations and their gradients did. Their
own high points are compared, so a peak that merely moved into the backward pass is not growth.
The usual causes are a larger micro-batch, longer sequences, and checkpointing that was turned off or
does not take effect."""

_RATIO_WORTH_GIVING = 1.1  # A smaller one would be shown as 1.0x or 1.1x.
_CATEGORIES = (categories.ACTIVATION, categories.ACTIVATION_GRADIENT, categories.INPUT)


def _on_memory_change(memory: MemoryChange) -> Claim | None:
    rise, a, b = memory.rise_of_highs(*_CATEGORIES), memory.a, memory.b
    kept_from_earlier = b.growth.kept - (a.growth.kept if a.growth else 0) if b.growth else 0
    if not ((a.footprint and b.footprint) or (a.nodes and b.nodes)) or not memory.matters(rise - kept_from_earlier):
        return None
    before, after = (
        (device.footprint.category_peaks if device.footprint else peak.by_category).get(categories.ACTIVATION, 0)
        for device, peak in ((a, memory.before), (b, memory.after))
    )
    evidence = [f"activations reach {format_bytes(after)}, against {format_bytes(before)}"]
    if (in_gradients := memory.rise_of_highs(categories.ACTIVATION_GRADIENT)) > after - before:
        evidence.append(f"their gradients reach {format_bytes(in_gradients)} more")
    batches = [device.facts.config.micro_batch if device.facts.config else None for device in (a, b)]
    if all(batches) and batches[0] != batches[1]:
        evidence.append(f"train_micro_batch_size_per_gpu went from {batches[0]} to {batches[1]}")
    if a.facts.checkpointing and not b.facts.checkpointing:
        evidence.append("A recomputes its activations, and B does not")
    title = "Activations grew" if after > before else "Activations' gradients grew"
    if after > _RATIO_WORTH_GIVING * before > 0:
        title += f" {after / before:.1f}x"
    evidence += wording.grown_sites(memory, *_CATEGORIES)
    at_peak = memory.after.of(*_CATEGORIES, categories.TEMPORARY) - memory.before.of(*_CATEGORIES, categories.TEMPORARY)
    if at_peak <= 0:  # They grew, but the peak is elsewhere.
        return None
    return Claim(
        "warning",
        title,
        evidence,
        candidates.for_activations(b.facts),
        size=min(rise, at_peak),
    )


CHECK = Check("activation-growth", "B holds more activations than A", _EXPLANATION, on_memory_change=_on_memory_change)
