"""A graph profile on the page: a timeline whose events are nodes, and a table of them."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from tracekit.evidence.graph_profile import Node
from tracekit.memory.graph_nodes import levels_by_node
from tracekit.memory.levels import TOTALS
from tracekit.privacy import shareable
from tracekit.report.page import columns
from tracekit.report.page.history import levels_of
from tracekit.report.page.strips import STRIPS
from tracekit.report.page.tables import pack_table, packed


def pack_graph(nodes: Sequence[Node]) -> str:
    """Packs the nodes as `pack_history` does a history. A graph has no blocks, phases or failure."""
    levels, peaks = levels_by_node(nodes), [node.peak for node in nodes]
    return packed(
        {
            **levels_of(levels, levels.columns[len(TOTALS) :]),
            **{name: [] for name in (*STRIPS, "ceilings", "holders")},
            "nodes": [shareable(node.name) for node in nodes],
            "top": max(peaks),
            "peak": peaks.index(max(peaks)),
            "failure": None,
            "blocks": {"first": []},
        }
    )


def pack_nodes(nodes: Sequence[Node]) -> str | None:
    rows = [node._asdict() | {"number": number, "ms": node.ms or None} for number, node in enumerate(nodes)]
    return pack_table(pl.DataFrame({name: [row[name] for row in rows] for name in columns.NODES}), columns.NODES)
