"""The settings that DeepSpeed accepts only under some ZeRO stages, or only with or without offload.

They were read in the source of DeepSpeed 0.20.3, and tests/applied/ runs those that a CPU can.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tracekit.frameworks.deepspeed.config_keys import ACCUMULATION_TYPE, AUTO, OFFLOAD_OPTIMIZER, ZERO, ConfigValue

Settings = Mapping[str, ConfigValue]

_KEPT_IN_32_BITS = "data_types.keep_in_fp32_modules"


class ZeroSetup(NamedTuple):
    """The settings that a fix or a prediction may change, and that the rest of a config must agree with."""

    stage: int
    offload_optimizer: bool
    offload_param: bool
    overlap_comm: bool
    world_size: int


@dataclass(frozen=True)
class Requirement:
    """A key of the config that DeepSpeed accepts only with some values of `ZeroSetup`."""

    key: str  # This is the dotted key of a setting, or of a whole block.
    needs: str  # This says in words what the key needs.
    # This tells whether DeepSpeed accepts a config that has the key.
    is_met: Callable[[Settings, ZeroSetup], bool]
    # Without the key, the job still trains the same model, in the memory that was predicted.
    can_be_removed: bool = False
    # This is another setting that meets the requirement, and likewise leaves the job as it is.
    is_met_by: tuple[str, ConfigValue] | None = None


def _norm_can_be_skipped(settings: Settings, setup: ZeroSetup) -> bool:
    if settings.get(ZERO + "compute_grad_norm") is not False:
        return True
    # Stage 1 hands this mix of types to an optimizer of another class, which always computes the norm.
    is_mixed = settings.get("bf16.enabled") is True and settings.get(ACCUMULATION_TYPE) == "fp32"
    return not setup.offload_optimizer and (setup.stage == 2 or (setup.stage == 1 and not is_mixed))


def _can_scale_before_reducing(settings: Settings, setup: ZeroSetup) -> bool:
    return setup.stage < 2 or settings.get(ZERO + "reduce_scatter") is False


def _accumulation_type_is_allowed(settings: Settings, setup: ZeroSetup) -> bool:
    halves = {name: settings.get(f"{name}.enabled", False) for name in ("fp16", "bf16")}
    # "auto" counts as turned on.
    types_of_weights = [name for name, enabled in halves.items() if enabled] or ["fp32"]
    return setup.stage > 0 or settings.get(ACCUMULATION_TYPE) in types_of_weights


def _narrow_bf16_masters_are_allowed(settings: Settings, setup: ZeroSetup) -> bool:
    if not settings.get("bf16.bf16_master_weights_and_grads"):
        return True
    return setup.offload_optimizer or (setup.stage > 0 and bool(settings.get("bf16.bf16_optimizer_states")))


def _secondary_groups_divide_the_ranks(settings: Settings, setup: ZeroSetup) -> bool:
    size = settings.get(ZERO + "zero_hpz_partition_size")
    if setup.stage < 3 or not isinstance(size, int) or size <= 1:
        return True
    return setup.world_size % min(size, setup.world_size) == 0


def _optimizer_runs_where_it_is(settings: Settings, setup: ZeroSetup) -> bool:
    # LAMB's only kernel is CUDA's, and ZeRO's offload never took the one-bit optimizers.
    name = str(settings.get("optimizer.type")).lower()
    return not setup.offload_optimizer or name not in ("lamb", "onebitadam", "onebitlamb", "zerooneadam")


def _muon_can_gather_gradients(settings: Settings, setup: ZeroSetup) -> bool:
    is_muon = str(settings.get("optimizer.type")).lower() == "muon"
    return not is_muon or setup.stage < 3 or settings.get(ZERO + "reduce_scatter") is False


def _weights_can_stay_in_32_bits(settings: Settings, setup: ZeroSetup) -> bool:
    lists_modules = settings.get(_KEPT_IN_32_BITS) not in (AUTO, "[]")
    return not lists_modules or (setup.stage == 3 and not setup.offload_param)


REQUIREMENTS = (
    Requirement(
        OFFLOAD_OPTIMIZER + ".ratio",
        "stage 3",
        lambda settings, setup: setup.stage == 3 or settings.get(OFFLOAD_OPTIMIZER + ".ratio") == 1,
        can_be_removed=True,
    ),
    Requirement(
        ZERO + "compute_grad_norm", "ZeRO-1/2's own optimizer, on the GPU", _norm_can_be_skipped, can_be_removed=True
    ),
    Requirement(
        ZERO + "pipeline_loading_checkpoint", "stage 3", lambda _, setup: setup.stage == 3, can_be_removed=True
    ),
    Requirement(
        ZERO + "reflow",
        "stage 3 with offload_optimizer",
        lambda _, setup: setup.stage == 3 and setup.offload_optimizer,
        can_be_removed=True,
    ),
    Requirement(ZERO + "zenflow", "offload_optimizer", lambda _, setup: setup.offload_optimizer),
    Requirement(
        ZERO + "zenflow.offload",
        "overlap_comm",
        lambda settings, setup: setup.overlap_comm or not settings.get(ZERO + "zenflow.offload"),
    ),
    Requirement(
        ZERO + "zero_hpz_partition_size", "a number of ranks that it divides", _secondary_groups_divide_the_ranks
    ),
    Requirement(
        "gradient_allreduce_op",
        "a stage below 3",
        lambda settings, setup: setup.stage < 3 or settings.get("gradient_allreduce_op") != "sum",
    ),
    Requirement(
        "prescale_gradients",
        "a stage below 2",
        lambda settings, setup: not settings.get("prescale_gradients") or _can_scale_before_reducing(settings, setup),
    ),
    Requirement(
        "gradient_predivide_factor",
        "a stage below 2",
        lambda settings, setup: (
            settings.get("gradient_predivide_factor") == 1 or _can_scale_before_reducing(settings, setup)
        ),
    ),
    Requirement(
        "managed_gradient_accumulation",
        "stage 2 or 3, or no overlap_comm",
        lambda settings, setup: (
            bool(settings.get("managed_gradient_accumulation")) or setup.stage >= 2 or not setup.overlap_comm
        ),
    ),
    Requirement(
        "fp16.fp16_master_weights_and_grads",
        "offload_optimizer",
        lambda settings, setup: setup.offload_optimizer or not settings.get("fp16.fp16_master_weights_and_grads"),
    ),
    Requirement("bf16.bf16_master_weights_and_grads", "ZeRO with offload_optimizer", _narrow_bf16_masters_are_allowed),
    Requirement(ACCUMULATION_TYPE, "a ZeRO stage", _accumulation_type_is_allowed),
    Requirement(
        "tensor_parallel.vocab_parallel_ce_backend",
        "a stage below 3",
        lambda settings, setup: (
            setup.stage < 3 or settings.get("tensor_parallel.vocab_parallel_ce_backend") != "fused_linear"
        ),
    ),
    Requirement("optimizer.type", "its state on the GPU", _optimizer_runs_where_it_is),
    Requirement(
        "optimizer.type",
        "reduce_scatter off under stage 3",
        _muon_can_gather_gradients,
        is_met_by=(ZERO + "reduce_scatter", False),
    ),
    Requirement(_KEPT_IN_32_BITS, "stage 3 without offload_param", _weights_can_stay_in_32_bits),
)


def broken_by(settings: Settings, before: ZeroSetup, after: ZeroSetup) -> list[Requirement]:
    """Returns the requirements that a change breaks.

    One that was broken before the change is left out: the job ran, so its release of DeepSpeed does not have it.
    """
    return [
        requirement
        for requirement in REQUIREMENTS
        if any(key == requirement.key or key.startswith(f"{requirement.key}.") for key in settings)
        and requirement.is_met(settings, before)
        and not requirement.is_met(settings, after)
    ]
