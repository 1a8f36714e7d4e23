"""Fixes with the predictor's figures."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.whatif.estimate import PeakEstimate


@dataclass(frozen=True)
class PredictedFix:
    """One fix, or several made together, with what the predictor expects of the job afterwards."""

    parts: tuple[Fix, ...]
    saving: int
    estimate: PeakEstimate
    made_by: tuple[Fix, ...] = ()  # These have the edits that make the estimate's changes of settings.

    def includes(self, kind: FixKind) -> bool:
        return any(part.kind == kind for part in self.parts)


@dataclass(frozen=True)
class RankedFixes:
    """The priced fixes of one device, best first."""

    need: PeakEstimate | None  # This is the whole step with nothing changed, if the predictor can complete it.
    ranked: tuple[PredictedFix, ...]
    largest_micro_batch: int | None
    scale: float = 1  # The pass that failed was this many times as large as the one before.
