"""The matrix products run in a wider type than before."""

from __future__ import annotations

from tracekit.changes.deltas import DevicePair, TimeChange
from tracekit.changes.throughput import samples_ratio
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.timing.step_time import Timing
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.frameworks import DEEPSPEED, FSDP

_EXPLANATION = """\
Raised by `tracekit diff` when most of the time in matrix products, attention and convolutions has
moved to a wider type: from 16 bits to 32, from TF32 to full 32-bit arithmetic, or from 8 bits to 16.
The type is read from each operator's inputs where shapes were recorded, and else from its kernel's
name. Full 32-bit products do not use the tensor cores, and take several times as long.

Wider tensors also take more memory, so this finding stands in for those on the growth of activations
and model state. Where a step holds more samples too, only the time beyond their share is counted."""

# TF32 keeps 19 of a float's 32 bits.
_BITS = {"float8": 8, "float16": 16, "bfloat16": 16, "tf32": 19, "float32": 32, "float64": 64}
_STORED_BITS = _BITS | {"tf32": 32}


def _main_precision(time: Timing) -> str | None:
    """Returns the precision that has most of the products' time, if any has."""
    total = sum(time.by_precision.values())
    return next((name for name, length in time.by_precision.items() if length > total / 2 and name in _BITS), None)


def _back_to(precision: str, time: TimeChange) -> Fix:
    """Returns the fix that takes B back to A's precision."""
    if precision in ("tf32", "float32"):
        return for_speed.ALLOW_TF32() if precision == "tf32" else for_speed.NO_DOUBLES()
    if precision == "float8":
        return for_speed.BACK_TO_FLOAT8()
    short = "bf16" if precision == "bfloat16" else "fp16"
    if time.b.facts.strategy == DEEPSPEED:
        return for_speed.HALF_IN_DEEPSPEED(short=short)
    if time.b.facts.strategy == FSDP:
        return for_speed.HALF_IN_FSDP(dtype=precision)
    return for_speed.HALF_PRECISION(dtype=precision, short=short)


def _on_change(change: DevicePair) -> Claim | None:
    time, memory = change.time, change.memory
    if not time or not (was := _main_precision(time.before)) or not (now := _main_precision(time.after)):
        return None
    if _BITS[now] <= _BITS[was]:
        return None
    samples = max(1, samples_ratio(time) or 1)
    rise = min(time.after.of(step_parts.COMPUTE) - samples * time.before.of(step_parts.COMPUTE), time.delta)
    rise = rise if time.matters(rise) else 0
    size = 0
    if memory and memory.worse and (wider := _STORED_BITS[now] / _STORED_BITS[was]) > 1:
        # No more can come of the wider type than if every tensor had it.
        size = min(memory.delta, round(memory.before.size * (wider - 1)))
    if not (rise or size):
        return None
    lengths = time.before.by_precision[was], time.after.by_precision[now]
    evidence = [
        f"products and attention take {format_ms(lengths[1])} in {now}, against {format_ms(lengths[0])} in {was}"
    ]
    if size:
        evidence.append(f"the peak is {format_bytes(size)} higher, as tensors are wider")
    fixes = [with_gain(_back_to(was, time), rise)]
    if now == "float32" and was != "tf32":
        fixes.append(for_speed.ALLOW_TF32())
    share = f" ({rise / time.delta:.0%} of the change)" if rise else ""
    return Claim("warning", f"The model now computes in {now}, not {was}{share}", evidence, fixes, ms=rise, size=size)


CHECK = Check(
    "precision-change",
    "The model computes in a wider type",
    _EXPLANATION,
    on_change=_on_change,
    symptoms=("more-compute", "activation-growth", "model-state-growth"),
    comes_first=True,
    needs=needs.TRACE,
)
