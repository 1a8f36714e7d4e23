"""The bytes of model state that DeepSpeed holds for a scenario, on the GPU and on the host."""

from __future__ import annotations

from tracekit.frameworks.deepspeed import config_keys
from tracekit.scenario import Scenario
from tracekit.vocabulary import categories

MASTER_BYTES = 4

# These limits are chosen, not measured. A bucket of this size still lets a collective run at full speed.
_SMALL_BUCKET_ELEMENTS = 50_000_000
# A suggested bucket is at most the present one divided by this, and at most the model divided by this.
_BUCKET_DIVISOR = 4
# A smaller model counts as having this many parameters.
_SMALLEST_MODEL = 4_000_000
_ROUND_SIZES = [step * 10**power for power in range(8) for step in (1, 2, 5)]


def on_gpu(job: Scenario) -> dict[str, int]:
    """Returns one rank's bytes of each category at the end of backward."""
    # Stages 1 and 2 copy even fp32 weights. Stages 0 and 3 step those in place.
    has_masters = job.weight_bytes < 4 or job.zero_stage in (1, 2)
    gradients = job.share(4 if job.fp32_gradients else job.weight_bytes, from_stage=2)
    weights = job.share(job.weight_bytes, from_stage=3) + job.frozen_share
    masters = job.share(MASTER_BYTES, from_stage=1) if has_masters else 0
    return {
        categories.PARAMETER: 0 if job.offload_param else weights,
        categories.MASTER_WEIGHT: 0 if job.offload_optimizer else masters,
        categories.OPTIMIZER_STATE: 0 if job.offload_optimizer else _optimizer_state(job),
        categories.GRADIENT: 0 if job.offload_optimizer and job.zero_stage >= 2 else gradients,
    }


def on_host(job: Scenario) -> dict[str, int]:
    """Returns one rank's bytes once it has stepped. Staging and the rounding of pinned blocks come on top."""
    held = {categories.PARAMETER: 0, categories.MASTER_WEIGHT: 0, categories.OPTIMIZER_STATE: 0, categories.GRADIENT: 0}
    frozen = job.frozen_bytes // job.world_size
    if job.offload_param:
        held[categories.PARAMETER] = job.share(job.weight_bytes, from_stage=3) + frozen
    if job.offload_optimizer:
        gradient_bytes = MASTER_BYTES
        if job.zero_stage == 3:
            gradient_bytes += job.weight_bytes
        held[categories.MASTER_WEIGHT] = job.share(MASTER_BYTES, from_stage=1)
        held[categories.OPTIMIZER_STATE] = _optimizer_state(job)
        held[categories.GRADIENT] = job.share(gradient_bytes, from_stage=1)
    return held


def on_nvme(job: Scenario) -> int:
    """Returns the bytes that one rank keeps on its disk."""
    state = on_host(job)
    weights = state.pop(categories.PARAMETER)
    return (sum(state.values()) if job.optimizer_on_nvme else 0) + (weights if job.weights_on_nvme else 0)


def _optimizer_state(job: Scenario) -> int:
    return job.share(job.optimizer_moments * MASTER_BYTES, from_stage=1)


def deepspeeds_estimate(job: Scenario, largest_layer: int) -> int | None:
    """Returns the GPU bytes that DeepSpeed's estimate_zero2/3_model_states_mem_needs give, for 16-bit weights."""
    whole, shard = job.parameters, job.parameters / job.world_size
    # The bytes per element below are those of DeepSpeed's own formulas.
    if job.zero_stage == 2:
        return 2 * whole if job.offload_optimizer else round(2 * whole + 18 * shard)
    if job.zero_stage != 3:
        return None
    if job.offload_param:
        return 4 * largest_layer
    return round(4 * largest_layer + (2 if job.offload_optimizer else 18) * shard)


def small_bucket_elements(elements: int | None, parameters: int | None) -> int:
    """Returns a round bucket size, well below both the present one (`elements`) and the model's `parameters`."""
    limits = [_SMALL_BUCKET_ELEMENTS]
    if elements:
        limits.append(elements // _BUCKET_DIVISOR)
    if parameters:
        limits.append(max(parameters, _SMALLEST_MODEL) // _BUCKET_DIVISOR)
    return max((size for size in _ROUND_SIZES if size <= min(limits)), default=1)


def live_parameters_for(now: Scenario, reuse_distance: int) -> int:
    """Returns the limit on live weights that a prediction takes to go with a new reuse distance.

    It allows that many, and is otherwise no more than usual.
    """
    default = int(config_keys.DEFAULTS[config_keys.MAX_LIVE])
    wanted = min(now.stage3_max_live_parameters, max(reuse_distance, default))
    return max(wanted, reuse_distance) if reuse_distance > now.stage3_max_reuse_distance else wanted
