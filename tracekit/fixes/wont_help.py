"""Chooses the warnings of a verdict: the popular remedies that would not help this job."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit.fix_catalogue import for_room
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.fix_catalogue.wont_help import (
    ALREADY_RELEASED,
    FEW_ACTIVATIONS,
    LITTLE_CACHED,
    LITTLE_STATE,
    LITTLE_TO_RECOMPUTE,
    NOT_THE_TRAINING_STEP,
    ONLY_DELAYS,
    SPEAKS_AGAINST,
)
from tracekit.fixes import for_message
from tracekit.fixes.priced import PredictedFix, RankedFixes
from tracekit.measured_device import MeasuredDevice
from tracekit.oom.accounting import shortfall_of
from tracekit.oom.verdict import Verdict
from tracekit.vocabulary import categories, causes
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.note import Note


def wont_help(
    device: MeasuredDevice, verdict: Verdict, priced: RankedFixes | None, fixes: Sequence[Fix | PredictedFix]
) -> list[str]:
    """Returns the warnings that contradict none of `fixes`.

    A fix wins over a warning, because a warning rests only on the memory at the instant of the failure.
    """
    offered: set[FixKind] = set()
    for fix in fixes:
        offered |= {part.kind for part in fix.parts} if isinstance(fix, PredictedFix) else {fix.kind}
    return [str(note) for note in _warnings(device, verdict, priced) if offered.isdisjoint(SPEAKS_AGAINST[note.kind])]


def _warnings(device: MeasuredDevice, verdict: Verdict, priced: RankedFixes | None) -> list[Note]:
    """Returns a warning for each popular remedy that could free less than what is missing."""
    if verdict.culprit and verdict.culprit.wont_help:
        return list(verdict.culprit.wont_help)
    account, moment, facts, cause = verdict.account, verdict.moment, device.facts, verdict.cause
    needed = shortfall_of(account, moment, verdict.composition)
    need = priced.need if priced else None
    if need and need.room and cause != causes.OTHER_PROCESS:
        needed = max(needed, need.low - need.room.most)
    if cause == causes.LEAK:
        return [ONLY_DELAYS()]
    if cause == causes.FRAGMENTATION:
        return [ALREADY_RELEASED()]
    useless = for_message.wont_help(verdict)
    if (
        account.cached is not None
        and account.usable_cache < needed
        and for_room.EXPANDABLE_SEGMENTS().applies_to(facts)
    ):
        useless.append(LITTLE_CACHED(size=account.usable_cache))
    if verdict.composition is None or cause in (causes.UNDETERMINED, causes.OTHER_PROCESS):
        return useless
    if moment.activity in OUTSIDE_TRAINING:
        has_trained = device.footprint is not None and Activity.TRAINING in device.footprint.activity_peaks
        return [*useless, NOT_THE_TRAINING_STEP()] if has_trained else useless
    whole = need.by_category if need else {}
    state = max(
        moment.of(*categories.MODEL_STATE, categories.BEFORE_CAPTURE),
        sum(whole.get(name, 0) for name in categories.MODEL_STATE),
    )
    if state < needed and cause != causes.MODEL_STATE and not facts.offload_optimizer:
        useless.append(LITTLE_STATE(size=state))
    activations = verdict.composition.groups[causes.ACTIVATIONS]
    if activations < needed and cause == causes.LARGE_ALLOCATION and not facts.checkpointing and not moment.layer:
        useless.append(LITTLE_TO_RECOMPUTE(size=activations))
    elif activations < needed and cause not in (causes.ACTIVATIONS, causes.LARGE_ALLOCATION):
        useless.append(FEW_ACTIVATIONS(size=activations))
    return useless
