"""A step that is larger than the job meant it to be."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from tracekit.fix_catalogue import for_holders
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.batches import batch_ratio
from tracekit.memory.holders import IS_GRAPH
from tracekit.oom.culprit import Culprit
from tracekit.oom.scene import Scene, blaming
from tracekit.vocabulary import causes
from tracekit.vocabulary.note import NoteKind

# Both are chosen. A batch is outsized at this many times the largest before it, of which there must be so many.
_OUTSIZED = 2
_LEAST_EARLIER_PASSES = 2

OUTSIZED = NoteKind("this batch is {ratio:.1f}x the size of the largest before it")
_IDLE_CHECKPOINTING = NoteKind("checkpointing is switched on, but does nothing while {name} is in eval mode")
_DOUBLES = NoteKind("{size:bytes} is in 64-bit floats, which take twice the usual room")


def outsized_batch(scene: Scene) -> Culprit | None:
    """Finds a batch far larger than any before it. The stacks prove that, so it needs no holders."""
    now = scene.memory.steps.at(scene.instant)[1]
    ratio = batch_ratio(scene.history, now, pl.col("micro_step") < now, _LEAST_EARLIER_PASSES)
    if ratio is None or ratio < _OUTSIZED:
        return None
    fixes = for_holders.LIMIT_THE_LONGEST(), for_holders.BATCH_BY_SIZE()
    culprit = Culprit(None, OUTSIZED(ratio=ratio), fixes, cause=causes.ACTIVATIONS)
    return replace(culprit, size=scene.pass_bytes)


def idle_checkpointing(scene: Scene) -> Culprit | None:
    """Finds a model whose checkpointing is switched on, and which runs in eval mode, where libraries skip it."""
    model, failure = scene.walk.running_model if scene.walk else None, scene.failure
    if not (model and model.checkpointing and not model.training and failure and failure.grad_enabled):
        return None
    culprit = Culprit(
        None,
        _IDLE_CHECKPOINTING(name=model.path),
        (for_holders.TRAIN_MODE(name=model.path, line=scene.moment.call),),
        cause=causes.ACTIVATIONS,
    )
    return blaming(culprit, scene.named.filter(IS_GRAPH), None, weight=scene.pass_bytes)


def double_precision(scene: Scene) -> Culprit | None:
    """Finds a job in float64, which NumPy's default type makes of many by accident."""
    held = scene.named.filter(dtype="float64")
    if 2 * bytes_of(held) <= scene.moment.size:
        return None
    fix = for_holders.USE_32_BITS(line=scene.line_of(held.head(1)))
    return blaming(Culprit(None, _DOUBLES(size=bytes_of(held)), (fix,)), held, None)
