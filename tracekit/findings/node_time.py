"""Some nodes of a graph profile take longer, or less long, in B than in A."""

from __future__ import annotations

from dataclasses import replace

from tracekit.changes.deltas import DevicePair
from tracekit.changes.nodes import (
    LEAST_TIME_SHARE,
    LEAST_TIME_SHARE_IN_A_CHANGE,
    MOST_OF_A_CHANGE,
    SPREADS,
    time_changes,
)
from tracekit.findings import needs, node_wording
from tracekit.findings.finding import Check, Claim

# The nodes that changed must make up this share of the shorter graph's time, and this long. Both are chosen.
_LEAST_SHARE, _LEAST_MS = 0.05, 0.05

_EXPLANATION = f"""\
Raised by `tracekit diff` on two graph profiles, when some nodes' time changed and the others' did not.
It names the node or the module that has {MOST_OF_A_CHANGE:.0%} of the change, and lists the largest. Nodes are
paired as for `node-memory`.

A node counts if it was added or removed, or if its time moved beyond the change of the median node: by
{SPREADS} times the spreads of its repeats in A and B together, and by {LEAST_TIME_SHARE:.0%}, or
{LEAST_TIME_SHARE_IN_A_CHANGE:.0%} if the whole graph's time changed. So a machine that is slower throughout blames
no node. Together they must make up {_LEAST_SHARE:.0%} of the graph's time, and {_LEAST_MS} ms. It is a warning if
they and the whole graph got slower. As a gate it fails on any such change, for better or worse."""


_TIMED_PROFILES = replace(
    needs.STEP_TIME,
    name="timed-nodes",
    what="the times of a graph's nodes",
    remedy="Give two profiles from tracekit.profile_graph",
    met_by=lambda device: device.nodes and device.time,
)


def _on_change(change: DevicePair) -> Claim | None:
    time, memory = change.time, change.memory
    if time is None or memory is None or not (changes := time_changes(memory.node_pairs, time.significant)):
        return None
    total = sum(one.delta for one in changes)
    largest = max(abs(total), abs(changes[0].delta))  # One node may have gained what another lost.
    if largest < max(_LEAST_MS, _LEAST_SHARE * min(time.before.step, time.after.step)):
        return None
    is_cause = time.worse and total > 0
    return Claim(
        "warning" if is_cause else "info",
        f"{_milliseconds(abs(total))} {'more' if total > 0 else 'less'} is spent {node_wording.where(changes)}",
        node_wording.evidence(memory.node_pairs, changes, _milliseconds),
        node_wording.fixes(memory.node_pairs),
        ms=min(total, time.delta) if is_cause else 0,
    )


def _milliseconds(length: float) -> str:
    """Keeps the microseconds, since many a node takes no more."""
    return f"{length:.3f} ms" if abs(length) < 1 else f"{length:,.2f} ms"


CHECK = Check(
    "node-time",
    "Nodes of a graph take longer, or less long",
    _EXPLANATION,
    on_change=_on_change,
    symptoms=("more-compute",),
    comes_first=True,
    needs=_TIMED_PROFILES,
)
