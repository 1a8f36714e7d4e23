"""A loaded checkpoint that stays on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracekit.fix_catalogue import for_culprits
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.culprit import Culprit, Relief
from tracekit.oom.scene import Scene, Traceback, blaming, users_line
from tracekit.vocabulary import categories, causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.notes import on_culprits


def in_memory(scene: Scene) -> Culprit | None:
    held = scene.rows.filter(labelled(categories.CHECKPOINT))
    if held.is_empty():
        return None
    frames = scene.frames_of(held)
    evidence = on_culprits.CHECKPOINT_HELD(size=bytes_of(held), line=users_line(frames))
    culprit = _culprit(frames, is_being_read=scene.moment.activity is Activity.LOADING)
    ever = scene.history.filter(labelled(categories.CHECKPOINT))
    return blaming(replace(culprit, evidence=(evidence,)), held, Relief.GONE, ever)


def in_traceback(traceback: Traceback) -> Culprit | None:
    if traceback.activity is Activity.LOADING and traceback.passes(registry.patterns().checkpoint_reading_calls):
        return replace(_culprit(traceback.frames, is_being_read=True), cause=causes.MODEL_STATE)
    return None


def _culprit(frames: Sequence[Frame], is_being_read: bool) -> Culprit:
    is_safetensors = any("safetensors/" in frame.file for frame in frames)
    load = for_culprits.LOAD_SAFETENSORS_TO_THE_HOST if is_safetensors else for_culprits.LOAD_TO_THE_HOST
    fixes = [load(line=users_line(frames))]
    if not is_being_read:
        fixes.append(for_culprits.DELETE_CHECKPOINT())
    useless = (on_culprits.STILL_REFERENCED(),)
    return Culprit(culprits.CHECKPOINT_COPY, on_culprits.CHECKPOINT_COPY(), tuple(fixes), wont_help=useless)
