"""The settings that the search tries, and what each usually costs in time.

A strategy is a place for the model's state, such as a ZeRO stage with or without offload, with checkpointing on or off.
Each choice holds only the keys that differ from the capture.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product

from tracekit.frameworks.deepspeed import config_keys, sizing
from tracekit.frameworks.deepspeed.host_buffers import optimizer_to_nvme
from tracekit.scenario import Scenario
from tracekit.settings import NVME, SETTINGS, Changes, Times
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.step_time import volumes

# A bucket below this many elements may cost time, and one above it memory. It is chosen.
_MODERATE_BUCKET = 50_000_000
# The prediction is not trusted to scale a batch further than this.
_MOST_GROWTH = 64

# Each is how many times as long a step becomes. They are rounded from a Llama of 0.7B parameters on one H100, but for
# those of ZeRO-3, which are chosen.
_CHECKPOINTING_COST = 1.25
_DOUBLED_PASSES_COST = 1.1
_DOUBLED_PASSES_COST_IF_STATE_MOVES = 1.3
_OFFLOADED_OPTIMIZER_COST, _OFFLOADED_WEIGHTS_COST = 5, 1.1
_PAGEABLE_COST = 1.8
_NVME_COST = 20
_STAGE_3_COST, _STAGE_3_COST_ON_ONE_RANK = 1.25, 1.05


def strategies(now: Scenario) -> Iterator[Changes]:
    """Yields each place for the model's state, with checkpointing and without. The job's own comes first."""
    placements = _zero_placements(now) if now.framework == DEEPSPEED else []
    return _with_checkpointing(now, [{}, *placements])


def fallback_strategies(now: Scenario) -> Iterator[Changes]:
    """Yields the strategies that need a disk or another framework, for a job that nothing else lets fit."""
    if now.fsdp:
        return _with_checkpointing(now, [{"offload_optimizer": True}])
    if not now.state_model.can_be_rebuilt:
        return iter(())
    on_disk = optimizer_to_nvme(now)
    placements = [on_disk, on_disk | {"offload_param": True}, on_disk | {"offload_param": NVME}]
    if now.framework != DEEPSPEED:
        small_bucket: Changes = {
            "reduce_bucket_size": sizing.small_bucket_elements(now.reduce_bucket_size, now.parameters)
        }
        placements = [placement | small_bucket for placement in (*_zero_placements(now), *placements)]
    return _with_checkpointing(now, placements)


def batches(now: Scenario) -> list[Changes]:
    """Returns the ways to cut one rank's share of the global batch into micro-batches, largest first."""
    steps = now.gradient_accumulation_steps
    if now.micro_batch is None:
        larger = [factor for factor in range(min(steps, _MOST_GROWTH), 1, -1) if steps % factor == 0]
        joined: list[Changes] = [
            {"micro_batch": Times(factor), config_keys.ACCUMULATION: steps // factor} for factor in larger
        ]
        return [*joined, {}, {"micro_batch": Times(0.5), config_keys.ACCUMULATION: 2 * steps}]
    samples = now.micro_batch * steps
    sizes = [size for size in range(min(samples, _MOST_GROWTH * now.micro_batch), 0, -1) if samples % size == 0]
    return [_differing(now, {"micro_batch": size, config_keys.ACCUMULATION: samples // size}) for size in sizes]


def for_speed(job: Scenario) -> Iterator[Changes]:
    """Yields the small changes that may buy time with memory."""
    if not job.zero_stage:
        return
    if job.known_value("pin_memory") is False:
        yield {"pin_memory": True}
    if job.world_size > 1 and not job.overlap_comm:
        yield {"overlap_comm": True}
    if job.reduce_bucket_size < _MODERATE_BUCKET:
        yield {"reduce_bucket_size": _MODERATE_BUCKET}


def for_memory(job: Scenario) -> Iterator[Changes]:
    """Yields the small changes that may buy memory with little time, cheapest first."""
    if not job.zero_stage:
        return
    gathers = job.zero_stage == 3 and (job.world_size > 1 or job.offload_param)
    usual_distance = SETTINGS["stage3_max_reuse_distance"].default
    if gathers and job.stage3_max_reuse_distance > usual_distance:
        yield {"stage3_max_reuse_distance": usual_distance}
    size = sizing.small_bucket_elements(job.reduce_bucket_size, job.parameters)
    if size < job.reduce_bucket_size:
        yield {"reduce_bucket_size": size}
    if gathers and job.stage3_max_reuse_distance:
        yield {"stage3_max_reuse_distance": 0}


def usual_cost(job: Scenario) -> float:
    """Returns a number that orders the settings of one job as their step times usually do, for want of a trace.

    The plot and the docs call it the stated cost.
    """
    is_alone = job.world_size == 1
    moves_state = job.offload_optimizer or (volumes.gathers(job) > 0 and not is_alone)
    per_doubling = _DOUBLED_PASSES_COST_IF_STATE_MOVES if moves_state else _DOUBLED_PASSES_COST
    factors = (
        (per_doubling ** math.log2(job.gradient_accumulation_steps), True),
        (_CHECKPOINTING_COST, job.checkpointing),
        (_OFFLOADED_OPTIMIZER_COST, job.optimizer_on_host),
        (_OFFLOADED_WEIGHTS_COST, job.offload_param),
        (_PAGEABLE_COST, job.known_value("pin_memory") is False),
        (_NVME_COST, job.optimizer_on_nvme),
        (_OFFLOADED_WEIGHTS_COST, job.weights_on_nvme),
        (_STAGE_3_COST_ON_ONE_RANK if is_alone else _STAGE_3_COST, job.zero_stage == 3),
    )
    return math.prod(factor for factor, applies in factors if applies)


def _zero_placements(now: Scenario) -> list[Changes]:
    # With one rank there is nothing to shard, and the stages differ only in what they can offload.
    stages = {1, 2, 3} if now.world_size > 1 else {now.zero_stage or 2, 2}
    on_gpu = [(stage, False, False) for stage in sorted(stages)]
    offloaded = [(stage, True, False) for stage in sorted({max(stage, 2) for stage in stages})]
    return [
        {"zero_stage": stage, "offload_optimizer": optimizer, "offload_param": weights}
        for stage, optimizer, weights in (*on_gpu, *offloaded, (3, True, True))
    ]


def _with_checkpointing(now: Scenario, placements: list[Changes]) -> Iterator[Changes]:
    seen = []
    for placement, checkpointing in product(placements, (now.checkpointing, not now.checkpointing)):
        strategy = _differing(now, placement | {"checkpointing": checkpointing})
        if strategy not in seen:
            seen.append(strategy)
            yield strategy


def _differing(now: Scenario, settings: Changes) -> Changes:
    return {key: value for key, value in settings.items() if value != now.value(key)}
