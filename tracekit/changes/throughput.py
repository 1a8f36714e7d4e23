"""Samples a second, for runs whose steps differ in size or whose logs give nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from tracekit import ds_config as ds
from tracekit.changes import TimeChange, noise
from tracekit.changes.setup import ranks_of
from tracekit.device import Device


@dataclass(frozen=True)
class RateChange:
    """From the seconds that a sample took, at each of the logs' reports."""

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
    rates = [one.log.samples_per_second if one.log else [] for one in (a, b)]
    # The first report holds warm-up.
    return RateChange(*([1 / rate for rate in found[1:] or found] for found in rates)) if all(rates) else None


def samples_ratio(time: TimeChange) -> float | None:
    """B's samples in a step over A's, if the configs show them."""
    a, b = time.a.settings.config, time.b.settings.config
    if not (a and b):
        return None
    if (before := a.count(ds.GLOBAL_BATCH)) and (after := b.count(ds.GLOBAL_BATCH)):
        return after / before
    if not (a.micro_batch and a.accumulation and b.micro_batch and b.accumulation):
        return None
    ranks = ranks_of(time.a), ranks_of(time.b)
    more_ranks = ranks[1] / ranks[0] if ranks[0] and ranks[1] else 1
    return b.micro_batch * b.accumulation * more_ranks / (a.micro_batch * a.accumulation)
