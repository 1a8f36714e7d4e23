"""Prices the changes of settings that could make a job fit, and picks the cheapest few."""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator

from tracekit.errors import TracekitError
from tracekit.fix_catalogue import for_room
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes import candidates
from tracekit.fixes.priced import PredictedFix, RankedFixes
from tracekit.fixes.setting_edits import fixes_that_make, with_relative_accumulation
from tracekit.frameworks.deepspeed import config_keys
from tracekit.measured_device import MeasuredDevice
from tracekit.settings import Changes
from tracekit.vocabulary import categories, causes
from tracekit.whatif.coverage import not_modelled
from tracekit.whatif.estimate import BEST_VERDICT_FIRST, PeakEstimate
from tracekit.whatif.predictor import Predictor

logger = logging.getLogger(__name__)

# These limits are chosen, not measured.
# A fix that does not make the job fit is shown only if it saves this share of the peak.
_LEAST_SAVING_SHARE = 0.05
_MOST_FIXES_SHOWN = 4
# Once so many fixes fit, the costlier ones are not tried.
_ENOUGH_FITTING_FIXES = 3
# The search for the largest micro-batch stops at this many times the present one, or for a plan at the next.
_MOST_BATCH_GROWTH = 64
_MOST_PLANNED_BATCH = 4096
# No setting helps against these causes.
_BEYOND_SETTINGS = (causes.LEAK, causes.OTHER_PROCESS)


def price_settings(predictor: Predictor, device: MeasuredDevice) -> RankedFixes:
    """Returns the best few changes: those that are sure to fit come first, and among equals the cheapest."""
    unchanged, cause = predictor.unchanged, device.oom.cause if device.oom else None
    if cause in _BEYOND_SETTINGS or unchanged.room is None or not_modelled(device):
        return RankedFixes(unchanged, (), None)
    largest = largest_micro_batch(predictor, {})
    useful = [fix for fix in _predict_each_alone(predictor, device, largest) if _helps(fix, unchanged)]
    enough = (True, None) if predictor.room.has_unknown_cap else (True,)
    if useful and not any(fix.estimate.fits in enough for fix in useful):
        useful += _combined(predictor, device, useful)
    # The sorts are stable, so within each verdict the fixes stay in order of cost.
    useful.sort(key=lambda fix: BEST_VERDICT_FIRST.index(fix.estimate.fits))
    if cause == causes.FRAGMENTATION:
        useful.sort(key=lambda fix: not fix.includes(for_room.EXPANDABLE_SEGMENTS) or fix.estimate.fits is False)
    hopeful = [fix for fix in useful if fix.estimate.fits is not False] or useful
    return RankedFixes(unchanged, tuple(hopeful[:_MOST_FIXES_SHOWN]), largest, predictor.failed_pass_scale)


def largest_micro_batch(predictor: Predictor, changes: Changes, despite_unknowns: bool = False) -> int | None:
    """Returns the largest micro-batch that is sure to fit after `changes`, or 0 if none is.

    A smaller one is tried with the accumulation that keeps the global batch. The result is None where the present
    micro-batch or the GPU's size is unknown.
    """
    present = predictor.now.micro_batch
    if present is None or predictor.unchanged.room is None:
        return None

    def at(batch: int) -> Changes:
        steps = predictor.now.gradient_accumulation_steps * math.ceil(present / batch)
        return {config_keys.ACCUMULATION: steps} | changes | {"micro_batch": batch}

    # A plan's batch is often just the default, and says nothing of what the job could take.
    most = max(_MOST_BATCH_GROWTH * present, _MOST_PLANNED_BATCH if predictor.now.is_simulated else 0)
    bound = present
    while bound < most and predictor.range_fits(at(bound)):
        bound *= 2
    # The range is quick to test, and the allocator's replay seldom lowers what it allows.
    bound = _last_that_holds(bound, lambda batch: predictor.range_fits(at(batch)))
    return _last_that_holds(bound, lambda batch: predictor.fits(at(batch), despite_unknowns))


def _last_that_holds(most: int, holds: Callable[[int], bool]) -> int:
    """Returns the highest count up to `most` for which the test holds, or 0."""
    if not most or holds(most):
        return most
    return bisect_left(range(1, most), True, key=lambda count: not holds(count))


def _predict_each_alone(predictor: Predictor, device: MeasuredDevice, largest: int | None) -> Iterator[PredictedFix]:
    fitting = 0
    has_gathered = categories.PARAMETER_GATHERED in predictor.unchanged.by_category
    for fix in candidates.to_price(device.facts, predictor.now, largest, has_gathered):
        if fix.applies_to(device.facts) and (predicted := predict_with(predictor, device, (fix,))):
            yield predicted
            if predicted.estimate.fits:
                fitting += 1
        if fitting == _ENOUGH_FITTING_FIXES:
            return


def predict_with(predictor: Predictor, device: MeasuredDevice, parts: tuple[Fix, ...]) -> PredictedFix | None:
    """Predicts the job with all of `parts` made, or returns None if the capture cannot support that."""
    try:
        estimate = predictor.predict({key: value for part in parts for key, value in part.changes.items()})
    except TracekitError as error:
        logger.debug("%s is not offered: %s", " with ".join(part.kind.identity for part in parts), error.cause)
        return None
    # A fix that leaves the peak as it is, such as an allocator setting, saves the idle cache.
    unchanged = predictor.unchanged
    cached = device.oom.account.usable_cache if device.oom else max(0, (unchanged.reserved or 0) - unchanged.peak)
    changes = with_relative_accumulation(estimate.changes, device, predictor.now)
    made_by = tuple(fixes_that_make(changes, device.facts, predictor.now))
    return PredictedFix(parts, unchanged.peak - estimate.peak or cached, estimate, made_by)


def _helps(fix: PredictedFix, unchanged: PeakEstimate) -> bool:
    if fix.includes(for_room.EXPANDABLE_SEGMENTS):
        return fix.estimate.fits is not False and unchanged.fits is False
    return unchanged.peak - fix.estimate.peak > (0 if fix.estimate.fits else _LEAST_SAVING_SHARE * unchanged.peak)


def _combined(predictor: Predictor, device: MeasuredDevice, useful: list[PredictedFix]) -> list[PredictedFix]:
    """Returns one combination of the cheapest fixes, for a job that no single one is sure to make fit."""
    parts, may_fit = useful[0].parts, []
    for fix in useful[1:]:
        if any(key in fix.estimate.changes for part in parts for key in part.changes):
            continue
        parts += fix.parts
        together = predict_with(predictor, device, parts)
        if together and together.estimate.fits:
            return [together]
        if together and together.estimate.fits is None:
            may_fit.append(together)
    return may_fit[:1]
