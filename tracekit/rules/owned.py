"""Rules for blocks that the recorder saw the model, the optimizer or the engine hold. These labels are facts."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.predicates import HAS_STACK, label_columns
from tracekit.frameworks.rule import CategoryRule
from tracekit.lifetimes.replay import instant_of, live_at
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Basis, Role


def with_owners(table: pl.DataFrame, owners: pl.DataFrame, times: pl.Series) -> pl.DataFrame:
    """Adds each block's `owner`, and the category that it is `owned_as`.

    An owner's address refers to the block that was there when the recorder looked, if the sizes agree.
    """
    if owners.is_empty():
        return table.with_columns(owner=pl.lit(None, pl.String), owned_as=pl.lit(None, pl.String))
    looked = owners["time_ns"][0]
    known = owners.select("address", "size", "owner", owned_as="category", alive=True)
    rows = table.with_columns(alive=live_at(instant_of(looked, times)) & ~pl.col("failed"))
    return rows.join(known, on=["address", "size", "alive"], how="left", maintain_order="left").drop("alive")


def corrected(table: pl.DataFrame) -> pl.DataFrame:
    """Gives the owner's category to the blocks that a rule got wrong. A right label stays, since it says more."""
    for category in table.filter(pl.col("owned_as") != pl.col("category"))["owned_as"].unique():
        is_wrong = (pl.col("owned_as") == category) & (pl.col("category") != category)
        columns = label_columns(_owned_as(category).label)
        table = table.with_columns(
            pl.when(is_wrong).then(value).otherwise(name).alias(name) for name, value in columns.items()
        )
    return table


def _owned_as(category: str) -> CategoryRule:
    return CategoryRule(
        f"owned.{category}",
        category,
        "The recorder found it in the live model, optimizer or engine. It has no stack, or another rule was wrong.",
        lambda _: pl.col("owned_as").eq_missing(category) & ~HAS_STACK,
        role=Role.RESIDENT_BUFFER if category == categories.COMM_BUFFER else Role.PLAIN,
        basis=Basis.OWNER,
    )


RULES = tuple(map(_owned_as, (*categories.MODEL_STATE, categories.PARAMETER_GATHERED, categories.COMM_BUFFER)))
