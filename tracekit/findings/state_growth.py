"""Run B holds more weights, gradients or optimizer state than run A."""

from __future__ import annotations

from tracekit.changes.deltas import MemoryChange
from tracekit.findings import wording
from tracekit.findings.finding import Check, Claim
from tracekit.fixes import candidates
from tracekit.prose import plural, signed
from tracekit.units import format_bytes
from tracekit.vocabulary import categories

_EXPLANATION = """\
Raised by `tracekit diff` when the peak rose, and so did the weights, gradients and optimizer state on
the GPU, or the full weights that ZeRO-3 keeps gathered. The usual causes are fewer ranks, a lower
ZeRO stage and offload turned off.

Moving to ZeRO-3 can itself raise the peak: a model below stage3_max_reuse_distance, 1e9 elements by
default, stays gathered from forward into backward, beside its shards."""

_CATEGORIES = (*categories.MODEL_STATE, categories.PARAMETER_GATHERED)


def _on_memory_change(memory: MemoryChange) -> Claim | None:
    # Under ZeRO-3 gathered weights can grow by as much as the shards shrink.
    rise = max(memory.growth(*_CATEGORIES), memory.growth(categories.PARAMETER_GATHERED))
    rise = min(rise, memory.rise_at_peak(*_CATEGORIES))
    if not memory.matters(rise):
        return None
    grown = {name: size for name, size in memory.by_category.items() if name in _CATEGORIES and size > memory.noise / 2}
    evidence = []
    if grown:
        evidence.append(
            ", ".join(f"{categories.in_words(name)} {signed(format_bytes(size))}" for name, size in grown.items())
        )
    ranks = [device.facts.world_size if device.expected_state else None for device in (memory.a, memory.b)]
    offloaded = any(
        device.facts.offload_optimizer and not device.facts.certain.world_size for device in (memory.a, memory.b)
    )
    if ranks[0] and ranks[1] and ranks[0] != ranks[1] and not offloaded:
        evidence.append(f"it is shared among {plural(ranks[1], 'rank')}, against {ranks[0]}")
    if grown.get(categories.PARAMETER_GATHERED, 0) > rise / 2:
        title, fixes = "More full weights stay gathered", candidates.for_gathered(memory.b.facts)
    else:
        title, fixes = (
            "Weights, gradients and optimizer state take more",
            candidates.for_model_state(memory.b.facts, memory.after),
        )
    return Claim("warning", title, (*evidence, *wording.grown_sites(memory, *_CATEGORIES, most=1)), fixes, size=rise)


CHECK = Check(
    "model-state-growth",
    "B holds more weights, gradients or optimizer state",
    _EXPLANATION,
    on_memory_change=_on_memory_change,
)
