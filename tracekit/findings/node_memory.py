"""Some nodes of a graph profile allocate more, or less, in B than in A."""

from __future__ import annotations

from dataclasses import replace

from tracekit.changes.deltas import DevicePair
from tracekit.changes.nodes import MOST_OF_A_CHANGE, memory_changes
from tracekit.findings import needs, node_wording
from tracekit.findings.finding import Check, Claim
from tracekit.units import format_bytes

_EXPLANATION = f"""\
Raised by `tracekit diff` on two graph profiles, when nodes allocate more or less than they did. It
names the node or the module that has {MOST_OF_A_CHANGE:.0%} of the change, and lists the largest. Nodes are paired
by their module, pass, target and order, so one that was only renumbered is no change.

A node's figure is its rise: the most that memory rose while it ran. The rises need not sum to the
change in the peak, since much is freed before it. It is a warning if they grew and so did the peak.
As a gate it fails on any such change, for better or worse."""

_PROFILES = replace(
    needs.PEAK,
    name="nodes",
    what="a graph's nodes",
    remedy="Give two profiles from tracekit.profile_graph",
    met_by=lambda device: device.nodes,
)


def _on_change(change: DevicePair) -> Claim | None:
    memory = change.memory
    if memory is None or not (changes := memory_changes(memory.node_pairs, memory.b.is_gpu)):
        return None
    total = round(sum(one.delta for one in changes))
    is_cause = memory.worse and total > 0
    amount = f"{format_bytes(abs(total))} {'more' if total > 0 else 'less'} is allocated" if total else "Memory moved"
    return Claim(
        "warning" if is_cause else "info",
        f"{amount} {node_wording.where(changes)}",
        node_wording.evidence(memory.node_pairs, changes, format_bytes),
        node_wording.fixes(memory.node_pairs),
        size=min(total, memory.delta) if is_cause else 0,
    )


CHECK = Check(
    "node-memory",
    "Nodes of a graph allocate more, or less",
    _EXPLANATION,
    on_change=_on_change,
    comes_first=True,
    needs=_PROFILES,
)
