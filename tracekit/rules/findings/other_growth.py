"""Run B holds more scratch, or more tensors of the user's own, than run A."""

from __future__ import annotations

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.changes import MemoryChange
from tracekit.ds_config import release
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.units import format_bytes

_EXPLANATION = """\
Raised by `tracekit diff` when a third or more of a rise in the peak is tensors that the user's code
keeps, such as an averaged copy of the weights, or scratch in the optimizer's step. It names the lines.

torch's foreach optimizers take scratch as large as the weights. Before DeepSpeed 0.17.0, ZeRO-1/2
offload copied the stepped weights back through a 32-bit tensor on the GPU, for a spike of twice the
16-bit weights."""

_COPIES_BACK_IN_16_BITS = (0, 17, 0)


def _scratch_fix(memory: MemoryChange) -> str:
    settings, version = memory.b.settings, memory.b.job.deepspeed
    if not settings.offload_optimizer:
        return "give the optimizer fused=True or foreach=False"
    if settings.zero_stage == 3:
        return "lower zero_optimization.sub_group_size, which sizes the pieces that are stepped"
    if (release(version) or ()) < _COPIES_BACK_IN_16_BITS:
        return "use DeepSpeed 0.17.0 or later, which copies offloaded weights back without a 32-bit spike"
    return "split the optimizer's parameters into smaller groups"


def _on_change(memory: MemoryChange) -> Claim | None:
    newly_leaks = memory.b.growth and not memory.a.growth
    kept = 0 if newly_leaks else memory.growth(cat.USER)
    scratch = memory.growth(cat.TEMPORARY) if memory.after.phase == s.OPTIMIZER else 0
    rise = max(kept, scratch)
    if not memory.matters(rise) or rise < memory.delta / 3:
        return None
    if kept >= scratch:
        category, title = cat.USER, f"The job's own code keeps {format_bytes(rise)} more"
        fix = "keep those tensors on the host, or free them before the step"
    else:
        category, title = cat.TEMPORARY, f"The optimizer's step takes {format_bytes(rise)} more scratch"
        fix = _scratch_fix(memory)
    total = f"{format_bytes(memory.after.of(category))} of {category} at the peak"
    evidence = f"{total}, against {format_bytes(memory.before.of(category))}", *wording.grown_sites(memory, category)
    return Claim("warning", title, evidence, (fix,), size=rise)


CHECK = Check("other-growth", "B holds more scratch or user tensors than A", _EXPLANATION, on_memory_change=_on_change)
