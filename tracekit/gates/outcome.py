"""What comes of a gate."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from tracekit.errors import TracekitError
from tracekit.gates.gate import Gate


class Result(Enum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_JUDGED = "not_judged"


@dataclass(frozen=True)
class Outcome:
    gate: Gate
    result: Result
    reason: str
    refusal: TracekitError | None = None  # Only a gate that was not judged has one.

    def __str__(self) -> str:
        return f"{self.gate.text}: {self.reason}"


@dataclass(frozen=True)
class Doubt:
    """Why a gate that did not trip cannot pass either."""

    cause: str
    remedy: str
    path: str | None = None  # This is the file that is at fault, if one is.

    def about(self, gate: Gate) -> Outcome:
        if self.path:
            refusal = TracekitError(self.path, self.cause, self.remedy)
            return Outcome(gate, Result.NOT_JUDGED, f"{self.path}: {self.cause}", refusal)
        return Outcome(gate, Result.NOT_JUDGED, self.cause, gate.refusal(self.cause, self.remedy))
