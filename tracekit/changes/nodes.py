"""Which nodes of two graph profiles differ in time or in memory, and where in the model those lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from tracekit.allocator.sizes import SMALL_REQUEST
from tracekit.changes.node_pairs import NodePair
from tracekit.changes.sites import SiteChange
from tracekit.evidence.graph_profile import Node, without_numbers
from tracekit.vocabulary import phases

# A node's time has changed if it moved by a share of the shorter time, and by so many times the spread of its repeats.
# The second share holds once the whole graph's time is known to have changed. All are chosen.
LEAST_TIME_SHARE, LEAST_TIME_SHARE_IN_A_CHANGE = 0.5, 0.15
SPREADS = 2
# With fewer nodes than this, their median does not show how the machine's speed changed. It is chosen.
_NODES_FOR_DRIFT = 8
# A change lies in a module that has this share of it. It is chosen.
MOST_OF_A_CHANGE = 0.75


class NodeChange(NamedTuple):
    """One figure of a node in A and in B. It is zero in a profile that lacks the node."""

    pair: NodePair
    before: float
    after: float

    @property
    def delta(self) -> float:
        return self.after - self.before

    @property
    def label(self) -> str:
        """Returns its name, with what it calls and where, and whether it was added, removed or renumbered."""
        before, after, node = self.pair
        remarks = [node.origin] if node.origin else []
        if before is None or after is None:
            remarks.append("new" if after else "removed")
        elif before.name != after.name:
            remarks.append(f"was {before.name}")
        return f"{node.name} ({', '.join(remarks)})" if remarks else node.name


def memory_changes(pairs: Sequence[NodePair], on_gpu: bool) -> list[NodeChange]:
    """Returns the nodes that allocate more or less, largest change first."""
    changes = []
    for pair in pairs:
        change = _change_in(pair, lambda node: node.peak_above_start)
        if not change.delta:
            change = _change_in(pair, lambda node: max(0, _kept(node)))
        if change.delta and not (on_gpu and _is_rounding(change)):
            changes.append(change)
    return _largest_first(changes)


def _is_rounding(change: NodeChange) -> bool:
    """Tells whether the same tensors may merely have got larger blocks, which depends on what torch had cached."""
    before, after, _ = change.pair
    is_same = before is not None and after is not None and before.output == after.output
    return is_same and min(change.before, change.after) > SMALL_REQUEST >= abs(change.delta)


def time_changes(pairs: Sequence[NodePair], whole_changed: bool) -> list[NodeChange]:
    """Returns the nodes whose time changed beyond their noise, and beyond that of the usual node. Largest first."""
    share = LEAST_TIME_SHARE_IN_A_CHANGE if whole_changed else LEAST_TIME_SHARE
    drift, changes = _usual_ratio(pairs), []
    for pair in pairs:
        change = _change_in(pair, lambda node: node.ms)
        noise = 0.0
        if pair.before and pair.after:
            spread = pair.before.spread_ms + pair.after.spread_ms
            noise = max(share * min(change.before, change.after), SPREADS * spread)
        if min(abs(change.delta), abs(change.after - drift * change.before)) > noise:
            changes.append(change)
    return _largest_first(changes)


def _usual_ratio(pairs: Sequence[NodePair]) -> float:
    """Returns how many times as long the median node takes in B, as on a busier machine."""
    ratios = [after.ms / before.ms for before, after, _ in pairs if before and after and before.ms]
    return median(ratios) if len(ratios) >= _NODES_FOR_DRIFT else 1


def _change_in(pair: NodePair, figure: Callable[[Node], float]) -> NodeChange:
    return NodeChange(pair, figure(pair.before) if pair.before else 0, figure(pair.after) if pair.after else 0)


def _largest_first(changes: list[NodeChange]) -> list[NodeChange]:
    return sorted(changes, key=lambda change: -abs(change.delta))


def node_sites(pairs: Sequence[NodePair]) -> list[SiteChange]:
    """Returns the changes in what each node keeps, largest first. A graph has those in place of allocation sites."""
    changes = _largest_first([change for pair in pairs if (change := _change_in(pair, _kept)).delta])
    return [SiteChange(one.pair.node.category, one.pair.node.name, int(one.before), int(one.after)) for one in changes]


def _kept(node: Node) -> int:
    # A backward node's change is net of the activations that it frees, which are another node's.
    return (node.output or 0) if node.phase == phases.BACKWARD else node.change


def place_of(changes: Sequence[NodeChange]) -> str | None:
    """Names the smallest part of the model that has most of the change, or returns None if only the whole has.

    That is a node, a module, or one module of every layer, such as `layers.*.mlp`. `changes` has the largest first.
    """
    enough = MOST_OF_A_CHANGE * sum(abs(change.delta) for change in changes)
    if abs(changes[0].delta) >= enough:
        return f"node {changes[0].label}"
    module, pattern = (_deepest(changes, enough, spell) for spell in (str, without_numbers))
    # A list's items are not a smaller part than the list.
    return ".".join(pattern if len(pattern) > len(module) and pattern[-1] != "*" else module) or None


def _deepest(changes: Sequence[NodeChange], enough: float, spell: Callable[[str], str]) -> tuple[str, ...]:
    """Returns the longest path that has `enough` of the changes at or below it."""
    sums: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for change in changes:
        parts = tuple(spell(change.pair.node.module).split(".")) if change.pair.node.module else ()
        for length in range(1, len(parts) + 1):
            sums[parts[:length]] += abs(change.delta)
    return max((path for path, total in sums.items() if total >= enough), key=len, default=())
