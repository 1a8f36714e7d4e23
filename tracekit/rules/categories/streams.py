"""With no stacks, the stream still tells: ZeRO and FSDP gather on one side stream, and reduce on another."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.rule import CategoryRule, Evidence

_STREAM = pl.col("stream")
# A loader that prefetches on a stream of its own makes only a batch's few tensors.
_MIN_GATHERS = 6


def _side_streams(e: Evidence, in_forward: bool) -> pl.Expr:
    if e.table.select(r.HAS_STACK.any() | (_STREAM.n_unique() < 2)).item():
        return pl.lit(False)
    passes = e.table.filter(r.RECORDED, ~r.IN_SETUP).group_by("stream")
    counts = passes.agg(
        forward=r.IN_FORWARD.sum(), backward=r.IN_BACKWARD.sum(), passes=pl.col("micro_step").n_unique()
    ).filter(pl.col("forward") < pl.max("forward"))
    gathers = pl.col("forward") >= _MIN_GATHERS * pl.col("passes")
    reduces = pl.col("backward") > 10 * pl.col("forward")
    return _STREAM.is_in(counts.filter(gathers if in_forward else reduces)["stream"].implode()) & ~r.IN_SETUP


RULES = (
    CategoryRule(
        "streams.gathered",
        cat.PARAMETER_GATHERED,
        "With no stacks: on a side stream that allocates all through the forward pass.",
        lambda e: _side_streams(e, in_forward=True),
    ),
    CategoryRule(
        "streams.gradient-partition",
        cat.GRADIENT,
        "With no stacks: on a side stream that allocates only in backward, and kept after it.",
        lambda e: _side_streams(e, in_forward=False) & r.OUTLIVES_PHASE & ~r.INTERRUPTED,
    ),
    CategoryRule(
        "streams.reduction",
        cat.COMM_BUFFER,
        "With no stacks: on a side stream that allocates only in backward.",
        lambda e: _side_streams(e, in_forward=False),
    ),
)
