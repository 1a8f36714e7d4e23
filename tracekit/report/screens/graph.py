"""The tables of a graph profile: its passes, its slowest modules, and its slowest and largest nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tracekit.evidence.graph_profile import Node, without_numbers
from tracekit.prose import plural
from tracekit.report.blocks import Row, Table
from tracekit.units import format_bytes
from tracekit.vocabulary import categories

_ROWS_SHOWN = 5  # This keeps the report to a screen.
_MODEL_ITSELF = "(the model itself)"


def graph_tables(nodes: Sequence[Node]) -> Iterator[Table]:
    if len({node.phase for node in nodes}) > 1:
        yield _passes(nodes)
    # Where each node is a module of its own, that table would repeat the next.
    if any(node.module for node in nodes) and len({node.module for node in nodes}) < len(nodes):
        yield _slowest_modules(nodes)
    yield _slowest("Slowest nodes", [(node.name, node.ms, node.origin) for node in nodes])
    yield _largest_nodes(nodes)


def _passes(nodes: Sequence[Node]) -> Table:
    by_phase: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        by_phase[node.phase or ""].append(node)
    rows = [
        Row(
            phase,
            (f"{len(own):,}", f"{sum(node.ms for node in own):.2f} ms", format_bytes(max(node.peak for node in own))),
        )
        for phase, own in by_phase.items()
    ]
    return Table(rows, ("nodes", "time", "peak"), "By pass")


def _slowest_modules(nodes: Sequence[Node]) -> Table:
    """Sums each module's own nodes, over all passes and all the layers that have it."""
    by_pattern: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        by_pattern[without_numbers(node.module or "")].append(node)
    entries = []
    for pattern, own in by_pattern.items():
        paths = {node.module for node in own}
        label, remark = (pattern, plural(len(paths), "module")) if len(paths) > 1 else (own[0].module, "")
        entries.append((label or _MODEL_ITSELF, sum(node.ms for node in own), remark))
    return _slowest("Slowest modules, without their children", entries)


def _slowest(title: str, entries: Sequence[tuple[str, float, str]]) -> Table:
    """Each entry has a label, its milliseconds and a remark."""
    total = sum(length for _, length, _ in entries)
    timed = sorted((entry for entry in entries if entry[1]), key=lambda entry: -entry[1])
    shown = timed[:_ROWS_SHOWN]
    if others := timed[_ROWS_SHOWN:]:
        shown.append((f"{len(others):,} more", sum(length for _, length, _ in others), ""))
    rows = [Row(label, (f"{length:.2f} ms", f"{length / total:.1%}"), remark) for label, length, remark in shown]
    return Table(rows, title=title)


def _largest_nodes(nodes: Sequence[Node]) -> Table:
    rising = sorted((node for node in nodes if node.peak_above_start > 0), key=lambda node: -node.peak_above_start)
    rows = [
        Row(
            node.name,
            (format_bytes(node.peak_above_start), format_bytes(node.change)),
            ", ".join(filter(None, [node.origin, node.category and categories.in_words(node.category)])),
        )
        for node in rising[:_ROWS_SHOWN]
    ]
    return Table(rows, ("rise", "kept"), "Largest nodes")
