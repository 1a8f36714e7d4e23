"""What the input does not show of a job, and how far a prediction could be wrong for that.

`present_job.py` takes each unknown to be what is usual. Most unknowns have a bound: the most demanding value in common
use, under which the job is predicted again. One without a bound rules out "fits" wherever it bears on the answer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tracekit.frameworks.deepspeed import config_keys
from tracekit.measured_device import MeasuredDevice
from tracekit.memory.size_facts import has_frozen_weights
from tracekit.scenario import Scenario
from tracekit.settings import Changes, zero_sizes
from tracekit.units import FP32_BYTES
from tracekit.vocabulary import optimizers
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.host import GPUS_OF_A_MACHINE
from tracekit.whatif.state.reducing import STAGE_2_UPLOADS

# A limit of ZeRO-3's that the input does not give may be so many times DeepSpeed's default. It is chosen.
_RAISED_LIMIT = 2
# Weights of up to so many elements may stay gathered without adding up to much. Configs seldom go higher.
_MOST_PERSISTENT_ELEMENTS = 1_000_000
# ZeRO-1 holds all gradients at once. A job that never held this share of them is at stage 2.
_ALL_GRADIENTS = 0.9
# These are the fields of a scenario that hold ZeRO-3's sizes, with their keys in a config.
_STAGE_3_SIZES = {
    **{setting.key: setting.spellings[DEEPSPEED] for setting in zero_sizes() if setting.needs_stage == 3},
    "stage3_max_live_parameters": config_keys.MAX_LIVE,
    "stage3_prefetch_bucket_size": config_keys.PREFETCH,
}
_WEIGHT_TYPE = "the type of the weights"


@dataclass(frozen=True)
class AlternativeJob:
    """Another job that would have left the same capture."""

    values: Mapping[str, Any]  # These fields of the present scenario differ.

    def before_and_after(self, now: Scenario, after: Scenario, changes: Changes) -> tuple[Scenario, Scenario]:
        """Returns that job before and after the changes."""
        kept = {name: value for name, value in self.values.items() if name not in changes}
        return replace(now, **self.values), replace(after, **kept)


@dataclass(frozen=True)
class Unknowns:
    device: MeasuredDevice
    now: Scenario
    history: BlockHistory  # as it was recorded

    @cached_property
    def each_alone(self) -> dict[str, AlternativeJob]:
        """The job with one unknown at its most demanding, for each that has a bound. The keys name them in notes."""
        jobs = dict(self._demanding_settings())
        if fp32 := self._with_fp32_weights():
            jobs[_WEIGHT_TYPE] = fp32
        return jobs

    @cached_property
    def all_together(self) -> list[AlternativeJob]:
        """The job with all unknowns at their most demanding. Either type of weights may need more, so each is tried."""
        values = {name: value for _, one in self._demanding_settings() for name, value in one.values.items()}
        fp32 = self.each_alone.get(_WEIGHT_TYPE)
        return [AlternativeJob(values), AlternativeJob({**values, **fp32.values})] if fp32 else [AlternativeJob(values)]

    def unbounded(self, after: Scenario, changes: Changes, state_is_remade: bool) -> Iterator[str]:
        """Yields the names of the unknowns that bear on this change and have no bound."""
        now, facts = self.now, self.device.facts
        if state_is_remade and now.shards_on_gpu and not (now.world_size_known or now.ranks_follow_width):
            yield "the number of ranks"
        elif (
            now.state_model.may_replicate_shards
            and after.fsdp
            and after.world_size != now.world_size
            and self._may_replicate()
        ):
            yield "how many of the ranks hold copies of each other's shards"
        if state_is_remade or now.is_simulated:
            yield from self._unmodelled_in_deepspeed(after)
        has_frozen = self.device.footprint is not None and has_frozen_weights(facts, self.device.footprint)
        if has_frozen and not now.frozen_bytes and now.offload_param > after.offload_param:
            yield "the size of the frozen weights"
        if facts.checkpointing is None and changes.get("checkpointing") is False:
            yield "whether activations are recomputed now"

    def _unmodelled_in_deepspeed(self, after: Scenario) -> Iterator[str]:
        """Yields what the job's config makes DeepSpeed keep, at the changed job's stage, that has no model here."""
        config = self.device.facts.config
        if config is None:
            return
        if after.zero_stage == 3 and (config.count(config_keys.PERSISTENCE) or 0) > _MOST_PERSISTENT_ELEMENTS:
            yield "the weights that stay gathered under so high a stage3_param_persistence_threshold"
        if after.zero_stage == 1 and after.fp32_gradients and not after.offload_optimizer:
            yield "the whole 32-bit gradients that ZeRO-1 keeps under this grad_accum_dtype"

    def has_unfamiliar_optimizer(self) -> bool:
        """Tells whether the optimizer is known to be none of the common ones, so that Adam's state is no bound."""
        name = self.device.facts.optimizer
        return name is not None and optimizers.kind_of(name) is optimizers.UNKNOWN

    def _may_replicate(self) -> bool:
        """Tells whether the job may use hybrid sharding, under which more ranks need not make a shard smaller."""
        shards = self.device.footprint.weights.shards if self.device.footprint else 0
        stated = self.device.facts.certain.world_size
        return not self.now.is_simulated and (stated is None or shards not in (0, stated))

    def _demanding_settings(self) -> Iterator[tuple[str, AlternativeJob]]:
        """Yields the name of each unknown but the weights' type, and the job with it at its most demanding."""
        now, config = self.now, self.device.facts.config
        has_ended_a_step = any(one.step_end is not None for one in self.history.passes)
        began_a_step = has_ended_a_step or bool(self.device.footprint and self.device.footprint.optimizer_steps)
        if now.gradient_accumulation_steps == 1 and not began_a_step and not (config and config.accumulation):
            yield "whether gradients are accumulated", AlternativeJob({config_keys.ACCUMULATION: 2})
        if not now.world_size_known and not now.shards_on_gpu and now.framework is not None:
            yield "the number of ranks", AlternativeJob({"world_size": max(GPUS_OF_A_MACHINE, now.world_size)})
        if now.zero_stage and not now.is_simulated and (settings := dict(self._unstated_zero_settings())):
            yield "DeepSpeed's settings", AlternativeJob(settings)
        if now.zero_stage in (1, 2) and now.release is None:
            yield "DeepSpeed's release", AlternativeJob({"release": STAGE_2_UPLOADS[0]})

    def _unstated_zero_settings(self) -> Iterator[tuple[str, Any]]:
        """Yields each field of the scenario that no config gives, with its most demanding value."""
        now, config, footprint = self.now, self.device.facts.config, self.device.footprint
        if now.zero_stage == 3:
            for name, key in _STAGE_3_SIZES.items():
                if config is None or config.count(key) is None:
                    yield name, max(getattr(now, name), _RAISED_LIMIT * int(config_keys.DEFAULTS[key]))
        if config or now.zero_stage == 3:
            return
        yield "fp32_gradients", True
        has_reduced = any(one.end is not None for one in self.history.passes)
        if not (footprint and footprint.buckets and has_reduced):
            # A bucket that was not seen is taken to be the default, which is large. Overlap doubles it.
            yield "overlap_comm", True
        if footprint is None or footprint.most_gradients >= _ALL_GRADIENTS * footprint.weights.trained_bytes:
            yield "zero_stage", 1

    def _with_fp32_weights(self) -> AlternativeJob | None:
        """Returns the job with 32-bit weights, which have fewer masters but larger buckets and gathers."""
        now = self.now
        if now.weight_bytes_known or (now.zero_stage and "world_size" in now.inferred):
            return None
        values = {"weight_bytes": FP32_BYTES}
        if self.device.facts.certain.parameters is None:
            values["parameters"] = now.parameters * now.weight_bytes // FP32_BYTES
        else:
            # Less of the weights' bytes is then left for frozen ones.
            values["frozen_bytes"] = max(0, now.frozen_bytes - now.parameters * (FP32_BYTES - now.weight_bytes))
        if now.ranks_follow_width:
            values["world_size"] = now.world_size * now.weight_bytes // FP32_BYTES
        return AlternativeJob(values)
