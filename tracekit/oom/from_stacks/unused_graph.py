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
from tracekit.memory.forward_passes import looks_like_a_graph, unused_graphs
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.vocabulary import causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.note import NoteKind

UNUSED_GRAPH = NoteKind("activations are saved for a backward pass that never comes")
_NO_BACKWARD_YET = NoteKind("the activations of pass after pass are saved, and no backward pass has come yet")
_GRAPH_HELD = NoteKind("the model called< at {line}> keeps {size:bytes} of them, and no backward pass frees any")


def in_capture(oom: CapturedOom) -> Culprit | None:
    """Guesses that a model is called with autograd on for nothing, since no backward pass frees what it saves."""
    saved = unused_graphs(oom.history)
    is_first_pass = saved.is_empty()
    if is_first_pass and oom.moment.activity in (Activity.EVALUATION, Activity.GENERATION):
        # No pass has ended yet, but evaluation has no use for what it saves.
        this_pass = pl.col("micro_step") == oom.memory.steps.at(oom.instant)[1]
        saved = oom.blocks.filter(has_role(Role.SAVED), during(oom.moment.activity), this_pass)
        made = oom.history.filter(IN_FORWARD, this_pass)
        if saved.height < max(BLOCKS_TO_JUDGE, SAVING_SHARE * made.height) or not looks_like_a_graph(saved, made):
            return None
    held = oom.blocks.filter(pl.col("row").is_in(saved["row"].implode()))
    if held.is_empty():
        return None
    line = oom.common_call_of(held)
    if oom.backward_ran_through(line):
        return None  # Backward runs through that very call, so something else keeps these tensors.
    reason, fixes = UNUSED_GRAPH(), [for_culprits.NO_GRAD_IF_NOT_TRAINED(line=line)]
    # Where the job has trained with another graph, or says that it evaluates, this one is not meant for backward.
    has_trained = oom.history.select((has_role(Role.SAVED) & FREED_IN_BACKWARD).any()).item()
    if not has_trained and not _is_named_evaluation(oom, held):
        reason = _NO_BACKWARD_YET()
        fixes.append(for_culprits.BACKWARD_EACH_PASS())
    culprit = Culprit(
        culprits.UNUSED_GRAPH,
        reason,
        tuple(fixes),
        evidence=(_GRAPH_HELD(line=line, size=bytes_of(held)),),
        wont_help=(wont_help.EVAL_IS_NOT_NO_GRAD(),),
        cause=causes.LEAK if oom.growth else causes.ACTIVATIONS,
        is_inferred=True,
    )
    # The last block of each pass is its output, which the caller still gets.
    is_output = pl.col("born") == pl.col("born").filter(LARGER_THAN_A_SCALAR, ~INTERRUPTED).max().over("micro_step")
    is_output = is_output.fill_null(False) & (PASSES_SEEN <= 1)
    inner = saved.filter(~is_output)
    return replace(culprit.with_blocks(held, FixEffect.FREED_AFTER_USE), rows=tuple(inner["row"]))


def _is_named_evaluation(oom: CapturedOom, held: pl.DataFrame) -> bool:
    """Tells whether the names of the functions that made these blocks say that they evaluate."""
    by_library = held.select(oom.in_call(registry.patterns().evaluation_calls).any()).item()
    return by_library or activities.activity_by_function_name(oom.frames_of(held)) is Activity.EVALUATION
