"""The temporaries of an optimizer that steps all the weights at once."""

from __future__ import annotations

from dataclasses import replace

from tracekit.fix_catalogue import for_room, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import LARGER_THAN_A_SCALAR, has_role
from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.scene import Scene, Traceback, blaming
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.note import NoteKind

# Stepping one weight at a time holds a few temporaries. It is chosen that so many are a whole model's.
_LEAST_BLOCKS = 6

_OPTIMIZER_SCRATCH = NoteKind("the optimizer makes a temporary copy of all the weights at once")
_SCRATCH_HELD = NoteKind("it had made {size:bytes} of scratch, and needs up to {needed:bytes}")


def in_memory(scene: Scene) -> Culprit | None:
    held = scene.rows.filter(has_role(Role.OPTIMIZER_SCRATCH), LARGER_THAN_A_SCALAR)
    is_named = held.select(scene.in_call(registry.patterns().multi_tensor_calls).any()).item()
    if scene.moment.phase != phases.OPTIMIZER or not (is_named or held.height >= _LEAST_BLOCKS):
        return None
    needed = max(scene.moment.of(categories.GRADIENT), bytes_of(held))
    evidence = _SCRATCH_HELD(size=bytes_of(held), needed=needed)
    culprit = replace(_culprit(), evidence=(evidence,), is_inferred=not is_named)
    ever = scene.history.filter(has_role(Role.OPTIMIZER_SCRATCH))
    # It failed part of the way through, and the rest was still to come.
    return replace(blaming(culprit, held, FixEffect.REMOVED, ever), size=needed)


def in_traceback(traceback: Traceback) -> Culprit | None:
    if traceback.passes(registry.patterns().multi_tensor_calls) and not traceback.may_be_a_bucket:
        return replace(_culprit(), cause=causes.MODEL_STATE)
    return None


def _culprit() -> Culprit:
    fixes, useless = (for_room.FUSED_OPTIMIZER(),), (wont_help.NOT_THE_BATCH(),)
    return Culprit(culprits.OPTIMIZER_SCRATCH, _OPTIMIZER_SCRATCH(), fixes, wont_help=useless)
