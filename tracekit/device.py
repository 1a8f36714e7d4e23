"""What is kept of one device of one rank: a few kilobytes, however large its captures were."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from tracekit import categories as cat
from tracekit.expected import BucketSetting, Expectation, bucket_setting, expect
from tracekit.footprint import Footprint, SiteBytes
from tracekit.graph import Node
from tracekit.growth import Growth
from tracekit.logged import Job, Log
from tracekit.memory import Moment
from tracekit.oom import Verdict
from tracekit.settings import Settings
from tracekit.timing.model import Timing
from tracekit.whatif.estimate import Remedies


@dataclass(frozen=True, eq=False)
class Device:
    rank: int | None
    name: str
    settings: Settings
    job: Job = field(default_factory=Job)
    peak: Moment | None = None
    peak_reserved: int | None = None
    footprint: Footprint | None = None
    oom: Verdict | None = None
    remedies: Remedies | None = None
    growth: Growth | None = None
    time: Timing | None = None
    log: Log | None = None
    nodes: tuple[Node, ...] = ()  # of a graph profile
    capacity: int | None = None
    gpu_model: str | None = None
    allocator_settings: dict[str, int | float | bool | str] = field(default_factory=dict)
    # What to change in the recording, when it holds no allocations.
    missing_history: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def failed(self) -> bool:
        return self.oom is not None and not self.oom.survived

    @property
    def steady_time(self) -> Timing | None:
        """A step that an error cut short says nothing about speed."""
        return None if self.failed and self.time and len(self.time.steps) == 1 else self.time

    @cached_property
    def buckets(self) -> BucketSetting | None:
        return bucket_setting(self.settings, self.footprint) if self.is_gpu else None

    @cached_property
    def expectation(self) -> Expectation | None:
        return expect(self.settings, self.footprint, self.job) if self.is_gpu else None

    @property
    def sites(self) -> tuple[SiteBytes, ...]:
        """What holds the peak; or for a graph, what each node adds."""
        nodes = (SiteBytes(cat.UNKNOWN, "", node.name, 0, node.name, node.change) for node in self.nodes)
        return self.footprint.sites if self.footprint else tuple(nodes)

    @property
    def bucket_and_model(self) -> tuple[int | None, int | None]:
        """The elements of the reduction bucket, and of all the gradients that pass through it."""
        return (
            self.buckets.elements if self.buckets else None,
            self.expectation.plan.parameters if self.expectation else None,
        )

    def label(self) -> str:
        return self.name if self.rank is None else f"rank {self.rank}, {self.name}"

    def noun(self) -> str:
        return "the GPU" if self.is_gpu else "host memory"
