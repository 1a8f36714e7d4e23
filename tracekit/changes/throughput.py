"""Samples a second, for runs whose steps differ in size or whose logs give nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from tracekit.changes import noise
from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.evidence.job import JobFacts
from tracekit.frameworks.deepspeed import config_keys


@dataclass(frozen=True)
class RateChange:
    """The change in throughput between two logs. Each list has the seconds that a sample took, at each report."""

    before: list[float]
    after: list[float]

    @property
    def significant(self) -> bool:
        least = max(noise.time_floor(self.before, self.after), noise.time_noise(self.before, self.after))
        return abs(fmean(self.after) - fmean(self.before)) > least

    @property
    def worse(self) -> bool:
        return self.significant and fmean(self.after) > fmean(self.before)

    def __str__(self) -> str:
        return f"from {1 / fmean(self.before):,.4g} to {1 / fmean(self.after):,.4g} samples a second"


def logged_rates(a: Device, b: Device) -> RateChange | None:
    """Returns the change in throughput, if both runs' logs report samples a second."""
    rates = [device.log.samples_per_second if device.log else [] for device in (a, b)]
    # The first report holds warm-up.
    return RateChange(*([1 / rate for rate in found[1:] or found] for found in rates)) if all(rates) else None


def samples_ratio(time: TimeChange) -> float | None:
    """Returns B's samples in a step over A's, if the configs show them."""
    before, after = time.a.facts, time.b.facts
    if not (before.config and after.config):
        return None
    total_before, total_after = (config.count(config_keys.GLOBAL_BATCH) for config in (before.config, after.config))
    if total_before and total_after:
        return total_after / total_before
    own_before, own_after = _samples_of_a_rank(before), _samples_of_a_rank(after)
    if not (own_before and own_after):
        return None
    more_ranks = after.world_size / before.world_size if before.world_size and after.world_size else 1
    return own_after * more_ranks / own_before


def _samples_of_a_rank(facts: JobFacts) -> int | None:
    if facts.micro_batch and facts.gradient_accumulation_steps:
        return facts.micro_batch * facts.gradient_accumulation_steps
    return None
