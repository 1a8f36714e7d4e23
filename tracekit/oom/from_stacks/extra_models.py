"""Weights beside the trained model's: a frozen model, that of an earlier trial, and a loaded checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from tracekit.fix_catalogue import for_culprits, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.models import ModelRole
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.tracebacks import Traceback, users_line
from tracekit.vocabulary import categories, causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.note import Importance, NoteKind

_STATE = labelled(categories.MASTER_WEIGHT, categories.OPTIMIZER_STATE, categories.GRADIENT)
_MORE_THAN_THE_MODEL = 1.3  # This factor is chosen, to allow for the copies that loading makes.

_FROZEN_MODEL = NoteKind("a second model, which no optimizer trains, takes {size:bytes}")
_AVERAGED_MODEL = NoteKind("a copy of the model, which training never runs, takes {size:bytes}")
_STALE_MODEL = NoteKind("earlier trials still hold {size:bytes}")
_HELD_BEFORE = NoteKind("what was loaded before this model fills the GPU")
_MODEL_IS_SMALLER = NoteKind("this model's weights take at most {most:bytes}, and {held:bytes} is held")
_MAY_BE_NEEDED = NoteKind(
    "that may be an earlier cell's or trial's model, or another that the job needs", Importance.DECISIVE
)
_CHECKPOINT_COPY = NoteKind("a loaded checkpoint stays on the GPU")
_MODEL_BUILT = NoteKind("it was built at {line}<; the trained one, at {other}>")
_TWINS = NoteKind("the two have the same shapes, so the first is taken for the trained one", Importance.DECISIVE)
_STALE_HELD = NoteKind(
    "that is {count:plural model}< built at {line}>, with {state:bytes} of optimizer state and gradients"
)
_CHECKPOINT_HELD = NoteKind("{size:bytes} was read< at {line}>, and neither the model nor the optimizer took it over")


def frozen_model(oom: CapturedOom) -> Culprit | None:
    """Finds the largest model that a training job holds and does not train: a teacher, a reference or an average."""
    untrained = [model for model in oom.models if model.role in (ModelRole.FROZEN, ModelRole.AVERAGED)]
    if not untrained or oom.moment.activity is not Activity.TRAINING:
        return None
    model = max(untrained, key=lambda model: bytes_of(model.live_at(oom.instant)))
    trained = next((other for other in oom.models if other.role is ModelRole.TRAINED), None)
    held = model.live_at(oom.instant)
    evidence = []
    if model.line:
        evidence.append(_MODEL_BUILT(line=model.line, other=trained.line if trained else None))
    if model.role is ModelRole.AVERAGED:
        reason, fixes = _AVERAGED_MODEL, [for_culprits.COPY_ON_THE_HOST(line=model.line)]
    else:
        reason = _FROZEN_MODEL
        fixes = [for_culprits.DROP_REFERENCE_MODEL(line=model.line), for_culprits.SHRINK_FROZEN_MODEL(line=model.line)]
        if trained and model.is_twin_of(trained):
            evidence.append(_TWINS())
            fixes.insert(1, for_culprits.SHARE_THE_BASE())
    culprit = Culprit(culprits.FROZEN_MODEL, reason(size=bytes_of(held)), tuple(fixes), tuple(evidence))
    # Only the live process can say which weights an optimizer steps.
    culprit = replace(culprit, is_inferred=oom.walk is None)
    return culprit.with_blocks(held, FixEffect.REMOVED)


def stale_model(oom: CapturedOom) -> Culprit | None:
    """Finds the models of earlier trials or notebook cells, with their gradients and optimizer state."""
    stale = [model for model in oom.models if model.role is ModelRole.STALE]
    if not stale:
        return None
    # State from before the last model was built cannot be that model's.
    successor = max(oom.models, key=lambda model: model.built)
    state = oom.blocks.filter(_STATE, pl.col("born") < successor.built)
    held = pl.concat([state, *(model.live_at(oom.instant) for model in stale)])
    culprit = Culprit(
        culprits.STALE_MODEL,
        _STALE_MODEL(size=bytes_of(held)),
        (for_culprits.RELEASE_TRIALS(line=successor.line), for_culprits.TRIAL_IN_A_PROCESS()),
        evidence=(_STALE_HELD(count=len(stale), line=stale[0].line, state=bytes_of(state)),),
        wont_help=(wont_help.STILL_REFERENCED(),),
        cause=causes.MODEL_STATE,
        is_inferred=True,
    )
    return culprit.with_blocks(held, FixEffect.FREED_WITH_NEXT_MODEL)


def checkpoint_copy(oom: CapturedOom) -> Culprit | None:
    """Finds tensors that were loaded from a file onto the GPU, and that no model or optimizer took over."""
    held = oom.blocks.filter(labelled(categories.CHECKPOINT))
    if held.is_empty():
        return None
    frames = oom.frames_of(held)
    evidence = _CHECKPOINT_HELD(size=bytes_of(held), line=users_line(frames))
    culprit = _checkpoint_culprit(frames, is_being_read=oom.moment.activity is Activity.LOADING)
    made = oom.history.filter(labelled(categories.CHECKPOINT))
    culprit = replace(culprit, evidence=(evidence,))
    return culprit.with_blocks(held, FixEffect.REMOVED, made=made)


def held_before_loading(traceback: Traceback, most_weights: int | None) -> Culprit | None:
    """Finds that more is held while a model loads than all of its weights could take."""
    held = traceback.account.allocated or 0
    is_loading = traceback.activity is Activity.SETUP and traceback.has_call(":from_pretrained$")
    if not (is_loading and most_weights) or held < _MORE_THAN_THE_MODEL * most_weights:
        return None
    fixes = for_culprits.RELEASE_TRIALS(line=traceback.line), for_culprits.TRIAL_IN_A_PROCESS()
    evidence = _MODEL_IS_SMALLER(most=most_weights, held=held), _MAY_BE_NEEDED()
    return Culprit(culprits.STALE_MODEL, _HELD_BEFORE(), fixes, evidence, cause=causes.MODEL_STATE, is_inferred=True)


def checkpoint_copy_in_traceback(traceback: Traceback) -> Culprit | None:
    # Loading a state dict needs room only for what it copies, which is on the GPU because the file's tensors are.
    calls = f"{registry.patterns().checkpoint_reading_calls}|torch/optim/optimizer\\.py:load_state_dict$"
    if traceback.activity is Activity.LOADING and traceback.has_call(calls):
        return replace(_checkpoint_culprit(traceback.frames, is_being_read=True), cause=causes.MODEL_STATE)
    return None


def _checkpoint_culprit(frames: Sequence[Frame], is_being_read: bool) -> Culprit:
    is_safetensors = any("safetensors/" in frame.file for frame in frames)
    load = for_culprits.LOAD_SAFETENSORS_TO_THE_HOST if is_safetensors else for_culprits.LOAD_TO_THE_HOST
    fixes = [load(line=users_line(frames))]
    if not is_being_read:
        fixes.append(for_culprits.DELETE_CHECKPOINT())
    useless = (wont_help.STILL_REFERENCED(),)
    return Culprit(culprits.CHECKPOINT_COPY, _CHECKPOINT_COPY(), tuple(fixes), wont_help=useless)
