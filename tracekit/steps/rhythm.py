"""Forward and backward passes from lifetimes alone, for a history with no stacks.

A forward pass piles up saved tensors and backward takes them down, newest first, so the number of
such blocks rises and falls once per micro-step.
"""

from __future__ import annotations

from bisect import bisect_left

import polars as pl

from tracekit import capture as c
from tracekit.allocator import CUBLAS_WORKSPACES
from tracekit.lifetimes import BEFORE, NEVER, Lifetimes
from tracekit.steps.passes import Pass

# A saved tensor outlives this many later allocations; an operator's scratch does not.
_MIN_OUTLIVED = 2
# More frees in a row than any backward node makes: zero_grad(), or a list dropped whole.
_MASS_FREE = 12
_MIN_PILE = 4
_SCALAR_BYTES = 8
_SMALL_BYTES = 512

_BORN, _FREED, _SIZE = pl.col("born"), pl.col("freed"), pl.col("size")


def passes_from_rhythm(lifetimes: Lifetimes, step_entries: list[int], step_exits: list[int]) -> list[Pass]:
    """Optimizer steps, where the capture marks them, are walls that no pass crosses."""
    events = lifetimes.events.filter(pl.col("action").is_in([c.ALLOC, c.FREE, c.OOM]))
    failed = events.filter(pl.col("action") != c.FREE).tail(1).filter(pl.col("action") == c.OOM)["position"]
    end = failed[0] if len(failed) else NEVER
    blocks = lifetimes.allocations.filter(_BORN != BEFORE).with_columns(
        freed=pl.when(end > _FREED).then(_FREED).otherwise(NEVER)
    )
    saved = _piled_blocks(blocks, events.filter(pl.col("position") < end))
    walls = pl.lit(pl.Series(step_entries, dtype=pl.Int64))
    saved = saved.filter(walls.search_sorted(_BORN) == walls.search_sorted(_FREED))
    passes: list[Pass] = []
    for top in _tops(saved):
        earlier_steps = step_exits[: bisect_left(step_exits, top)]
        floor = max([passes[-1].end if passes else 0, *(position + 1 for position in earlier_steps[-1:])])
        pile = saved.filter(_BORN.is_between(floor, top), top < _FREED)
        ceiling = min([NEVER, *(entry + 1 for entry in step_entries[bisect_left(step_entries, top) :][:1])])
        found = _forward_and_backward(pile, blocks, floor, top)
        passes += [one._replace(end=min(one.end, ceiling)) for one in found if one.start < ceiling]
    if len(failed):
        passes += _interrupted_forward(blocks, passes, step_entries, step_exits, end)
    return passes


def _piled_blocks(blocks: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    is_free = pl.col("action") == c.FREE
    frees = events.select(
        is_free, freed="position", requests=(~is_free).cum_sum(), burst=pl.len().over(is_free.rle_id())
    ).filter("action")
    return (
        blocks.with_row_index()
        .join(frees, on="freed", maintain_order="left")
        .filter(
            pl.col("requests") - pl.col("index") > _MIN_OUTLIVED,
            pl.col("burst") < _MASS_FREE,
            _SIZE > _SMALL_BYTES,
        )
    )


def _tops(saved: pl.DataFrame) -> list[int]:
    """The instants of the maxima after which the pile falls most of the way back."""
    changes = pl.concat(
        [saved.select(position="born", change=pl.lit(1)), saved.select(position="freed", change=pl.lit(-1))]
    ).sort("position")
    counts = changes["change"].cum_sum().to_list()
    height = max(_MIN_PILE, max(counts, default=0) // 3)
    tops, low, top = [], 0, None
    for index, count in enumerate(counts):
        if top is None:
            low = min(low, count)
            top = index if count - low >= height else None
        elif count > counts[top]:
            top = index
        elif counts[top] - count >= max(height, 0.75 * (counts[top] - low)):
            tops.append(changes["position"][top])
            low, top = count, None
    return tops


def _forward_and_backward(pile: pl.DataFrame, blocks: pl.DataFrame, floor: int, top: int) -> list[Pass]:
    # Weights that set-up moves also pile up and go, but oldest first.
    if pile.height < _MIN_PILE or pile.select(pl.corr("born", "freed", method="spearman")).item() > 0:
        return []
    frees = pile["freed"].sort()
    start, halfway, late = pile["born"][0], frees[len(frees) // 2], frees[len(frees) * 9 // 10]
    # The loss and the seed of backward are scalars, made at the turn and kept until backward is over.
    scalars = blocks.filter(
        _SIZE <= _SCALAR_BYTES, _BORN.is_between(start, halfway), _FREED.is_between(late, NEVER, "left")
    )
    if scalars.is_empty():
        return []
    after_top = scalars.filter(top < _BORN)["born"]
    loss = after_top[0] if len(after_top) else scalars["born"][-1]
    turn = min([halfway, *blocks.filter(loss < _BORN, _SIZE > _SMALL_BYTES)["born"].head(1)])
    # Scratch made before the first saved tensor belongs to the pass as well.
    earlier = blocks.filter(_BORN.is_between(floor, start), min(turn, start + 20) > _FREED, start < _FREED)
    end = max(late + 1, int(scalars.filter(turn > _BORN)["freed"].tail(1).sum()))
    return [
        Pass(False, min([start, *earlier["born"].head(1)]), turn, turn - 1),
        Pass(True, turn, end, end - 1),
    ]


def _interrupted_forward(
    blocks: pl.DataFrame, passes: list[Pass], entries: list[int], exits: list[int], failure: int
) -> list[Pass]:
    """The pass that ran out of memory never comes down, and is known by its scratch instead."""
    if entries and entries[-1] <= failure <= exits[-1] + 1 and entries[-1] >= (passes[-1].end - 1 if passes else 0):
        return []
    floor = max([passes[-1].end if passes else 0, *(position + 1 for position in exits[-1:])])
    recent = blocks.filter(floor <= _BORN, _SIZE > _SMALL_BYTES)
    # An operator's scratch dies young. Weights and optimizer state are made in runs with none.
    young = recent.filter(_FREED - _BORN < 30, failure > _FREED)["born"]
    if len(young) < _MIN_PILE:
        return []
    if passes:
        return [Pass(False, floor, failure + 1, failure)]
    # Sharding makes scratch too. Set-up's large buffers all come before the first product's workspace.
    kept = recent.filter(_FREED == NEVER)
    before = kept.filter((_SIZE.is_in(CUBLAS_WORKSPACES) & (_SIZE.shift() != _SIZE)).cum_sum() == 0)
    large = before.filter(_SIZE.max() / 4 < _SIZE)["born"] if before.height < kept.height else young[:0]
    return [Pass(False, large[-1] + 1 if len(large) else young[0], failure + 1, failure)]
