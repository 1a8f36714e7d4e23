"""What a job's text output says about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from tracekit.ds_config import DeepSpeedConfig
from tracekit.stacks import Stacks

# Failures that torch reports without its allocator's figures.
ABSURD_REQUEST = "absurd request"
OUTSIDE_ALLOCATOR = "outside the allocator"


@dataclass(frozen=True)
class OomMessage:
    """torch's out-of-memory message. Its figures are rounded to two decimals of their unit."""

    request: int  # 0 if it gives none
    rank: int | None = None
    device: str | None = None
    capacity: int | None = None
    free: int | None = None
    allowed: int | None = None
    allocated: int | None = None
    cached: int | None = None
    this_process: int | None = None
    other_processes: tuple[tuple[int, int], ...] = ()  # process id, bytes
    form: str | None = None
    old_wording: bool = False  # torch 2.0 or earlier, which has no expandable segments
    survived: bool = False  # the log shows training after it
    # The traceback above the message: stack 1 of its own table.
    traceback: Stacks | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Reading:
    """The allocator's counters at one point. `peak` is the most since the reading before."""

    label: str
    allocated: int
    peak: int
    reserved: int | None = None


@dataclass(frozen=True)
class GpuProcess:
    gpu: int
    pid: int
    size: int | None
    table: int  # which of the log's nvidia-smi tables it is in


@dataclass
class Kill:
    """A process of the job ended by signal 9."""

    rank: int | None = None
    proof: str | None = None  # who says that memory was the reason: "the kernel", "Slurm" or "Kubernetes"
    resident: int | None = None
    cancelled: bool = False  # by Slurm, with no word of memory


@dataclass
class Job:
    """Facts that hold for every rank."""

    deepspeed: str | None = None
    config: DeepSpeedConfig | None = None
    world_size: int | None = None
    ranks_seen: int = 1  # the least that the world size can be, by the files given
    ranks_per_host: int | None = None
    parameters: int | None = None  # trained ones
    rough_parameters: int | None = None  # from the model's dimensions
    hidden_size: int | None = None
    host_used: int | None = None  # by the whole machine, at its highest
    host_total: int | None = None
    host_resident: int | None = None  # of one process, at its highest
    scalar_adam: bool | None = None
    threads: int | None = None
    versions: dict[str, str] = field(default_factory=dict)

    def fill_from(self, other: Job) -> None:
        self.host_used = max(self.host_used or 0, other.host_used or 0) or None
        for name, value in vars(other).items():
            if getattr(self, name) in (None, {}):
                setattr(self, name, value)


@dataclass
class Log:
    path: Path
    rank: int | None = None
    job: Job = field(default_factory=Job)
    messages: tuple[OomMessage, ...] = ()
    readings: list[Reading] = field(default_factory=list)
    timers: list[dict[str, float]] = field(default_factory=list)  # milliseconds by name, for each step
    skipped: set[int] = field(default_factory=set)  # indexes into `timers`
    samples_per_second: list[float] = field(default_factory=list)
    overflows: int = 0
    cache_flushes: list[int] = field(default_factory=list)  # for each step that had any
    processes: list[GpuProcess] = field(default_factory=list)
    kill: Kill | None = None

    @property
    def says_anything(self) -> bool:
        found = (self.messages, self.readings, self.timers, self.overflows, self.cache_flushes, self.processes)
        return any((*found, self.samples_per_second)) or self.kill is not None or self.job.config is not None
