"""The model state that a framework builds in set-up and keeps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

from tracekit import categories as cat
from tracekit import sizing
from tracekit.settings import DEEPSPEED
from tracekit.whatif import blocks as b
from tracekit.whatif.blocks import END, PART, SIZE, BlockHistory, Row
from tracekit.whatif.setup import Setup

_TICK = 0.01  # between the requests of set-up, whose order decides which of them reuse a segment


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
    held = history.blocks.filter(PART == b.RESIDENT, category=cat.OPTIMIZER_STATE)["size"].sum()
    return replace(default, moments=round(held / size * 4) / 4)


def _stepped_bytes(setup: Setup) -> int:
    width = 4 if setup.framework == DEEPSPEED else setup.weight_bytes
    return setup.plan.share(width, from_stage=1)


def settled(history: BlockHistory) -> float:
    """When set-up has let go of the last block that it does not keep."""
    first = history.passes[0].start
    passing = history.blocks.filter(first > END, SIZE > 1 << 16)["end"]
    return max(passing, default=-1.0) + 0.25


def after_masters(history: BlockHistory) -> float:
    return settled(history) + 6 * _TICK


def state(history: BlockHistory, setup: Setup, optimizer: Optimizer, steady: bool) -> Iterator[Row]:
    start, sizes = settled(history), sizing.on_gpu(setup.plan)
    kept = history.blocks.filter(PART == b.RESIDENT)
    # Weights that nothing flattens or shards are there from when the model is built.
    built = min(kept["start"], default=start) if setup.framework != DEEPSPEED else start
    yield built, inf, sizes[cat.PARAMETER], cat.PARAMETER
    if setup.framework == DEEPSPEED:
        yield start + 2 * _TICK, inf, sizes[cat.MASTER_WEIGHT], cat.MASTER_WEIGHT
    start = after_masters(history) + _TICK
    if setup.zero_stage == 3:
        yield start, inf, sizes[cat.GRADIENT], cat.GRADIENT
    elif setup.offload_optimizer:
        yield start, inf, max(one.largest_gradient for one in history.passes), cat.COMM_BUFFER
    if not setup.offload_optimizer:
        # Made in the first step, so only a capture with a later one can leave them out of its first pass.
        stepped = [one for one in history.passes if one.step_end is not None]
        late = not steady and len(stepped) > 1 and min(kept["start"], default=0) >= 0
        since = stepped[0].within_step(0.7) if late else start
        for _ in range(2):
            yield since, inf, optimizer.moments / 2 * _stepped_bytes(setup), cat.OPTIMIZER_STATE


def setup_scratch(history: BlockHistory, setup: Setup) -> Iterator[Row]:
    """ZeRO copies its shard to make the masters, and then makes a gradient for them that it drops."""
    if not setup.zero_stage or setup.offload_optimizer:
        return
    start, width = settled(history), 4 if setup.zero_stage == 3 else setup.weight_bytes
    yield start + _TICK, start + 3 * _TICK, setup.plan.share(width, from_stage=1), cat.TEMPORARY
    yield start + 4 * _TICK, start + 5 * _TICK, _stepped_bytes(setup), cat.TEMPORARY


def flushes(history: BlockHistory, setup: Setup) -> list[float]:
    """ZeRO-3 empties the cache before it joins its shards into one buffer."""
    return [settled(history) - _TICK] if setup.zero_stage == 3 and not setup.offload_param else []
