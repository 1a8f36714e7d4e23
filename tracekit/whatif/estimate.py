"""The results of a prediction. They are small enough to keep in a rank's summary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracekit.gpus import Room
from tracekit.settings import Changes
from tracekit.units import GIB, MIB
from tracekit.vocabulary.note import Note
from tracekit.whatif.host import HostMemory

if TYPE_CHECKING:
    from tracekit.scenario import Scenario

_WHOLE_UNITS_FROM = 50  # From here on a decimal would claim more than an estimate knows.
VERDICTS = {True: "fits", None: "may fit", False: "does not fit"}
BEST_VERDICT_FIRST = (True, None, False)


@dataclass(frozen=True)
class PeakEstimate:
    """The predicted peak of allocated GPU memory in bytes, its likely range, and whether the job fits."""

    changes: Changes
    scenario: Scenario
    peak: int
    by_category: dict[str, int]
    phase: str
    low: int
    high: int
    reserved: int | None
    room: Room | None
    fits: bool | None  # It is None if the room is unknown, or lies between `low` and `high`.
    host: HostMemory | None
    notes: tuple[Note, ...] = ()
    fits_gpu: bool | None = None  # This is the verdict on the GPU alone, whatever the host needs.
    # No amount of room would make it sure to fit, because something that matters is unknown or not modelled.
    is_unprovable: bool = False
    has_room: bool = False  # It is sure to fit, or would be but for that.

    def range(self) -> str:
        """Returns the range as text, such as "7.5 to 8.2 GiB"."""
        unit, name = (GIB, "GiB") if self.low >= GIB else (MIB, "MiB")
        places = 0 if self.low >= _WHOLE_UNITS_FROM * unit else 1
        return f"{self.low / unit:.{places}f} to {self.high / unit:.{places}f} {name}"


@dataclass(frozen=True)
class StepEstimate:
    """One optimizer step with no profiler running, in milliseconds."""

    by_part: dict[str, float]
    low: float
    high: float
    notes: tuple[Note, ...]

    @property
    def ms(self) -> float:
        return sum(self.by_part.values())
