"""The predicted fixes of a failed job: the culprit's first, and then the changes of settings."""

from __future__ import annotations

import logging
from dataclasses import replace

from tracekit.errors import TracekitError
from tracekit.fixes.remedies import find_remedies
from tracekit.fixes.without_culprit import fixes_for_culprit
from tracekit.memory.labelled import Memory
from tracekit.summary.device import Device
from tracekit.summary.estimate import RankedFixes
from tracekit.whatif.coverage import not_modelled
from tracekit.whatif.predictor import Predictor

logger = logging.getLogger(__name__)


def ranked_fixes(device: Device, memory: Memory) -> RankedFixes | None:
    """Returns None where the capture supports no prediction. The verdict then gives its advice without figures."""
    for_culprit, by_settings = fixes_for_culprit(device, memory), _by_settings(device, memory)
    if by_settings is None:
        return RankedFixes(None, tuple(for_culprit), None) if for_culprit else None
    if for_culprit and by_settings.need:
        # The whole step is known, and so is all that the fix saves of it.
        for_culprit = [
            replace(fix, saving=max(fix.saving, by_settings.need.peak - fix.estimate.peak)) for fix in for_culprit
        ]
    # A fix that cannot be enough never goes before one that can.
    ranked = sorted((*for_culprit, *by_settings.ranked), key=lambda fix: fix.estimate.fits is False)
    return replace(by_settings, ranked=tuple(ranked))


def _by_settings(device: Device, memory: Memory) -> RankedFixes | None:
    if gap := not_modelled(device):
        logger.debug("%s: no change of settings is tried, because %s", device.label(), gap)
        return None
    try:
        return find_remedies(Predictor(device, memory), device)
    except TracekitError as error:
        logger.debug("%s: no change of settings is tried, because %s", device.label(), error.cause)
        return None
