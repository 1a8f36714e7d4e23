"""Everything known of one device of one rank. It is large, and kept only while tables are made from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from tracekit.evidence.capture import ALLOC, OOM, Capture
from tracekit.evidence.job import JobFacts
from tracekit.frameworks.predicates import labelled
from tracekit.frameworks.rule import CategoryRule
from tracekit.lifetimes.alignment import TRACE_POSITIONS, own_trace_positions, snapshot_trace_positions
from tracekit.memory.labelled import Memory, build_memory
from tracekit.vocabulary import categories


@dataclass(frozen=True, eq=False)
class DeviceTables:
    rank: int | None
    name: str
    memory: Memory | None
    trace: Capture | None  # the capture that has operators
    places: pl.DataFrame  # where in that trace each of `memory`'s allocations was made
    unjoined: bool = False  # the snapshot and the trace share no stretch of events, so `places` is empty


def build_tables(
    rank: int | None, name: str, captures: Sequence[Capture], facts: JobFacts, rules: Sequence[CategoryRule]
) -> DeviceTables:
    """Builds one device's memory from the best of a rank's captures, and matches its allocations to the trace's."""
    trace = next((capture for capture in captures if capture.contents.operators), None)
    with_device = [capture for capture in captures if name in capture.devices()]
    if not with_device:
        return DeviceTables(rank, name, None, trace, TRACE_POSITIONS.to_frame())
    base = max(with_device, key=lambda capture: _preference(capture, name)) if len(with_device) > 1 else with_device[0]
    if trace and base is not trace:
        base = replace(base, capacities=trace.capacities | base.capacities, half_precision=trace.half_precision)
    elif len(captures) > 1:
        base = replace(base, expandable_segments=captures[0].expandable_segments)
    memory = build_memory(base, trace, name, facts, rules)
    if trace is None or base.contents.operator_clock:
        return DeviceTables(
            rank,
            name,
            memory,
            trace,
            own_trace_positions(memory.lifetimes.events) if trace else TRACE_POSITIONS.to_frame(),
        )
    places = snapshot_trace_positions(memory.lifetimes.events, trace.events.filter(device=name))
    if places is not None and memory.steps.inferred_from_lifetimes:
        memory = _with_labels_of(build_memory(trace, trace, name, facts, rules), memory, places)
    unjoined = places is None and trace in with_device
    return DeviceTables(rank, name, memory, trace, TRACE_POSITIONS.to_frame() if places is None else places, unjoined)


def _preference(capture: Capture, device: str) -> tuple[bool, bool, bool]:
    """Returns a sort key for the capture to read memory from.

    Best is one that saw the failure, then one with a history, then a snapshot, which has the requested sizes.
    """
    actions = capture.events.filter(device=device)["action"]
    return (actions == OOM).any(), (actions == ALLOC).any(), capture.contents.requested_sizes


def _with_labels_of(traced: Memory, memory: Memory, places: pl.DataFrame) -> Memory:
    """Copies a trace's labels onto a snapshot without stacks, whose own are only guesses from lifetimes."""
    columns = ("category", "rule", "role", "scaling")
    known = traced.table.filter(~labelled(categories.UNKNOWN)).select(*columns, trace_born="born")
    labels = places.join(known, on="trace_born").select("born", *columns)
    return replace(memory, table=memory.table.update(labels, on="born"))
