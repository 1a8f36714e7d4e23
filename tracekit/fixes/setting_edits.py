"""From a change of settings, as the predictor names them, to the fixes whose edits make it in a job."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_culprits, for_room, for_settings, for_speed
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.fix_catalogue.wording import PRESENT, allocator_assignment
from tracekit.frameworks.deepspeed import sizing
from tracekit.frameworks.deepspeed.config_keys import ACCUMULATION, AUTO, GLOBAL_BATCH, MICRO_BATCH
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import Scenario
from tracekit.settings import ADAFACTOR, ADAMW_8BIT, NF4, NVME, SDPA, SETTINGS, Changes, Times, Value
from tracekit.vocabulary.frameworks import ACCELERATE, DEEPSPEED, LIGHTNING, TRAINER

_OFFLOAD_BLOCKS = ("offload_optimizer", "offload_param")
_ALLOCATOR_KEYS = ("expandable_segments", "max_split_size_mb")
# `fixes_that_make` takes these in groups, and the launcher sets the number of ranks.
_MADE_TOGETHER = ("micro_batch", ACCUMULATION, *_ALLOCATOR_KEYS, "world_size")
# Each of these values has a fix of its own, which every framework spells in its way.
_OWN_FIXES: dict[tuple[str, Value], FixKind] = {
    ("checkpointing", True): for_room.CHECKPOINTING,
    ("checkpointing", False): for_speed.NO_CHECKPOINTING,
    ("fused_loss", True): for_room.FUSED_LOSS,
    ("attention", SDPA): for_culprits.FUSE_LIBRARY_ATTENTION,
    ("optimizer", ADAMW_8BIT): for_room.EIGHT_BIT_OPTIMIZER,
    ("optimizer", ADAFACTOR): for_room.ADAFACTOR,
    ("quantization", NF4): for_room.FOUR_BIT_WEIGHTS,
    ("zero_stage", 3): for_room.ZERO_STAGE_3,
    ("offload_optimizer", True): for_room.OFFLOAD_OPTIMIZER,
    ("offload_optimizer", False): for_speed.OPTIMIZER_ON_GPU,
    ("offload_param", True): for_room.OFFLOAD_WEIGHTS,
}


def fixes_that_make(changes: Changes, facts: JobFacts, now: Scenario) -> list[Fix]:
    """Returns the fixes that make the changes. That of a setting with no one place, such as the length, has no edit."""
    fixes = list(_for_the_batch(changes, facts, now))
    if changes.get("zero_stage") and now.framework != DEEPSPEED:
        fixes.append(for_settings.USE_DEEPSPEED())
    for key, value in changes.items():
        fixes += _for_one_setting(key, value, changes, now)
    if options := {key: changes[key] for key in _ALLOCATOR_KEYS if key in changes}:
        fixes.append(for_settings.SET_ALLOCATOR(assignment=allocator_assignment(facts, options)))
    return fixes


def with_relative_accumulation(changes: Changes, device: MeasuredDevice, now: Scenario) -> Changes:
    """Gives a predicted accumulation as a multiple, unless the present one is certain.

    A capture may end before its first step does, and the predictor then counts only the passes that it saw.
    """
    steps, present = changes.get(ACCUMULATION), now.gradient_accumulation_steps
    has_stepped = device.footprint is not None and device.footprint.optimizer_steps > 0
    is_certain = now.is_simulated or _stated_accumulation(device.facts) or (has_stepped and present == 1)
    if is_certain or not isinstance(steps, int):
        return changes
    return changes | {ACCUMULATION: Times(steps / present)}


def _stated_accumulation(facts: JobFacts) -> int | None:
    # Lightning sets it in the script, so there a config's silence does not mean 1.
    if LIGHTNING in facts.frameworks and facts.config and not facts.config.count(ACCUMULATION):
        return None
    return facts.gradient_accumulation_steps


def scaled_accumulation(factor: float, facts: JobFacts) -> tuple[Fix, ...]:
    """Returns the fixes that multiply the accumulation, and so the global batch."""
    return tuple(_setting_the_batch(None, Times(factor), factor, factor, facts))


def _for_the_batch(changes: Changes, facts: JobFacts, now: Scenario) -> Iterator[Fix]:
    size, steps = changes.get("micro_batch"), changes.get(ACCUMULATION)
    present_ranks = facts.certain.world_size or (now.world_size if "world_size" in now.inferred else None)
    steps_factor = _factor(steps, now.gradient_accumulation_steps)
    global_factor = _factor(size, now.micro_batch) * steps_factor * _factor(changes.get("world_size"), present_ranks)
    if size is not None or steps is not None or "world_size" in changes:
        yield from _setting_the_batch(size, steps, steps_factor, global_factor, facts)


def _factor(value: Value, present: int | None) -> float:
    if isinstance(value, Times):
        return value.factor
    return value / present if isinstance(value, int) and present else 1


def _setting_the_batch(
    size: Value, steps: Value, steps_factor: float, global_factor: float, facts: JobFacts
) -> Iterator[Fix]:
    new_size, new_steps = _number(size, facts.certain.micro_batch), _number(steps, _stated_accumulation(facts))
    yield for_settings.SET_BATCH(size=new_size, steps=new_steps, factor=new_steps and f"{steps_factor:.4g}")
    if facts.strategy != DEEPSPEED:
        return
    if facts.config and (document := facts.config.document) is not None:
        # These libraries fill in "auto" from their own arguments, and Lightning refuses an accumulation there.
        holds_size = document.get(MICRO_BATCH, AUTO) != AUTO
        holds_steps = document.get(ACCUMULATION, AUTO if LIGHTNING in facts.frameworks else None) != AUTO
        yield for_settings.SET_BATCH_IN_THE_CONFIG(
            size=new_size if holds_size else None, steps=new_steps if holds_steps else None
        )
        # DeepSpeed refuses a global batch that is not the product of the other three.
        total = facts.config.count(GLOBAL_BATCH)
        if total and (new_total := round(total * global_factor)) != total:
            yield for_settings.SET_GLOBAL_BATCH(total=new_total)
    elif LIGHTNING not in facts.frameworks:
        may_be_auto = TRAINER in facts.frameworks or ACCELERATE in facts.frameworks
        yield for_settings.SET_BATCH_IN_THE_CONFIG(
            size=new_size, steps=new_steps, auto='"auto"' if may_be_auto else None
        )
        if not math.isclose(global_factor, 1):
            yield for_settings.SCALE_GLOBAL_BATCH(factor=f"{global_factor:.4g}")


def _number(value: Value, present: int | None) -> str | None:
    """Returns a new count. If it is a multiple of one that the input does not show, it is written as that sum."""
    if not isinstance(value, Times):
        return None if value is None else str(value)
    if present:
        return str(round(present * value.factor))
    return f"{PRESENT} * {value.factor:.4g}" if value.factor >= 1 else f"{PRESENT} // {1 / value.factor:.4g}"


def _for_one_setting(key: str, value: Value, changes: Changes, now: Scenario) -> Iterator[Fix]:
    if key in _OFFLOAD_BLOCKS and (now.fsdp or changes.get("fsdp")):
        yield for_room.FSDP_OFFLOAD() if value else for_speed.OPTIMIZER_ON_GPU()
    elif kind := _OWN_FIXES.get((key, value)):
        yield kind()
    elif key == "lora_rank" and value:
        yield for_room.LORA(rank=value)
    elif key in _OFFLOAD_BLOCKS:
        yield for_settings.SET_UNDER_OFFLOAD(block=key, key="device", value=json.dumps(SETTINGS[key].written(value)))
        if value == NVME:
            yield for_settings.SET_UNDER_OFFLOAD(block=key, key="nvme_path", value='"/your/local/nvme"')
    elif key == "pin_memory":
        offloaded = [block for block in _OFFLOAD_BLOCKS if changes.get(block, now.value(block))]
        yield from (for_settings.SET_UNDER_OFFLOAD(block=one, key=key, value=json.dumps(value)) for one in offloaded)
    elif key == "zero_stage":
        yield for_settings.SET_UNDER_ZERO(key="stage", value=value)
    elif SETTINGS[key].needs_stage:
        yield for_settings.SET_UNDER_ZERO(key=key, value=SETTINGS[key].text(value))
    elif key not in _MADE_TOGETHER:
        yield for_settings.SET_IN_THE_JOB(key=key, value=SETTINGS[key].text(value))
    if key == "stage3_max_reuse_distance" and isinstance(value, int):
        live = sizing.live_parameters_for(now, value)
        if live != now.stage3_max_live_parameters:
            yield for_settings.SET_UNDER_ZERO(key="stage3_max_live_parameters", value=live)
