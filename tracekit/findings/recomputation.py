"""Backward runs more of the forward pass again."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.changes.throughput import samples_ratio
from tracekit.findings.finding import Check, Claim, undoing, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.timing.step_time import Timing
from tracekit.units import format_ms
from tracekit.vocabulary import phases, step_parts

_EXPLANATION = """\
Raised by `tracekit diff` when more of the forward pass runs a second time inside backward, as it does
under activation checkpointing. It counts the kernels of the forward operators that run there, and the
gaps that launching them adds. That is the price of the memory saved, so undo it only as far as the
job still fits: `tracekit whatif --set checkpointing=false` tells.

Recomputation that a compiler planned inside its own backward graph shows as `more-compute`."""

# The share of forward that runs again must have grown by this much. It is chosen to be above what gradient hooks,
# whose operators look the same, ever run.
_MORE_OF_FORWARD = 0.05


def _share_of_forward(time: Timing) -> float:
    forward = time.compute_by_phase.get(phases.FORWARD, 0)
    return time.recomputed / forward if forward else 0


def _on_time_change(time: TimeChange) -> Claim | None:
    before, after = time.before, time.after
    if _share_of_forward(after) - _share_of_forward(before) < _MORE_OF_FORWARD or (samples_ratio(time) or 1) > 1:
        return None
    kernels, gaps = after.recomputed - before.recomputed, max(0, time.rise_in_gaps(step_parts.LAUNCH))
    # Forward takes the host at most half of a step, so its second run cannot add more gaps than that.
    gaps = min(gaps, before.step * _share_of_forward(after) / 2)
    if not time.matters(rise := min(kernels + gaps, time.delta)):
        return None
    evidence = [
        f"forward operators take {format_ms(after.recomputed)} inside backward, against "
        f"{format_ms(before.recomputed)} before; the forward pass itself takes "
        f"{format_ms(after.compute_by_phase[phases.FORWARD])}"
    ]
    if gaps > time.floor:
        evidence.append(f"launching them adds {format_ms(gaps)} of gaps")
    turn_off = for_speed.NO_CHECKPOINTING() if before.recomputed else undoing(for_speed.NO_CHECKPOINTING(), time)
    fixes = with_gain(turn_off, rise), with_gain(for_speed.CHECKPOINT_EVERY_OTHER(), rise / 2)
    return Claim("warning", "Checkpointing runs forward again in backward", evidence, fixes, ms=rise)


CHECK = Check(
    "recomputation",
    "Checkpointing runs forward again in backward",
    _EXPLANATION,
    on_time_change=_on_time_change,
    symptoms=("more-compute", "host-slowdown"),
)
