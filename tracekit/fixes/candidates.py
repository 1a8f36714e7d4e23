"""The fixes that the predictor can try on a job."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit.fix_catalogue import for_room
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes import advice
from tracekit.frameworks.deepspeed import config_keys, sizing
from tracekit.frameworks.names import DEEPSPEED, FSDP
from tracekit.settings import SettingEdits, Times
from tracekit.vocabulary import categories
from tracekit.whatif.predictor import Predictor
from tracekit.whatif.scenario import Scenario

# A bucket up to this many elements is too small to be worth shrinking. It is chosen.
_SMALL_BUCKET = 10_000_000
# A job that is not sharded yet is tried on the GPUs of one usual machine.
_GPUS_OF_A_MACHINE = 8


def candidates(predictor: Predictor, largest_micro_batch: int | None) -> Iterator[Fix]:
    """Yields the fixes in order of what they cost the user."""
    now = predictor.now
    if not now.expandable_segments and predictor.can_replay:
        yield for_room.EXPANDABLE_SEGMENTS({"expandable_segments": True})
    if now.zero_stage and now.reduce_bucket_size > _SMALL_BUCKET:
        yield advice.smaller_bucket(now.reduce_bucket_size, now.parameters)
    keeps_gathered = predictor.unchanged.by_category.get(categories.PARAMETER_GATHERED)
    if now.zero_stage == 3 and keeps_gathered and now.stage3_max_reuse_distance:
        yield _fewer_gathered(now)
    for_the_batch = [_smaller_batch(now, largest_micro_batch), for_room.CHECKPOINTING({"checkpointing": True})]
    # Under ZeRO-3 each further micro-step gathers every weight again, which costs more than recomputing.
    yield from filter(None, for_the_batch[::-1] if now.zero_stage == 3 else for_the_batch)
    if now.framework == DEEPSPEED and now.world_size > 1:
        yield for_room.ZERO_STAGE_3({"zero_stage": 3})
    yield from _offloading(now)
    yield from _more_gpus(now)


def _fewer_gathered(now: Scenario) -> Fix:
    default = int(config_keys.DEFAULTS[config_keys.MAX_REUSE])
    if now.stage3_max_reuse_distance > default:
        limits = "stage3_max_reuse_distance and stage3_max_live_parameters"
        return for_room.DEFAULT_GATHERING_LIMITS({"stage3_max_reuse_distance": default}, limits=limits)
    return for_room.NO_GATHERED_WEIGHTS_KEPT({"stage3_max_reuse_distance": 0}, limits="stage3_max_reuse_distance")


def _smaller_batch(now: Scenario, largest: int | None) -> Fix | None:
    present, steps = now.micro_batch, now.gradient_accumulation_steps
    if present is None:
        return for_room.HALVE_MICRO_BATCH({"micro_batch": Times(0.5), config_keys.ACCUMULATION: 2 * steps})
    # Only a divisor keeps the global batch.
    size = max((size for size in range(1, min(largest or 1, present - 1) + 1) if present % size == 0), default=0)
    if not size:
        return None
    factor = present // size
    changes: SettingEdits = {"micro_batch": size, config_keys.ACCUMULATION: steps * factor}
    return for_room.DIVIDE_MICRO_BATCH(changes, present=present, size=size, factor=factor)


def _offloading(now: Scenario) -> Iterator[Fix]:
    if now.zero_stage:
        yield for_room.OFFLOAD_OPTIMIZER({"offload_optimizer": True})
        if now.offload_optimizer:
            yield for_room.OFFLOAD_WEIGHTS({"offload_param": True})
        return
    bucket = sizing.small_bucket_elements(now.reduce_bucket_size, now.parameters)
    adopted: SettingEdits = {"reduce_bucket_size": bucket, "offload_optimizer": True}
    yield for_room.ADOPT_OFFLOAD({"zero_stage": 2, **adopted}, bucket=bucket)
    yield for_room.ADOPT_FULL_OFFLOAD({"zero_stage": 3, **adopted, "offload_param": True}, bucket=bucket)


def _more_gpus(now: Scenario) -> Iterator[Fix]:
    if not now.zero_stage and now.framework != FSDP:
        ranks = max(_GPUS_OF_A_MACHINE, now.world_size)
        bucket = sizing.small_bucket_elements(now.reduce_bucket_size, now.parameters)
        yield for_room.ADOPT_SHARDING({"zero_stage": 3, "world_size": ranks, "reduce_bucket_size": bucket}, count=ranks)
    elif now.world_size_known:
        yield for_room.SO_MANY_GPUS({"world_size": 2 * now.world_size}, count=2 * now.world_size)
