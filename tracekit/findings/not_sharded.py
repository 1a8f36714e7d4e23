"""ZeRO is configured, and each rank holds the whole model all the same."""

from __future__ import annotations

from dataclasses import replace

from tracekit.device import Device
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_room
from tracekit.frameworks.deepspeed import sizing
from tracekit.units import format_bytes
from tracekit.vocabulary import categories, phases

_EXPLANATION = """\
Sharding divides model state by the number of ranks. This is raised when a job has several ranks and
one of them holds about as much as a single rank would, or when a ZeRO-3 job's peak or failure comes
while a rank holds the whole model in set-up. More GPUs do not help in either case.

The model was usually built before DeepSpeed's config or the process group existed, so that zero.Init
was off or saw a world of one. Ranks that split the model by tensor or pipeline parallelism do not
share state either; the config's batch sizes tell them apart."""

_MODEL_PARALLEL = ("tensor_parallel.autotp_size", "pipeline.stages")
# A rank holds the whole if it holds the first share, where sharding would leave it under the second. Both are chosen
# to lie between one rank's share and two ranks'.
_WHOLE = 0.8
_EXPECTED_AT_MOST = 0.6


def _on_device(device: Device) -> Claim | None:
    return _in_training(device) or _in_setup(device)


def _sharing_ranks(device: Device) -> int:
    """Counts the ranks that should share the model state.

    ZeRO shards over the data-parallel ranks only. Processes that each saw a world of one are still several.
    """
    config, world = device.facts.config, device.facts.certain.world_size or 1
    if config and any(key.startswith(_MODEL_PARALLEL) for key in config.given):
        return config.world_size or 1
    return min(world, (config.world_size if config else None) or world) if world > 1 else device.facts.ranks_seen


def _in_training(device: Device) -> Claim | None:
    found = device.expected_state
    if not found or not found.measured or not device.footprint or not device.footprint.weights.trained_bytes:
        return None
    ranks = _sharing_ranks(device)
    alone, shared = (sizing.on_gpu(replace(found.scenario, world_size=n, frozen_bytes=0)) for n in (1, ranks))
    for category in (categories.MASTER_WEIGHT, categories.OPTIMIZER_STATE, categories.PARAMETER):
        held = found.measured[category]
        mixed_with_frozen = category == categories.PARAMETER and found.scenario.frozen_bytes
        if (
            shared[category] < _EXPECTED_AT_MOST * alone[category]
            and held > _WHOLE * alone[category]
            and not mixed_with_frozen
        ):
            evidence = (
                f"it holds {format_bytes(held)} of {categories.in_words(category)}, "
                f"where {ranks} ranks would hold {format_bytes(shared[category])} each"
            )
            fixes = (
                for_room.ONE_LAUNCHER(),
                for_room.BUILD_SHARDED(),
            )
            title = f"ZeRO-{found.scenario.zero_stage} is not sharding: this rank holds the whole model's state"
            return Claim("warning", title, (evidence,), fixes, ("more GPUs",), size=held - shared[category])
    return None


def _in_setup(device: Device) -> Claim | None:
    moment, facts = device.oom.moment if device.oom else device.peak, device.facts
    ranks = _sharing_ranks(device)
    if not moment or moment.phase != phases.SETUP or facts.zero_stage != 3 or facts.zero_init or ranks < 2:
        return None
    if (held := moment.of(categories.PARAMETER)) < _WHOLE * moment.size or not held:
        return None
    evidence = f"{format_bytes(held)} of weights are on the GPU before DeepSpeed shards them"
    return Claim(
        "warning",
        "Each rank builds the whole model",
        (evidence,),
        (for_room.BUILD_SHARDED(),),
        ("more GPUs",),
        size=held,
    )


CHECK = Check(
    "sharding-not-in-effect",
    "Each rank holds the whole model despite ZeRO",
    _EXPLANATION,
    on_device=_on_device,
    needs=needs.SHARDING,
)
