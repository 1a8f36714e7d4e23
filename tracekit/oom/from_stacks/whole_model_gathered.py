"""A sharded model that is gathered all at once: on request, or because it is a single FSDP unit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from tracekit.evidence.job import JobFacts
from tracekit.evidence.stacks import call_test, is_model_code
from tracekit.fix_catalogue import for_culprits, for_room, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import HAS_STACK, IN_BACKWARD, IN_FORWARD, during, has_role, labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.tracebacks import Traceback, users_line
from tracekit.vocabulary import categories, causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.frameworks import FSDP, TRL
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.note import NoteKind

_GATHERED = labelled(categories.PARAMETER_GATHERED)
_OWN_GATHER = r"torch/distributed/tensor/_api\.py:full_tensor$"
_STATE_DICT = r"torch/.*state_dict"

_GATHERED_ON_REQUEST = NoteKind("the sharded model is gathered whole on one GPU")
_ONE_UNIT = NoteKind("the whole model is one FSDP unit, and is gathered at once")
_GATHERED_HELD = NoteKind("{size:bytes} is gathered so far<, where this rank's shards are {shards:bytes}>")


def in_capture(oom: CapturedOom) -> Culprit | None:
    return _on_request(oom) or _as_one_unit(oom)


def _on_request(oom: CapturedOom) -> Culprit | None:
    """Finds weights that the job asked to have gathered, as for a state dict or for generation."""
    held = oom.blocks.filter(oom.in_call(registry.patterns().gathering_calls) | (_GATHERED & during(Activity.SAVING)))
    held = held.filter(~labelled(*categories.MODEL_STATE), ~IN_BACKWARD)
    if held.is_empty():
        return None
    shards = oom.moment.of(categories.PARAMETER) or None
    culprit = _requested_culprit(oom.frames_of(held), oom.moment.activity, oom.memory.facts)
    culprit = replace(culprit, evidence=(_GATHERED_HELD(size=bytes_of(held), shards=shards),))
    return culprit.with_blocks(held, FixEffect.FREED_AFTER_USE)


def _as_one_unit(oom: CapturedOom) -> Culprit | None:
    """Finds an FSDP model with no layer wrapped by itself, so that its forward pass gathers all of it.

    A wrapped layer is gathered from inside the model's code, and the root unit before that code starts.
    """
    gathers = oom.history.filter(_GATHERED | labelled(categories.COMM_BUFFER), IN_FORWARD, HAS_STACK)
    inside_model = pl.col("stack").is_in(oom.memory.capture.stacks.containing(is_model_code))
    if oom.memory.facts.strategy != FSDP or gathers.is_empty() or gathers.select(inside_model.any()).item():
        return None
    shards = oom.moment.of(categories.PARAMETER)
    whole = bytes_of(gathers.filter(_GATHERED, pl.col("micro_step") == pl.min("micro_step"))) or max(gathers["size"])
    if whole <= shards:
        return None
    # Its gradients stay whole as well, until the one reduction at the end of backward.
    held = oom.blocks.filter(_GATHERED | labelled(categories.COMM_BUFFER) | has_role(Role.WEIGHT_GRADIENT))
    line = oom.line_of(oom.blocks.filter(labelled(categories.PARAMETER)))
    culprit = Culprit(
        culprits.WHOLE_MODEL_GATHERED,
        _ONE_UNIT(),
        (for_room.UNIT_FOR_EACH_LAYER(line=line),),
        evidence=(_GATHERED_HELD(size=whole, shards=shards or None),),
        wont_help=(wont_help.NOT_MORE_GPUS(),),
        cause=causes.GATHERED_PARAMETERS,
    )
    return culprit.with_blocks(held)


def in_traceback(traceback: Traceback) -> Culprit | None:
    if traceback.has_call(registry.patterns().gathering_calls):
        return _requested_culprit(traceback.frames, traceback.activity, traceback.facts)
    if traceback.activity is Activity.SAVING and traceback.has_call("(?i)gather|unshard"):
        return _requested_culprit(traceback.frames, traceback.activity, traceback.facts)
    return None


def _requested_culprit(frames: Sequence[Frame], activity: Activity, facts: JobFacts) -> Culprit:
    line = users_line(frames)
    if any(map(call_test(_OWN_GATHER), frames)) and not any(map(call_test(_STATE_DICT), frames)):
        fixes = [for_culprits.MOVE_EACH_TO_THE_HOST(line=line), for_culprits.SAVE_SHARDS()]
    elif activity is Activity.SAVING:
        fixes = [for_culprits.GATHER_TO_THE_HOST(line=line), for_culprits.SAVE_SHARDS()]
    elif TRL in facts.frameworks and facts.strategy != FSDP:
        fixes = [for_culprits.GENERATE_SHARDED()]
    else:
        fixes = [for_culprits.GATHER_IN_PIECES(line=line)]
    return Culprit(
        culprits.WHOLE_MODEL_GATHERED,
        _GATHERED_ON_REQUEST(),
        tuple(fixes),
        wont_help=(wont_help.NOT_MORE_GPUS(), wont_help.NOT_THE_BATCH()),
        cause=causes.GATHERED_PARAMETERS,
    )
