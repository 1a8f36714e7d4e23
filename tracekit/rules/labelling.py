"""Tries the rules in order, and gives each allocation the label of the first one that applies."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import polars as pl

from tracekit.evidence.stacks import Stacks, call_test, frame_test
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import SIZE, UNLABELLED
from tracekit.frameworks.rule import CategoryRule
from tracekit.rules import (
    autograd,
    before_capture,
    fallback,
    model,
    optimizer,
    outside_training,
    owned,
    simulated,
    streams,
    workspaces,
)
from tracekit.units import MIB
from tracekit.vocabulary import categories
from tracekit.vocabulary.frames import Frame, Kind

_LABEL_COLUMNS = ("category", "rule", "role", "scaling", "basis")
_NAMED_KINDS = (Kind.OPERATOR, Kind.ANNOTATION, Kind.NATIVE)
# torch's allocator rounds requests up to 512 bytes, and does not split a large block to save 1 MiB or less.
_SMALL_BLOCK_SLACK = 511
_LARGE_BLOCK_SLACK = MIB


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
        *simulated.RULES,
    ]


def label(
    features: pl.DataFrame, stacks: Stacks, exact_sizes: bool, users_rules: Sequence[CategoryRule] = ()
) -> pl.DataFrame:
    """Returns `features` with the columns of a label.

    A user's rule overrides the built-in ones. If its category is the user's own, it waits for `with_own_categories`.
    """
    table = owned.corrected(_apply(built_in_rules(), features, stacks, exact_sizes))
    users_rules = [rule for rule in users_rules if rule.category in categories.MEANINGS]
    if not users_rules:
        return table
    users_labels = _apply(users_rules, features, stacks, exact_sizes)
    disputed = users_labels.filter(users_labels["category"] != table["category"])
    if disputed.height:
        # Built-in rules read one another's labels, so they run again with the user's corrections in place.
        corrections = [_only_for(rule, disputed.filter(rule=rule.name)["row"]) for rule in users_rules]
        table = owned.corrected(_apply((*corrections, *built_in_rules()), features, stacks, exact_sizes))
    return _with_users_labels(table, users_labels)


def with_own_categories(
    table: pl.DataFrame, stacks: Stacks, exact_sizes: bool, users_rules: Sequence[CategoryRule]
) -> pl.DataFrame:
    """Applies the user's own categories. They come last, since causes and predictions need the built-in ones."""
    if all(rule.category in categories.MEANINGS for rule in users_rules):
        return table
    return _with_users_labels(table, _apply(users_rules, table, stacks, exact_sizes))


def _only_for(rule: CategoryRule, rows: pl.Series) -> CategoryRule:
    """Returns the rule with its condition replaced by a fixed set of rows."""
    return replace(rule, applies=lambda _: pl.col("row").is_in(rows.implode()))


def _with_users_labels(table: pl.DataFrame, users_labels: pl.DataFrame) -> pl.DataFrame:
    """Lays the user's labels over the built-in ones. Where both give one category, only the rule's name changes."""
    is_changed = users_labels["category"] != table["category"]
    changed = (pl.when(is_changed).then(users_labels[name]).otherwise(name).alias(name) for name in _LABEL_COLUMNS)
    return table.with_columns(changed).with_columns(rule=pl.coalesce(users_labels["rule"], "rule"))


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
    if "stated_rule" in features:
        by_name = {rule.name: number for number, rule in enumerate(rules)}
        stated = features["stated_rule"].replace_strict(by_name, default=None, return_dtype=pl.UInt32)
        table = features.with_columns(values.gather(stated).alias(name) for name, values in consulted.items())
    for number, rule in enumerate(rules):
        if not table["category"].has_nulls():
            break
        matches = table.select(rule.applies(_TableEvidence(table, stacks, exact_sizes)) & UNLABELLED).to_series()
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


@dataclass(frozen=True, eq=False)
class _TableEvidence:
    """The `Evidence` that rules are given. `frameworks/rule.py` says what each method means."""

    table: pl.DataFrame
    stacks: Stacks
    exact_sizes: bool

    def uses(self, file: str) -> bool:
        return self.stacks.has(frame_test(Kind.PYTHON, file=file))

    def within(self, file: str, function: str = ".*") -> pl.Expr:
        return _one_of("stack", self.stacks.containing(frame_test(Kind.PYTHON, function, file)))

    def at(self, file: str, function: str = ".*") -> pl.Expr:
        return self.at_frame(frame_test(Kind.PYTHON, function, file))

    def at_frame(self, test: Callable[[Frame], bool]) -> pl.Expr:
        return _one_of("stack", self.stacks.ending_in(test))

    def in_call(self, calls: str) -> pl.Expr:
        return self.where(call_test(calls))

    def freed_within(self, file: str, function: str = ".*") -> pl.Expr:
        return _one_of("free_stack", self.stacks.containing(frame_test(Kind.PYTHON, function, file)))

    def under(self, name: str) -> pl.Expr:
        return self.where(_name_test(name))

    def freed_under(self, name: str) -> pl.Expr:
        return _one_of("free_stack", self.stacks.containing(_name_test(name)))

    def where(self, test: Callable[[Frame], bool]) -> pl.Expr:
        return _one_of("stack", self.stacks.containing(test))

    def sized_like(self, others: pl.Expr, *factors: float) -> pl.Expr:
        known = self.table.filter(others)["size"].unique()
        sizes = pl.concat([(known * factor).cast(pl.Int64) for factor in factors or (1,)])
        if self.exact_sizes or sizes.is_empty():
            return SIZE.is_in(sizes.implode())
        wanted = sorted(sizes)
        near = (
            size
            for size in self.table["size"].unique()
            if bisect_left(wanted, size - self.slack(size)) < bisect_right(wanted, size + self.slack(size))
        )
        return SIZE.is_in(list(near))

    def first(self, condition: pl.Expr, *per: str | pl.Expr) -> pl.Expr:
        rows = self.table.filter(condition).group_by(*per or [pl.lit(0)]).agg(pl.col("row").min())["row"]
        return pl.col("row").is_in(rows.implode())

    def slack(self, size: int) -> int:
        if self.exact_sizes:
            return 0
        return _LARGE_BLOCK_SLACK if size > MIB else _SMALL_BLOCK_SLACK


@lru_cache(maxsize=1024)
def _name_test(name: str) -> Callable[[Frame], bool]:
    names = re.compile(name, re.DOTALL)
    return lambda frame: frame.kind in _NAMED_KINDS and bool(names.fullmatch(frame.name))


def _one_of(column: str, stacks: list[int]) -> pl.Expr:
    return pl.col(column).is_in(stacks)
