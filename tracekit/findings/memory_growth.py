"""Memory that grows from step to step."""

from __future__ import annotations

from dataclasses import replace

from tracekit.changes.deltas import MemoryChange
from tracekit.device import Device
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fixes import candidates
from tracekit.memory.holders import LEAST_PASSES
from tracekit.memory.leaks import LEAST_BYTES_PER_PASS, Growth
from tracekit.oom.from_holders import growing
from tracekit.prose import plural
from tracekit.units import format_bytes
from tracekit.vocabulary import categories, causes

_EXPLANATION = f"""\
Blocks from one place in the code are alive from {LEAST_PASSES} or more forward passes at once, they add at least
{format_bytes(LEAST_BYTES_PER_PASS)} a pass, and the level at which passes start is still rising. Left alone, the job
runs out of memory.

The usual causes are outputs or losses appended to a list, a metric that stores its inputs, and
evaluation without torch.no_grad(). A recording names the variable that keeps the tensors, and the line
that adds to it. Any other capture shows only where they were made.

Optimizer state made in the first step, batches of varying length and a growing cache are not growth."""


def _on_device(device: Device) -> Claim | None:
    if device.growth is None:
        return None
    return replace(_claim(device.growth), is_only_for_gates=bool(device.oom and device.oom.cause == causes.LEAK))


def _on_memory_change(memory: MemoryChange) -> Claim | None:
    return _claim(memory.b.growth) if memory.worse and memory.b.growth and not memory.a.growth else None


def _claim(growth: Growth) -> Claim:
    evidence = [f"{plural(growth.passes, growth.unit)} left {format_bytes(growth.kept)} behind"]
    evidence += [
        f"{format_bytes(site.size)} of {categories.in_words(site.category)} from {site.place}"
        for site in growth.sites[:2]
    ]
    title = f"Memory grows by {format_bytes(growth.per_pass)} with each {growth.unit}"
    if growth.kept_by:
        title += f": {growing.reason(growth.kept_by)}"
    return Claim("warning", title, evidence, candidates.for_growth(growth), size=growth.kept)


CHECK = Check(
    "memory-growth",
    "Memory is kept from step to step, and grows",
    _EXPLANATION,
    on_device=_on_device,
    on_memory_change=_on_memory_change,
    needs=needs.SEVERAL_PASSES,
)
