"""The model state that the set-up calls for, beside what was measured."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit import categories as cat
from tracekit import ds_config as ds
from tracekit import sizing
from tracekit.footprint import Buckets, Footprint
from tracekit.logged import Job
from tracekit.settings import DEEPSPEED, Settings
from tracekit.units import MIB, scientific
from tracekit.weights import Weights

BY_SHARDS = "the number of ranks that the shards imply"


@dataclass(frozen=True)
class Expectation:
    plan: sizing.Plan
    measured: dict[str, int]  # empty without a capture
    deepspeeds_estimate: int | None
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class BucketSetting:
    """Reduction buckets, tied to the key that sized them."""

    elements: int
    element_bytes: int
    count: int
    source: str  # "config", "default" or "inferred"
    measured: bool

    @property
    def size(self) -> int:
        return self.elements * self.element_bytes * self.count

    def __str__(self) -> str:
        source = "" if self.source == "config" else f" ({self.source})"
        times = {1: "", 2: ", twice with overlap_comm"}.get(self.count, f", {self.count} times")
        return f"reduce_bucket_size = {scientific(self.elements)} elements{source} x {self.element_bytes} bytes{times}"


def element_bytes(settings: Settings, footprint: Footprint | None) -> int | None:
    """Of the weights that forward uses."""
    if settings.weight_bytes or footprint is None:
        return settings.weight_bytes
    held, weights = footprint.after_backward, footprint.weights
    if weights.element_bytes():
        return weights.element_bytes()
    if settings.zero_stage == 3 and held.get(cat.PARAMETER) and not settings.offload_optimizer:
        return 2 if held.get(cat.MASTER_WEIGHT, 0) > 1.5 * min(held[cat.PARAMETER], held.get(cat.GRADIENT, 0)) else 4
    # No round number of 16-bit elements gives DeepSpeed's default in 32 bits by chance.
    return 4 if footprint.buckets and abs(footprint.buckets.each - 2e9) < 2e6 else None


def bucket_setting(settings: Settings, footprint: Footprint | None) -> BucketSetting | None:
    config, width = settings.config, element_bytes(settings, footprint)
    elements = config.reduce_bucket_size if config else None
    source = "config" if config and ds.BUCKET in config.given else "default"
    if footprint and footprint.buckets:
        return _measured_buckets(footprint.buckets, elements, width or 2, source, footprint.rounded_sizes)
    if not (config and elements and config.stage) or (footprint and not footprint.rounded_sizes):
        return None
    if config.get(ds.CONTIGUOUS) is False and not config.offload_optimizer:
        return None
    return BucketSetting(elements, width or 2, 2 if config.overlap_comm and config.stage < 3 else 1, source, False)


def _measured_buckets(
    buckets: Buckets, configured: int | None, width: int, source: str, rounded: bool
) -> BucketSetting:
    for size in (width, 6 - width):
        if configured and 0 <= buckets.each - configured * size <= MIB:
            return BucketSetting(configured, size, buckets.count, source, True)
    elements = buckets.each // width
    # A trace's block can be up to 1 MiB larger than what was asked for.
    slack = min(MIB // width, elements // 50) if rounded and elements >= 10**7 else 0
    guesses = (elements // 10**power * 10**power for power in reversed(range(len(str(elements)))))
    return BucketSetting(next(n for n in guesses if elements - n <= slack), width, buckets.count, "inferred", True)


def expect(settings: Settings, footprint: Footprint | None, job: Job) -> Expectation | None:
    if settings.framework != DEEPSPEED or settings.zero_stage is None:
        return None
    assumptions = []
    width = element_bytes(settings, footprint)
    if width is None:
        assumptions.append("16-bit weights")
    width = width or 2
    held = footprint.after_backward if footprint else {}
    parameters = job.parameters or (_trained_elements(settings, footprint, width) if footprint else 0)
    ranks = settings.world_size
    if not parameters:
        return None
    if not ranks:
        shard = shard_elements(settings, footprint, width)
        if shard and settings.zero_stage:
            ranks = max(1, round(parameters / shard))
            assumptions.append(BY_SHARDS)
        else:
            ranks = job.ranks_seen
            assumptions.append("one rank" if ranks == 1 else "no more ranks than the files show")
    offload_param = settings.offload_param
    unconfigured = footprint is not None and not settings.config and settings.zero_stage == 3
    room = held.get(cat.PARAMETER, 0) + held.get(cat.BEFORE_CAPTURE, 0)
    if unconfigured and settings.offload_optimizer and not offload_param and room < parameters * width / ranks / 2:
        offload_param = True
        assumptions.append("offloaded weights")
    whole = held.get(cat.PARAMETER, 0) * (ranks if settings.zero_stage == 3 else 1)
    plan = sizing.Plan(
        parameters=parameters,
        world_size=ranks,
        stage=settings.zero_stage,
        weight_bytes=width,
        offload_optimizer=settings.offload_optimizer,
        offload_param=offload_param,
        fp32_gradients=bool(settings.config and settings.config.get(ds.ACCUMULATION_TYPE) == "fp32"),
        frozen_bytes=max(0, whole - parameters * width) if _has_frozen(footprint, parameters * width) else 0,
    )
    largest = footprint.weights.largest_bytes // width if footprint else 0
    measured = {category: held.get(category, 0) for category in cat.MODEL_STATE} if footprint else {}
    if footprint:
        measured[cat.OPTIMIZER_STATE] = footprint.highs.get(cat.OPTIMIZER_STATE, 0)
        measured[cat.GRADIENT] = max(footprint.kept_gradients, footprint.most_gradients * (plan.stage < 2))
    return Expectation(plan, measured, sizing.deepspeeds_estimate(plan, largest), tuple(assumptions))


def shard_elements(settings: Settings, footprint: Footprint | None, width: int) -> float:
    """This rank's share of the trained weights under ZeRO, or 0 where nothing shows it."""
    if footprint is None:
        return 0
    held, weights_sharded = footprint.after_backward, settings.zero_stage == 3 and not settings.offload_param
    on_gpu = held.get(cat.MASTER_WEIGHT, 0) / 4 or held.get(cat.PARAMETER, 0) / width * weights_sharded
    return on_gpu or footprint.weights.shard_elements


def _has_frozen(footprint: Footprint | None, trained_bytes: int) -> bool:
    weights = footprint.weights if footprint else Weights()
    return weights.frozen_elements > 0 or weights.built_bytes > 2.1 * trained_bytes


def _trained_elements(settings: Settings, footprint: Footprint, width: int) -> int:
    weights, held = footprint.weights, footprint.after_backward
    if weights.trained_elements or weights.trained_bytes:
        return weights.trained_elements or weights.trained_bytes // width
    # No backward pass was finished, so only what set-up kept can tell.
    if settings.zero_stage != 3 and not settings.adapters:
        return held.get(cat.PARAMETER, 0) // width
    return held.get(cat.MASTER_WEIGHT, 0) // 4 * (settings.world_size or 0)
