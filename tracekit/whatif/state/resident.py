"""The model state that a framework builds in set-up and keeps."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from tracekit.frameworks.deepspeed import sizing
from tracekit.scenario import Scenario
from tracekit.units import FP32_BYTES
from tracekit.vocabulary import categories
from tracekit.whatif.blocks import PART, RESIDENT, TICK, BlockHistory, BlockRow
from tracekit.whatif.state.optimizer import OptimizerMemory, stepped_bytes

# DeepSpeed's own requests come this many ticks after `end_of_setup`. Their order decides which reuse a segment.
_COPY_MADE, _MASTERS_MADE, _COPY_FREED, _GRADIENT_MADE, _GRADIENT_FREED, _MASTERS_DONE = range(1, 7)
# Set-up ends this long after its last free. It is chosen to leave room for those ticks before the next event.
_AFTER_LAST_FREE = 0.25
# The optimizer makes its state at this share of its first step: after the 32-bit gradients, and before its scratch.
_STATE_MADE = 0.7
# The state is made as so many blocks, as Adam's two moments are.
_STATE_BLOCKS = 2


def end_of_setup(history: BlockHistory) -> float:
    """Returns the instant just after the recorded set-up's last free, from which the remade state is built."""
    return history.last_free_of_setup + _AFTER_LAST_FREE


def after_masters(history: BlockHistory) -> float:
    """Returns the instant at which set-up has made the master weights and dropped its scratch."""
    return end_of_setup(history) + _MASTERS_DONE * TICK


def lasting_state(history: BlockHistory, job: Scenario, optimizer: OptimizerMemory, steady: bool) -> Iterator[BlockRow]:
    """Yields the blocks that stay for the whole run: weights, masters, lasting buffers and the optimizer's state.

    With `steady`, the optimizer's state is there from set-up, as it is in every step after the first.
    """
    start, sizes = end_of_setup(history), sizing.on_gpu(job)
    kept = history.blocks.filter(PART == RESIDENT)
    # Weights that nothing flattens or shards are there from when the model is built.
    built = start if job.state_model.has_masters else min(kept["start"], default=start)
    yield built, inf, sizes[categories.PARAMETER], categories.PARAMETER
    if job.state_model.has_masters:
        yield start + _MASTERS_MADE * TICK, inf, sizes[categories.MASTER_WEIGHT], categories.MASTER_WEIGHT
    start = after_masters(history) + TICK
    if job.zero_stage == 3:
        yield start, inf, sizes[categories.GRADIENT], categories.GRADIENT
    elif job.offload_optimizer:
        yield start, inf, max(micro_step.largest_gradient for micro_step in history.passes), categories.COMM_BUFFER
    if not job.offload_optimizer:
        yield from optimizer_state(history, job, optimizer, steady)


def optimizer_state(
    history: BlockHistory, job: Scenario, optimizer: OptimizerMemory, steady: bool
) -> Iterator[BlockRow]:
    """Yields the optimizer's state: for one flat buffer of masters, or else for each weight."""
    kept = history.blocks.filter(PART == RESIDENT)
    # Moments are made in the first step, so only a capture with a later one can leave them out of its first pass.
    stepped = [micro_step for micro_step in history.passes if micro_step.step_end is not None]
    late = not steady and len(stepped) > 1 and min(kept["start"], default=0) >= 0
    since = stepped[0].within_step(_STATE_MADE) if late else after_masters(history) + TICK
    pieces = [1] if job.state_model.has_masters else weight_sizes(history)
    scale = optimizer.moments / _STATE_BLOCKS * stepped_bytes(job) / sum(pieces)
    for piece in pieces:
        yield from [(since, inf, piece * scale, categories.OPTIMIZER_STATE)] * _STATE_BLOCKS


def weight_sizes(history: BlockHistory) -> list[int]:
    """Returns sizes in the proportions of the trained weights, in their order. With no gradients, it is just one."""
    gradients = max((micro_step.gradients for micro_step in history.passes), key=len)
    return [size for _, size in reversed(gradients)] or [1]


def setup_scratch(history: BlockHistory, job: Scenario) -> Iterator[BlockRow]:
    """Yields what ZeRO drops in set-up: the copy of its shard that the masters come from, and a gradient for them."""
    if not job.zero_stage or job.offload_optimizer:
        return
    start = end_of_setup(history)
    copy = job.share(FP32_BYTES if job.zero_stage == 3 else job.weight_bytes, from_stage=1)
    yield start + _COPY_MADE * TICK, start + _COPY_FREED * TICK, copy, categories.TEMPORARY
    yield start + _GRADIENT_MADE * TICK, start + _GRADIENT_FREED * TICK, stepped_bytes(job), categories.TEMPORARY


def flushes(history: BlockHistory, job: Scenario) -> list[float]:
    """Returns when set-up empties the cache, as ZeRO-3 does before it joins its shards into one buffer."""
    return [end_of_setup(history) - TICK] if job.zero_stage == 3 and not job.offload_param else []
