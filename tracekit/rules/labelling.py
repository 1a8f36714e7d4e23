"""Tries the rules in order, and gives each allocation the label of the first one that applies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from tracekit.evidence.stacks import Stacks
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import UNLABELLED
from tracekit.frameworks.rule import CategoryRule
from tracekit.rules import (
    autograd,
    before_capture,
    fallback,
    model,
    optimizer,
    outside_training,
    owned,
    streams,
    workspaces,
)
from tracekit.rules.evidence import TableEvidence
from tracekit.vocabulary import categories


def built_in_rules() -> list[CategoryRule]:
    """Returns the rules in the order that they are tried, from the surest evidence to the weakest."""
    return [
        *owned.RULES,
        *workspaces.RULES,
        *optimizer.RULES,
        *outside_training.EARLY_RULES,
        *(rule for framework in registry.FRAMEWORKS for rule in framework.rules),
        *model.RULES,
        *outside_training.RULES,
        *streams.RULES,
        *(rule for framework in registry.FRAMEWORKS for rule in framework.late_rules),
        *autograd.RULES,
        *before_capture.RULES,
        *fallback.RULES,
    ]


_LABEL_COLUMNS = ("category", "rule", "role", "scaling", "basis")


def label(
    features: pl.DataFrame, stacks: Stacks, exact_sizes: bool, users_rules: Sequence[CategoryRule] = ()
) -> pl.DataFrame:
    """Returns `features` with the columns of a label. A rule with a category of the user's own is left for later."""
    table = owned.corrected(_apply(built_in_rules(), features, stacks, exact_sizes))
    users_rules = [rule for rule in users_rules if rule.category in categories.MEANINGS]
    if not users_rules:
        return table
    claims = _apply(users_rules, features, stacks, exact_sizes)
    disputed = claims.filter(claims["category"] != table["category"])
    if disputed.height:
        # Built-in rules read one another's labels, so they run again with the user's corrections in place.
        corrections = [_only_for(rule, disputed.filter(rule=rule.name)["row"]) for rule in users_rules]
        table = owned.corrected(_apply((*corrections, *built_in_rules()), features, stacks, exact_sizes))
    return _overlaid(table, claims)


def with_own_categories(
    table: pl.DataFrame, stacks: Stacks, exact_sizes: bool, users_rules: Sequence[CategoryRule]
) -> pl.DataFrame:
    """Applies the user's own categories. They come last, since causes and predictions need the built-in ones."""
    if all(rule.category in categories.MEANINGS for rule in users_rules):
        return table
    return _overlaid(table, _apply(users_rules, table, stacks, exact_sizes))


def _only_for(rule: CategoryRule, rows: pl.Series) -> CategoryRule:
    return replace(rule, applies=lambda _: pl.col("row").is_in(rows.implode()))


def _overlaid(table: pl.DataFrame, claims: pl.DataFrame) -> pl.DataFrame:
    """Lays the user's labels over the built-in ones. Where both give one category, only the rule's name changes."""
    is_changed = claims["category"] != table["category"]
    changed = (pl.when(is_changed).then(claims[name]).otherwise(name).alias(name) for name in _LABEL_COLUMNS)
    return table.with_columns(changed).with_columns(rule=pl.coalesce(claims["rule"], "rule"))


def _apply(rules: Sequence[CategoryRule], features: pl.DataFrame, stacks: Stacks, exact_sizes: bool) -> pl.DataFrame:
    """Labels what the rules match, and leaves the columns null elsewhere."""
    labels = [rule.label for rule in rules]
    category_type = pl.Enum(list(dict.fromkeys(given.category for given in labels)))
    # Rules consult the categories and the roles that earlier ones gave. The other columns can wait for the end.
    consulted = {
        "category": pl.Series([given.category for given in labels], dtype=category_type),
        "role": pl.Series([given.role.value for given in labels], dtype=pl.UInt8),
        "rule_number": pl.Series(range(len(labels)), dtype=pl.UInt32),
    }
    table = features.with_columns(pl.lit(None, values.dtype).alias(name) for name, values in consulted.items())
    for number, rule in enumerate(rules):
        if not table["category"].has_nulls():
            break
        matches = table.select(rule.applies(TableEvidence(table, stacks, exact_sizes)) & UNLABELLED).to_series()
        if matches.any():
            table = table.with_columns(
                pl.when(matches).then(pl.lit(values[number], values.dtype)).otherwise(name).alias(name)
                for name, values in consulted.items()
            )
    numbers = table["rule_number"]
    return table.drop("rule_number").with_columns(
        pl.col("category").cast(pl.String),
        rule=pl.Series([given.rule for given in labels]).gather(numbers),
        scaling=pl.Series([given.scaling.value for given in labels], dtype=pl.UInt8).gather(numbers),
        basis=pl.Series([given.basis.value for given in labels], dtype=pl.UInt8).gather(numbers),
    )
