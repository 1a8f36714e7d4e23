"""The framework's own blocks, made anew for other settings. Those that a change leaves alone stay as recorded."""

from __future__ import annotations

from dataclasses import replace
from math import inf

import polars as pl

from tracekit import categories as cat
from tracekit import sizing
from tracekit.settings import DEEPSPEED, FSDP
from tracekit.whatif import blocks as b
from tracekit.whatif import gathering, reducing, resident
from tracekit.whatif.blocks import END, PART, SIZE, START, BlockHistory
from tracekit.whatif.resident import Optimizer
from tracekit.whatif.setup import Setup

# The allocator keeps each stream's blocks apart. Real streams are 0 or addresses.
_MAIN, _REDUCING, _GATHERING = range(3)


def with_state(history: BlockHistory, now: Setup, after: Setup, optimizer: Optimizer, everything: bool) -> BlockHistory:
    def differs(*names: str) -> bool:
        return everything or any(
            getattr(now, name) != getattr(after, name) for name in ("framework", "zero_stage", *names)
        )

    if after.framework == FSDP:
        return _resharded(history, now.world_size / after.world_size)
    alone = (now.world_size == 1) != (after.world_size == 1)
    plan = differs("world_size", "offload_optimizer", "offload_param")
    passes = [one for one in history.passes if one.end is not None]
    buckets = differs("reduce_bucket_size", "overlap_comm") or alone
    makers = {
        b.RESIDENT: (plan, resident.state(history, after, optimizer, everything)),
        b.SETUP: (plan, resident.setup_scratch(history, after)),
        b.STEP: (plan, (row for one in passes for row in reducing.step(one, passes, after, optimizer))),
        b.GRADIENT: (differs(), (row for one in passes for row in reducing.gradients(one, passes, after))),
        b.BUCKET: (buckets, reducing.buckets(history, passes, after)),
        b.REDUCTION: (buckets, (row for one in passes for row in reducing.copies(one, after))),
        b.GATHERED: (
            differs("stage3_max_reuse_distance") or alone or (after.world_size == 1 and plan),
            (row for one in passes for row in gathering.gathered(one, after, first=one is passes[0])),
        ),
    }
    remade = {part: b.made(part, list(rows)) for part, (changed, rows) in makers.items() if changed}
    if not remade:
        return history
    if plan:
        history = replace(history, flushes=(*history.flushes, *resident.flushes(history, after)))
    elif buckets and after.zero_stage == 2:
        history = _partition_after_reduction(history, remade[b.REDUCTION])
    return _on_streams(_replaced(history, remade, now, after), after)


def _replaced(history: BlockHistory, remade: dict[str, pl.DataFrame], now: Setup, after: Setup) -> BlockHistory:
    # Weights that stay as they are keep their recorded blocks, and with them the peak of set-up.
    weights = (PART == b.RESIDENT) & (pl.col("category") == cat.PARAMETER)
    before, later = (sizing.on_gpu(setup.plan)[cat.PARAMETER] for setup in (now, after))
    if before == later and history.blocks.filter(weights)["size"].sum() > 0.9 * before:
        remade = {part: rows.filter(~weights) for part, rows in remade.items()}
        return history.changed(PART.is_in(list(remade)) & ~weights, remade.values())
    return history.changed(PART.is_in(list(remade)), remade.values())


def _partition_after_reduction(history: BlockHistory, reductions: pl.DataFrame) -> BlockHistory:
    """ZeRO-2 makes its partition when it has reduced a gradient of its own, so a larger bucket puts that off."""
    done = reductions["end"].sort()
    if done.is_empty():
        return history
    next_done = pl.lit(done).gather(pl.lit(done).search_sorted(START - 2).clip(upper_bound=len(done) - 1))
    waits = (PART == b.STEP) & history.in_backward() & next_done.is_between(START, END, "none")
    return replace(history, blocks=history.blocks.with_columns(start=pl.when(waits).then(next_done).otherwise(START)))


def _on_streams(history: BlockHistory, setup: Setup) -> BlockHistory:
    """With overlap_comm, ZeRO reduces on one side stream and gathers on another."""
    if setup.framework != DEEPSPEED or not setup.zero_stage or not history.passes:
        return history
    reduces = (PART == b.REDUCTION) | ((PART == b.STEP) & history.in_backward())
    gathers = (PART == b.GATHERED) & (history.passes[0].start <= START)
    stream = (
        pl.when(reduces)
        .then(_REDUCING if setup.overlap_comm else _MAIN)
        .when(gathers)
        .then(_GATHERING if setup.overlap_comm else _MAIN)
        .otherwise("stream")
    )
    return replace(history, blocks=history.blocks.with_columns(stream=stream.cast(pl.UInt64)))


def with_accumulation(history: BlockHistory, now: Setup, after: Setup) -> BlockHistory:
    """From the second micro-step on, the gradients so far are held through forward and backward too."""
    passes = [one for one in history.passes if one.end is not None]
    accumulates = any(one.step_end is None for one in passes[:-1])
    wanted = after.gradient_accumulation_steps > 1
    if accumulates == wanted or not passes or (not wanted and now.gradient_accumulation_steps == 1):
        return history
    held = PART.is_in([b.GRADIENT, b.STEP]) & (pl.col("category") == cat.GRADIENT)
    if not wanted:
        starts = pl.lit(pl.Series([*(one.start for one in history.passes), inf], dtype=pl.Float64))
        end = pl.when(held).then(pl.min_horizontal(END, starts.gather(starts.search_sorted(START, "right")) - 0.5))
        return replace(history, blocks=history.blocks.with_columns(end=pl.coalesce(end, END)))
    plan = replace(after.plan, stage=2) if after.framework == FSDP else after.plan
    # ZeRO-3's partition is there in any case.
    size = sizing.on_gpu(plan)[cat.GRADIENT] * (after.zero_stage < 3)
    last, added_in = passes[-1], after.zero_stage < 2 and after.framework != FSDP
    until = last.within_step(1) if added_in and not after.zero_stage else last.end or 0
    brief = (PART == b.GRADIENT) & (last.start <= START) & added_in
    blocks = history.blocks.with_columns(end=pl.when(brief).then(START + 0.5).otherwise(END))
    return replace(history, blocks=pl.concat([blocks, b.made(b.STEP, [(last.start, until, size, cat.GRADIENT)])]))


def with_flattening(history: BlockHistory, after: Setup) -> BlockHistory:
    """ZeRO-1/2 joins the weights into one buffer in set-up, and for that moment holds them twice."""
    weights = history.blocks.filter(PART == b.RESIDENT, category=cat.PARAMETER)
    at = max([resident.settled(history), *weights["start"]])
    follows = (PART != b.FIXED) & (at >= START) & (at + 0.2 < END) & (pl.col("category") != cat.PARAMETER)
    blocks = history.blocks.with_columns(start=pl.when(follows).then(at + 0.2).otherwise(START))
    # The weights as they were built leave segments of their own sizes, which larger blocks cannot use.
    pieces = [size for _, size in reversed(max((one.gradients for one in history.passes), key=len))] or [1]
    scale = after.parameters * after.weight_bytes / sum(pieces)
    copy = b.made(b.FIXED, [(at, at + 0.1, size * scale, cat.PARAMETER) for size in pieces])
    return replace(history, blocks=pl.concat([blocks, copy]))


def _resharded(history: BlockHistory, factor: float) -> BlockHistory:
    shard = (PART == b.RESIDENT) | (PART == b.STEP)
    size = pl.when(shard).then((SIZE * factor).round().cast(pl.Int64)).otherwise(SIZE)
    return replace(history, blocks=history.blocks.with_columns(size=size))
