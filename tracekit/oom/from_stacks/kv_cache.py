"""The keys and values that generation keeps."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from tracekit.fix_catalogue import for_culprits, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import RECORDED, SIZE, during, labelled, scales_with
from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.scene import Scene, Traceback, blaming
from tracekit.vocabulary import categories, causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.labels import Scaling
from tracekit.vocabulary.note import NoteKind

KV_CACHE = NoteKind("the key-value cache fills the GPU")
_CACHE_HELD = NoteKind("it holds {size:bytes}<, and gains {each:bytes} with each token>")


def in_memory(scene: Scene) -> Culprit | None:
    held = scene.rows.filter(labelled(categories.KV_CACHE))
    if held.is_empty():
        return None
    ever = scene.history.filter(labelled(categories.KV_CACHE))
    # The first pass may lack its start, and the last its end.
    totals = ever.filter(RECORDED).group_by("micro_step", maintain_order=True).agg(SIZE.sum())["size"][1:-1]
    each = int(totals[-1] - totals[-2]) if len(totals) > 1 and totals[-1] > totals[-2] else None
    evidence = _CACHE_HELD(size=bytes_of(held.filter(~pl.col("failed"))), each=each)
    # Everything else in a pass follows the number of prompts too.
    follows = scene.history.filter(scales_with(Scaling.BATCH), during(scene.moment.activity))
    return blaming(replace(_culprit(scene.call_of(held)), evidence=(evidence,)), held, FixEffect.HALVED, follows)


def in_traceback(traceback: Traceback) -> Culprit | None:
    if traceback.activity is Activity.TRAINING or not traceback.passes(registry.patterns().cache_calls):
        return None
    return _culprit(traceback.line)


def _culprit(line: str | None) -> Culprit:
    fixes = for_culprits.FEWER_PROMPTS(line=line), for_culprits.SHORTER_GENERATIONS(), for_culprits.SMALLER_CACHE()
    useless = (wont_help.CACHE_STILL_GROWS(),)
    return Culprit(culprits.KV_CACHE, KV_CACHE(), fixes, wont_help=useless, cause=causes.KV_CACHE)
