"""A second model that no optimizer trains."""

from __future__ import annotations

from dataclasses import replace

from tracekit.fix_catalogue import for_culprits
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.models import ModelRole
from tracekit.oom.culprit import Culprit, Relief
from tracekit.oom.scene import Scene, blaming
from tracekit.vocabulary import culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.notes import on_culprits


def in_memory(scene: Scene) -> Culprit | None:
    idle = [model for model in scene.models if model.role in (ModelRole.FROZEN, ModelRole.AVERAGED)]
    if not idle or scene.moment.activity is not Activity.TRAINING:
        return None
    model = max(idle, key=lambda model: bytes_of(model.live_at(scene.instant)))
    trained = next((other for other in scene.models if other.role is ModelRole.TRAINED), None)
    held = model.live_at(scene.instant)
    evidence = []
    if model.line:
        evidence.append(on_culprits.MODEL_BUILT(line=model.line, other=trained.line if trained else None))
    if model.role is ModelRole.AVERAGED:
        reason, fixes = on_culprits.AVERAGED_MODEL, [for_culprits.COPY_ON_THE_HOST(line=model.line)]
    else:
        reason = on_culprits.FROZEN_MODEL
        fixes = [for_culprits.DROP_REFERENCE_MODEL(line=model.line), for_culprits.SHRINK_FROZEN_MODEL()]
        if trained and model.is_twin_of(trained):
            evidence.append(on_culprits.TWINS())
            fixes.insert(1, for_culprits.SHARE_THE_BASE())
    culprit = Culprit(culprits.FROZEN_MODEL, reason(size=bytes_of(held)), tuple(fixes), tuple(evidence))
    # Only the live process can say which weights an optimizer steps.
    return blaming(replace(culprit, is_inferred=scene.walk is None), held, Relief.GONE)
