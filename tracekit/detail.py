"""Everything known of one device of one rank. It is large, and kept only while tables are made from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from tracekit import capture as c
from tracekit.joining import PLACES, join_places, own_places
from tracekit.logged import Job
from tracekit.memory import Memory, build_memory
from tracekit.rules.categories.rule import CategoryRule
from tracekit.settings import DEEPSPEED, with_trace
from tracekit.timing.claims import host_optimizer


@dataclass(frozen=True, eq=False)
class Detail:
    rank: int | None
    name: str
    memory: Memory | None
    trace: c.Capture | None  # the capture that has operators
    places: pl.DataFrame  # where in that trace each of `memory`'s allocations was made
    unjoined: bool = False  # there are two captures, and no stretch that both recorded


def build_detail(
    rank: int | None, name: str, captures: Sequence[c.Capture], job: Job, rules: Sequence[CategoryRule]
) -> Detail:
    trace = next((capture for capture in captures if capture.rounded_sizes), None)
    holding = [capture for capture in captures if name in capture.devices()]
    if not holding:
        return Detail(rank, name, None, trace, PLACES.to_frame())
    base = max(holding, key=lambda capture: _worth(capture, name)) if len(holding) > 1 else holding[0]
    if trace and base is not trace:
        base = replace(base, capacities=trace.capacities | base.capacities, half_precision=trace.half_precision)
    elif len(captures) > 1:
        base = replace(base, expandable_segments=captures[0].expandable_segments)
    memory = build_memory(base, name, job, rules)
    settings = memory.settings
    # Only DeepSpeed's own CPU optimizers give offload away by their names.
    if trace and name != "cpu" and settings.framework == DEEPSPEED and not settings.config and host_optimizer(trace):
        memory = replace(memory, settings=replace(settings, offload_optimizer=True))
    if trace is None or base.rounded_sizes:
        return Detail(rank, name, memory, trace, own_places(memory.lifetimes.events) if trace else PLACES.to_frame())
    places = join_places(memory.lifetimes.events, trace.events.filter(device=name))
    if places is not None and memory.steps.from_rhythm:
        memory = _with_labels_of(build_memory(trace, name, job, rules), memory, places)
    memory = replace(memory, settings=with_trace(memory.settings, trace))
    unjoined = places is None and trace in holding
    return Detail(rank, name, memory, trace, PLACES.to_frame() if places is None else places, unjoined)


def _worth(capture: c.Capture, device: str) -> tuple[bool, bool, bool]:
    """The capture that saw the failure, else one with a history, else the one with the allocator's own records."""
    actions = capture.events.filter(device=device)["action"]
    return (actions == c.OOM).any(), (actions == c.ALLOC).any(), not capture.rounded_sizes


def _with_labels_of(traced: Memory, memory: Memory, places: pl.DataFrame) -> Memory:
    """A history without stacks is labelled by lifetimes alone. The trace's operators know better."""
    labels = places.join(traced.table, left_on="trace_born", right_on="born", suffix="_traced")
    labels = labels.filter(pl.col("category") != "unknown").select("born", by_trace="category", trace_rule="rule")
    table = (
        memory.table.join(labels, on="born", how="left", maintain_order="left")
        .with_columns(category=pl.coalesce("by_trace", "category"), rule=pl.coalesce("trace_rule", "rule"))
        .drop("by_trace", "trace_rule")
    )
    return replace(memory, table=table)
