"""Blocks that the recorder saw the model, the optimizer or the engine hold. These labels are facts."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from tracekit import categories as cat
from tracekit.lifetimes import live_at
from tracekit.rules.categories.rule import HAS_STACK, CategoryRule

_PREFIX = "owned."


def with_owners(table: pl.DataFrame, owners: pl.DataFrame, times: pl.Series) -> pl.DataFrame:
    """An address names the block that held it when the recorder looked, if that has the owner's size."""
    if owners.is_empty():
        return table.with_columns(owner=pl.lit(None, pl.String), owned_as=pl.lit(None, pl.String))
    looked = owners["time_ns"][0]
    instant = len(times) if looked is None or times.has_nulls() else int((times <= looked).sum()) - 1
    known = owners.select("address", "size", "owner", owned_as="category", alive=True)
    rows = table.with_columns(alive=live_at(instant) & ~pl.col("failed"))
    return rows.join(known, on=["address", "size", "alive"], how="left", maintain_order="left").drop("alive")


def corrected(table: pl.DataFrame, users_rules: Sequence[str]) -> pl.DataFrame:
    """A rule that was right keeps its name, which says more: later stages tell a bucket or a shard by it."""
    wrong = (pl.col("owned_as") != pl.col("category")) & ~pl.col("rule").is_in(users_rules)
    return table.with_columns(
        category=pl.when(wrong).then("owned_as").otherwise("category"),
        rule=pl.when(wrong).then(_PREFIX + pl.col("owned_as")).otherwise("rule"),
    )


def _owned_as(category: str) -> CategoryRule:
    why = "The recorder found it in the live model, optimizer or engine. It has no stack, or another rule was wrong."
    return CategoryRule(
        _PREFIX + category, category, why, lambda _: pl.col("owned_as").eq_missing(category) & ~HAS_STACK
    )


RULES = tuple(map(_owned_as, (*cat.MODEL_STATE, cat.PARAMETER_GATHERED, cat.COMM_BUFFER)))
