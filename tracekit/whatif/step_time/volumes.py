"""How much a step moves and computes beside its passes, for given settings. Each figure is one rank's."""

from __future__ import annotations

from tracekit.frameworks.deepspeed.sizing import MASTER_BYTES
from tracekit.scenario import Scenario


def stepped_elements(setup: Scenario) -> float:
    return setup.parameters / (setup.world_size if setup.sharding_stage else 1)


def reductions(setup: Scenario) -> int:
    """Returns how often a step reduces its gradients. Only sharded ones must be reduced in every micro-step."""
    return setup.gradient_accumulation_steps if setup.sharding_stage >= 2 else 1


def gathers(setup: Scenario) -> float:
    """Returns how often a step gathers the sharded weights. Those within the reuse distance stay for backward."""
    if setup.state_model.shards_everything:
        return 2 * setup.gradient_accumulation_steps
    if setup.zero_stage != 3:
        return 0
    elements = _model_bytes(setup) / setup.weight_bytes
    kept = min(1, setup.stage3_max_reuse_distance / elements) if elements else 1
    return (2 - kept) * setup.gradient_accumulation_steps


def bytes_to_host(setup: Scenario) -> float:
    """The 32-bit gradients go there once, and the running sum in each micro-step that reduces."""
    if not setup.offload_optimizer:
        return 0
    sums = reductions(setup) if setup.zero_stage == 3 or reductions(setup) > 1 else 0
    return stepped_elements(setup) * (MASTER_BYTES + sums * setup.weight_bytes)


def bytes_to_gpu(setup: Scenario) -> float:
    """The running sum comes back to be added to, and the stepped weights once. `bytes_fetched` are apart."""
    if not setup.offload_optimizer:
        return 0
    sums = reductions(setup) if setup.zero_stage == 3 else reductions(setup) - 1
    weights = 0 if setup.offload_param else 1
    return stepped_elements(setup) * (sums + weights) * setup.weight_bytes


def bytes_fetched(setup: Scenario) -> float:
    return gathers(setup) * _model_bytes(setup) / setup.world_size if setup.offload_param else 0


def bytes_on_disk(setup: Scenario) -> float:
    """Returns what a step reads from NVMe and writes to it."""
    # A step reads and writes the masters and the optimizer's state.
    per_element = 2 * (1 + setup.optimizer_moments) * MASTER_BYTES
    swapped = per_element * stepped_elements(setup) if setup.optimizer_on_nvme else 0
    return swapped + (bytes_fetched(setup) if setup.weights_on_nvme else 0)


def bytes_on_the_bus(setup: Scenario) -> float:
    """Returns what a rank sends in a step's collectives. An all-reduce sends its bytes twice."""
    trained = setup.parameters * setup.weight_bytes
    scatters = setup.sharding_stage == 3
    sent = reductions(setup) * trained * (1 if scatters else 2) + gathers(setup) * _model_bytes(setup)
    if setup.zero_stage in (1, 2):
        sent += trained  # The stepped shards are gathered.
    return sent * (setup.world_size - 1) / setup.world_size


def buckets(setup: Scenario) -> float:
    """Returns how many buckets ZeRO fills in one reduction of all the gradients."""
    if not setup.zero_stage:
        return 0
    return max(1, setup.parameters / setup.reduce_bucket_size)


def overlaps(setup: Scenario) -> bool:
    """Tells whether collectives run beside the passes, as DDP's and FSDP's always do."""
    return setup.state_model.always_overlaps or (setup.overlap_comm and setup.zero_stage > 0)


def _model_bytes(setup: Scenario) -> int:
    return setup.parameters * setup.weight_bytes + setup.frozen_bytes
