"""The framework's own blocks, made anew for other settings. Those that a change leaves alone stay as recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf

import polars as pl

from tracekit import categories as cat
from tracekit import sizing
from tracekit.settings import DDP, DEEPSPEED, FSDP
from tracekit.whatif import blocks as b
from tracekit.whatif.blocks import END, PART, SIZE, START, BlockHistory, Pass
from tracekit.whatif.setup import Setup

Row = tuple[float, float, float, str]
_FROZEN_PIECES = 64
# Events from a gradient's birth to its hook, by when its node has freed what it took in.
_HOOK_DELAY = 6.4


@dataclass(frozen=True)
class Optimizer:
    """In copies of the tensors that it steps."""

    moments: float = 2
    scratch: float = 0


def observed_optimizer(history: BlockHistory, now: Setup, fused: bool) -> Optimizer:
    """Adam, unless a finished step shows less state. torch's own makes one more copy while it steps."""
    default = Optimizer(scratch=0 if fused else 1)
    stepped = [one for one in history.passes if one.end is not None and one.step_end is not None]
    size = _stepped_bytes(now)
    if not stepped or not size or now.offload_optimizer:
        return default
    state = history.blocks.filter(PART == b.RESIDENT, category=cat.OPTIMIZER_STATE)["size"].sum()
    return replace(default, moments=round(state / size * 4) / 4)


def _stepped_bytes(setup: Setup) -> int:
    width = 4 if setup.framework == DEEPSPEED else setup.weight_bytes
    return setup.plan.share(width, from_stage=1)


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
    makers = {
        b.RESIDENT: (plan, _resident(history, after, optimizer, everything)),
        b.STEP: (plan, (row for one in passes for row in _step(one, passes, after, optimizer))),
        b.GRADIENT: (differs(), (row for one in passes for row in _gradients(one, passes, after))),
        b.BUCKET: (differs("reduce_bucket_size", "overlap_comm") or alone, _buckets(history, passes, after)),
        b.GATHERED: (
            differs("stage3_max_reuse_distance") or alone or (after.world_size == 1 and plan),
            (row for one in passes for row in _gathered(one, after)),
        ),
    }
    remade = {part: b.made(part, list(rows)) for part, (changed, rows) in makers.items() if changed}
    # Weights that stay as they are keep their recorded blocks, and with them the peak of set-up.
    weights = (PART == b.RESIDENT) & (pl.col("category") == cat.PARAMETER)
    before, later = (sizing.on_gpu(setup.plan)[cat.PARAMETER] for setup in (now, after))
    if before == later and history.blocks.filter(weights)["size"].sum() > 0.9 * before:
        remade = {part: rows.filter(~weights) for part, rows in remade.items()}
        return history.changed(PART.is_in(list(remade)) & ~weights, remade.values())
    return history.changed(PART.is_in(list(remade)), remade.values())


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
    until = _within_step(last, 1) if added_in and not after.zero_stage else last.end or 0
    brief = (PART == b.GRADIENT) & (last.start <= START) & added_in
    blocks = history.blocks.with_columns(end=pl.when(brief).then(START + 0.5).otherwise(END))
    return replace(history, blocks=pl.concat([blocks, b.made(b.STEP, [(last.start, until, size, cat.GRADIENT)])]))


def with_flattening(history: BlockHistory, after: Setup) -> BlockHistory:
    """ZeRO-1/2 joins the weights into one buffer in set-up, and for that moment holds them twice."""
    weights = history.blocks.filter(PART == b.RESIDENT, category=cat.PARAMETER)
    at = max([_settled(history), *weights["start"]])
    follows = (PART != b.FIXED) & (at >= START) & (at + 0.2 < END) & (pl.col("category") != cat.PARAMETER)
    blocks = history.blocks.with_columns(start=pl.when(follows).then(at + 0.2).otherwise(START))
    copy = b.made(b.FIXED, [(at, at + 0.1, after.parameters * after.weight_bytes, cat.PARAMETER)])
    return replace(history, blocks=pl.concat([blocks, copy]))


def _resharded(history: BlockHistory, factor: float) -> BlockHistory:
    shard = (PART == b.RESIDENT) | (PART == b.STEP)
    size = pl.when(shard).then((SIZE * factor).round().cast(pl.Int64)).otherwise(SIZE)
    return replace(history, blocks=history.blocks.with_columns(size=size))


def _settled(history: BlockHistory) -> float:
    """When set-up has let go of the last block that it does not keep."""
    first = history.passes[0].start
    passing = history.blocks.filter(first > END, SIZE > 1 << 16)["end"]
    return max(passing, default=-1.0) + 0.25


def _largest(passes: Iterable[Pass]) -> int:
    return max((size for one in passes for _, size in one.gradients), default=0)


def _resident(history: BlockHistory, setup: Setup, optimizer: Optimizer, steady: bool) -> Iterator[Row]:
    plan, start = setup.plan, _settled(history)
    state = sizing.on_gpu(plan)
    kept = history.blocks.filter(PART == b.RESIDENT)
    # Weights that nothing flattens or shards are there from when the model is built.
    built = min(kept["start"], default=start) if setup.framework != DEEPSPEED else start
    yield built, inf, state[cat.PARAMETER], cat.PARAMETER
    if setup.framework == DEEPSPEED:
        yield start, inf, state[cat.MASTER_WEIGHT], cat.MASTER_WEIGHT
    if setup.zero_stage == 3:
        yield start, inf, state[cat.GRADIENT], cat.GRADIENT
    elif setup.offload_optimizer:
        yield start, inf, _largest(history.passes), cat.COMM_BUFFER
    if not setup.offload_optimizer:
        # Made in the first step, so only a capture with a later one can leave them out of its first pass.
        stepped = [one for one in history.passes if one.step_end is not None]
        late = not steady and len(stepped) > 1 and min(kept["start"], default=0) >= 0
        since = _within_step(stepped[0], 0.7) if late else start
        for _ in range(2):
            yield since, inf, optimizer.moments / 2 * _stepped_bytes(setup), cat.OPTIMIZER_STATE


def _within_step(one: Pass, share: float) -> float:
    return (one.end or 0) + share * max((one.step_end or 0) - (one.end or 0), 0.5)


def _boundary(one: Pass, passes: list[Pass]) -> Pass:
    return next((later for later in passes if later.start >= one.start and later.step_end is not None), passes[-1])


def _opens_a_step(one: Pass, passes: list[Pass]) -> bool:
    index = passes.index(one)
    return index == 0 or passes[index - 1].step_end is not None


def _gradients(one: Pass, passes: list[Pass], setup: Setup) -> Iterator[Row]:
    """From stage 2 each is reduced at once. Before that the first micro-step's stay, and later ones are added in."""
    boundary = _boundary(one, passes)
    stays = setup.zero_stage < 2 and _opens_a_step(one, passes)
    until = (boundary.end or 0) - 0.1 if setup.zero_stage else _within_step(boundary, 1)
    for at, size in one.gradients:
        yield at, until if stays else at + 0.5, size, cat.GRADIENT


def _buckets(history: BlockHistory, passes: list[Pass], setup: Setup) -> Iterator[Row]:
    size, trained = setup.reduce_bucket_size * setup.weight_bytes, setup.parameters * setup.weight_bytes
    if setup.framework != DEEPSPEED:
        yield _settled(history), inf, trained * (setup.framework == DDP or setup.world_size > 1), cat.COMM_BUFFER
        return
    if setup.zero_stage == 3:
        yield _settled(history), inf, size, cat.COMM_BUFFER
    recorded = history.blocks.filter(PART == b.BUCKET, END - START > _HOOK_DELAY, SIZE > 1 << 16)
    for one in passes:
        if not one.gradients or one.end is None or (setup.zero_stage < 2 and one.step_end is None):
            continue
        if setup.zero_stage == 0:
            yield one.end - 0.5, one.end - 0.3, min(trained, size), cat.COMM_BUFFER
            continue
        if setup.zero_stage < 3:
            # Releases differ in when they make it, so the capture's own moment is kept where there is one.
            seen = recorded.filter(START.is_between(one.start, one.gradients[0][0] + 20))["start"]
            start = seen[0] if len(seen) else min(one.gradients[0][0] + _HOOK_DELAY, one.end - 0.7)
            yield from [(start, one.end, size, cat.COMM_BUFFER)] * (1 + setup.overlap_comm)
        yield from _reductions(one, size, setup.zero_stage)


def _reductions(one: Pass, bucket: int, stage: int) -> Iterator[Row]:
    """What a bucket holds is copied once more for its collective. A gradient that exceeds it goes alone."""
    filled, end = 0, one.end or 0
    for at, size in (*one.gradients, (end - 0.6, bucket + 1)):
        if filled + size > bucket:
            when = at if stage > 1 else end - 0.6
            yield when + 0.1, when + 0.2, filled if stage > 1 or at >= end - 0.6 else 0, cat.COMM_BUFFER
            filled = 0
        filled += size * (size <= bucket)


def _step(one: Pass, passes: list[Pass], setup: Setup, optimizer: Optimizer) -> Iterator[Row]:
    plan, stage, end = setup.plan, setup.zero_stage, one.end or 0
    elements = plan.share(1, from_stage=1)
    # A norm is taken of a 64-bit copy of this rank's slice of each gradient.
    largest = _largest([one]) // setup.weight_bytes
    norm = 8 * (largest / setup.world_size if stage == 3 else min(largest, elements)) * bool(stage)
    if setup.offload_optimizer:
        yield end - 0.25, end - 0.2, norm * (one.step_end is not None), cat.TEMPORARY
        return
    if stage == 2 or (stage == 1 and one.step_end is not None):
        # Rank 0 owns the first weights, whose gradients come last.
        owned, start = 0, end - 0.3
        for made, size in reversed(one.gradients if stage == 2 else ()):
            if owned < elements * setup.weight_bytes:
                owned, start = owned + size, made + 0.3
        until = _within_step(_boundary(one, passes), 0.6) if _opens_a_step(one, passes) or stage == 1 else end
        yield start, until, max(owned, elements * (4 if setup.fp32_gradients else setup.weight_bytes)), cat.GRADIENT
    if one.step_end is None:
        return
    at = [_within_step(one, share / 10) for share in range(10)]
    elements = min(elements, setup.sub_group) if stage == 3 else elements
    yield at[1], at[2], norm, cat.TEMPORARY
    if setup.framework == DEEPSPEED and (stage or setup.weight_bytes == 2):
        yield at[3], at[5], elements * setup.weight_bytes * (setup.weight_bytes == 2 and stage > 0), cat.GRADIENT
        yield at[4], at[9], elements * 4, cat.GRADIENT
    width = 4 if setup.framework == DEEPSPEED else setup.weight_bytes
    yield at[8], at[9], optimizer.scratch * elements * width, cat.TEMPORARY


def _gathered(one: Pass, setup: Setup) -> Iterator[Row]:
    """The weights nearest the turn stay from forward into backward, up to the reuse distance."""
    if setup.zero_stage != 3 or (setup.world_size == 1 and not setup.offload_param) or one.backward is None:
        return
    span, total = (one.end or 0) - one.backward, setup.parameters * setup.weight_bytes + setup.frozen_bytes
    pieces = range(_FROZEN_PIECES * bool(setup.frozen_bytes))
    frozen = [(one.backward + span * (n + 1) / (len(pieces) + 1), setup.frozen_bytes // len(pieces)) for n in pieces]
    turn = one.layers[-1] if one.layers_ended else one.backward
    nearer, previous = 0, one.backward
    for at, size in sorted([*one.gradients, *frozen]):
        used = one.start + (turn - one.start) * (1 - (nearer + size) / total)
        if nearer < setup.stage3_max_reuse_distance * setup.weight_bytes:
            yield used, at + 0.5, size, cat.PARAMETER_GATHERED
        else:
            yield used, used + 0.5, size, cat.PARAMETER_GATHERED
            yield min(previous, at - 0.1), at + 0.5, size, cat.PARAMETER_GATHERED
        nearer, previous = nearer + size, at
    if nearer > setup.stage3_max_reuse_distance * setup.weight_bytes:
        yield one.start, one.end or 0, min(setup.prefetch * setup.weight_bytes, total), cat.PARAMETER_GATHERED
