"""Finds the forward and backward passes from lifetimes alone, for a history with no stacks.

A forward pass piles up saved tensors and backward frees them, newest first. So the number of such blocks, the pile,
rises and falls once per micro-step.
"""

from __future__ import annotations

from bisect import bisect_left

import polars as pl

from tracekit.allocator.sizes import CUBLAS_WORKSPACES, MIN_BLOCK
from tracekit.evidence.capture import ALLOC, FREE, OOM
from tracekit.lifetimes.replay import Lifetimes
from tracekit.lifetimes.steps.from_stacks import PassExtent
from tracekit.vocabulary.instants import BEFORE, NEVER

# These thresholds are chosen. `benchmarks.accuracy` scores them together, on the fixtures with their stacks removed.
# A saved tensor outlives this many later allocations; an operator's scratch does not.
_MIN_OUTLIVED = 2
# No backward node frees this many blocks in a row. zero_grad() does, or a list dropped whole.
_BULK_FREE = 12
# A pass piles up at least this many blocks, and at least the height of the highest pile divided by the next number.
_MIN_PILE = 4
_HIGHEST_PILE_DIVISOR = 3
# Backward takes down at least this share of what its forward pass piled up.
_FALL_SHARE = 0.75
# Backward is nearly over once this much of the pile is freed.
_NEARLY_ALL_PERCENT = 90
# Scratch from before the first saved tensor is freed within this many events of that tensor's birth.
_LEAD_IN_EVENTS = 20
# An operator's scratch lives for fewer events than this.
_SCRATCH_EVENTS = 30
# A buffer of set-up counts as large above the largest one's size divided by this.
_LARGE_BUFFER_DIVISOR = 4
# A scalar has at most 64 bits, and what fits the allocator's smallest block is too small to count as saved.
_SCALAR_BYTES = 8
_SMALL_BYTES = MIN_BLOCK

_BORN, _FREED, _SIZE = pl.col("born"), pl.col("freed"), pl.col("size")


def passes_from_lifetimes(lifetimes: Lifetimes, step_entries: list[int], step_exits: list[int]) -> list[PassExtent]:
    """Finds the passes by the rise and fall of saved tensors. No pass crosses an optimizer step that is marked."""
    events = lifetimes.events.filter(pl.col("action").is_in([ALLOC, FREE, OOM]))
    failed = events.filter(pl.col("action") != FREE).tail(1).filter(pl.col("action") == OOM)["position"]
    end = failed[0] if len(failed) else NEVER
    blocks = lifetimes.allocations.filter(_BORN != BEFORE).with_columns(
        freed=pl.when(end > _FREED).then(_FREED).otherwise(NEVER)
    )
    saved = _piled_blocks(blocks, events.filter(pl.col("position") < end))
    entries = pl.lit(pl.Series(step_entries, dtype=pl.Int64))
    saved = saved.filter(entries.search_sorted(_BORN) == entries.search_sorted(_FREED))
    passes: list[PassExtent] = []
    for top in _find_tops(saved):
        earlier_steps = step_exits[: bisect_left(step_exits, top)]
        floor = _earliest_start(passes, earlier_steps)
        pile = saved.filter(_BORN.is_between(floor, top), top < _FREED)
        next_step = bisect_left(step_entries, top)
        ceiling = step_entries[next_step] + 1 if next_step < len(step_entries) else NEVER
        found = _forward_and_backward(pile, blocks, floor, top)
        passes += [extent._replace(end=min(extent.end, ceiling)) for extent in found if extent.start < ceiling]
    if len(failed):
        passes += _interrupted_forward(blocks, passes, step_entries, step_exits, end)
    return passes


def _earliest_start(passes: list[PassExtent], step_exits: list[int]) -> int:
    """Returns the first position after both the last pass and the last optimizer step."""
    after_pass = passes[-1].end if passes else 0
    return max(after_pass, step_exits[-1] + 1) if step_exits else after_pass


def _piled_blocks(blocks: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Returns the blocks that may be saved tensors: not tiny, outliving later requests, and freed a few at a time."""
    is_free = pl.col("action") == FREE
    frees = events.select(
        is_free, freed="position", requests=(~is_free).cum_sum(), burst=pl.len().over(is_free.rle_id())
    ).filter("action")
    return (
        blocks.with_row_index()
        .join(frees, on="freed", maintain_order="left")
        .filter(
            pl.col("requests") - pl.col("index") > _MIN_OUTLIVED,
            pl.col("burst") < _BULK_FREE,
            _SIZE > _SMALL_BYTES,
        )
    )


def _find_tops(saved: pl.DataFrame) -> list[int]:
    """Returns the instants of the maxima after which the pile falls most of the way back."""
    changes = pl.concat(
        [saved.select(position="born", change=pl.lit(1)), saved.select(position="freed", change=pl.lit(-1))]
    ).sort("position")
    counts = changes["change"].cum_sum().to_list()
    height = max(_MIN_PILE, max(counts, default=0) // _HIGHEST_PILE_DIVISOR)
    tops, low, top = [], 0, None
    for index, count in enumerate(counts):
        if top is None:
            low = min(low, count)
            top = index if count - low >= height else None
        elif count > counts[top]:
            top = index
        elif counts[top] - count >= max(height, _FALL_SHARE * (counts[top] - low)):
            tops.append(changes["position"][top])
            low, top = count, None
    return tops


def _forward_and_backward(pile: pl.DataFrame, blocks: pl.DataFrame, floor: int, top: int) -> list[PassExtent]:
    """Returns the forward pass that built a pile and the backward pass that took it down, if passes made it."""
    # Weights that set-up moves also pile up and go, but oldest first.
    if pile.height < _MIN_PILE or pile.select(pl.corr("born", "freed", method="spearman")).item() > 0:
        return []
    frees = pile["freed"].sort()
    start, halfway, late = pile["born"][0], frees[len(frees) // 2], frees[len(frees) * _NEARLY_ALL_PERCENT // 100]
    # The loss and the seed of backward are scalars, made as forward turns into backward and kept until it is over.
    scalars = blocks.filter(
        _SIZE <= _SCALAR_BYTES, _BORN.is_between(start, halfway), _FREED.is_between(late, NEVER, "left")
    )
    if scalars.is_empty():
        return []
    after_top = scalars.filter(top < _BORN)["born"]
    loss = after_top[0] if len(after_top) else scalars["born"][-1]
    # Backward starts with the first sizeable block after the loss, and at the latest when half of the pile is gone.
    turn = min([halfway, *blocks.filter(loss < _BORN, _SIZE > _SMALL_BYTES)["born"].head(1)])
    # Scratch made before the first saved tensor belongs to the pass as well.
    earlier = blocks.filter(_BORN.is_between(floor, start), min(turn, start + _LEAD_IN_EVENTS) > _FREED, start < _FREED)
    end = max(late + 1, int(scalars.filter(turn > _BORN)["freed"].tail(1).sum()))
    return [
        PassExtent(False, min([start, *earlier["born"].head(1)]), turn, turn - 1),
        PassExtent(True, turn, end, end - 1),
    ]


def _interrupted_forward(
    blocks: pl.DataFrame, passes: list[PassExtent], entries: list[int], exits: list[int], failure: int
) -> list[PassExtent]:
    """Returns the forward pass that ran out of memory, if one did.

    Its pile is never freed, so it is known by its operators' short-lived scratch instead.
    """
    last_pass_event = passes[-1].end - 1 if passes else 0
    if entries and last_pass_event <= entries[-1] <= failure <= exits[-1] + 1:  # The optimizer's step failed.
        return []
    floor = _earliest_start(passes, exits)
    recent = blocks.filter(floor <= _BORN, _SIZE > _SMALL_BYTES)
    # An operator's scratch dies young. Weights and optimizer state are made in runs with none.
    young = recent.filter(_FREED - _BORN < _SCRATCH_EVENTS, failure > _FREED)["born"]
    if len(young) < _MIN_PILE:
        return []
    start = floor if passes else _end_of_setup(recent, first_scratch=young[0])
    return [PassExtent(False, start, failure + 1, failure)]


def _end_of_setup(blocks: pl.DataFrame, first_scratch: int) -> int:
    """Returns the position after set-up's last large buffer, or `first_scratch` if that cannot be told.

    Sharding makes scratch too. But set-up's large buffers all come before the first product's workspace.
    """
    kept = blocks.filter(_FREED == NEVER)
    is_workspace = _SIZE.is_in(CUBLAS_WORKSPACES) & (_SIZE.shift() != _SIZE)
    before = kept.filter(is_workspace.cum_sum() == 0)
    if before.height == kept.height:
        return first_scratch
    large = before.filter(_SIZE.max() / _LARGE_BUFFER_DIVISOR < _SIZE)["born"]
    return large[-1] + 1 if len(large) else first_scratch
