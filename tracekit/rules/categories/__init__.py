"""Ordered rules that give each allocation a category. The first rule that applies wins."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import (
    autograd,
    ddp,
    deepspeed_patterns,
    deepspeed_resident,
    deepspeed_sites,
    fallback,
    fsdp,
    model,
    older_blocks,
    optimizer,
    owned,
    streams,
    workspaces,
)
from tracekit.rules.categories.rule import UNLABELLED, CategoryRule, Evidence
from tracekit.stacks import Stacks

BUILT_IN = (
    *owned.RULES,
    *workspaces.RULES,
    *optimizer.RULES,
    *deepspeed_sites.RULES,
    *deepspeed_resident.RULES,
    *fsdp.RULES,
    *ddp.RULES,
    *model.RULES,
    *streams.RULES,
    *deepspeed_patterns.RULES,
    *autograd.RULES,
    *older_blocks.RULES,
    *fallback.RULES,
)


def label(
    features: pl.DataFrame, stacks: Stacks, rounded_sizes: bool, extra: Sequence[CategoryRule] = ()
) -> pl.DataFrame:
    """`features` with the columns `category` and `rule`. A rule with a category of the user's own is not applied."""
    extra = [rule for rule in extra if rule.category in cat.MEANINGS]
    return owned.corrected(_apply((*extra, *BUILT_IN), features, stacks, rounded_sizes), [rule.name for rule in extra])


def with_own_categories(
    table: pl.DataFrame, stacks: Stacks, rounded_sizes: bool, extra: Sequence[CategoryRule]
) -> pl.DataFrame:
    """Applied last, since causes and predictions must still know what kind of memory each block is."""
    if all(rule.category in cat.MEANINGS for rule in extra):
        return table
    own = _apply(extra, table, stacks, rounded_sizes)
    return table.with_columns(pl.coalesce(own[column], column).alias(column) for column in ("category", "rule"))


def _apply(rules: Sequence[CategoryRule], features: pl.DataFrame, stacks: Stacks, rounded_sizes: bool) -> pl.DataFrame:
    types = {
        "category": pl.Enum(list(dict.fromkeys(rule.category for rule in rules))),
        "rule": pl.Enum(list(dict.fromkeys(rule.name for rule in rules))),
    }
    table = features.with_columns(pl.lit(None, dtype).alias(column) for column, dtype in types.items())
    for rule in rules:
        if not table["category"].has_nulls():
            break
        matches = table.select(rule.applies(Evidence(table, stacks, rounded_sizes)) & UNLABELLED).to_series()
        if matches.any():
            table = table.with_columns(
                pl.when(matches).then(pl.lit(value, types[column])).otherwise(column).alias(column)
                for column, value in (("category", rule.category), ("rule", rule.name))
            )
    return table.cast(dict.fromkeys(types, pl.String))
