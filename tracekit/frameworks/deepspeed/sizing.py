"""The model state that DeepSpeed must hold for a given model and set-up. Adam is assumed."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit.vocabulary import categories

MASTER_BYTES = 4
# Where nothing shows the type of the weights, they are taken for 16-bit, and the answer says so.
USUAL_WEIGHT_BYTES = 2
# Adam keeps two 32-bit moments for each element.
_MOMENT_BYTES = 8

# All of these are chosen. A bucket of the first size still lets a collective run at full speed.
_SMALL_BUCKET_ELEMENTS = 50_000_000
# A smaller bucket is at most the present one, or the model, divided by this. The model counts as at least the next.
_BUCKET_DIVISOR = 4
_SMALLEST_MODEL = 4_000_000
_ROUND_SIZES = [step * 10**power for power in range(8) for step in (1, 2, 5)]


@dataclass(frozen=True)
class Plan:
    """Holds the arguments of the formulas below. Unlike a job's facts, none of them may be unknown."""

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
        """Returns one rank's bytes of something that ZeRO shards from stage `from_stage` on."""
        return round(bytes_per_element * self.parameters / (self.world_size if self.stage >= from_stage else 1))


def on_gpu(plan: Plan) -> dict[str, int]:
    """Returns one rank's bytes as backward ends."""
    # Stages 1 and 2 copy even fp32 weights. Stages 0 and 3 step those in place.
    has_masters = plan.weight_bytes < 4 or plan.stage in (1, 2)
    gradients = plan.share(4 if plan.fp32_gradients else plan.weight_bytes, from_stage=2)
    weights = plan.share(plan.weight_bytes, from_stage=3) + plan.frozen_share
    masters = plan.share(MASTER_BYTES, from_stage=1) if has_masters else 0
    return {
        categories.PARAMETER: 0 if plan.offload_param else weights,
        categories.MASTER_WEIGHT: 0 if plan.offload_optimizer else masters,
        categories.OPTIMIZER_STATE: 0 if plan.offload_optimizer else plan.share(_MOMENT_BYTES, from_stage=1),
        categories.GRADIENT: 0 if plan.offload_optimizer and plan.stage >= 2 else gradients,
    }


def on_host(plan: Plan) -> dict[str, int]:
    """Returns one rank's bytes once it has stepped. Staging and the rounding of pinned blocks come on top."""
    held = {categories.PARAMETER: 0, categories.MASTER_WEIGHT: 0, categories.OPTIMIZER_STATE: 0, categories.GRADIENT: 0}
    frozen = plan.frozen_bytes // plan.world_size
    if plan.offload_param:
        held[categories.PARAMETER] = plan.share(plan.weight_bytes, from_stage=3) + frozen
    if plan.offload_optimizer:
        gradient_bytes = MASTER_BYTES
        if plan.stage == 3:
            gradient_bytes += plan.weight_bytes
        held[categories.MASTER_WEIGHT] = plan.share(MASTER_BYTES, from_stage=1)
        held[categories.OPTIMIZER_STATE] = plan.share(_MOMENT_BYTES, from_stage=1)
        held[categories.GRADIENT] = plan.share(gradient_bytes, from_stage=1)
    return held


def deepspeeds_estimate(plan: Plan, largest_layer: int) -> int | None:
    """Returns GPU bytes by estimate_zero2/3_model_states_mem_needs, which take 16-bit weights for granted."""
    whole, shard = plan.parameters, plan.parameters / plan.world_size
    # The bytes per element below are those of DeepSpeed's own formulas.
    if plan.stage == 2:
        return 2 * whole if plan.offload_optimizer else round(2 * whole + 18 * shard)
    if plan.stage != 3:
        return None
    if plan.offload_param:
        return 4 * largest_layer
    return round(4 * largest_layer + (2 if plan.offload_optimizer else 18) * shard)


def small_bucket_elements(elements: int | None, model: int | None) -> int:
    """Returns a round size that is well below the present one and the model's."""
    limits = [_SMALL_BUCKET_ELEMENTS]
    if elements:
        limits.append(elements // _BUCKET_DIVISOR)
    if model:
        limits.append(max(model, _SMALLEST_MODEL) // _BUCKET_DIVISOR)
    return max((size for size in _ROUND_SIZES if size <= min(limits)), default=1)
