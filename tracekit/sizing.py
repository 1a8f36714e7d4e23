"""The model state that DeepSpeed must hold for a given model and set-up. Adam is assumed."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit import categories as cat


@dataclass(frozen=True)
class Plan:
    parameters: int  # trained elements
    world_size: int
    stage: int
    weight_bytes: int = 2
    offload_optimizer: bool = False
    offload_param: bool = False
    fp32_gradients: bool = False
    frozen_bytes: int = 0  # of the whole model

    @property
    def frozen_share(self) -> int:
        return self.frozen_bytes // (self.world_size if self.stage == 3 else 1)

    def share(self, bytes_per_element: float, from_stage: int) -> int:
        return round(bytes_per_element * self.parameters / (self.world_size if self.stage >= from_stage else 1))


def on_gpu(plan: Plan) -> dict[str, int]:
    """One rank's bytes as backward ends."""
    # Stages 1 and 2 copy even fp32 weights. Stages 0 and 3 step those in place.
    has_masters = plan.weight_bytes < 4 or plan.stage in (1, 2)
    gradients = plan.share(4 if plan.fp32_gradients else plan.weight_bytes, from_stage=2)
    return {
        cat.PARAMETER: 0 if plan.offload_param else plan.share(plan.weight_bytes, from_stage=3) + plan.frozen_share,
        cat.MASTER_WEIGHT: plan.share(4, from_stage=1) * (has_masters and not plan.offload_optimizer),
        cat.OPTIMIZER_STATE: 0 if plan.offload_optimizer else plan.share(8, from_stage=1),
        cat.GRADIENT: 0 if plan.offload_optimizer and plan.stage >= 2 else gradients,
    }


def on_host(plan: Plan) -> dict[str, int]:
    """One rank's bytes once it has stepped. Staging and the rounding of pinned blocks come on top."""
    stepped = plan.offload_optimizer
    frozen = plan.frozen_bytes // plan.world_size
    return {
        cat.PARAMETER: (plan.share(plan.weight_bytes, from_stage=3) + frozen) * plan.offload_param,
        cat.MASTER_WEIGHT: plan.share(4, from_stage=1) * stepped,
        cat.OPTIMIZER_STATE: plan.share(8, from_stage=1) * stepped,
        cat.GRADIENT: plan.share(4 + plan.weight_bytes * (plan.stage == 3), from_stage=1) * stepped,
    }


def host_range(plan: Plan) -> tuple[int, int]:
    """ZeRO-2 offload has been reported at 28 bytes a parameter where its tensors add up to 16."""
    least = sum(on_host(plan).values())
    return least, round(least * 28 / 16)


def deepspeeds_estimate(plan: Plan, largest_layer: int) -> int | None:
    """GPU bytes by its estimate_zero2/3_model_states_mem_needs, which take 16-bit weights for granted."""
    whole, shard = plan.parameters, plan.parameters / plan.world_size
    if plan.stage == 3:
        return round(4 * largest_layer + (0 if plan.offload_param else 2 if plan.offload_optimizer else 18) * shard)
    return round(2 * whole + (0 if plan.offload_optimizer else 18) * shard) if plan.stage == 2 else None
