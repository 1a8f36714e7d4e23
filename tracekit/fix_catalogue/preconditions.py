"""The conditions under which fixes apply.

Each test is a named function and never a lambda, because fixes are pickled on their way back from a worker.
"""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue.fix import Precondition
from tracekit.frameworks import model_parallel, registry
from tracekit.frameworks.deepspeed.config import release
from tracekit.frameworks.deepspeed.config_keys import ZERO, under_zero
from tracekit.frameworks.deepspeed.requirements import Requirement, ZeroSetup, broken_by
from tracekit.vocabulary import optimizers
from tracekit.vocabulary.edits import Edit
from tracekit.vocabulary.frameworks import DDP, DEEPSPEED, FSDP, MEGATRON


def _uses(name: str, facts: JobFacts) -> bool | None:
    """Tells whether the job uses a framework. Only Python stacks or another strategy can rule it out."""
    if name in facts.frameworks:
        return True
    (framework,) = registry.frameworks_named([name])
    uses_another_strategy = framework.is_strategy and facts.strategy is not None
    return False if uses_another_strategy or facts.shows_libraries else None


def _is_not_sharded_by_fsdp(facts: JobFacts) -> bool:
    return facts.strategy != FSDP


def _is_not_sharded(facts: JobFacts) -> bool:
    return facts.strategy not in (DEEPSPEED, FSDP)


def _broken_requirements(change: dict[str, Any], facts: JobFacts) -> list[Requirement]:
    """Returns DeepSpeed's requirements that the job's config would break after a change of its `ZeroSetup`."""
    if not facts.config:
        return []
    switches = bool(facts.offload_optimizer), bool(facts.offload_param), bool(facts.overlap_comm)
    before = ZeroSetup(facts.zero_stage or 0, *switches, facts.world_size or 1)
    return broken_by(facts.config.given, before, before._replace(**change))


def _config_allows(change: dict[str, Any], facts: JobFacts) -> bool:
    return all(broken.can_be_removed or broken.is_met_by for broken in _broken_requirements(change, facts))


def _config_edits(change: dict[str, Any], facts: JobFacts) -> list[Edit | str]:
    edits: list[Edit | str] = []
    for broken in _broken_requirements(change, facts):
        if broken.is_met_by:
            key, value = broken.is_met_by
            edits.append(under_zero(f'"{key.removeprefix(ZERO)}": {json.dumps(value)}'))
        else:
            edits.append(f"remove {broken.key} from the config")
    return edits


def _always(_: JobFacts) -> bool:
    return True


def _upgrade_for_recomputing(facts: JobFacts) -> list[Edit | str]:
    """Earlier releases of ZeRO-3 let go of a frozen weight while a layer is recomputed, and torch then raises."""
    if facts.zero_stage != 3 or (release(facts.deepspeed_version) or ()) >= (0, 19, 3):
        return []
    return ["if any weight is frozen, use DeepSpeed 0.19.3 or later"]


def _is_off(fact: str, facts: JobFacts) -> bool | None:
    value = getattr(facts, fact)
    return None if value is None else not value


def _has_zero_stage(stages: tuple[int, ...], facts: JobFacts) -> bool | None:
    return None if facts.zero_stage is None else facts.zero_stage in stages


def _allows_stage_3(facts: JobFacts) -> bool:
    return not {model_parallel.PIPELINE.name, model_parallel.EXPERTS.name} & set(facts.frameworks)


def _has_expandable_segments(facts: JobFacts) -> bool | None:
    """torch builds them in for Linux only, and ROCm before 7 ignores the setting."""
    if facts.platform not in (None, "linux") or not _is_on_cuda_or_rocm(facts) or facts.lacks_expandable_segments:
        return False
    if facts.accelerator != "hip":
        return True
    rocm = facts.release_of("hip")
    return None if rocm is None else rocm >= (7, 0)


def _lacks_expandable_segments(facts: JobFacts) -> bool:
    return _has_expandable_segments(facts) is False


def _has_no_adapters(facts: JobFacts) -> bool:
    return not facts.adapters


def _has_wide_optimizer_state(facts: JobFacts) -> bool:
    return not optimizers.is_lean(facts.optimizer)


def _is_not_megatron(facts: JobFacts) -> bool:
    return MEGATRON not in facts.frameworks


def _is_on_cuda_or_rocm(facts: JobFacts) -> bool:
    return facts.accelerator in (None, "cuda", "hip")


def _is_on_rocm(facts: JobFacts) -> bool:
    return facts.accelerator == "hip"


def _is_not_on_mps(facts: JobFacts) -> bool:
    return facts.accelerator != "mps"


def uses(framework: str, title: str) -> Precondition:
    return Precondition(f"the job uses {title}", partial(_uses, framework), f"under {title}, {{}}")


def is_off(fact: str, if_unknown: str = "{}") -> Precondition:
    """Requires a boolean field of `JobFacts` to be False."""
    return Precondition(f"{fact} is off", partial(_is_off, fact), if_unknown)


def zero_stage(*stages: int) -> Precondition:
    return Precondition(f"the ZeRO stage is among {stages}", partial(_has_zero_stage, stages))


def config_allows(**change: Any) -> Precondition:
    """Requires that DeepSpeed accepts the rest of the job's config once these fields of `ZeroSetup` have changed."""
    description = f"DeepSpeed accepts the config with {change}"
    return Precondition(description, partial(_config_allows, change), also_needs=partial(_config_edits, change))


USES_DEEPSPEED = uses(DEEPSPEED, "DeepSpeed")
USES_FSDP = uses(FSDP, "FSDP")
USES_DDP = uses(DDP, "DistributedDataParallel")
NOT_FSDP = Precondition("the job does not use FSDP", _is_not_sharded_by_fsdp)
NOT_SHARDED = Precondition("the job uses neither DeepSpeed nor FSDP", _is_not_sharded)
# This never drops a fix. It only adds the upgrade that an old ZeRO-3 needs.
CAN_RECOMPUTE = Precondition("ZeRO-3 can recompute a frozen layer", _always, also_needs=_upgrade_for_recomputing)
ALLOWS_STAGE_3 = Precondition("the job has no pipeline or MoE layer, which ZeRO-3 refuses", _allows_stage_3)
HAS_EXPANDABLE_SEGMENTS = Precondition(
    "the platform has expandable segments", _has_expandable_segments, "on ROCm 7 or later, {}"
)
LACKS_EXPANDABLE_SEGMENTS = Precondition("the platform has no expandable segments", _lacks_expandable_segments)
ON_CUDA_OR_ROCM = Precondition("the device is one that torch.cuda drives", _is_on_cuda_or_rocm)
ON_ROCM = Precondition("the device is AMD's", _is_on_rocm)
NOT_ON_MPS = Precondition("the device has memory of its own", _is_not_on_mps)
NOT_QUANTISED = is_off("quantised")
NO_FUSED_LOSS = is_off("fused_loss")
NO_ADAPTERS = Precondition("the job trains no adapters", _has_no_adapters)
WIDE_OPTIMIZER_STATE = Precondition("the optimizer's state is not small already", _has_wide_optimizer_state)
NOT_MEGATRON = Precondition("the job is not Megatron's, which has optimizers of its own", _is_not_megatron)
