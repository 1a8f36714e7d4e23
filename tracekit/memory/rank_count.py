"""The number of ranks that sizes imply. A quotient that is no whole number implies nothing."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.predicates import HAS_STACK, IN_SETUP, OUTLIVES_PHASE, RECORDED, SIZE, has_role, labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Role

# Padding, buffers and the rounding of blocks move a quotient by up to this share. It is chosen.
_SLACK = 0.02
# Padding may be much of a shard of fewer bytes.
_SMALLEST_SHARD = 1024
_BUILT = has_role(Role.BUILT_WEIGHT)


def whole_number(quotient: float) -> int | None:
    nearest = round(quotient)
    return nearest if nearest and abs(quotient - nearest) <= _SLACK * nearest else None


def count_shards(table: pl.DataFrame) -> int:
    """Returns the number of shards that set-up cut each weight into, or 0 if it was not seen to cut them."""
    weights = table.filter(RECORDED, HAS_STACK, labelled(categories.PARAMETER))
    if weights.select(has_role(Role.WEIGHT_SHARD).any()).item():
        return _weight_by_weight(weights)
    return _by_totals(weights.filter(IN_SETUP))


def _weight_by_weight(weights: pl.DataFrame) -> int:
    """ZeRO-3 frees each weight as soon as it has cut its shard, whatever its type and whether or not it is trained."""
    shards = weights.filter(has_role(Role.WEIGHT_SHARD), SIZE >= _SMALLEST_SHARD).select("size", at="born").sort("at")
    wholes = weights.filter(_BUILT).select(whole="size", at="freed").sort("at")
    pairs = shards.join_asof(wholes, on="at", strategy="forward").drop_nulls()
    counts = [whole_number(whole / size) for size, whole in pairs.select("size", "whole").iter_rows()]
    return next((count for count in set(counts) if count and 2 * counts.count(count) > shards.height), 0)


def _by_totals(weights: pl.DataFrame) -> int:
    """FSDP replaces the weights as they were built with its shards.

    A model that is built on the meta device, or on the host, is never whole on the GPU. So one piece proves nothing.
    """
    shards = weights.filter(~_BUILT, OUTLIVES_PHASE)
    if not bytes_of(shards):
        return 0
    replaced = weights.filter(_BUILT, ~OUTLIVES_PHASE, pl.col("freed") > weights.filter(~_BUILT)["born"].min())
    count = whole_number(bytes_of(replaced) / bytes_of(shards)) or 0
    return count if count > 1 else 0
