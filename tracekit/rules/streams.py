"""Rules for snapshots with no stacks, by CUDA stream: ZeRO and FSDP gather on one, and reduce on another."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.predicates import (
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    IN_SETUP,
    INTERRUPTED,
    OUTLIVES_PHASE,
    RECORDED,
)
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Basis, Role, Scaling

_STREAM = pl.col("stream")
# A loader that prefetches on a stream of its own makes only a batch's few tensors. The count is chosen.
_MIN_GATHERS = 6
# A stream reduces if it makes this many times as many blocks in backward. The ratio is chosen to allow a few strays.
_BACKWARD_PER_FORWARD = 10


def _side_streams(evidence: Evidence, in_forward: bool) -> pl.Expr:
    """Matches the blocks of streams that gather weights if `in_forward`, and else of those that reduce gradients."""
    if evidence.table.select(HAS_STACK.any() | (_STREAM.n_unique() < 2)).item():
        return pl.lit(False)
    passes = evidence.table.filter(RECORDED, ~IN_SETUP).group_by("stream")
    counts = passes.agg(
        forward=IN_FORWARD.sum(), backward=IN_BACKWARD.sum(), passes=pl.col("micro_step").n_unique()
    ).filter(pl.col("forward") < pl.max("forward"))
    gathers = pl.col("forward") >= _MIN_GATHERS * pl.col("passes")
    reduces = pl.col("backward") > _BACKWARD_PER_FORWARD * pl.col("forward")
    return _STREAM.is_in(counts.filter(gathers if in_forward else reduces)["stream"].implode()) & ~IN_SETUP


RULES = (
    CategoryRule(
        "streams.gathered",
        categories.PARAMETER_GATHERED,
        "With no stacks: on a side stream that allocates all through the forward pass.",
        lambda evidence: _side_streams(evidence, in_forward=True),
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "streams.gradient-partition",
        categories.GRADIENT,
        "With no stacks: on a side stream that allocates only in backward, and kept after it.",
        lambda evidence: _side_streams(evidence, in_forward=False) & OUTLIVES_PHASE & ~INTERRUPTED,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "streams.reduction",
        categories.COMM_BUFFER,
        "With no stacks: on a side stream that allocates only in backward.",
        lambda evidence: _side_streams(evidence, in_forward=False),
        role=Role.REDUCTION_COPY,
        scaling=Scaling.BUCKETS,
        basis=Basis.PATTERN,
    ),
)
