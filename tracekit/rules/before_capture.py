"""Rules for blocks that were allocated before a snapshot's history was switched on.

They have exact sizes and no stacks, so they are matched by size with blocks that were recorded: a weight is as large as
its gradient. Which of several equal blocks is which cannot be known, so only the totals of these labels hold.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import polars as pl

from tracekit.allocator.sizes import CUBLAS_WORKSPACES
from tracekit.frameworks.deepspeed.by_setup_order import is_bucket_sized
from tracekit.frameworks.deepspeed.signatures import PARTITIONING, STAGE_3, WRAPPERS
from tracekit.frameworks.predicates import (
    ENTERS_STEP,
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    IN_OPTIMIZER,
    NEVER_FREED,
    OUTLIVES_PHASE,
    RECORDED,
    SAW_FIRST_PASS,
    SIZE,
    UNLABELLED,
    labelled,
)
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.labels import Basis, Role, Scaling

# An anonymous block is older than the history, has no stack and no label yet, and is never freed.
_ANONYMOUS = ~RECORDED & ~HAS_STACK & NEVER_FREED & UNLABELLED & pl.col("address").is_not_null()

_WEIGHT_GRADIENT = labelled(categories.GRADIENT) & IN_BACKWARD & OUTLIVES_PHASE & RECORDED
_STEP_GRADIENT = labelled(categories.GRADIENT) & IN_OPTIMIZER & ENTERS_STEP & RECORDED
# A history of forward passes alone records no gradient, but those of an earlier step still have their stacks.
_OLDER_GRADIENT = labelled(categories.GRADIENT) & ~RECORDED & HAS_STACK & ~(IN_BACKWARD & RECORDED).any()

# Master weights this small divide too many sizes by chance to identify their 16-bit block. The size is chosen.
_MAX_AMBIGUOUS_MASTER = 1 << 16
# Forward and backward each have one.
_MAX_WORKSPACES = 2


def _same_size_as(evidence: Evidence, recorded: pl.Expr, per: str, copies: int = 1) -> pl.Expr:
    """Matches up to `copies` anonymous blocks for each block of their size that meets `recorded`.

    Those are counted within one step or micro-step, as the column `per` says.
    """
    counts = evidence.table.filter(recorded).group_by("size", per).len().group_by("size").agg(pl.col("len").max())
    blocks = evidence.table.filter(_ANONYMOUS).join(counts, on="size", maintain_order="left")
    rows = blocks.filter(pl.int_range(pl.len()).over("size") < copies * pl.col("len"))["row"]
    return pl.col("row").is_in(rows.implode())


def _weights(evidence: Evidence) -> pl.Expr:
    if not evidence.uses(WRAPPERS):
        return _same_size_as(evidence, _WEIGHT_GRADIENT | _OLDER_GRADIENT, "micro_step")
    masters = evidence.table.filter(labelled(categories.MASTER_WEIGHT))["size"]
    if evidence.uses(f"{STAGE_3}|{PARTITIONING}"):
        return evidence.first(_ANONYMOUS & (masters.sum() == 2 * SIZE))
    # ZeRO-1/2 keeps each group whole: 2 bytes an element, against the master's 4 over the ranks.
    # On two ranks that is also the size of the moments, so each master is given one block only.
    blocks = evidence.table.filter(_ANONYMOUS)
    rows = [
        blocks.filter((2 * SIZE) % size == 0).sort(size == SIZE, "size", descending=[False, True])["row"]
        for size in masters
        if size > _MAX_AMBIGUOUS_MASTER
    ]
    return pl.col("row").is_in([found[0] for found in rows if len(found)])


def _gradient_partition(evidence: Evidence) -> pl.Expr:
    shards = labelled(categories.PARAMETER) & ~RECORDED
    return evidence.first(_ANONYMOUS & evidence.sized_like(shards, 1, 2)) & evidence.uses(f"{STAGE_3}|{PARTITIONING}")


def _moments(evidence: Evidence) -> pl.Expr:
    """Matches the optimizer's two moments: the blocks of a gradient's size that remain once weights are labelled."""
    if evidence.uses(WRAPPERS):
        return _same_size_as(evidence, _STEP_GRADIENT, "step", copies=2)
    # DDP's buckets and an averaged copy can have these sizes too, but only a stepped optimizer has state.
    return _same_size_as(evidence, _WEIGHT_GRADIENT, "micro_step", copies=2) & ~SAW_FIRST_PASS


def _bucket(evidence: Evidence) -> pl.Expr:
    sizes = [size for size in evidence.table.filter(_ANONYMOUS)["size"].unique() if is_bucket_sized(size, 0)]
    return SIZE.is_in(sizes) & evidence.uses(f"{STAGE_3}|{PARTITIONING}")


def _rule(name: str, category: str, why: str, applies: Callable[[Evidence], pl.Expr]) -> CategoryRule:
    """Makes a rule for anonymous blocks, which costs nothing in the many captures that have none."""

    def if_any(evidence: Evidence) -> pl.Expr:
        if not evidence.table.select(_ANONYMOUS.any()).item():
            return pl.lit(False)
        return _ANONYMOUS & applies(evidence)

    return CategoryRule(f"older.{name}", category, f"Older than the history, and {why}.", if_any, basis=Basis.PATTERN)


RULES = (
    CategoryRule(
        "older.replaced-moments",
        categories.OPTIMIZER_STATE,
        "Older than the capture, and freed by an optimizer step that makes new state of the same size.",
        lambda evidence: (
            ~RECORDED
            & (pl.col("freed_phase") == phases.OPTIMIZER)
            & evidence.sized_like(labelled(categories.OPTIMIZER_STATE))
        ),
    ),
    _rule(
        "master-weights",
        categories.MASTER_WEIGHT,
        "as large as a full-precision gradient of DeepSpeed's step",
        lambda evidence: _same_size_as(evidence, _STEP_GRADIENT & evidence.uses(WRAPPERS), "step"),
    ),
    _rule(
        "weights",
        categories.PARAMETER,
        "as large as a gradient, or in the ratio of 16-bit weights to masters",
        _weights,
    ),
    _rule("moments", categories.OPTIMIZER_STATE, "one of two more blocks as large as each stepped weight", _moments),
    _rule("gradient-partition", categories.GRADIENT, "the twin of ZeRO-3's buffer of shards", _gradient_partition),
    replace(
        _rule("bucket", categories.COMM_BUFFER, "a round number of elements in a ZeRO-3 run", _bucket),
        role=Role.BUCKET,
        scaling=Scaling.BUCKETS,
    ),
    _rule(
        "workspace",
        categories.WORKSPACE,
        "one of at most two blocks of cuBLAS's workspace size",
        lambda _: (
            SIZE.is_in(CUBLAS_WORKSPACES)
            & ((_ANONYMOUS & SIZE.is_in(CUBLAS_WORKSPACES)).sum() <= _MAX_WORKSPACES)
            & IN_FORWARD.any()
        ),
    ),
)
