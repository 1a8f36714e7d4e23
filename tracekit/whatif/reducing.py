"""The way of the gradients: from autograd through buckets and partitions to the optimizer's step."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from tracekit import categories as cat
from tracekit.settings import DDP, DEEPSPEED
from tracekit.whatif import blocks as b
from tracekit.whatif.blocks import END, PART, SIZE, START, BlockHistory, Pass, Row
from tracekit.whatif.resident import Optimizer, after_masters
from tracekit.whatif.setup import Setup

# Events from a gradient's birth to its hook, by when its node has freed what it took in.
_HOOK_DELAY = 6.4


def _boundary(one: Pass, passes: list[Pass]) -> Pass:
    return next((later for later in passes if later.start >= one.start and later.step_end is not None), passes[-1])


def _opens_a_step(one: Pass, passes: list[Pass]) -> bool:
    index = passes.index(one)
    return index == 0 or passes[index - 1].step_end is not None


def gradients(one: Pass, passes: list[Pass], setup: Setup) -> Iterator[Row]:
    """From stage 2 each is reduced at once. Before that the first micro-step's stay, and later ones are added in."""
    boundary = _boundary(one, passes)
    stays = setup.zero_stage < 2 and _opens_a_step(one, passes)
    until = (boundary.end or 0) - 0.1 if setup.zero_stage else boundary.within_step(1)
    for at, size in one.gradients:
        yield at, until if stays else at + 0.5, size, cat.GRADIENT


def buckets(history: BlockHistory, passes: list[Pass], setup: Setup) -> Iterator[Row]:
    size, trained = setup.reduce_bucket_size * setup.weight_bytes, setup.parameters * setup.weight_bytes
    if setup.framework != DEEPSPEED:
        yield after_masters(history), inf, trained * (setup.framework == DDP or setup.world_size > 1), cat.COMM_BUFFER
        return
    if setup.zero_stage == 3:
        yield after_masters(history), inf, size, cat.COMM_BUFFER
        return
    recorded = history.blocks.filter(PART == b.BUCKET, END - START > _HOOK_DELAY, SIZE > 1 << 16)
    for one in passes:
        if not one.gradients or one.end is None:
            continue
        if setup.zero_stage == 0:
            yield one.end - 0.5, one.end - 0.3, min(trained, size) * (one.step_end is not None), cat.COMM_BUFFER
        elif setup.zero_stage == 2 or _opens_a_step(one, passes):
            # Releases differ in when they make it, so the capture's own moment is kept where there is one.
            seen = recorded.filter(START.is_between(one.start, one.gradients[0][0] + 20))["start"]
            start = seen[0] if len(seen) else min(one.gradients[0][0] + _HOOK_DELAY, one.end - 0.7)
            # Stage 1 reduces only in a step's last micro-step, and holds the bucket until then.
            until = one.end if setup.zero_stage == 2 else _boundary(one, passes).end or one.end
            yield from [(start, until, size, cat.COMM_BUFFER)] * (1 + setup.overlap_comm)


def _reductions(one: Pass, setup: Setup) -> Iterator[tuple[float, list[int]]]:
    """When each collective runs, and its gradients. One that exceeds the bucket goes alone."""
    room, end = setup.reduce_bucket_size * setup.weight_bytes, (one.end or 0) - 0.6
    held: list[int] = []
    filled = 0
    for at, size in one.gradients:
        if held and filled + size > room:
            yield at if setup.zero_stage > 1 else end, held
            held, filled = [], 0
        held.append(size)
        filled += size
    if held:
        yield end, held


def copies(one: Pass, setup: Setup) -> Iterator[Row]:
    """What a bucket holds is copied once more for its collective."""
    if setup.framework != DEEPSPEED or not setup.zero_stage or (setup.zero_stage == 1 and one.step_end is None):
        return
    groups = list(_reductions(one, setup))
    for at, held in groups if setup.zero_stage > 1 else groups[-1:]:
        if len(held) > 1 or setup.zero_stage < 3:  # ZeRO-3 scatters a lone gradient as it is
            yield at + 0.1, at + 0.2, sum(held), cat.COMM_BUFFER


def step(one: Pass, passes: list[Pass], setup: Setup, optimizer: Optimizer) -> Iterator[Row]:
    plan, stage, end = setup.plan, setup.zero_stage, one.end or 0
    elements = plan.share(1, from_stage=1)

    def norm(gradient_bytes: int) -> float:
        """It is taken of a 64-bit copy of this rank's slice of a gradient."""
        whole = gradient_bytes // setup.weight_bytes
        return 8 * (whole / setup.world_size if stage == 3 else min(whole, elements)) * bool(stage)

    if setup.offload_optimizer and one.step_end is not None:
        if stage == 3:
            yield from ((at + 0.14, at + 0.16, norm(max(held)), cat.TEMPORARY) for at, held in _reductions(one, setup))
        else:
            yield end - 0.25, end - 0.2, norm(one.largest_gradient), cat.TEMPORARY
    if setup.offload_optimizer:
        return
    if stage == 2 or (stage == 1 and one.step_end is not None):
        # Rank 0 owns the first weights, whose gradients come last.
        owned, start = 0, end - 0.3
        for made, size in reversed(one.gradients):
            if owned < elements * setup.weight_bytes:
                owned, start = owned + size, made
        start = next((at for at, _ in _reductions(one, setup) if at > start), end - 0.6) + 0.3
        until = _boundary(one, passes).within_step(0.6) if _opens_a_step(one, passes) or stage == 1 else end
        yield start, until, max(owned, elements * (4 if setup.fp32_gradients else setup.weight_bytes)), cat.GRADIENT
    if one.step_end is None:
        return
    at = [one.within_step(share / 10) for share in range(10)]
    yield at[1], at[2], norm(one.largest_gradient), cat.TEMPORARY
    stepped = min(elements, setup.sub_group) if stage == 3 else elements
    if setup.framework == DEEPSPEED and (stage or setup.weight_bytes == 2):
        yield at[3], at[5], stepped * setup.weight_bytes * (setup.weight_bytes == 2 and stage > 0), cat.GRADIENT
        yield at[4], at[9], stepped * 4, cat.GRADIENT
    width = 4 if setup.framework == DEEPSPEED else setup.weight_bytes
    yield at[8], at[9], optimizer.scratch * stepped * width, cat.TEMPORARY
