"""A trace cut into calls that do not nest, each tied to the forward operator that it is charged to."""

from __future__ import annotations

import polars as pl

from tracekit import capture as c
from tracekit import spans as sp
from tracekit.spans import END, NAME, START

_EXTENT = "thread", "start_ns", "end_ns"
_MIDDLE = START + (END - START) // 2
# These wrap whole layers, whose operators are worth listing one by one.
_CHECKPOINT = "Checkpoint"


def find_calls(spans: pl.DataFrame) -> pl.DataFrame:
    """Besides its extent, a call has an `operator`, whether it is `backward`'s work, and two instants.

    `origin_ns` lies in the forward call that it is or undoes. For what checkpointing runs again, and the backward
    of that, it lies in the second run, and `first_run_ns` lies in the same layer of the first.
    """
    nodes = sp.named(spans, f"^{sp.BACKWARD_NODE}")
    nodes = sp.in_order(nodes if nodes.height else sp.named(spans, sp.BACKWARD))
    outer = sp.outermost(nodes)
    leaves = nodes.filter((START.shift(-1).over("thread") >= END).fill_null(True))
    tracked = spans.filter(kind=c.OPERATOR).drop_nulls(["sequence", "thread"]).filter(~NAME.str.contains(sp.BACKWARD))
    tracked = _without_nodes_own_spans(tracked, nodes)
    # A custom autograd Function, such as ZeRO-3's linear, is one operator with one backward.
    functions = tracked.filter(~NAME.str.contains(f"::|{_CHECKPOINT}"))
    operators = sp.outermost(pl.concat([sp.tensor_calls(spans), functions]))
    operators = sp.enclosing(operators, "start_ns", outer, outer=START)

    makers = sp.enclosing(tracked, "start_ns", operators, call=NAME, call_middle=_MIDDLE)
    makers = sp.enclosing(makers, "start_ns", outer, outer=START)
    reruns = _reruns(makers, leaves)
    makers = makers.select(
        "sequence",
        made_ns=START,
        again=pl.col("outer").is_not_null(),
        maker=pl.coalesce("call", NAME),
        origin_ns=pl.coalesce("call_middle", _MIDDLE),
    ).sort("made_ns")
    first_runs = _with_makers(outer.with_columns(again=False), makers).select(
        "thread", outer=START, first_run_ns="origin_ns"
    )

    leaves = sp.enclosing(leaves, "start_ns", outer, outer=START).with_columns(again=pl.col("outer") != START)
    undoing = _around(_with_makers(leaves, makers), reruns).select(
        *_EXTENT,
        "outer",
        operator=pl.coalesce("maker", NAME.str.strip_prefix(sp.BACKWARD_NODE)),
        backward=True,
        origin_ns="origin_ns",
    )
    operators = sp.enclosing(sp.enclosing(operators, "start_ns", leaves, leaf=START), "start_ns", reruns, rerun=START)
    doing = operators.filter(pl.col("leaf").is_null() | pl.col("rerun").is_not_null()).select(
        *_EXTENT, "outer", operator=NAME, backward=pl.col("outer").is_not_null(), origin_ns=_MIDDLE
    )
    calls = pl.concat([doing, undoing]).join(first_runs.unique(["thread", "outer"]), on=["thread", "outer"], how="left")
    return calls.drop("outer").sort("start_ns", "thread", "end_ns")


def _without_nodes_own_spans(tracked: pl.DataFrame, nodes: pl.DataFrame) -> pl.DataFrame:
    """A node's wrapper holds a span of the node's own name and number, which is no forward operator."""
    own = nodes.select("sequence", node=NAME.str.strip_prefix(sp.BACKWARD_NODE))
    return tracked.with_columns(node=NAME).join(own, on=["sequence", "node"], how="anti").drop("node")


def _with_makers(nodes: pl.DataFrame, makers: pl.DataFrame) -> pl.DataFrame:
    """A number is used by several operators in a row, and the last of them made the node.

    Each thread counts by itself, so a node of the first run must not be matched to an operator of a second.
    """
    by = ["sequence", "again"]
    return nodes.join_asof(makers, left_on="start_ns", right_on="made_ns", by=by, check_sortedness=False)


def _reruns(makers: pl.DataFrame, leaves: pl.DataFrame) -> pl.DataFrame:
    """Non-reentrant checkpointing runs a layer again inside the first node that needs one of its tensors.

    Backward's own operators make no nodes, and so do not advance the sequence number.
    """
    inside = sp.enclosing(makers, "start_ns", leaves, leaf=START).drop_nulls("leaf")
    inside = inside.filter(pl.col("sequence").n_unique().over("thread", "leaf") > 1)
    return inside.group_by("thread", "leaf").agg(START.min(), END.max())


def _around(nodes: pl.DataFrame, reruns: pl.DataFrame) -> pl.DataFrame:
    """The nodes, less the stretches in which they run a layer again."""
    gaps = reruns.select("thread", start_ns="leaf", gap_start=START, gap_end=END)
    nodes = nodes.join(gaps, on=["thread", "start_ns"], how="left")
    before = nodes.with_columns(end_ns=pl.coalesce(pl.col("gap_start") - 1, END))
    after = nodes.drop_nulls("gap_end").with_columns(start_ns=pl.col("gap_end") + 1)
    return pl.concat([before, after]).filter(START <= END)
