"""How the batch of one forward pass compares with those of others."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.predicates import HAS_STACK, IN_FORWARD, LARGER_THAN_A_SCALAR, RECORDED, SIZE, scales_with
from tracekit.vocabulary.labels import Scaling


def batch_ratio(table: pl.DataFrame, micro_step: int, others: pl.Expr, least_others: int = 1) -> float | None:
    """Sets the first block that each line made in a pass against its largest first block in the `others`.

    Lines are matched by their stacks, since a larger batch may make blocks that a small one does not, such as a mask.
    It returns None where no line ran in this pass and in so many of the others.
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
