"""A device's memory over time with its landmarks: what the plots, the page and `live_at` all start from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tracekit import capture as c
from tracekit import steps as s
from tracekit.detail import Detail
from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.memory import Memory
from tracekit.ranks import shown_devices
from tracekit.run import Run
from tracekit.timeline import TOTALS, levels, thinned
from tracekit.units import listed

# A ceiling further above the data than this would flatten the picture.
_CEILING_IN_VIEW = 1.6


@dataclass(frozen=True, eq=False)
class History:
    device: Device
    detail: Detail
    memory: Memory

    @cached_property
    def levels(self) -> pl.DataFrame:
        return levels(self.memory)

    @property
    def categories(self) -> list[str]:
        return self.levels.columns[len(TOTALS) :]

    @property
    def last(self) -> int:
        return self.memory.lifetimes.events.height - 1

    @property
    def peak(self) -> int:
        return self.memory.lifetimes.peak()

    @cached_property
    def failure(self) -> int | None:
        """The instant that the verdict is about: the last failed request, or else the dump."""
        failures = self.memory.lifetimes.events.filter(action=c.OOM)["position"]
        if len(failures):
            return int(failures[-1])
        return self.last if self.device.oom and self.device.oom.composition else None

    def thinned(self, stretches: int) -> pl.DataFrame:
        return thinned(self.levels, stretches, (self.peak,) if self.failure is None else (self.peak, self.failure))

    @cached_property
    def phases(self) -> list[tuple[int, int, str]]:
        """Start, stop and name. None at all where the capture shows no training."""
        intervals = self.memory.steps.intervals
        if not intervals["phase"].is_in([s.FORWARD, s.BACKWARD, s.OPTIMIZER]).any():
            return []
        stops = pl.col("start").shift(-1).fill_null(self.last + 1)
        return intervals.select("start", stops.alias("stop"), "phase").filter(pl.col("start") < pl.col("stop")).rows()

    @cached_property
    def steps(self) -> list[tuple[int, int]]:
        """Where each step's first forward pass starts, and the step's number within the capture, from 1."""
        passes = self.memory.steps.intervals.filter(phase=s.FORWARD).unique("step", keep="first", maintain_order=True)
        return passes.select("start", pl.col("step") + 1).rows()

    @property
    def highest(self) -> int:
        """The most that was allocated, reserved or asked for."""
        oom = self.device.oom
        wanted = (
            self.memory.lifetimes.allocated_at(self.failure) + oom.account.request
            if oom and self.failure is not None
            else 0
        )
        held = max(self.memory.lifetimes.allocated_at(self.peak), self.device.peak_reserved or 0)
        return max(held, min(wanted, 3 * held))

    @property
    def top(self) -> int:
        """Where a picture's scale ends."""
        return max(self.highest, *(size for _, size, near in self.ceilings() if near), 1)

    def ceilings(self) -> list[tuple[str, int, bool]]:
        """What bounds the allocator, and whether it is near enough to draw."""
        account = self.device.oom.account if self.device.oom else None
        found = [("capacity", self.device.capacity or (account.capacity if account else None))]
        if account and account.cap:
            found.append(("memory cap", account.cap))
        elif account and account.other_processes and account.headroom is not None:
            found.append(("left by other processes", account.reserved + account.headroom))
        return [(name, size, size <= _CEILING_IN_VIEW * self.highest) for name, size in found if size]


def history_of(run: Run, device: Device) -> History | None:
    detail = run.detail_of(device) if device.footprint else None
    return History(device, detail, detail.memory) if detail and detail.memory else None


def main_history(run: Run) -> History | None:
    """Of the most important device that has one."""
    return next((found for device in shown_devices(run.devices) if (found := history_of(run, device))), None)


def choose_devices(run: Run, rank: int | None, name: str | None) -> list[Device]:
    """Those that match, most important first."""
    found = [device for device in run.devices if rank in (None, device.rank) and name in (None, device.name)]
    if not found:
        wanted = ", ".join([*[f"rank {rank}"] * (rank is not None), *[f"device {name!r}"] * (name is not None)])
        known = listed([f"({device.label()})" for device in run.devices], 8)
        raise TracekitError(run.name, f"the run has no {wanted}", f"Choose from {known}")
    return found
