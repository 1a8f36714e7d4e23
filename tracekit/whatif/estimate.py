"""What a prediction gives. Small enough to keep in a rank's summary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracekit.units import GIB, MIB, format_bytes
from tracekit.whatif.keys import Changes

if TYPE_CHECKING:
    from tracekit.whatif.setup import Setup

VERDICTS = {True: "fits", None: "may fit", False: "does not fit"}


@dataclass(frozen=True)
class Estimate:
    changes: Changes
    setup: Setup
    peak: int
    by_category: dict[str, int]
    phase: str
    low: int
    high: int
    reserved: int | None
    room: int | None  # the most that PyTorch may reserve
    fits: bool | None  # None if the room is unknown, or within the range
    host: int | None
    notes: tuple[str, ...] = ()

    def range(self) -> str:
        unit, name = (GIB, "GiB") if self.low >= GIB else (MIB, "MiB")
        places = 0 if self.low >= 50 * unit else 1
        return f"{self.low / unit:.{places}f} to {self.high / unit:.{places}f} {name}"


@dataclass(frozen=True)
class Remedy:
    how: str
    cost: str
    saving: int
    estimate: Estimate

    def __str__(self) -> str:
        outcome = f"saves {format_bytes(self.saving)} and {VERDICTS[self.estimate.fits]}"
        host = f" and {format_bytes(self.estimate.host)} of RAM" if self.estimate.host and "offload" in self.how else ""
        return f"{self.how} ({outcome}; {self.cost if self.cost == 'free' else f'costs {self.cost}{host}'})"


@dataclass(frozen=True)
class Remedies:
    need: Estimate  # of the whole step, unchanged
    ranked: tuple[Remedy, ...]
    largest_micro_batch: int | None
    scale: float = 1  # of the pass that failed, against the one before
