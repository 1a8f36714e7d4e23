"""Fixes as a user is given them. The screen, the page, Markdown and the JSON all show this one form."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue.fix import Fix
from tracekit.fix_catalogue.wording import word
from tracekit.fixes.priced import PredictedFix
from tracekit.fixes.setting_edits import scaled_accumulation
from tracekit.settings import SETTINGS, Changes
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary.edits import Edit, Place, command
from tracekit.whatif.estimate import VERDICTS, PeakEstimate

logger = logging.getLogger(__name__)

FREE = "free"  # This is the cost of a predicted fix for which the user gives up nothing.
_OFFLOAD_KEYS = ("offload_optimizer", "offload_param")
# A member of a JSON object, or a keyword argument, is followed by a comma. A statement or a line of YAML is not.
_TAKES_A_COMMA = re.compile(r'"|\w+=')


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
        cost = self.cost and f"costs {'nothing' if self.cost == FREE else self.cost}"
        return "; ".join(filter(None, [self.gain, cost]))

    @property
    def text(self) -> str:
        """The fix in one line, without its outcome."""
        claim = f"{self.claim}, at {self.source}" if self.source else self.claim
        edits = [f"{edit.heading}: {' '.join(edit.code.splitlines())}" for edit in self.edits]
        return "; ".join([claim, *edits, *self.caveats])

    def __str__(self) -> str:
        return f"{self.text} ({self.outcome})" if self.outcome else self.text


def instructions(fixes: Iterable[Fix | PredictedFix], facts: JobFacts) -> list[Instruction]:
    """Returns an instruction for each fix that applies to the job, in order."""
    found = []
    for fix in fixes:
        if isinstance(fix, PredictedFix):
            found.append(_predicted(fix, facts))
        elif fix.applies_to(facts):
            found.append(instruction_for(fix, facts))
        else:
            unmet = [condition.description for condition in fix.kind.preconditions if condition.is_met(facts) is False]
            logger.debug("%s is not offered: it needs that %s", fix.kind.identity, " and ".join(unmet))
    return found


def instruction_for(fix: Fix, facts: JobFacts) -> Instruction:
    words = word(fix, facts)
    gain = f"wins back up to {format_ms(fix.saves_ms)} a step" if fix.saves_ms else words.gain
    made_by = scaled_accumulation(factor, facts) if (factor := fix.kind.accumulation_factor) else ()
    return replace(
        with_edits_of([fix, *made_by], facts, words.claim), gain=gain, cost=words.cost, saves_ms=fix.saves_ms
    )


def with_edits_of(fixes: Sequence[Fix], facts: JobFacts, claim: str) -> Instruction:
    """Returns a claim with the edits and the caveats of the fixes that together make it."""
    worded = [word(fix, facts) for fix in fixes]
    source = next((str(fix.details["at"]) for fix in fixes if fix.details.get("at")), None)
    caveats = dict.fromkeys(caveat for words in worded for caveat in words.caveats)
    return Instruction(claim, _joined([edit for words in worded for edit in words.edits]), source, tuple(caveats))


def usual_costs(fixes: Iterable[Fix], facts: JobFacts) -> list[str]:
    return list(dict.fromkeys(filter(None, (word(fix, facts).cost for fix in fixes))))


def _joined(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    """Joins the edits that go to the same place, so that they can be pasted at once."""
    codes: dict[tuple[Place, str], list[str]] = {}
    for edit in dict.fromkeys(edits):
        codes.setdefault((edit.place, edit.detail), []).append(edit.code)
    return tuple(Edit(place, _separator(place, own).join(own), detail) for (place, detail), own in codes.items())


def _separator(place: Place, codes: list[str]) -> str:
    if place is Place.COMMAND_LINE:
        return " "
    return ",\n" if all(_TAKES_A_COMMA.match(code) for code in codes) else "\n"


def _predicted(fix: PredictedFix, facts: JobFacts) -> Instruction:
    estimate, claim = fix.estimate, ", and ".join(word(part, facts).claim for part in fix.parts)
    instruction = with_edits_of([*fix.parts, *fix.made_by], facts, claim)
    if fix.made_by:  # The edits for a change of settings follow from the values that were predicted.
        with_own_edits = [part for part in fix.parts if not part.changes]
        instruction = replace(instruction, edits=with_edits_of([*with_own_edits, *fix.made_by], facts, claim).edits)
    costs = usual_costs(fix.parts, facts)
    if estimate.host and any(estimate.changes.get(key) for key in _OFFLOAD_KEYS):
        costs.append(f"{format_bytes(estimate.host.offloaded)} of RAM")
    gain = (
        f"saves {format_bytes(fix.saving)} and {VERDICTS[estimate.fits]}, with a peak of {format_bytes(estimate.peak)}"
    )
    return replace(
        as_predicted(instruction, estimate), gain=gain, cost=" and ".join(costs) or FREE, saves_bytes=fix.saving
    )


def as_predicted(instruction: Instruction, estimate: PeakEstimate) -> Instruction:
    """Returns the instruction with the predictor's figures. For a plan it also says how to plan the changed job."""
    edits = instruction.edits
    if estimate.scenario.is_simulated and estimate.changes:
        options = " ".join(f"--set {key}={SETTINGS[key].text(value)}" for key, value in estimate.changes.items())
        edits = (command(options, "to plan it"), *edits)
    return replace(instruction, edits=edits, changes=estimate.changes, peak=estimate.peak, fits=estimate.fits)
