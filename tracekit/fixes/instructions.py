"""Fixes as a user is given them. The screen, the page, Markdown and the JSON all show this one form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue.fix import Fix
from tracekit.fix_catalogue.wording import fix_text
from tracekit.fixes.priced import PredictedFix, instructions_for
from tracekit.settings import Changes
from tracekit.units import format_bytes
from tracekit.vocabulary.edits import Edit
from tracekit.whatif.estimate import VERDICTS


@dataclass(frozen=True)
class Instruction:
    """One fix for one job: what to do, what that gains and costs, and the edits that make it."""

    claim: str
    edits: tuple[Edit, ...] = ()
    source: str | None = None  # This is the user's own statement that has to change, after its file and line.
    caveats: tuple[str, ...] = ()  # These say what else to do, or to know, before making it.
    gain: str | None = None
    cost: str | None = None
    # The rest are the figures behind `gain`, where something predicts them.
    changes: Changes = field(default_factory=dict)
    saves_bytes: int | None = None
    saves_ms: float | None = None
    peak: int | None = None
    fits: bool | None = None

    @property
    def outcome(self) -> str:
        """The gain and the cost in one line, which is empty if neither is known."""
        return "; ".join(filter(None, [self.gain, self.cost and f"costs {self.cost}"]))

    @property
    def text(self) -> str:
        """The fix in one line, without its outcome."""
        return self.claim


def instructions(fixes: Iterable[Fix | PredictedFix], facts: JobFacts) -> list[Instruction]:
    found = []
    for fix in fixes:
        if isinstance(fix, PredictedFix):
            one = fix.estimate
            gain = f"saves {format_bytes(fix.saving)} and {VERDICTS[one.fits]}, with a peak of {format_bytes(one.peak)}"
            cost = "; ".join(fix.costs) or "free"
            found.append(
                Instruction(
                    instructions_for(fix, facts),
                    (),
                    None,
                    (),
                    gain,
                    cost,
                    one.changes,
                    fix.saving,
                    None,
                    one.peak,
                    one.fits,
                )
            )
        elif fix.applies_to(facts):
            found.append(Instruction(fix_text(fix, facts), cost=fix.kind.cost))
    return found
