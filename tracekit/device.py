"""Everything worked out about one device of one rank."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit.growth import Growth
from tracekit.memory import Memory, Moment
from tracekit.oom import Verdict
from tracekit.settings import Settings


@dataclass(frozen=True, eq=False)
class Device:
    rank: int | None
    name: str
    settings: Settings
    memory: Memory | None = None
    peak: Moment | None = None
    peak_reserved: int | None = None
    oom: Verdict | None = None
    growth: Growth | None = None
    # What to change in the recording, when it holds no allocations.
    missing_history: str | None = None

    def label(self) -> str:
        return self.name if self.rank is None else f"rank {self.rank}, {self.name}"

    def noun(self) -> str:
        return "host memory" if self.name == "cpu" else "the GPU"
