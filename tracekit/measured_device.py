"""What the captures and logs show of one device of one rank: a few kilobytes, however large they were."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from tracekit.evidence.capture import Contents
from tracekit.evidence.graph_profile import Node
from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import Log
from tracekit.evidence.series import Series
from tracekit.gpus import usual_outside_torch
from tracekit.memory.footprint import BytesByLine, Footprint
from tracekit.memory.holders import Holder
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.memory.model_state import BucketSetting, ExpectedState, bucket_setting, expected_state
from tracekit.oom.verdict import Verdict
from tracekit.timing.step_time import Timing
from tracekit.units import MIB
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.note import Note

# Under this share of its GPU a job has room. It is chosen to allow for a longer batch than any that was recorded.
ROOMY_SHARE = 0.85
# Less than this is the driver's, not another process's. Recordings of a job alone on its GPU show up to 32 MiB.
_LEAST_OTHER_PROCESS = 128 * MIB


@dataclass(frozen=True, eq=False)
class MeasuredDevice:
    rank: int | None
    name: str
    facts: JobFacts

    peak: Moment | None = None
    peak_reserved: int | None = None
    footprint: Footprint | None = None
    oom: Verdict | None = None
    growth: Growth | None = None
    time: Timing | None = None
    logged_time: Timing | None = None  # A log times every step, whereas a trace beside it has only a few.
    series: tuple[Series, ...] = ()  # They cover the whole run. The most exact source comes first.
    # These peaks come from torch's own counters. They cover the job from its start, which a capture may not.
    counted_peak: int = 0
    counted_reserved: int = 0
    log: Log | None = None
    nodes: tuple[Node, ...] = ()  # Only a graph profile has these.
    capacity: int | None = None
    gpu_model: str | None = None
    allocator_settings: dict[str, int | float | bool | str] = field(default_factory=dict)
    contents: Contents = field(default_factory=Contents)  # This describes the capture that its memory comes from.
    lacks_history: bool = False  # That capture was made without recording allocations.
    notes: tuple[Note, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def failed(self) -> bool:
        return self.oom is not None and not self.oom.survived

    @property
    def has_only_setup_readings(self) -> bool:
        """Tells whether its peak comes from a log that read the memory only before training began."""
        return self.footprint is None and self.peak is not None and self.peak.activity is Activity.SETUP

    @property
    def steady_time(self) -> Timing | None:
        """Its timing, unless the only step was cut short by the failure, and so says nothing about speed."""
        return None if self.failed and self.time and self.time.count == 1 else self.time

    @property
    def has_room(self) -> bool:
        """Tells whether the job is known to stay well within its GPU, and within its memory cap if it has one."""
        if not (self.capacity and self.peak) or self.facts.simulation or self.oom or self.growth or self.lacks_history:
            return False
        reserved = self.peak_reserved or self.peak.size
        if self.facts.memory_cap and reserved >= ROOMY_SHARE * self.facts.memory_cap:
            return False
        return reserved + self._most_outside_torch < ROOMY_SHARE * (self.capacity - self.held_by_others)

    @property
    def held_by_others(self) -> int:
        """The bytes of the GPU that other processes held when the recorder last looked, or 0 if it saw none."""
        others = (self.facts.beyond_torch or 0) - self._most_outside_torch
        return others if others >= _LEAST_OTHER_PROCESS else 0

    @property
    def _most_outside_torch(self) -> int:
        _, usual = usual_outside_torch(self.facts.strategy is not None, self.facts.world_size)
        return self.facts.outside_torch or usual

    @cached_property
    def buckets(self) -> BucketSetting | None:
        return bucket_setting(self.facts, self.footprint) if self.is_gpu else None

    @cached_property
    def expected_state(self) -> ExpectedState | None:
        return expected_state(self.facts, self.footprint) if self.is_gpu else None

    @property
    def sites(self) -> tuple[BytesByLine, ...]:
        """The lines of code that hold the peak."""
        return self.footprint.sites if self.footprint else ()

    @property
    def holders(self) -> tuple[Holder, ...]:
        """The variables that held its memory at the failure, or else when the recorder found the most held."""
        if self.oom and self.oom.moment.holders:
            return self.oom.moment.holders
        return self.footprint.holders if self.footprint else ()

    def label(self) -> str:
        return self.name if self.rank is None else f"rank {self.rank}, {self.name}"

    def noun(self) -> str:
        return "the GPU" if self.is_gpu else "host memory"
