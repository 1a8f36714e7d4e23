"""Ties each autograd node of a trace to the forward operator that it computes the gradient of."""

from __future__ import annotations

import polars as pl

from tracekit.evidence.capture import OPERATOR
from tracekit.evidence.spans import (
    BACKWARD_NODE,
    BACKWARD_OPERATOR,
    END,
    NAME,
    START,
    enclosing,
    in_order,
    named,
    outermost,
    tensor_calls,
)

_EXTENT = "thread", "start_ns", "end_ns"
_MIDDLE = START + (END - START) // 2
# These wrap whole layers, whose operators are worth listing one by one.
_CHECKPOINT = "Checkpoint"


def find_calls(spans: pl.DataFrame) -> pl.DataFrame:
    """Cuts a trace into calls that do not nest: forward operators, and the autograd nodes of their backward.

    Each call has its thread, start and end, and these columns:

    - `operator`: the forward operator that it is charged to, or the node's own name where none is known.
    - `backward`: whether it is part of the backward pass, as recomputation is too.
    - `origin_ns`: an instant in the forward call that it is, or is the backward of. For what checkpointing runs again,
      and the backward of that, the instant lies in the second run.
    - `first_run_ns`: for those, an instant in the same layer of the first run.
    """
    nodes = named(spans, f"^{BACKWARD_NODE}")
    nodes = in_order(nodes if nodes.height else named(spans, BACKWARD_OPERATOR))
    # Nodes nest where reentrant checkpointing runs a backward pass inside one of them.
    outer = outermost(nodes)
    leaves = nodes.filter((START.shift(-1).over("thread") >= END).fill_null(True))
    tracked = _tracked_operators(spans, nodes)
    # A custom autograd Function, such as ZeRO-3's linear, is one operator with one backward.
    functions = tracked.filter(~NAME.str.contains(f"::|{_CHECKPOINT}"))
    operators = outermost(pl.concat([tensor_calls(spans), functions]))
    operators = enclosing(operators, "start_ns", outer, outer=START)

    forward_ops = enclosing(tracked, "start_ns", operators, call=NAME, call_middle=_MIDDLE)
    forward_ops = enclosing(forward_ops, "start_ns", outer, outer=START)
    reruns = _find_reruns(forward_ops, leaves)
    forward_ops = forward_ops.select(
        "sequence",
        made_ns=START,
        is_rerun=pl.col("outer").is_not_null(),
        forward_op=pl.coalesce("call", NAME),
        origin_ns=pl.coalesce("call_middle", _MIDDLE),
    ).sort("made_ns")
    first_runs = _join_forward_ops(outer.with_columns(is_rerun=False), forward_ops).select(
        "thread", outer=START, first_run_ns="origin_ns"
    )

    leaves = enclosing(leaves, "start_ns", outer, outer=START).with_columns(is_rerun=pl.col("outer") != START)
    calls = pl.concat([_operator_calls(operators, leaves, reruns), _node_calls(leaves, forward_ops, reruns)])
    calls = calls.join(first_runs.unique(["thread", "outer"]), on=["thread", "outer"], how="left")
    return calls.drop("outer").sort("start_ns", "thread", "end_ns")


def _operator_calls(operators: pl.DataFrame, leaves: pl.DataFrame, reruns: pl.DataFrame) -> pl.DataFrame:
    """Returns a call for each operator that runs outside the innermost nodes, or in a layer that one runs again."""
    operators = enclosing(enclosing(operators, "start_ns", leaves, leaf=START), "start_ns", reruns, rerun=START)
    return operators.filter(pl.col("leaf").is_null() | pl.col("rerun").is_not_null()).select(
        *_EXTENT, "outer", operator=NAME, backward=pl.col("outer").is_not_null(), origin_ns=_MIDDLE
    )


def _node_calls(leaves: pl.DataFrame, forward_ops: pl.DataFrame, reruns: pl.DataFrame) -> pl.DataFrame:
    """Returns a call for each innermost node, named after the operator that made it where that is known."""
    return _cut_out_reruns(_join_forward_ops(leaves, forward_ops), reruns).select(
        *_EXTENT,
        "outer",
        operator=pl.coalesce("forward_op", NAME.str.strip_prefix(BACKWARD_NODE)),
        backward=True,
        origin_ns="origin_ns",
    )


def _tracked_operators(spans: pl.DataFrame, nodes: pl.DataFrame) -> pl.DataFrame:
    """Returns the forward operators that carry one of autograd's sequence numbers."""
    tracked = spans.filter(kind=OPERATOR).drop_nulls(["sequence", "thread"])
    tracked = tracked.filter(~NAME.str.contains(BACKWARD_OPERATOR))
    # A node's wrapper holds a span of the node's own name and number, which is no forward operator.
    own = nodes.select("sequence", node=NAME.str.strip_prefix(BACKWARD_NODE))
    return tracked.with_columns(node=NAME).join(own, on=["sequence", "node"], how="anti").drop("node")


def _join_forward_ops(nodes: pl.DataFrame, forward_ops: pl.DataFrame) -> pl.DataFrame:
    """Joins each node to the operator that made it: the last of those in a row that used its sequence number.

    Each thread counts by itself, so a node of the first run must not be matched to an operator of a second.
    """
    keys = ["sequence", "is_rerun"]
    return nodes.join_asof(forward_ops, left_on="start_ns", right_on="made_ns", by=keys, check_sortedness=False)


def _find_reruns(forward_ops: pl.DataFrame, leaves: pl.DataFrame) -> pl.DataFrame:
    """Finds the stretch of each node in which non-reentrant checkpointing runs a layer again.

    That happens inside the first node that needs one of the layer's tensors. It shows as an advancing sequence number,
    since backward's own operators make no nodes.
    """
    inside = enclosing(forward_ops, "start_ns", leaves, leaf=START).drop_nulls("leaf")
    inside = inside.filter(pl.col("sequence").n_unique().over("thread", "leaf") > 1)
    return inside.group_by("thread", "leaf").agg(START.min(), END.max())


def _cut_out_reruns(nodes: pl.DataFrame, reruns: pl.DataFrame) -> pl.DataFrame:
    """Returns the nodes, less the stretches in which they run a layer again."""
    gaps = reruns.select("thread", start_ns="leaf", gap_start=START, gap_end=END)
    nodes = nodes.join(gaps, on=["thread", "start_ns"], how="left")
    before = nodes.with_columns(end_ns=pl.coalesce(pl.col("gap_start") - 1, END))
    after = nodes.drop_nulls("gap_end").with_columns(start_ns=pl.col("gap_end") + 1)
    return pl.concat([before, after]).filter(START <= END)
