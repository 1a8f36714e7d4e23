"""Reduction buckets far larger than the model needs."""

from __future__ import annotations

from tracekit.changes.deltas import MemoryChange
from tracekit.changes.trade import CANCELLING_DIVISOR
from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes import candidates
from tracekit.units import MIB, format_bytes
from tracekit.vocabulary import categories

# These are chosen.
_SMALLEST = 128 * MIB
_SHARE_IF_NEVER_FULL = 0.1
_SHARE_IN_ANY_CASE = 1 / 3

_EXPLANATION = f"""\
DeepSpeed makes its reduction bucket at the full reduce_bucket_size, however small the model. The
setting counts elements: the default of 5e8 is 0.93 GiB in 16 bits and 1.86 GiB in 32. ZeRO-1/2 makes
two with overlap_comm, and ZeRO-3 keeps one for the whole run. For a small model they can outweigh all
that sharding or offload saves.

One run raises this when the buckets take {format_bytes(_SMALLEST)} or more, and either one of them could hold all of
the model's gradients and they are {_SHARE_IF_NEVER_FULL:.0%} of the peak, or they are {_SHARE_IN_ANY_CASE:.0%} of
the peak. With only a log, the sizes come from the config that it prints. A diff raises it when the
buffers grew, and either raised the peak or cancelled a saving. Buckets that are not alive at the peak
get no advice."""


def _gradient_bytes(device: Device) -> tuple[int, str] | None:
    """Returns the bytes of all the gradients, and the word that goes before a figure which is only rough."""
    width = device.buckets.element_bytes if device.buckets else 2
    if device.expected_state:
        return device.expected_state.scenario.parameters * width, ""
    if device.footprint and device.footprint.weights.trained_bytes:
        return device.footprint.weights.trained_bytes, ""
    count = device.facts.certain.parameters or device.facts.rough_parameters
    return (count * width, "" if device.facts.certain.parameters else "about ") if count else None


def _describe(device: Device) -> list[str]:
    if not device.buckets:
        return []
    model = _gradient_bytes(device)
    lines = [f"{device.buckets} = {format_bytes(device.buckets.size)}"]
    return lines + ([f"all of the model's gradients are {model[1]}{format_bytes(model[0])}"] if model else [])


def _fixes(device: Device) -> list[Fix]:
    buckets, model = device.buckets, _gradient_bytes(device)
    if not buckets:
        return candidates.for_comm_buffers(device.facts, None)
    enough = model[0] // buckets.element_bytes if model else None
    return candidates.for_comm_buffers(device.facts, buckets.elements, enough, buckets.count > 1)


def _on_device(device: Device) -> Claim | None:
    buckets, model = device.buckets, _gradient_bytes(device)
    if not buckets or buckets.size < _SMALLEST:
        return None
    share = buckets.size / device.peak.size if device.peak and device.peak.size else None
    never_fills = model is not None and buckets.size / buckets.count > model[0]
    if not (never_fills and (share is None or share >= _SHARE_IF_NEVER_FULL)) and (share or 0) < _SHARE_IN_ANY_CASE:
        return None
    against = (
        f"for a model of {model[1]}{format_bytes(model[0])}"
        if model
        else f"of a {format_bytes(buckets.size / (share or 1))} peak"
    )
    title = f"Reduction buckets take {format_bytes(buckets.size)} {against}"
    at_peak = device.peak.of(categories.COMM_BUFFER) if device.peak and device.footprint else buckets.size
    if at_peak < buckets.size / buckets.count / 2 and not device.oom:
        evidence = [*_describe(device), "they are not alive at the peak, so a smaller bucket would not lower it"]
        return Claim("info", title, evidence, ())
    return Claim("warning", title, _describe(device), _fixes(device), size=buckets.size)


def _on_memory_change(memory: MemoryChange) -> Claim | None:
    rise, freed = memory.growth(categories.COMM_BUFFER), -memory.rise_at_peak(*categories.MODEL_STATE)
    cancels_saving = min(rise, freed) > memory.noise and rise > freed / CANCELLING_DIVISOR and _on_device(memory.b)
    if not (memory.matters(rise) or cancels_saving):
        return None
    model = _gradient_bytes(memory.b)
    title = f"Communication buffers take {format_bytes(rise)} more"
    title += f", for a model of {model[1]}{format_bytes(model[0])}" if model and model[0] < rise else ""
    evidence = _describe(memory.b)[:1] + wording.grown_sites(memory, categories.COMM_BUFFER, most=1)
    return Claim("warning", title, evidence, _fixes(memory.b), size=rise)


CHECK = Check(
    "oversized-comm-buffers",
    "Reduction buckets are far larger than needed",
    _EXPLANATION,
    on_device=_on_device,
    on_memory_change=_on_memory_change,
    needs=needs.BUCKETS,
)
