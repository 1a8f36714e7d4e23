"""Blocks older than a late history. They have exact sizes and no stacks, and mirror what was recorded.

Which of several equal blocks is which cannot be known, so only the totals of these labels hold.
"""

from __future__ import annotations

from collections.abc import Callable

import polars as pl

from tracekit import categories as cat
from tracekit.allocator import CUBLAS_WORKSPACES
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.deepspeed_resident import is_bucket_sized
from tracekit.rules.categories.deepspeed_sites import PARTITIONING, STAGE_3, WRAPPERS
from tracekit.rules.categories.rule import CategoryRule, Evidence
from tracekit.stacks import Kind, frame_test
from tracekit.steps import OPTIMIZER

_ANONYMOUS = ~r.RECORDED & ~r.HAS_STACK & r.NEVER_FREED & r.UNLABELLED & pl.col("address").is_not_null()


def _uses(e: Evidence, file: str) -> bool:
    return e.stacks.has(frame_test(Kind.PYTHON, file=file))


def _mirroring(e: Evidence, models: pl.Expr, per: str, copies: int = 1) -> pl.Expr:
    """Up to `copies` anonymous blocks for each block of the same size that meets `models` in one `per`."""
    counts = e.table.filter(models & r.RECORDED).group_by("size", per).len().group_by("size").agg(pl.col("len").max())
    blocks = e.table.filter(_ANONYMOUS).join(counts, on="size", maintain_order="left")
    rows = blocks.filter(pl.int_range(pl.len()).over("size") < copies * pl.col("len"))["row"]
    return pl.col("row").is_in(rows.implode())


_WEIGHT_GRADIENT = r.labelled(cat.GRADIENT) & r.IN_BACKWARD & r.OUTLIVES_PHASE
_STEP_GRADIENT = r.labelled(cat.GRADIENT) & r.IN_OPTIMIZER & r.ENTERS_STEP


def _weights(e: Evidence) -> pl.Expr:
    if not _uses(e, WRAPPERS):
        return _mirroring(e, _WEIGHT_GRADIENT, "micro_step")
    masters = e.table.filter(r.labelled(cat.MASTER_WEIGHT))["size"]
    if _uses(e, f"{STAGE_3}|{PARTITIONING}"):
        return e.first(_ANONYMOUS & (masters.sum() == 2 * r.SIZE))
    # ZeRO-1/2 keeps each group whole: 2 bytes an element, against the master's 4 over the ranks.
    # On two ranks that is also the size of the moments, so each master is given one block only.
    blocks = e.table.filter(_ANONYMOUS)
    rows = [
        blocks.filter((2 * r.SIZE) % size == 0).sort(size == r.SIZE, "size", descending=[False, True])["row"]
        for size in masters
        if size > 1 << 16
    ]
    return pl.col("row").is_in([found[0] for found in rows if len(found)])


def _gradient_partition(e: Evidence) -> pl.Expr:
    shards = r.labelled(cat.PARAMETER) & ~r.RECORDED
    return e.first(_ANONYMOUS & e.sized_like(shards, 1, 2)) & _uses(e, f"{STAGE_3}|{PARTITIONING}")


def _moments(e: Evidence) -> pl.Expr:
    """What is left of each stepped size once the weights have had theirs."""
    if _uses(e, WRAPPERS):
        return _mirroring(e, _STEP_GRADIENT, "step", copies=2)
    # DDP's buckets and an averaged copy can have these sizes too, but only a stepped optimizer has state.
    return _mirroring(e, _WEIGHT_GRADIENT, "micro_step", copies=2) & ~r.SAW_FIRST_PASS


def _bucket(e: Evidence) -> pl.Expr:
    sizes = [size for size in e.table.filter(_ANONYMOUS)["size"].unique() if is_bucket_sized(size, 0)]
    return r.SIZE.is_in(sizes) & _uses(e, f"{STAGE_3}|{PARTITIONING}")


def _rule(name: str, category: str, why: str, applies: Callable[[Evidence], pl.Expr]) -> CategoryRule:
    def if_any(e: Evidence) -> pl.Expr:
        return _ANONYMOUS & applies(e) if e.table.select(_ANONYMOUS.any()).item() else pl.lit(False)

    return CategoryRule(f"older.{name}", category, f"Older than the history, and {why}.", if_any)


RULES = (
    CategoryRule(
        "older.replaced-moments",
        cat.OPTIMIZER_STATE,
        "Older than the capture, and freed by an optimizer step that makes new state of the same size.",
        lambda e: ~r.RECORDED & (pl.col("freed_phase") == OPTIMIZER) & e.sized_like(r.labelled(cat.OPTIMIZER_STATE)),
    ),
    _rule(
        "master-weights",
        cat.MASTER_WEIGHT,
        "as large as a full-precision gradient of DeepSpeed's step",
        lambda e: _mirroring(e, _STEP_GRADIENT & _uses(e, WRAPPERS), "step"),
    ),
    _rule("weights", cat.PARAMETER, "as large as a gradient, or in the ratio of 16-bit weights to masters", _weights),
    _rule("moments", cat.OPTIMIZER_STATE, "one of two more blocks as large as each stepped weight", _moments),
    _rule("gradient-partition", cat.GRADIENT, "the twin of ZeRO-3's buffer of shards", _gradient_partition),
    _rule("bucket", cat.COMM_BUFFER, "a round number of elements in a ZeRO-3 run", _bucket),
    _rule(
        "workspace",
        cat.WORKSPACE,
        "one of at most two blocks of cuBLAS's workspace size",
        lambda _: (
            r.SIZE.is_in(CUBLAS_WORKSPACES)
            & ((_ANONYMOUS & r.SIZE.is_in(CUBLAS_WORKSPACES)).sum() <= 2)
            & r.IN_FORWARD.any()
        ),
    ),
)
