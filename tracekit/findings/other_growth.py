"""Run B holds more scratch, or more tensors of the user's own, than run A."""

from __future__ import annotations

from tracekit.changes.deltas import MemoryChange
from tracekit.findings import wording
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_room
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.deepspeed.config import release
from tracekit.units import format_bytes
from tracekit.vocabulary import categories, phases

# The finding is raised from this share of the peak's rise. It is chosen.
_SHARE_OF_RISE = 1 / 3

_EXPLANATION = f"""\
Raised by `tracekit diff` when {_SHARE_OF_RISE:.0%} or more of a rise in the peak is tensors that the user's code
keeps, such as an averaged copy of the weights, or scratch in the optimizer's step. It names the lines.

torch's foreach optimizers take scratch as large as the weights. Before DeepSpeed 0.17.0, ZeRO-1/2
offload copied the stepped weights back through a 32-bit tensor on the GPU, for a spike of twice the
16-bit weights."""

_COPIES_BACK_IN_16_BITS = (0, 17, 0)


def _scratch_fix(memory: MemoryChange) -> Fix:
    facts, version = memory.b.facts, memory.b.facts.deepspeed_version
    if not facts.offload_optimizer:
        return for_room.FUSED_OPTIMIZER()
    if facts.zero_stage == 3:
        return for_room.SMALLER_SUB_GROUPS()
    if (release(version) or ()) < _COPIES_BACK_IN_16_BITS:
        return for_room.UPGRADE_PAST_SPIKE()
    return for_room.SMALLER_PARAMETER_GROUPS()


def _on_memory_change(memory: MemoryChange) -> Claim | None:
    newly_leaks = memory.b.growth and not memory.a.growth
    kept = 0 if newly_leaks else memory.growth(categories.USER)
    scratch = memory.growth(categories.TEMPORARY) if memory.after.phase == phases.OPTIMIZER else 0
    rise = max(kept, scratch)
    if not memory.matters(rise) or rise < _SHARE_OF_RISE * memory.delta:
        return None
    if kept >= scratch:
        category, title = categories.USER, f"The job's own code keeps {format_bytes(rise)} more"
        fix = for_room.KEEP_ON_HOST()
    else:
        category, title = categories.TEMPORARY, f"The optimizer's step takes {format_bytes(rise)} more scratch"
        fix = _scratch_fix(memory)
    total = f"{format_bytes(memory.after.of(category))} of {categories.in_words(category)} at the peak"
    evidence = f"{total}, against {format_bytes(memory.before.of(category))}", *wording.grown_sites(memory, category)
    if category == categories.USER and memory.holders and memory.holders[0].delta > memory.noise:
        evidence += (f"{memory.holders[0].path} holds {format_bytes(memory.holders[0].delta)} more",)
    return Claim("warning", title, evidence, (fix,), size=rise)


CHECK = Check(
    "other-growth", "B holds more scratch or user tensors than A", _EXPLANATION, on_memory_change=_on_memory_change
)
