"""The buffers that DeepSpeed's offload makes on the host, as read in the source of 0.9.2, 0.15.4 and 0.20.3.

The optimizer is taken to have one large parameter group.
"""

from __future__ import annotations

from collections.abc import Iterator

from tracekit.frameworks.deepspeed.sizing import MASTER_BYTES
from tracekit.scenario import LOADING, HostBuffer, Scenario, many_blocks, one_block
from tracekit.settings import NVME, Changes
from tracekit.units import GIB
from tracekit.vocabulary import categories

# Each behaviour was seen in one of those releases. The exact release in which it began is a guess.
_CAN_PIN_MASTERS_FROM = (0, 15)  # ZeRO-1/2 pins its masters from here on, at first whatever `pin_memory` says.
_MASTERS_OBEY_PIN_MEMORY_FROM = (0, 16)
_STAGES_WEIGHTS_FROM = (0, 17)
_PINS_STAGE_3_MASTERS_FROM = (0, 20)
_FLATTENS_ON_GPU_FROM = (0, 19)
# ZeRO-3 sends the stepped weights back through two pinned pieces of this many elements.
_PIECE_ELEMENTS = 1 << 26
# These are the defaults of NVMe offload: the optimizer's buffers, and the count and elements of the weights'.
_SWAP_BUFFERS = 4
_WEIGHT_SWAP_BUFFERS, _WEIGHT_SWAP_ELEMENTS = 5, 100_000_000
_MOST_WEIGHTS_IN_RAM = 1_000_000_000
# A sub-group closes once it has reached its size, and so overshoots by a part of one weight. The share is chosen.
_OVERSHOOT = 1.15
# NVMe offload keeps several sub-groups in RAM, so it saves none unless they are as small as this.
_SMALL_SUB_GROUP = 100_000_000
# The process grows by this much in its first step, as it loads its kernels.
_GROWTH_IN_FIRST_STEP = round(0.55 * GIB)


def host_buffers(job: Scenario) -> list[HostBuffer]:
    """Returns one rank's buffers after its first step. If set-up peaked higher, the excess is listed as `LOADING`."""
    buffers: list[HostBuffer] = []
    if job.offload_optimizer:
        buffers += _for_stage_3(job) if job.zero_stage == 3 else _for_stages_1_and_2(job)
    if job.offload_param:
        buffers += _for_weights(job)
    beyond_training = in_setup(job) - _GROWTH_IN_FIRST_STEP - sum(buffer.resident for buffer in buffers)
    return [buffer for buffer in (*buffers, HostBuffer(LOADING, beyond_training)) if buffer.size > 0]


def optimizer_to_nvme(job: Scenario) -> Changes:
    """Returns the changes that put the optimizer on the disk, and so free the host's RAM."""
    return {"zero_stage": 3, "offload_optimizer": NVME, "sub_group_size": min(job.sub_group_size, _SMALL_SUB_GROUP)}


def in_setup(job: Scenario) -> int:
    """Returns the host bytes that set-up uses to flatten the weights, even in a job without offload."""
    if job.zero_stage == 3:
        return 0 if job.offload_param else job.share(job.weight_bytes, from_stage=3)
    if job.zero_stage == 0 or _is_release_from(job, _FLATTENS_ON_GPU_FROM):
        return 0
    # The separate weights and their flat copy are there at once, and neither is sharded.
    return 2 * job.parameters * job.weight_bytes


def _is_release_from(job: Scenario, release: tuple[int, ...]) -> bool:
    return job.release is None or job.release >= release


def _for_stages_1_and_2(job: Scenario) -> Iterator[HostBuffer]:
    masters, weights = job.share(MASTER_BYTES, from_stage=1), job.share(job.weight_bytes, from_stage=1)
    accumulates = job.gradient_accumulation_steps > 1
    is_early = not _is_release_from(job, _CAN_PIN_MASTERS_FROM)
    pins_masters = not is_early and (job.pin_memory or not _is_release_from(job, _MASTERS_OBEY_PIN_MEMORY_FROM))
    pins_gradients = job.pin_memory or is_early
    yield one_block(categories.MASTER_WEIGHT, masters, pins_masters)
    yield HostBuffer(categories.OPTIMIZER_STATE, round(job.optimizer_moments * masters))
    yield one_block(categories.GRADIENT, masters, pins_gradients)
    yield one_block(categories.COMM_BUFFER, job.largest_weight_bytes, pins_gradients)
    if _is_release_from(job, _STAGES_WEIGHTS_FROM):
        yield one_block(categories.COMM_BUFFER, weights, job.pin_memory)
        if accumulates and job.zero_stage == 2:
            yield one_block(categories.GRADIENT, weights, pins_gradients)
    elif accumulates:
        yield many_blocks(categories.GRADIENT, weights, pins_gradients)


def _for_stage_3(job: Scenario) -> Iterator[HostBuffer]:
    elements, pinned = job.share(1, from_stage=1), job.pin_memory
    yield one_block(categories.GRADIENT, elements * (MASTER_BYTES if job.fp32_gradients else job.weight_bytes), pinned)
    if job.optimizer_on_nvme:
        largest = MASTER_BYTES * min(elements, round(_OVERSHOOT * job.sub_group_size))
        # DeepSpeed locks these itself, so they are not rounded.
        yield HostBuffer(categories.COMM_BUFFER, _SWAP_BUFFERS * largest)
        yield HostBuffer(categories.GRADIENT, largest)
        return
    pins_masters = pinned and _is_release_from(job, _PINS_STAGE_3_MASTERS_FROM)
    whole_groups, rest = divmod(elements, max(1, job.sub_group_size))
    for category, is_pinned in ((categories.MASTER_WEIGHT, pins_masters), (categories.GRADIENT, pinned)):
        group = one_block(category, MASTER_BYTES * job.sub_group_size, is_pinned)
        yield group._replace(size=whole_groups * group.size, rounding=whole_groups * group.rounding)
        yield one_block(category, MASTER_BYTES * rest, is_pinned)
    yield HostBuffer(categories.OPTIMIZER_STATE, round(job.optimizer_moments * MASTER_BYTES * elements))
    if pins_masters and not job.offload_param:
        yield one_block(categories.COMM_BUFFER, 2 * job.weight_bytes * min(elements, _PIECE_ELEMENTS), pinned)


def _for_weights(job: Scenario) -> Iterator[HostBuffer]:
    trained = job.share(job.weight_bytes, from_stage=3)
    if job.weights_on_nvme:
        yield one_block(categories.PARAMETER, min(trained, _MOST_WEIGHTS_IN_RAM * job.weight_bytes), pinned=True)
        yield HostBuffer(categories.COMM_BUFFER, _WEIGHT_SWAP_BUFFERS * _WEIGHT_SWAP_ELEMENTS * job.weight_bytes)
        return
    yield one_block(categories.PARAMETER, trained, pinned=True)
    yield many_blocks(categories.PARAMETER, job.frozen_share, job.pin_memory)
    if job.pin_memory:
        # Each shard is pinned before they are joined, and torch keeps those blocks in its cache.
        yield many_blocks(categories.COMM_BUFFER, trained, pinned=True)
