"""Fixes with the predictor's figures, and the lines in which they are shown."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.fix_catalogue.wording import fix_text
from tracekit.settings import assignments
from tracekit.units import format_bytes
from tracekit.whatif.estimate import VERDICTS, PeakEstimate

logger = logging.getLogger(__name__)

_OFFLOAD_KEYS = ("offload_optimizer", "offload_param")


@dataclass(frozen=True)
class PredictedFix:
    """One fix, or several made together, with what the predictor expects of the job afterwards."""

    parts: tuple[Fix, ...]
    saving: int
    estimate: PeakEstimate

    @property
    def costs(self) -> list[str]:
        return [part.kind.cost for part in self.parts if part.kind.cost]

    def includes(self, kind: FixKind) -> bool:
        return any(part.kind == kind for part in self.parts)


@dataclass(frozen=True)
class RankedFixes:
    """The priced fixes of one device, best first."""

    need: PeakEstimate | None  # This is the whole step with nothing changed, if the predictor can complete it.
    ranked: tuple[PredictedFix, ...]
    largest_micro_batch: int | None
    scale: float = 1  # The pass that failed was this many times as large as the one before.


def fix_lines(fixes: Iterable[Fix | PredictedFix], facts: JobFacts) -> list[str]:
    """Returns a line of text for each fix that applies to the job, in order."""
    lines = []
    for fix in fixes:
        if isinstance(fix, PredictedFix):
            lines.append(_with_outcome(fix, facts))
        elif fix.applies_to(facts):
            lines.append(fix_text(fix, facts))
        else:
            unmet = [condition.description for condition in fix.kind.preconditions if condition.is_met(facts) is False]
            logger.debug("%s is not offered: it needs that %s", fix.kind.identity, " and ".join(unmet))
    return lines


def instructions_for(fix: PredictedFix, facts: JobFacts) -> str:
    """Returns what the user has to do, without the figures."""
    return ", and ".join(fix_text(part, facts) for part in fix.parts)


def cost_of(fix: PredictedFix) -> str:
    return "; ".join(fix.costs) or "free"


def _with_outcome(fix: PredictedFix, facts: JobFacts) -> str:
    """Returns a fix's text with what it saves, whether the job then fits, its peak, and what it costs."""
    estimate = fix.estimate
    cost = f"costs {cost_of(fix)}" if fix.costs else cost_of(fix)
    if estimate.host and any(estimate.changes.get(key) for key in _OFFLOAD_KEYS):
        cost += f" and {format_bytes(estimate.host.offloaded)} of RAM"
    outcome = (
        f"saves {format_bytes(fix.saving)} and {VERDICTS[estimate.fits]}, with a peak of {format_bytes(estimate.peak)}"
    )
    # A plan has no script to edit yet, and often needs several changes at once.
    what = f"set {assignments(estimate.changes)}" if facts.simulation else instructions_for(fix, facts)
    return f"{what} ({outcome}; {cost})"
