"""The model or the optimizer of an earlier trial, fold or notebook cell."""

from __future__ import annotations

import polars as pl

from tracekit.fix_catalogue import for_culprits
from tracekit.frameworks.predicates import labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.models import ModelRole
from tracekit.oom.culprit import Culprit, Relief
from tracekit.oom.scene import Scene, blaming
from tracekit.vocabulary import categories, causes, culprits
from tracekit.vocabulary.notes import on_culprits

_STATE = labelled(categories.MASTER_WEIGHT, categories.OPTIMIZER_STATE, categories.GRADIENT)


def in_memory(scene: Scene) -> Culprit | None:
    stale = [model for model in scene.models if model.role is ModelRole.STALE]
    if not stale:
        return None
    # State from before the last model was built cannot be that model's.
    successor = max(scene.models, key=lambda model: model.built)
    state = scene.rows.filter(_STATE, pl.col("born") < successor.built)
    held = pl.concat([state, *(model.live_at(scene.instant) for model in stale)])
    culprit = Culprit(
        culprits.STALE_MODEL,
        on_culprits.STALE_MODEL(size=bytes_of(held)),
        (for_culprits.RELEASE_TRIALS(line=successor.line), for_culprits.TRIAL_IN_A_PROCESS()),
        evidence=(on_culprits.STALE_HELD(count=len(stale), line=stale[0].line, state=bytes_of(state)),),
        wont_help=(on_culprits.STILL_REFERENCED(),),
        cause=causes.MODEL_STATE,
        is_inferred=True,
    )
    return blaming(culprit, held, Relief.UNTIL_SUCCEEDED)
