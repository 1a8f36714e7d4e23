"""What the blocks of forward passes show: how their batches compare, and which autograd graphs backward never used."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.predicates import (
    FREED_IN_BACKWARD,
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    LARGER_THAN_A_SCALAR,
    PASSES_SEEN,
    RECORDED,
    SIZE,
    has_role,
    scales_with,
)
from tracekit.vocabulary.labels import Role, Scaling

# All are chosen. Kept blocks from so many lines of code are an autograd graph. A model's outputs come from fewer.
_LINES_OF_A_GRAPH = 5
# From fewer lines they are still a graph if each pass keeps so many blocks, and this share of those that it made.
_BLOCKS_OF_A_GRAPH = 8
_KEPT_SHARE = 0.5
# A line's tensors are used by backward if it frees this share of their bytes.
_USED_SHARE = 0.1


def batch_ratio(table: pl.DataFrame, micro_step: int, others: pl.Expr, least_others: int = 1) -> float | None:
    """Returns how many times larger one pass's batch is than the largest among the passes that `others` matches.

    It compares the first block that each stack made in each pass, since a larger batch may make blocks that a small one
    does not, such as a mask. It returns None where no stack ran in this pass and in `least_others` of the others.
    """
    made = table.filter(IN_FORWARD, RECORDED, HAS_STACK, LARGER_THAN_A_SCALAR, scales_with(Scaling.BATCH))
    firsts, is_now = made.unique(["stack", "micro_step"], keep="first"), pl.col("micro_step") == micro_step
    lines = firsts.group_by("stack").agg(
        now=SIZE.filter(is_now).max(), before=SIZE.filter(others).max(), seen=others.sum()
    )
    lines = lines.drop_nulls().filter(pl.col("seen") >= least_others)
    if lines.is_empty():
        return None
    # A line that copies a weight makes the same size whatever the batch.
    changed = lines.filter(pl.col("now") != pl.col("before"))
    if 2 * changed["now"].sum() < lines["now"].sum():
        return 1
    ratio: float = changed.select((pl.col("now") / pl.col("before")).quantile(0.5, "lower")).item()
    return ratio


def unused_graphs(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the saved blocks of the code whose tensors outlive whole passes, and are never freed by backward."""
    saved = _saved_blocks(table)
    lines = saved.group_by("stack").agg(
        is_used=SIZE.filter("is_used").sum() >= _USED_SHARE * SIZE.sum(), outlived_a_pass=(PASSES_SEEN > 0).any()
    )
    unused = saved.join(
        lines.filter(~pl.col("is_used"), "outlived_a_pass"), on="stack", how="semi", maintain_order="left"
    )
    # Where backward ran and freed no other graph, it ran through this one, with retain_graph=True.
    backward_passes = table.filter(IN_BACKWARD, RECORDED)["micro_step"].unique()
    is_retained = unused["micro_step"].is_in(backward_passes.implode()).any() and not lines["is_used"].any()
    if is_retained or not looks_like_a_graph(unused, table):
        unused = unused.clear()
    return unused.drop("is_used")


def used_by_backward(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the saved blocks of the code whose tensors backward frees."""
    is_used = SIZE.filter("is_used").sum() >= _USED_SHARE * SIZE.sum()
    return _saved_blocks(table).filter(is_used.over("stack")).drop("is_used")


def _saved_blocks(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the blocks that forward passes saved, each with whether a backward pass freed it."""
    saved = table.filter(has_role(Role.SAVED), RECORDED, HAS_STACK)
    # With no freeing stacks, a backward pass seems to last until the next request, so its last one is its true end.
    ends = table.filter(IN_BACKWARD, RECORDED).group_by("micro_step").agg(first=pl.min("born"), last=pl.max("born"))
    ends = ends.sort("first")
    index = (pl.lit(ends["first"]).search_sorted(pl.col("freed")).cast(pl.Int64) - 1).clip(0)
    is_used = (
        FREED_IN_BACKWARD & (pl.col("freed") < pl.lit(ends["last"]).gather(index)) if ends.height else pl.lit(False)
    )
    return saved.with_columns(is_used=is_used.fill_null(False))


def looks_like_a_graph(kept: pl.DataFrame, table: pl.DataFrame) -> bool:
    """Tells whether kept blocks are autograd's saved tensors, and not only a model's outputs.

    A graph usually comes from many lines. A Sequential has few, but autograd keeps most of what they make.
    """
    if kept["stack"].n_unique() >= _LINES_OF_A_GRAPH:
        return True
    passes = kept["micro_step"].unique()
    made = table.filter(IN_FORWARD, RECORDED, pl.col("micro_step").is_in(passes.implode()))
    return kept.height >= max(1, _BLOCKS_OF_A_GRAPH * len(passes), _KEPT_SHARE * made.height)
