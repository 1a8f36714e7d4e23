"""The cheapest changes that make a planned job fit.

A job that has run is close to fitting, and one change is usually enough. A plan may be far off, and need several.
"""

from __future__ import annotations

import logging
from itertools import islice

from tracekit.errors import TracekitError
from tracekit.fix_catalogue import for_room
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes import candidates
from tracekit.fixes.by_settings import largest_micro_batch, predict_with
from tracekit.fixes.priced import PredictedFix, RankedFixes
from tracekit.measured_device import MeasuredDevice
from tracekit.memory.labelled import Memory
from tracekit.settings import SETTINGS, Affects, Changes
from tracekit.vocabulary import categories
from tracekit.whatif.predictor import Predictor

logger = logging.getLogger(__name__)

Parts = tuple[Fix, ...]

# More GPUs than this are not offered. It is chosen.
_MOST_GPUS = 1024


def verdict_on_plan(device: MeasuredDevice, memory: Memory) -> RankedFixes:
    """Returns whether a saved plan fits its GPU, and those fixes that take no dry run."""
    predictor = Predictor(device, memory)
    return RankedFixes(predictor.unchanged, cheapest_changes(predictor, device), None)


def cheapest_changes(predictor: Predictor, device: MeasuredDevice) -> tuple[PredictedFix, ...]:
    """Returns a few ways to make the job fit, cheapest first, or nothing if it fits or its room is unknown."""
    unchanged = predictor.unchanged
    if unchanged.room is None or unchanged.has_room:
        return ()
    has_gathered = categories.PARAMETER_GATHERED in unchanged.by_category
    fixes = candidates.to_price(
        device.facts, predictor.now, largest_micro_batch(predictor, {}, despite_unknowns=True), has_gathered
    )
    fixes = [fix for fix in fixes if fix.applies_to(device.facts) and "world_size" not in fix.changes]
    ways = _Search(predictor, list(filter(_is_mild, fixes))).ways([fix for fix in fixes if not _is_mild(fix)])
    return tuple(filter(None, (predict_with(predictor, device, parts) for parts in ways)))


def _is_mild(fix: Fix) -> bool:
    """Tells whether a fix leaves the model's state where it is, and what the model learns as it is."""
    return not any(SETTINGS[key].affects is Affects.PLACEMENT or SETTINGS[key].changes_learning for key in fix.changes)


def _changes_of(parts: Parts) -> Changes:
    return {key: value for part in parts for key, value in part.changes.items()}


def _has_room(predictor: Predictor, parts: Parts) -> bool:
    """Tells whether the job fits with these fixes, or is in doubt only for a reason that no room would cure."""
    changes = _changes_of(parts)
    try:
        return predictor.fits(changes, despite_unknowns=True)
    except TracekitError as error:
        logger.debug("%s is not offered: %s", changes, error.cause)
        return False


class _Search:
    def __init__(self, predictor: Predictor, mild: list[Fix]) -> None:
        self._predictor = predictor
        self._mild = tuple(fix for fix in mild if self._can_predict(fix))

    def ways(self, costly: list[Fix]) -> list[Parts]:
        """Returns the mild fixes that fit, or else the cheapest of each costly kind, with the mild ones it needs."""
        alone: list[Parts] = [(fix,) for fix in self._mild if _has_room(self._predictor, (fix,))]
        if mild := alone or self._first_that_fits([()]):
            return mild
        kinds: list[list[Parts]] = [
            [(fix,) for fix in costly if "optimizer" in fix.changes],
            [(fix,) for fix in costly if "optimizer" not in fix.changes],
            self._more_gpus(),
            candidates.adapters(self._predictor.now),
        ]
        return [way for choices in kinds for way in self._first_that_fits(choices)]

    def _first_that_fits(self, choices: list[Parts]) -> list[Parts]:
        return list(islice(filter(None, map(self._with_fewest, choices)), 1))

    def _with_fewest(self, parts: Parts) -> Parts | None:
        """Returns `parts` with only the mild fixes that it needs, or None if it does not fit even with them all."""
        own = _changes_of(parts)
        needed = tuple(fix for fix in self._mild if own.keys().isdisjoint(fix.changes))
        if not _has_room(self._predictor, (*parts, *needed)):
            return None
        for fix in reversed(needed):
            fewer = tuple(other for other in needed if other is not fix)
            if _has_room(self._predictor, (*parts, *fewer)):
                needed = fewer
        return *parts, *needed

    def _more_gpus(self) -> list[Parts]:
        """Returns the job sharded over more GPUs, twice as many each time."""
        choices: list[Parts] = []
        for first in candidates.more_gpus(self._predictor.now):
            count = self._predictor.now.world_size * 2
            stage: Parts = (
                (for_room.ZERO_STAGE_3({"zero_stage": 3}),) if self._predictor.now.zero_stage in (1, 2) else ()
            )
            while count <= _MOST_GPUS:
                choices.append((*stage, first.kind(first.changes | {"world_size": count}, count=count)))
                count *= 2
        return choices

    def _can_predict(self, fix: Fix) -> bool:
        try:
            self._predictor.peak_of(fix.changes)
        except TracekitError as error:
            logger.debug("%s is not offered: %s", fix.kind.identity, error.cause)
            return False
        return True
