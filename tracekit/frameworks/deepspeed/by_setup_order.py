"""DeepSpeed's category rules for the buffers that its optimizers keep from set-up, by their order and size.

Function names cannot do this: ZeRO-1/2 makes weights, masters and a staging buffer all in `__init__`.
Every optimizer wrapper makes the flat weights first and then the masters, 4 bytes an element over
some whole number of ranks, so this also serves functions that no rule knows.
"""

from __future__ import annotations

from collections.abc import Callable

import polars as pl

from tracekit.frameworks.deepspeed.signatures import PARTITIONING, RUNTIME_FILES
from tracekit.frameworks.predicates import HAS_STACK, IN_SETUP, LARGER_THAN_A_SCALAR, NEVER_FREED, OUTLIVES_PHASE, SIZE
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary import categories
from tracekit.vocabulary.frames import NO_STACK
from tracekit.vocabulary.labels import Role, Scaling
from tracekit.vocabulary.optimizers import ADAM_MOMENTS

# These thresholds are chosen. docs/measurements.md ("Categories") scores the rules as a whole.
# A model has more weight tensors than this, and an optimizer wrapper has fewer flat buffers.
_MAX_FLAT_BUFFERS = 12
# A shard is padded by at most so many bytes. With a higher limit, offload's staging buffer could pass for a shard.
_PADDING = 256
# Padding is also at most this share of the flat weights, however many ranks a small block would imply.
_MAX_PADDING_SHARE = 1e-3
# Resident gradients may differ from once or twice the flat weights by this share of those, for alignment.
_GRADIENT_TOLERANCE = 1e-4
# A bucket holds a million 16-bit elements or more, in a round number of bytes. Where the allocator has rounded the
# size up, or many blocks compete, it must be rounder still to rule out chance.
_SMALLEST_BUCKET = 2_000_000
_ROUND = 1_000_000
_VERY_ROUND = 10_000_000
# With no stacks, a block smaller than the largest divided by this is no flat buffer.
_MINOR_BLOCK_DIVISOR = 100
# A later group of weights, such as those without decay, is smaller than the one before divided by this.
_NEXT_GROUP_DIVISOR = 4

_BLOCK_ROUNDING = 512
_MASTER_AND_MOMENTS = 1 + ADAM_MOMENTS


def is_bucket_sized(size: int, slack: int) -> bool:
    """Tells whether a size is as round as a setting such as 5e8. Tensor sizes almost never are."""
    if size < _SMALLEST_BUCKET:
        return False
    if slack:
        return size % _VERY_ROUND < _BLOCK_ROUNDING
    return size % _ROUND == 0


def _candidates(evidence: Evidence) -> pl.DataFrame:
    """Returns the blocks that an optimizer wrapper may have kept from set-up, in the order that they were made."""
    kept = IN_SETUP & OUTLIVES_PHASE & LARGER_THAN_A_SCALAR
    by_stack = evidence.table.filter(
        kept & evidence.at(RUNTIME_FILES) & ~evidence.at(PARTITIONING) & ~evidence.within("torch/nn/modules/")
    )
    if evidence.table.select(HAS_STACK.any()).item():
        return by_stack.sort("born", maintain_order=True)
    kept &= NEVER_FREED
    large = evidence.table.filter(kept & (SIZE.filter(kept).max() / _MINOR_BLOCK_DIVISOR < SIZE))
    # A wrapper frees the weights that it has flattened; a plain model frees nothing.
    freed = evidence.table.filter(IN_SETUP & ~OUTLIVES_PHASE).height
    if large.height <= min(_MAX_FLAT_BUFFERS, freed // 2):
        return large
    # Frozen weights stay as they are, and among so many only a bucket stands out.
    return large.filter(SIZE % _VERY_ROUND == 0, SIZE.is_unique())


def _categories_by_row(evidence: Evidence) -> dict[int, str]:
    """Returns the category of each block kept from set-up, by its row."""
    blocks = _candidates(evidence)
    per_parameter = blocks.filter(evidence.at(RUNTIME_FILES + r"fp16/unfused_optimizer\.py"))
    if per_parameter.height:  # This wrapper alone does not flatten the weights.
        return dict.fromkeys(per_parameter["row"], categories.MASTER_WEIGHT)
    site = pl.when(HAS_STACK).then(pl.col("stack").cast(pl.Int64)).otherwise(-1 - pl.col("row").cast(pl.Int64))
    sites = blocks.group_by(site.alias("site"), maintain_order=True).agg(
        "row", "size", pl.col("category").cast(pl.String).first(), pl.col("stack").first()
    )
    by_row: dict[int, str] = {}
    flat, master, previous = 0, 0, None
    totals = sites["size"].list.sum().to_list()
    for _, rows, sizes, known, stack in sites.iter_rows():
        total, slack = sum(sizes), sum(map(evidence.slack, sizes))
        # Older releases have the optimizer take a step in set-up, which leaves two more blocks like the master.
        moment = (
            stack == NO_STACK
            and total == master
            and totals.count(total) >= _MASTER_AND_MOMENTS
            and previous != categories.COMM_BUFFER
        )
        category = known or (
            categories.OPTIMIZER_STATE if moment else _category_of(total, slack, flat, previous, stack == NO_STACK)
        )
        flat = total if category == categories.PARAMETER else flat
        master = total if category == categories.MASTER_WEIGHT else master
        previous = category
        by_row.update(dict.fromkeys(rows, category))
    return by_row


def _category_of(size: int, slack: int, flat: int, previous: str | None, has_no_stack: bool) -> str:
    """Returns a block's category, from its size, the bytes of the latest `flat` weights and the category before it."""
    if is_bucket_sized(size, slack):
        return categories.COMM_BUFFER
    if not flat:
        return categories.PARAMETER
    ranks = max(1, round(2 * flat / size))
    padding = min(ranks * _PADDING, _MAX_PADDING_SHARE * flat)
    if previous == categories.PARAMETER and abs(ranks * size - 2 * flat) <= ranks * slack + padding:
        return categories.MASTER_WEIGHT
    if min(abs(size - flat), abs(size - 2 * flat)) <= 2 * slack + _GRADIENT_TOLERANCE * flat:
        return categories.GRADIENT
    # With no stacks, what follows a master is the next group's weights.
    if has_no_stack and previous == categories.MASTER_WEIGHT and size < flat / _NEXT_GROUP_DIVISOR:
        return categories.PARAMETER
    return categories.COMM_BUFFER


def _classified_as(category: str) -> Callable[[Evidence], pl.Expr]:
    return lambda evidence: pl.col("row").is_in(
        [row for row, found in _categories_by_row(evidence).items() if found == category]
    )


RULES = (
    CategoryRule(
        "deepspeed.flat-weights",
        categories.PARAMETER,
        "The first buffer that an optimizer wrapper keeps from set-up.",
        _classified_as(categories.PARAMETER),
        role=Role.FLAT_WEIGHTS,
    ),
    CategoryRule(
        "deepspeed.master-weights",
        categories.MASTER_WEIGHT,
        "Kept from set-up, made right after the flat weights, and their size in fp32 over a whole number of ranks.",
        _classified_as(categories.MASTER_WEIGHT),
    ),
    CategoryRule(
        "deepspeed.resident-moments",
        categories.OPTIMIZER_STATE,
        "With no stacks: one of two blocks kept from set-up that follow the masters and match them in size.",
        _classified_as(categories.OPTIMIZER_STATE),
    ),
    CategoryRule(
        "deepspeed.resident-gradients",
        categories.GRADIENT,
        "Kept from set-up, made after the masters, and once or twice the size of the flat weights.",
        _classified_as(categories.GRADIENT),
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "deepspeed.resident-buffer",
        categories.COMM_BUFFER,
        "Kept from set-up by an optimizer wrapper and unrelated in size to the weights: a bucket or offload staging.",
        _classified_as(categories.COMM_BUFFER),
        role=Role.RESIDENT_BUFFER,
    ),
)
