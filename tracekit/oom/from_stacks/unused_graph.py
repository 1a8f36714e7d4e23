"""Activations that are saved for a backward pass which never comes."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from tracekit.fix_catalogue import for_culprits, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import (
    FREED_IN_BACKWARD,
    IN_FORWARD,
    INTERRUPTED,
    LARGER_THAN_A_SCALAR,
    PASSES_SEEN,
    during,
    has_role,
)
from tracekit.lifetimes.replay import bytes_of
from tracekit.lifetimes.steps import activities
from tracekit.lifetimes.steps.activities import BLOCKS_TO_JUDGE, SAVING_SHARE
from tracekit.memory.graphs import looks_like_a_graph, unused_graphs
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.scene import Scene, blaming
from tracekit.vocabulary import causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.note import NoteKind

UNUSED_GRAPH = NoteKind("activations are saved for a backward pass that never comes")
_GRAPHS_PILE_UP = NoteKind("the activations of pass after pass are saved, and no backward pass has come yet")
_GRAPH_HELD = NoteKind("the model called< at {line}> keeps {size:bytes} of them, and no backward pass frees any")


def in_memory(scene: Scene) -> Culprit | None:
    ever = unused_graphs(scene.history)
    is_first_pass = ever.is_empty()
    if is_first_pass and scene.moment.activity in (Activity.EVALUATION, Activity.GENERATION):
        # No pass has ended yet, but evaluation has no use for what it saves.
        this_pass = pl.col("micro_step") == scene.memory.steps.at(scene.instant)[1]
        ever = scene.rows.filter(has_role(Role.SAVED), during(scene.moment.activity), this_pass)
        made = scene.history.filter(IN_FORWARD, this_pass)
        if ever.height < max(BLOCKS_TO_JUDGE, SAVING_SHARE * made.height) or not looks_like_a_graph(ever, made):
            return None
    held = scene.rows.filter(pl.col("row").is_in(ever["row"].implode()))
    if held.is_empty():
        return None
    line = scene.call_of(held)
    if scene.is_trained(line):
        return None  # Backward runs through that very call, so something else keeps these tensors.
    reason, fixes = UNUSED_GRAPH(), [for_culprits.NO_GRAD_IF_NOT_TRAINED(line=line)]
    # Where the job has trained with another graph, or says that it evaluates, this one is not meant for backward.
    has_trained = scene.history.select((has_role(Role.SAVED) & FREED_IN_BACKWARD).any()).item()
    if not has_trained and not _is_named_evaluation(scene, held):
        reason = _GRAPHS_PILE_UP()
        fixes.append(for_culprits.BACKWARD_EACH_PASS())
    culprit = Culprit(
        culprits.UNUSED_GRAPH,
        reason,
        tuple(fixes),
        evidence=(_GRAPH_HELD(line=line, size=bytes_of(held)),),
        wont_help=(wont_help.EVAL_IS_NOT_NO_GRAD(),),
        cause=causes.LEAK if scene.growth else causes.ACTIVATIONS,
        is_inferred=True,
    )
    # The last block of each pass is its output, which the caller still gets.
    is_output = pl.col("born") == pl.col("born").filter(LARGER_THAN_A_SCALAR, ~INTERRUPTED).max().over("micro_step")
    is_output = is_output.fill_null(False) & (PASSES_SEEN <= 1)
    inner = ever.filter(~is_output)
    return replace(blaming(culprit, held, FixEffect.FREED_AFTER_USE), rows=tuple(inner["row"]))


def _is_named_evaluation(scene: Scene, held: pl.DataFrame) -> bool:
    by_library = held.select(scene.in_call(registry.patterns().evaluation_calls).any()).item()
    return by_library or activities.by_own_names(scene.frames_of(held)) is Activity.EVALUATION
