"""A device's memory over time, with its peak, failure, phases and steps. Plots, the page and `live_at` use it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tracekit.device import Device
from tracekit.evidence.capture import OOM
from tracekit.memory.device_tables import DeviceTables
from tracekit.memory.labelled import Memory
from tracekit.memory.levels import TOTALS, levels, thinned
from tracekit.vocabulary import phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity


@dataclass(frozen=True, eq=False)
class MemoryTimeline:
    """One device's history. An instant is a position among its allocator events, and not a time."""

    device: Device
    tables: DeviceTables
    memory: Memory

    @cached_property
    def levels(self) -> pl.DataFrame:
        """The bytes at each instant: the totals, and then a column for each category."""
        return levels(self.memory)

    @property
    def categories(self) -> list[str]:
        return self.levels.columns[len(TOTALS) :]

    @property
    def last(self) -> int:
        """Returns the instant of the last event."""
        return self.memory.lifetimes.events.height - 1

    @property
    def peak(self) -> int:
        """Returns the instant of the peak."""
        return self.memory.lifetimes.peak()

    @cached_property
    def failure(self) -> int | None:
        """Returns the instant that the verdict is about: the last failed request, or else the dump."""
        failures = self.memory.lifetimes.events.filter(action=OOM)["position"]
        if len(failures):
            return int(failures[-1])
        return self.last if self.device.oom and self.device.oom.composition else None

    def thinned(self, stretches: int) -> pl.DataFrame:
        """Returns the levels thinned for drawing, with the peak and the failure kept."""
        return thinned(self.levels, stretches, (self.peak,) if self.failure is None else (self.peak, self.failure))

    @cached_property
    def phases(self) -> list[tuple[int, int, str]]:
        """Lists each phase's start, stop and name. The list is empty where the capture shows no training."""
        intervals = self.memory.steps.intervals
        if not intervals["phase"].is_in([phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER]).any():
            return []
        stops = pl.col("start").shift(-1).fill_null(self.last + 1)
        return intervals.select("start", stops.alias("stop"), "phase").filter(pl.col("start") < pl.col("stop")).rows()

    @cached_property
    def activities(self) -> list[tuple[int, int, Activity]]:
        """Lists the start and the stop of each activity that is known."""
        extents = self.memory.activities.extents(self.last + 1)
        return [(start, stop, activity) for activity, start, stop in extents if activity is not Activity.UNKNOWN]

    @cached_property
    def steps(self) -> list[tuple[int, int]]:
        """Lists where each step's first forward pass starts, and the step's number within the capture, from 1."""
        starts: dict[int, int] = {}
        for start, step in self.memory.steps.intervals.filter(phase=phases.FORWARD).select("start", "step").rows():
            if self.memory.activities.at(start) not in OUTSIDE_TRAINING:
                starts.setdefault(step + 1, start)
        return [(start, number) for number, start in starts.items()]
