"""Run B holds more weights, gradients or optimizer state than run A."""

from __future__ import annotations

from tracekit import advice
from tracekit import categories as cat
from tracekit.changes import MemoryChange
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.units import format_bytes, signed

_EXPLANATION = """\
Raised by `tracekit diff` when the peak rose, and so did the weights, gradients and optimizer state on
the GPU, or the full weights that ZeRO-3 keeps gathered. The usual causes are fewer ranks, a lower
ZeRO stage and offload turned off.

Moving to ZeRO-3 can itself raise the peak: a model below stage3_max_reuse_distance, 1e9 elements by
default, stays gathered from forward into backward, beside its shards."""

_CATEGORIES = (*cat.MODEL_STATE, cat.PARAMETER_GATHERED)


def _on_change(memory: MemoryChange) -> Claim | None:
    at_peak = memory.after.of(*_CATEGORIES) - memory.before.of(*_CATEGORIES)
    # State that a shorter capture only knows as before_capture has not grown.
    unnamed = max(
        0, memory.before.of(cat.BEFORE_CAPTURE, cat.UNKNOWN) - memory.after.of(cat.BEFORE_CAPTURE, cat.UNKNOWN)
    )
    rise = min(memory.rise(*_CATEGORIES), at_peak) - unnamed
    if not memory.worse or rise <= max(memory.noise, memory.delta / 10):
        return None
    grown = {name: memory.rise(name) for name in _CATEGORIES if memory.rise(name) > memory.noise / 2}
    evidence = [", ".join(f"{name} {signed(format_bytes(size))}" for name, size in grown.items())]
    ranks = [device.expectation.plan.world_size if device.expectation else None for device in (memory.a, memory.b)]
    if all(ranks) and ranks[0] != ranks[1]:
        evidence.append(f"it is shared among {ranks[1]} ranks, against {ranks[0]}")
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
