"""What a job's settings imply for its model state and its reduction buckets, beside what was measured."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tracekit.evidence.job import JobFacts
from tracekit.evidence.plan import ModelSizes
from tracekit.frameworks.deepspeed import config_keys, sizing
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig, release
from tracekit.memory.footprint import Footprint, MeasuredBuckets
from tracekit.scenario import USUAL_WEIGHT_BYTES, Scenario
from tracekit.settings import FP32, NVME, parse_changes, zero_sizes
from tracekit.units import MIB, scientific
from tracekit.vocabulary import categories
from tracekit.vocabulary.frameworks import ACCELERATE, DEEPSPEED, FSDP, TRAINER


@dataclass(frozen=True)
class ExpectedState:
    """A DeepSpeed job's scenario, from which `sizing.py` works out its model state, and the bytes measured."""

    scenario: Scenario
    measured: dict[str, int]  # This is empty without a capture.
    deepspeeds_estimate: int | None
    assumptions: tuple[str, ...]  # The scenario needed these, and the facts do not give them for certain.


def expected_state(facts: JobFacts, footprint: Footprint | None) -> ExpectedState | None:
    """Works out one rank's model state under DeepSpeed, if the size of the model is known."""
    # A plan's state is worked out from its settings in the first place.
    if facts.strategy != DEEPSPEED or facts.zero_stage is None or not facts.parameters or facts.simulation:
        return None
    job, measured = stated_scenario(facts, footprint), {}
    if footprint:
        job = replace(job, frozen_bytes=_frozen_bytes(job, footprint))
        measured = _measured_state(job, footprint)
    estimate = sizing.deepspeeds_estimate(job, job.largest_weight_bytes // job.weight_bytes)
    return ExpectedState(job, measured, estimate, tuple(_assumptions(facts)))


def stated_scenario(facts: JobFacts, footprint: Footprint | None) -> Scenario:
    """Turns the job's facts and its config into a scenario. What they leave out takes its default."""
    job = Scenario(
        state_model=facts.state_model,
        parameters=facts.parameters or 0,
        weight_bytes=facts.weight_bytes or USUAL_WEIGHT_BYTES,
        largest_weight_bytes=footprint.weights.largest_bytes if footprint else 0,
        has_other_offload=bool(facts.optimizer_on_host) and facts.strategy != DEEPSPEED,
        micro_batch=facts.micro_batch,
        sequence_length=facts.sequence_length,
        gradient_accumulation_steps=facts.gradient_accumulation_steps or 1,
        world_size=facts.world_size or facts.ranks_seen,
        zero_stage=facts.zero_stage or 0,
        checkpointing=bool(facts.checkpointing),
        offload_optimizer=bool(facts.offload_optimizer),
        offload_param=bool(facts.offload_param),
        overlap_comm=bool(facts.overlap_comm),
        expandable_segments=bool(facts.expandable_segments),
        tokens=facts.tokens,
        stage3_prefetch_bucket_size=_count_or_default(facts.config, config_keys.PREFETCH),
        stage3_max_live_parameters=_count_or_default(facts.config, config_keys.MAX_LIVE),
        fsdp=facts.strategy == FSDP,
        accumulates_unsharded=not {ACCELERATE, TRAINER}.isdisjoint(facts.frameworks),
        release=release(facts.deepspeed_version),
        world_size_known=facts.world_size is not None,
        weight_bytes_known=facts.weight_bytes is not None,
    )
    if facts.simulation:
        job = replace(job, is_simulated=True).with_values(parse_changes(facts.simulation.settings))
        job = with_sizes(job, facts.simulation.sizes)
    return _with_config(job, facts.config) if facts.config else job


def with_sizes(job: Scenario, sizes: ModelSizes) -> Scenario:
    """Returns the job with the model that a dry run counted."""
    return replace(
        job,
        parameters=sizes.parameters,
        frozen_bytes=sizes.frozen_bytes,
        weight_bytes=sizes.weight_bytes,
        embedding_bytes=sizes.embedding_bytes,
        vocabulary_bytes=sizes.vocabulary_bytes,
        largest_weight_bytes=sizes.largest_weight_bytes,
        layer_bytes=sizes.layer_bytes,
        factored_bytes=sizes.factored_bytes,
        fp32_shards=job.fsdp and job.precision != FP32,
        weight_bytes_known=True,
    )


def _with_config(job: Scenario, config: DeepSpeedConfig) -> Scenario:
    sizes: dict[str, Any] = {}
    for setting in zero_sizes():
        size = config.count(setting.spellings[DEEPSPEED])
        if size is not None and size >= (setting.value_type.least or 0):
            sizes[setting.key] = size
    block = config_keys.OFFLOAD_OPTIMIZER if config.offload_optimizer else config_keys.OFFLOAD_PARAM
    is_offloaded = config.offload_optimizer or config.offload_param
    return replace(
        job,
        **sizes,
        # Memory is taken to be pinned unless the config shows otherwise.
        pin_memory=not is_offloaded or config.get(f"{block}.pin_memory") is not False,
        # The lower stages keep the optimizer in RAM, whatever the device.
        optimizer_on_nvme=config.stage == 3 and config.get(f"{config_keys.OFFLOAD_OPTIMIZER}.device") == NVME,
        weights_on_nvme=config.stage == 3 and config.get(f"{config_keys.OFFLOAD_PARAM}.device") == NVME,
        fp32_gradients=config.get(config_keys.ACCUMULATION_TYPE) == "fp32",
        bf16=not config.get("fp16.enabled"),
    )


def _count_or_default(config: DeepSpeedConfig | None, key: str) -> int:
    given = config.count(key) if config else None
    return int(config_keys.DEFAULTS[key]) if given is None else given


def _assumptions(facts: JobFacts) -> Iterator[str]:
    if facts.weight_bytes is None:
        yield "16-bit weights"
    if facts.is_estimated("world_size"):
        yield "the number of ranks that the shards imply"
    if facts.world_size is None:
        yield "one rank" if facts.ranks_seen == 1 else "no more ranks than the files show"
    if facts.is_estimated("offload_param"):
        yield "offloaded weights"


def _frozen_bytes(job: Scenario, footprint: Footprint) -> int:
    """Returns the bytes of the whole model's frozen weights."""
    trained = job.parameters * job.weight_bytes
    if not footprint.weights.shows_frozen_ones(trained):
        return 0
    whole = footprint.after_backward.get(categories.PARAMETER, 0)
    if job.zero_stage == 3:
        whole *= job.world_size
    return max(0, whole - trained)


def _measured_state(job: Scenario, footprint: Footprint) -> dict[str, int]:
    measured = {category: footprint.after_backward.get(category, 0) for category in categories.MODEL_STATE}
    # The optimizer's state may be made only after the last backward pass of the capture.
    measured[categories.OPTIMIZER_STATE] = footprint.category_peaks.get(categories.OPTIMIZER_STATE, 0)
    measured[categories.GRADIENT] = footprint.kept_gradients
    if job.zero_stage < 2:
        measured[categories.GRADIENT] = max(footprint.kept_gradients, footprint.most_gradients)
    return measured


# A trace rounds a block's size up. In a bucket of fewer elements than this, the rounding is too large a part to undo.
_SMALLEST_ROUNDED_BUCKET = 10**7
# Rounding is taken to have added at most one element in so many.
_ROUNDING_ONE_IN = 50


@dataclass(frozen=True)
class BucketSetting:
    """The reduce_bucket_size that a job ran with, and the memory that its buckets take."""

    elements: int
    element_bytes: int
    count: int
    source: str  # This is "config", "default" or "inferred".
    measured: bool

    @property
    def size(self) -> int:
        return self.elements * self.element_bytes * self.count

    def __str__(self) -> str:
        source = "" if self.source == "config" else f" ({self.source})"
        times = {1: "", 2: ", twice with overlap_comm"}.get(self.count, f", {self.count} times")
        return f"reduce_bucket_size = {scientific(self.elements)} elements{source} x {self.element_bytes} bytes{times}"


def bucket_setting(facts: JobFacts, footprint: Footprint | None) -> BucketSetting | None:
    """Returns the buckets that were measured, or else those of the config if the input could not have shown them."""
    config, width = facts.config, facts.weight_bytes or USUAL_WEIGHT_BYTES
    elements = config.reduce_bucket_size if config else None
    source = "config" if config and config_keys.BUCKET in config.given else "default"
    if footprint and footprint.buckets:
        return _measured_buckets(footprint.buckets, elements, width, source, footprint.contents.requested_sizes)
    if not (config and elements and facts.zero_stage) or (footprint and footprint.contents.older_blocks):
        return None
    if config.get(config_keys.CONTIGUOUS) is False and not facts.offload_optimizer:
        return None
    count = 2 if facts.overlap_comm and facts.zero_stage < 3 else 1
    return BucketSetting(elements, width, count, source, measured=False)


def _measured_buckets(
    buckets: MeasuredBuckets, configured: int | None, width: int, source: str, exact: bool
) -> BucketSetting:
    """Returns the configured size if the measured buckets match it, or else the roundest size that would."""
    # Gradients may be reduced in another type than the weights have.
    other_width = 4 if width == 2 else 2
    for element_bytes in (width, other_width):
        if configured and 0 <= buckets.each - configured * element_bytes <= MIB:
            return BucketSetting(configured, element_bytes, buckets.count, source, measured=True)
    elements, slack = buckets.each // width, 0
    if not exact and elements >= _SMALLEST_ROUNDED_BUCKET:
        # A trace's block can be up to 1 MiB larger than what was asked for.
        slack = min(MIB // width, elements // _ROUNDING_ONE_IN)
    roundest_first = (elements // 10**power * 10**power for power in reversed(range(len(str(elements)))))
    setting = next(guess for guess in roundest_first if elements - guess <= slack)
    return BucketSetting(setting, width, buckets.count, "inferred", measured=True)
