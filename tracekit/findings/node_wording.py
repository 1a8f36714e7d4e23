"""What `node-time` and `node-memory` both say of the nodes that changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracekit.changes.node_pairs import NodePair
from tracekit.changes.nodes import NodeChange, place_of
from tracekit.fix_catalogue import for_evidence
from tracekit.fix_catalogue.fix import Fix
from tracekit.prose import plural, signed
from tracekit.vocabulary import phases

_NODES_LISTED = 4  # This keeps the report to a screen.


def where(changes: Sequence[NodeChange]) -> str:
    """Completes a title, as in "in layers.3.mlp"."""
    if place := place_of(changes):
        return f"in {place}"
    return f"across {plural(len(changes), 'node')}, led by {changes[0].pair.node.name}"


def evidence(pairs: Sequence[NodePair], changes: Sequence[NodeChange], spell: Callable[[float], str]) -> list[str]:
    """Returns a line for each of the largest changes, one for the rest, and one on the nodes that came or went."""
    lines = [
        f"{change.label}: from {spell(change.before)} to {spell(change.after)}" for change in changes[:_NODES_LISTED]
    ]
    if rest := changes[_NODES_LISTED:]:
        lines.append(f"{plural(len(rest), 'more node')}: {signed(spell(sum(change.delta for change in rest)))}")
    lines += [f"only {side} has a {phase} pass" for side, phase in _passes_of_one(pairs)]
    added, removed = sum(pair.before is None for pair in pairs), sum(pair.after is None for pair in pairs)
    if added or removed:
        lines.append(f"{plural(added, 'node')} added and {removed:,} removed")
    return lines


def fixes(pairs: Sequence[NodePair]) -> list[Fix]:
    if any(phase == phases.BACKWARD for _, phase in _passes_of_one(pairs)):
        return [for_evidence.PROFILE_SAME_PASSES()]
    return [for_evidence.LOOK_AT_CHANGED_NODES()]


def _passes_of_one(pairs: Sequence[NodePair]) -> list[tuple[str, str]]:
    in_a = {pair.before.phase or phases.FORWARD for pair in pairs if pair.before}
    in_b = {pair.after.phase or phases.FORWARD for pair in pairs if pair.after}
    return [("A" if phase in in_a else "B", phase) for phase in sorted(in_a ^ in_b)]
