"""Blocks that the recorder saw the model, the optimizer or the engine hold. These labels are facts."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.lifetimes import live_at
from tracekit.rules.categories.rule import CategoryRule


def with_owners(table: pl.DataFrame, owners: pl.DataFrame, times: pl.Series) -> pl.DataFrame:
    """An address names the block that held it when the recorder looked, if that has the owner's size."""
    if owners.is_empty():
        return table.with_columns(owner=pl.lit(None, pl.String), owned_as=pl.lit(None, pl.String))
    looked = owners["time_ns"][0]
    instant = len(times) if looked is None or times.has_nulls() else int((times <= looked).sum()) - 1
    known = owners.select("address", "size", "owner", owned_as="category", alive=True)
    rows = table.with_columns(alive=live_at(instant) & ~pl.col("failed"))
    return rows.join(known, on=["address", "size", "alive"], how="left", maintain_order="left").drop("alive")


def _owned_as(category: str) -> CategoryRule:
    why = "The recorder found it in the live model, optimizer or engine."
    return CategoryRule(f"owned.{category}", category, why, lambda _: pl.col("owned_as").eq_missing(category))


RULES = tuple(map(_owned_as, (*cat.MODEL_STATE, cat.PARAMETER_GATHERED, cat.COMM_BUFFER)))
