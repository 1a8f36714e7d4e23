"""What DeepSpeed's optimizers keep from set-up, by order and size.

Function names cannot do this: ZeRO-1/2 makes weights, masters and a staging buffer all in `__init__`.
Every optimizer wrapper makes the flat weights first and then the masters, 4 bytes an element over
some whole number of ranks, so this also serves functions that no rule knows.
"""

from __future__ import annotations

from collections.abc import Callable

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.deepspeed_sites import PARTITIONING, RUNTIME
from tracekit.rules.categories.rule import CategoryRule, Evidence
from tracekit.stacks import NO_STACK

# A model has more weights than this; an optimizer wrapper has fewer flat buffers.
_MAX_FLAT_BUFFERS = 12
# Bytes by which a shard is rounded up. Any more, and offload's staging buffer passes for one by chance.
_PADDING = 256


def is_bucket_sized(size: int, slack: int) -> bool:
    """People write bucket sizes such as 5e8. Tensor sizes are almost never that round."""
    return size >= 2_000_000 and (size % 1_000_000 == 0 if not slack else size % 10_000_000 < 512)


def _candidates(e: Evidence) -> pl.DataFrame:
    kept = r.IN_SETUP & r.OUTLIVES_PHASE & (r.SIZE > 512)
    by_stack = e.table.filter(kept & e.at(RUNTIME) & ~e.at(PARTITIONING) & ~e.within("torch/nn/modules/"))
    if e.table.select(r.HAS_STACK.any()).item():
        return by_stack.sort("born", maintain_order=True)
    kept &= r.NEVER_FREED
    large = e.table.filter(kept & (r.SIZE.filter(kept).max() / 100 < r.SIZE))
    # A wrapper frees the weights that it has flattened; a plain model frees nothing.
    freed = e.table.filter(r.IN_SETUP & ~r.OUTLIVES_PHASE).height
    if large.height <= min(_MAX_FLAT_BUFFERS, freed // 2):
        return large
    # Frozen weights stay as they are, and among so many only a bucket stands out.
    return large.filter(r.SIZE % 10_000_000 == 0, r.SIZE.is_unique())


def _roles(e: Evidence) -> dict[int, str]:
    """Categories by row."""
    blocks = _candidates(e)
    per_parameter = blocks.filter(e.at(RUNTIME + r"fp16/unfused_optimizer\.py"))
    if per_parameter.height:  # this one wrapper leaves the weights where they are
        return dict.fromkeys(per_parameter["row"], cat.MASTER_WEIGHT)
    site = pl.when(r.HAS_STACK).then(pl.col("stack").cast(pl.Int64)).otherwise(-1 - pl.col("row").cast(pl.Int64))
    sites = blocks.group_by(site.alias("site"), maintain_order=True).agg(
        "row", "size", pl.col("category").cast(pl.String).first(), pl.col("stack").first()
    )
    roles: dict[int, str] = {}
    flat, master, previous = 0, 0, None
    totals = sites["size"].list.sum().to_list()
    for _, rows, sizes, known, stack in sites.iter_rows():
        total, slack = sum(sizes), sum(map(e.slack, sizes))
        # Older releases have the optimizer take a step in set-up, which leaves two more blocks like the master.
        moment = stack == NO_STACK and total == master and totals.count(total) >= 3 and previous != cat.COMM_BUFFER
        role = known or (cat.OPTIMIZER_STATE if moment else _role(total, slack, flat, previous, stack == NO_STACK))
        flat = total if role == cat.PARAMETER else flat
        master = total if role == cat.MASTER_WEIGHT else master
        previous = role
        roles.update(dict.fromkeys(rows, role))
    return roles


def _role(size: int, slack: int, flat: int, previous: str | None, one_block: bool) -> str:
    if is_bucket_sized(size, slack):
        return cat.COMM_BUFFER
    if not flat:
        return cat.PARAMETER
    ranks = max(1, round(2 * flat / size))
    padding = min(ranks * _PADDING, 1e-3 * flat)
    if previous == cat.PARAMETER and abs(ranks * size - 2 * flat) <= ranks * slack + padding:
        return cat.MASTER_WEIGHT
    if min(abs(size - flat), abs(size - 2 * flat)) <= 2 * slack + 1e-4 * flat:
        return cat.GRADIENT
    # With no stacks, what follows a master is the next group's weights.
    return cat.PARAMETER if one_block and previous == cat.MASTER_WEIGHT and size < flat / 4 else cat.COMM_BUFFER


def _having(role: str) -> Callable[[Evidence], pl.Expr]:
    return lambda e: pl.col("row").is_in([row for row, found in _roles(e).items() if found == role])


RULES = (
    CategoryRule(
        "deepspeed.flat-weights",
        cat.PARAMETER,
        "The first buffer that an optimizer wrapper keeps from set-up.",
        _having(cat.PARAMETER),
    ),
    CategoryRule(
        "deepspeed.master-weights",
        cat.MASTER_WEIGHT,
        "Kept from set-up, made right after the flat weights, and their size in fp32 over a whole number of ranks.",
        _having(cat.MASTER_WEIGHT),
    ),
    CategoryRule(
        "deepspeed.resident-moments",
        cat.OPTIMIZER_STATE,
        "With no stacks: one of two blocks kept from set-up that follow the masters and match them in size.",
        _having(cat.OPTIMIZER_STATE),
    ),
    CategoryRule(
        "deepspeed.resident-gradients",
        cat.GRADIENT,
        "Kept from set-up, made after the masters, and once or twice the size of the flat weights.",
        _having(cat.GRADIENT),
    ),
    CategoryRule(
        "deepspeed.resident-buffer",
        cat.COMM_BUFFER,
        "Kept from set-up by an optimizer wrapper and unrelated in size to the weights: a bucket or offload staging.",
        _having(cat.COMM_BUFFER),
    ),
)
