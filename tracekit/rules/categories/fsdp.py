"""FSDP 1 (FullyShardedDataParallel) and 2 (fully_shard), by their files or their annotations."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.rule import CategoryRule, Evidence

FILES = r"torch/distributed/(fsdp|_composable/fsdp)/"
ANNOTATIONS = r"FSDP::.*|FullyShardedDataParallel\._.*"
REDUCTION = r"FSDP::post_backward_reduce.*|FullyShardedDataParallel\._post_backward_hook"


def _gathered(e: Evidence) -> pl.Expr:
    named = e.within(FILES, "alloc_storage|(init|alloc)_all_gather_outputs|_alloc_padded_unsharded_flat_param")
    # Growing a storage in place is no operator, so FSDP 1's gathers show as allocations outside any.
    regrown = e.under(ANNOTATIONS) & r.OPERATOR.is_null() & ~e.within("")
    return named | e.under("FSDP::all_gather_copy_out.*") | regrown


def _in_reduction(e: Evidence) -> pl.Expr:
    return e.within(FILES, "foreach_reduce|_post_backward_hook") | e.under(REDUCTION)


def _gradient_shard(e: Evidence) -> pl.Expr:
    """The outermost unit is reduced after autograd's last node, when the buffers of the one before are freed."""
    kept = pl.when(r.ENTERS_STEP.any().over("step")).then(r.ENTERS_STEP).otherwise(r.OUTLIVES_PHASE)
    return _in_reduction(e) & kept & ~r.INTERRUPTED


RULES = (
    CategoryRule("fsdp.gathered", cat.PARAMETER_GATHERED, "Storage for a unit's unsharded weights.", _gathered),
    CategoryRule(
        "fsdp.shard",
        cat.PARAMETER,
        "Made while FSDP flattens and shards the model.",
        lambda e: e.at(FILES) & r.IN_SETUP,
    ),
    CategoryRule(
        "fsdp.gradient-shard",
        cat.GRADIENT,
        "Made by a gradient reduction and kept after backward.",
        _gradient_shard,
    ),
    CategoryRule(
        "fsdp.collective",
        cat.COMM_BUFFER,
        "Input or output of one of FSDP's all-gathers or reductions.",
        lambda e: (
            _in_reduction(e)
            | e.within(FILES, "foreach_all_gather|_use_low_precision_shard")
            | e.under("FSDP::all_gather.*")
        ),
    ),
)
