"""Turns fixes into words for one job. This is the only place that does."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from tracekit.evidence.job import JobFacts
from tracekit.fixes.job_details import job_details
from tracekit.frameworks import registry
from tracekit.frameworks.framework import Framework
from tracekit.frameworks.names import DEEPSPEED
from tracekit.prose import fill
from tracekit.summary.estimate import VERDICTS, PredictedFix
from tracekit.summary.fix import Fix, FixKind
from tracekit.units import format_bytes

logger = logging.getLogger(__name__)

_ON_EVERY_MACHINE = "(on every machine; under DeepSpeed's pdsh launcher, in .deepspeed_env)"
_NO_RESUMING = "(DeepSpeed will not load earlier checkpoints as they are)"
_OFFLOAD_KEYS = ("offload_optimizer", "offload_param")


def offered(fixes: Iterable[Fix | PredictedFix], facts: JobFacts) -> list[str]:
    """Words those of the fixes whose preconditions hold, in order."""
    lines = []
    for fix in fixes:
        if isinstance(fix, PredictedFix):
            lines.append(with_outcome(fix, facts))
        elif fix.holds_for(facts):
            lines.append(worded(fix, facts))
        else:
            unmet = [need.says for need in fix.kind.needs if need.holds(facts) is False]
            logger.debug("%s is not offered: it needs that %s", fix.kind.identity, " and ".join(unmet))
    return lines


def worded(fix: Fix, facts: JobFacts) -> str:
    """Words a fix as the job's outermost framework spells it, and hedges each precondition that is in doubt."""
    speller = speller_of(fix.kind, facts)
    text = speller.spellings[fix.kind.identity] if speller else fix.kind.text
    for renaming in speller.renamings if speller else ():
        if (facts.release_of(renaming.library) or ()) >= renaming.since:
            text = text.replace(renaming.old, renaming.new)
    text = fill(text, job_details(facts) | dict(fix.details))
    for need in fix.kind.needs:
        text = ", and ".join([text, *(need.edits(facts) if need.edits else ())])
        if need.holds(facts) is None:
            text = need.hedge.format(text)
    if fix.kind.sets_a_variable and facts.spans_machines:
        text += f" {_ON_EVERY_MACHINE}"
    if fix.kind.reshards and facts.strategy == DEEPSPEED:
        text += f" {_NO_RESUMING}"
    return text


def speller_of(kind: FixKind, facts: JobFacts) -> Framework | None:
    """Returns the outermost of the job's frameworks that has words of its own for a fix."""
    used = (framework for framework in reversed(registry.FRAMEWORKS) if framework.name in facts.frameworks)
    return next((framework for framework in used if kind.identity in framework.spellings), None)


def how_to(fix: PredictedFix, facts: JobFacts) -> str:
    return ", and ".join(worded(part, facts) for part in fix.parts)


def cost_of(fix: PredictedFix) -> str:
    return "; ".join(fix.costs) or "free"


def with_outcome(fix: PredictedFix, facts: JobFacts) -> str:
    """Words a predicted fix with what it saves, whether the job then fits, its peak, and what it costs."""
    estimate = fix.estimate
    cost = f"costs {cost_of(fix)}" if fix.costs else cost_of(fix)
    if estimate.host and any(estimate.changes.get(key) for key in _OFFLOAD_KEYS):
        cost += f" and {format_bytes(estimate.host.offloaded)} of RAM"
    outcome = (
        f"saves {format_bytes(fix.saving)} and {VERDICTS[estimate.fits]}, with a peak of {format_bytes(estimate.peak)}"
    )
    return f"{how_to(fix, facts)} ({outcome}; {cost})"
