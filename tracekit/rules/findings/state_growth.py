"""Run B holds more weights, gradients or optimizer state than run A."""

from __future__ import annotations

from tracekit import advice
from tracekit import categories as cat
from tracekit.changes import MemoryChange
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.units import format_bytes, plural, signed

_EXPLANATION = """\
Raised by `tracekit diff` when the peak rose, and so did the weights, gradients and optimizer state on
the GPU, or the full weights that ZeRO-3 keeps gathered. The usual causes are fewer ranks, a lower
ZeRO stage and offload turned off.

Moving to ZeRO-3 can itself raise the peak: a model below stage3_max_reuse_distance, 1e9 elements by
default, stays gathered from forward into backward, beside its shards."""

_CATEGORIES = (*cat.MODEL_STATE, cat.PARAMETER_GATHERED)


def _on_change(memory: MemoryChange) -> Claim | None:
    # Under ZeRO-3 gathered weights can grow by as much as the shards shrink.
    rise = max(memory.growth(*_CATEGORIES), memory.growth(cat.PARAMETER_GATHERED))
    rise = min(rise, memory.at_peak(*_CATEGORIES))
    if not memory.matters(rise):
        return None
    grown = {name: size for name, size in memory.by_category.items() if name in _CATEGORIES and size > memory.noise / 2}
    evidence = [", ".join(f"{name} {signed(format_bytes(size))}" for name, size in grown.items())] * bool(grown)
    ranks = [device.expectation.plan.world_size if device.expectation else None for device in (memory.a, memory.b)]
    offloaded = any(
        device.settings.offload_optimizer and not device.settings.world_size for device in (memory.a, memory.b)
    )
    if ranks[0] and ranks[1] and ranks[0] != ranks[1] and not offloaded:
        evidence.append(f"it is shared among {plural(ranks[1], 'rank')}, against {ranks[0]}")
    if grown.get(cat.PARAMETER_GATHERED, 0) > rise / 2:
        title, fixes = "More full weights stay gathered", advice.for_gathered(memory.b.settings)
    else:
        title, fixes = "The GPU holds more model state", advice.for_model_state(memory.b.settings, memory.after)
    return Claim(
        "warning", title, (*evidence, *wording.grown_sites(memory, *_CATEGORIES, most=1)), tuple(fixes), size=rise
    )


CHECK = Check(
    "model-state-growth",
    "B holds more weights, gradients or optimizer state",
    _EXPLANATION,
    on_memory_change=_on_change,
)
