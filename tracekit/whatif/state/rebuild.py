"""The framework's own blocks, made anew for other settings. Those that a change leaves alone stay as recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import inf

import polars as pl

from tracekit.frameworks.deepspeed import sizing
from tracekit.scenario import Scenario
from tracekit.vocabulary import categories
from tracekit.whatif.blocks import (
    BRIEFLY,
    BUCKET,
    END,
    FIXED,
    GATHERED,
    GATHERING_STREAM,
    GRADIENT,
    MAIN_STREAM,
    PART,
    REDUCING_STREAM,
    REDUCTION,
    RESIDENT,
    SETUP,
    START,
    STEP,
    BlockHistory,
    BlockRow,
    MicroStep,
    new_blocks,
)
from tracekit.whatif.state import fsdp, gathering, reducing, resident
from tracekit.whatif.state.optimizer import OptimizerMemory

# The recorded blocks stand for the weights if they hold this share of them. It is chosen to allow for a few unnamed.
_RECORDED_WEIGHTS_SHARE = 0.9
# A partition made within this many events after a reduction ends belongs to that reduction. The figure is chosen.
_PARTITION_DELAY = 2
# Counted from the flattening, the weights as they were built are freed, and then the rest of the state is made.
_BUILT_WEIGHTS_FREED, _STATE_MADE = 0.1, 0.2


def with_state(
    history: BlockHistory, now: Scenario, after: Scenario, optimizer: OptimizerMemory, everything: bool
) -> BlockHistory:
    """Makes anew those parts of the model's state that the changed settings touch, or with `everything` all of them."""

    def differs(*names: str) -> bool:
        return everything or any(
            getattr(now, name) != getattr(after, name) for name in ("framework", "zero_stage", *names)
        )

    if after.fsdp:
        return fsdp.with_fsdp(history, now, after, optimizer)
    if not after.state_model.can_be_rebuilt:
        return history
    single_rank_differs = (now.world_size == 1) != (after.world_size == 1)
    placement_differs = differs("world_size", "offload_optimizer", "offload_param", "optimizer")
    buckets_differ = differs("reduce_bucket_size", "overlap_comm") or single_rank_differs
    passes = [micro_step for micro_step in history.passes if micro_step.end is not None]

    # ZeRO-3 gathers differently in a job's first pass. A lone pass must stand for the later ones, so it is not first.
    first = passes[0] if len(passes) > 1 else None

    def in_each_pass(make: Callable[[MicroStep], Iterable[BlockRow]]) -> Iterator[BlockRow]:
        for micro_step in passes:
            yield from make(micro_step)

    # Each part has whether it changes, and a generator of its blocks that runs only if it does.
    makers = {
        RESIDENT: (placement_differs, resident.lasting_state(history, after, optimizer, everything)),
        SETUP: (placement_differs, resident.setup_scratch(history, after)),
        STEP: (
            placement_differs or differs(*reducing.STEP_SETTINGS),
            in_each_pass(lambda micro_step: reducing.partition_and_scratch(micro_step, passes, after, optimizer)),
        ),
        GRADIENT: (differs(), in_each_pass(lambda micro_step: reducing.gradients(micro_step, passes, after))),
        BUCKET: (buckets_differ, reducing.buckets(history, passes, after)),
        REDUCTION: (buckets_differ, in_each_pass(lambda micro_step: reducing.bucket_copies(micro_step, after))),
        GATHERED: (
            differs("stage3_max_reuse_distance")
            or single_rank_differs
            or (after.world_size == 1 and placement_differs),
            in_each_pass(lambda micro_step: gathering.gathered(micro_step, after, first=micro_step is first)),
        ),
    }
    remade = {part: new_blocks(part, list(rows)) for part, (changed, rows) in makers.items() if changed}
    if not remade:
        return history
    if STEP in remade:
        history = _with_gradients_through_the_step(history)
    if placement_differs:
        # The flushes that ZeRO-1/2 made in set-up are not ZeRO-3's.
        is_other_setup = after.zero_stage == 3 and now.zero_stage in (1, 2)
        kept = [flush for flush in history.flushes if not (is_other_setup and flush < history.passes[0].start)]
        history = replace(history, flushes=(*kept, *resident.flushes(history, after)))
    elif buckets_differ and after.zero_stage == 2:
        history = _partition_after_reduction(history, remade[REDUCTION])
    return _assign_streams(_swap_in(history, remade, now, after), after)


def _with_gradients_through_the_step(history: BlockHistory) -> BlockHistory:
    """Keeps each gradient that is freed in an optimizer step until that step ends, so that it meets the new scratch."""
    end = END
    for micro_step in history.passes:
        if micro_step.end is not None and micro_step.step_end is not None:
            is_freed_there = (PART == GRADIENT) & END.is_between(micro_step.end, micro_step.step_end, "left")
            end = pl.when(is_freed_there).then(micro_step.within_step(1)).otherwise(end)
    return replace(history, blocks=history.blocks.with_columns(end=end))


def _swap_in(history: BlockHistory, remade: dict[str, pl.DataFrame], now: Scenario, after: Scenario) -> BlockHistory:
    """Puts the remade parts in place of the recorded ones."""
    # Weights that stay as they are keep their recorded blocks, and with them the peak of set-up.
    weights = (PART == RESIDENT) & (pl.col("category") == categories.PARAMETER)
    before, later = (sizing.on_gpu(job)[categories.PARAMETER] for job in (now, after))
    if before == later and history.blocks.filter(weights)["size"].sum() > _RECORDED_WEIGHTS_SHARE * before:
        remade = {part: rows.filter(~weights) for part, rows in remade.items()}
        return history.replacing(PART.is_in(list(remade)) & ~weights, remade.values())
    return history.replacing(PART.is_in(list(remade)), remade.values())


def _partition_after_reduction(history: BlockHistory, reductions: pl.DataFrame) -> BlockHistory:
    """Delays ZeRO-2's recorded partition until the next of the new reductions is done.

    It makes its partition when it has reduced a gradient of its own, so a larger bucket puts that off.
    """
    done = reductions["end"].sort()
    if done.is_empty():
        return history
    following = pl.lit(done).search_sorted(START - _PARTITION_DELAY).clip(upper_bound=len(done) - 1)
    next_done = pl.lit(done).gather(following)
    waits = (PART == STEP) & history.in_backward() & next_done.is_between(START, END, "none")
    return replace(history, blocks=history.blocks.with_columns(start=pl.when(waits).then(next_done).otherwise(START)))


def _assign_streams(history: BlockHistory, job: Scenario) -> BlockHistory:
    """Puts ZeRO's blocks on their streams. With overlap_comm it reduces on one side stream and gathers on another."""
    if not job.zero_stage or not history.passes:
        return history
    reduces = (PART == REDUCTION) | ((PART == STEP) & history.in_backward())
    gathers = (PART == GATHERED) & (history.passes[0].start <= START)
    stream = (
        pl.when(reduces)
        .then(REDUCING_STREAM if job.overlap_comm else MAIN_STREAM)
        .when(gathers)
        .then(GATHERING_STREAM if job.overlap_comm else MAIN_STREAM)
        .otherwise("stream")
    )
    return replace(history, blocks=history.blocks.with_columns(stream=stream.cast(pl.UInt64)))


def with_accumulation(history: BlockHistory, now: Scenario, after: Scenario) -> BlockHistory:
    """Turns gradient accumulation on or off, where the history does not already show what is wanted.

    From the second micro-step on, the gradients so far are held through forward and backward too.
    """
    passes = [micro_step for micro_step in history.passes if micro_step.end is not None]
    accumulates = any(micro_step.step_end is None for micro_step in passes[:-1])
    wanted = after.gradient_accumulation_steps > 1
    if accumulates == wanted or not passes or (not wanted and now.gradient_accumulation_steps == 1):
        return history
    return _hold_gradients_through(history, passes[-1], after) if wanted else _free_gradients_each_pass(history)


def _free_gradients_each_pass(history: BlockHistory) -> BlockHistory:
    """Ends every gradient just before the next pass starts, at the latest."""
    held = PART.is_in([GRADIENT, STEP]) & (pl.col("category") == categories.GRADIENT)
    starts = pl.lit(pl.Series([*(micro_step.start for micro_step in history.passes), inf], dtype=pl.Float64))
    next_pass = starts.gather(starts.search_sorted(START, "right"))
    end = pl.when(held).then(pl.min_horizontal(END, next_pass - BRIEFLY))
    return replace(history, blocks=history.blocks.with_columns(end=pl.coalesce(end, END)))


def _hold_gradients_through(history: BlockHistory, last: MicroStep, after: Scenario) -> BlockHistory:
    """Makes the last pass hold the gradients of earlier micro-steps from its start."""
    if after.fsdp and after.accumulates_unsharded:
        whole = last.gradients or [(last.end or 0, after.parameters * after.weight_bytes)]
        held = new_blocks(GRADIENT, [(last.start, made, size, categories.GRADIENT) for made, size in whole])
        return history.replacing(pl.lit(False), [held])
    sharded_alike = replace(after, zero_stage=after.sharding_stage)
    # ZeRO-3's partition is there in any case.
    size = sizing.on_gpu(sharded_alike)[categories.GRADIENT] if after.zero_stage < 3 else 0
    blocks, until = history.blocks, last.end or 0
    if after.sharding_stage < 2:
        # Each new gradient is added into the one that is held, and freed at once.
        added_in = (PART == GRADIENT) & (last.start <= START)
        blocks = blocks.with_columns(end=pl.when(added_in).then(START + BRIEFLY).otherwise(END))
        if not after.zero_stage:
            until = last.within_step(1)
    held = new_blocks(STEP, [(last.start, until, size, categories.GRADIENT)])
    return replace(history, blocks=pl.concat([blocks, held]))


def with_flattening(history: BlockHistory, after: Scenario) -> BlockHistory:
    """Adds the moment in set-up at which ZeRO-1/2 joins the weights into one buffer, and so holds them twice."""
    weights = history.blocks.filter(PART == RESIDENT, category=categories.PARAMETER)
    instant = max([resident.end_of_setup(history), *weights["start"]])
    freed, state_made = instant + _BUILT_WEIGHTS_FREED, instant + _STATE_MADE
    follows = (PART != FIXED) & (instant >= START) & (state_made < END) & (pl.col("category") != categories.PARAMETER)
    blocks = history.blocks.with_columns(start=pl.when(follows).then(state_made).otherwise(START))
    # The weights as they were built leave segments of their own sizes, which larger blocks cannot use.
    pieces = resident.weight_sizes(history)
    scale = after.parameters * after.weight_bytes / sum(pieces)
    copy = new_blocks(FIXED, [(instant, freed, size * scale, categories.PARAMETER) for size in pieces])
    return replace(history, blocks=pl.concat([blocks, copy]))
