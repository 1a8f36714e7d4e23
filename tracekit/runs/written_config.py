"""Which change of an answer goes into a written config."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

from tracekit.errors import TracekitError
from tracekit.fixes.priced import how_to
from tracekit.frameworks.deepspeed.config_keys import ACCUMULATION
from tracekit.runs.predict import WhatIfAnswer
from tracekit.vocabulary.notes import on_configs
from tracekit.whatif.configs.writer import IN_CONFIG, ChangedConfig, changed_config

logger = logging.getLogger(__name__)

# More GPUs are not for tracekit to choose.
_CHOSEN_UNASKED = IN_CONFIG - {"world_size"}


def predicted_config(
    answer: WhatIfAnswer, name: str, with_more: Callable[[Mapping[str, int]], WhatIfAnswer]
) -> tuple[WhatIfAnswer, ChangedConfig]:
    """Returns the config to write, and the answer that holds for it. `with_more` predicts with further settings.

    Keeping the global batch may bring in accumulation, which takes memory that the user did not ask about.
    """
    config = _config_for(answer, name)
    for note in config.notes:
        steps = dict(note.details).get("steps")
        if note.kind == on_configs.ACCUMULATION_NOT_PREDICTED and isinstance(steps, int):
            with suppress(TracekitError):  # The predictor has no model of a pipeline's, and then the note stands.
                fuller = with_more({ACCUMULATION: steps})
                return fuller, _config_for(fuller, name)
    return answer, config


def _config_for(answer: WhatIfAnswer, name: str) -> ChangedConfig:
    """Returns the config with the change asked for, or else with the best fix that a config can hold."""
    facts = answer.device.facts
    has_config = facts.config is not None and facts.config.document
    if answer.after.changes or not has_config:
        return changed_config(facts, answer.now, answer.after)
    refusals = []
    for remedy in answer.remedies:
        keys = remedy.estimate.changes.keys()  # A fix that lies in the script alone has none.
        if remedy.estimate.fits is False or not keys or not keys <= _CHOSEN_UNASKED:
            continue
        try:
            config = changed_config(facts, answer.now, remedy.estimate)
        except TracekitError as refusal:
            logger.debug("%s cannot be written: %s", remedy.estimate.changes, refusal.cause)
            refusals.append(refusal)
            continue
        return config._replace(notes=[on_configs.HOLDS_FIX(fix=how_to(remedy, facts)), *config.notes])
    if refusals:
        raise refusals[0]
    raise TracekitError(name, "no change was chosen, and no fix lies in the config alone", "Choose one with --set")
