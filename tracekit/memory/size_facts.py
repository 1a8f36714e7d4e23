"""The last step in resolving a job's facts: those that only the sizes of its blocks imply."""

from __future__ import annotations

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.sizing import MASTER_BYTES
from tracekit.memory.footprint import Footprint
from tracekit.memory.model_size import whole_number
from tracekit.scenario import USUAL_WEIGHT_BYTES
from tracekit.vocabulary import categories
from tracekit.vocabulary.frameworks import DEEPSPEED

# Masters have 4 bytes an element, and so twice the bytes of 16-bit weights. This ratio tells those from 32-bit ones.
WIDER_MASTERS = 1.5
# A bucket within this many bytes of DeepSpeed's default in 32 bits is taken for it. A trace adds at most 1 MiB.
_DEFAULT_BUCKET_SLACK = 2e6


def with_size_facts(facts: JobFacts, footprint: Footprint) -> JobFacts:
    """Adds the bytes of a weight's element and, under DeepSpeed, the parameters, the ranks and weight offload."""
    facts = facts.with_defaults(FactSource.SIZES, weight_bytes=_element_bytes(facts, footprint))
    if facts.strategy != DEEPSPEED or facts.zero_stage is None:
        return facts
    width = facts.weight_bytes or USUAL_WEIGHT_BYTES
    facts = facts.with_defaults(FactSource.SIZES, world_size=ranks_from_setup(facts, footprint))
    facts = facts.with_defaults(FactSource.SIZES, parameters=_trained_elements(facts, footprint, width) or None)
    if not facts.parameters:
        return facts
    facts = facts.with_defaults(FactSource.SIZES, world_size=ranks_from_shard_size(facts, footprint))
    if not facts.config and facts.zero_stage == 3 and facts.offload_optimizer and not facts.offload_param:
        assert facts.parameters
        held = footprint.after_backward
        room_for_shards = held.get(categories.PARAMETER, 0) + held.get(categories.BEFORE_CAPTURE, 0)
        if room_for_shards < facts.parameters * width / (facts.world_size or facts.ranks_seen) / 2:
            facts = facts.with_overrides(FactSource.SIZES, offload_param=True)
    return facts


def ranks_from_setup(facts: JobFacts, footprint: Footprint) -> int | None:
    """Returns the number of ranks, if the capture shows set-up cutting the weights into shards."""
    shards = footprint.weights.shards
    return shards if facts.shards_weights and shards >= facts.ranks_seen else None


def ranks_from_shard_size(facts: JobFacts, footprint: Footprint) -> int | None:
    """Returns the number of ranks, if the trained weights are a whole multiple of this rank's shard under ZeRO."""
    shard = _shard_elements(facts, footprint, facts.weight_bytes or USUAL_WEIGHT_BYTES)
    if not (facts.zero_stage and facts.parameters and shard):
        return None
    ranks = whole_number(facts.parameters / shard)
    return ranks if ranks and ranks >= facts.ranks_seen else None


def has_frozen_weights(facts: JobFacts, footprint: Footprint) -> bool:
    return facts.adapters or footprint.weights.shows_frozen_ones(footprint.weights.trained_bytes)


def _shard_elements(facts: JobFacts, footprint: Footprint, width: int) -> float:
    """Returns this rank's share of the trained weights under ZeRO, or 0 where nothing shows it."""
    held = footprint.after_backward
    if masters := held.get(categories.MASTER_WEIGHT):
        return masters / MASTER_BYTES
    # Frozen weights have shards too.
    holds_trained_shards = (
        facts.zero_stage == 3 and not facts.offload_param and not has_frozen_weights(facts, footprint)
    )
    if holds_trained_shards and (shards := held.get(categories.PARAMETER)):
        return shards / width
    return footprint.weights.shard_elements


def _element_bytes(facts: JobFacts, footprint: Footprint) -> int | None:
    held = footprint.after_backward
    if by_shapes := footprint.weights.element_bytes():
        return by_shapes
    if facts.zero_stage == 3 and held.get(categories.PARAMETER) and not facts.offload_optimizer:
        # Frozen weights have no masters, and neither do they have gradients.
        trained = min(held[categories.PARAMETER], held.get(categories.GRADIENT, 0))
        return 2 if held.get(categories.MASTER_WEIGHT, 0) > WIDER_MASTERS * trained else 4
    # No round number of 16-bit elements gives DeepSpeed's default in 32 bits by chance.
    default_in_32_bits = 4 * int(config_keys.DEFAULTS[config_keys.BUCKET])
    if footprint.buckets and abs(footprint.buckets.each - default_in_32_bits) < _DEFAULT_BUCKET_SLACK:
        return 4
    return None


def _trained_elements(facts: JobFacts, footprint: Footprint, width: int) -> int:
    """Returns the number of trained parameters, or 0. `width` is the bytes of one."""
    weights, held = footprint.weights, footprint.after_backward
    if weights.trained_elements:
        return weights.trained_elements
    by_masters = held.get(categories.MASTER_WEIGHT, 0) // MASTER_BYTES * (facts.world_size or 0)
    if by_gradients := weights.trained_bytes // width:
        # Activations of a weight's size may pass for gradients, and masters never do.
        is_miscounted = (
            ranks_from_setup(facts, footprint) and by_masters and whole_number(by_gradients / by_masters) != 1
        )
        return by_masters if is_miscounted else by_gradients
    # No backward pass was finished, so only what set-up kept can tell.
    if facts.zero_stage in (1, 2) and weights.flat_bytes:
        return weights.flat_bytes // width
    if facts.zero_stage != 3 and not facts.adapters:
        return held.get(categories.PARAMETER, 0) // width
    return by_masters
