"""A variable that keeps more blocks with each pass: how it is found, and its fixes.

`reason` and `fixes` also serve a job that grows and has not failed yet.
"""

from __future__ import annotations

import re

import polars as pl

from tracekit.fix_catalogue import for_culprits, for_holders, wont_help
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import SIZE, labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.holders import IS_GRAPH, IS_OF_A_MODEL, IS_WEIGHT, LEAST_PASSES, PASSES, HoldingVariable, Keeps
from tracekit.memory.models import ModelRole
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.from_holders.storing_line import split_after_tensor
from tracekit.vocabulary import categories, causes, culprits, holder_kinds
from tracekit.vocabulary.activities import OUTSIDE_TRAINING
from tracekit.vocabulary.note import Note, NoteKind

# These columns identify a variable, since two functions may each have one of the same name.
_VARIABLE = ("variable", "function")
_IS_IN_A_CONTAINER = pl.col("holder").str.starts_with(pl.col("variable") + "[")
_RETAINING = re.compile(r"retain_graph=(?!False)")
# IPython keeps each cell's result under these names.
_SHOWN_BY_A_CELL = re.compile(r"Out|_oh|_+\d*(\..*)?")
_NAMED_AS_A_CACHE = re.compile(r"cache|memo(?!r)", re.IGNORECASE)

_ALSO_KEPT = NoteKind("{also} refers to most of the same tensors, and must let go too")
_KEEPS_GRAPHS = NoteKind("{name} keeps every pass's graph alive")
_KEEPS_VIEWS = NoteKind("{name} keeps views, and each keeps the whole tensor that it is a slice of")
_KEEPS_MODELS = NoteKind("{name} keeps earlier models< on the {gpu}>")
_KEEPS_TENSORS = NoteKind("{name} keeps more and more tensors< on the {gpu}>")
_REASONS = {
    Keeps.GRAPHS: _KEEPS_GRAPHS,
    Keeps.VIEWS: _KEEPS_VIEWS,
    Keeps.MODELS: _KEEPS_MODELS,
    Keeps.TENSORS: _KEEPS_TENSORS,
}


def growing_variable(oom: CapturedOom) -> Culprit | None:
    """Finds variables that gain blocks pass after pass, or that have the models of earlier trials."""
    blocks = oom.named_blocks.filter(~pl.col("is_in_model"), ~labelled(categories.KV_CACHE), reach=holder_kinds.NAMED)
    held = pl.concat([_growing_blocks(oom, blocks), _earlier_models(oom, blocks)])
    variable = oom.memory.walked.main_variable(oom.blocks.join(held, on="row", how="semi"))
    if variable is None:
        return None
    its_blocks = held.filter(pl.col("variable") == variable.name)
    backward_follows = oom.failure.backward_follows if oom.failure else None
    advice = fixes(variable, oom.common_call_of(its_blocks), backward_follows)
    # A metric keeps the targets too, which the loader made, so its other attributes count.
    beside = held.filter(pl.col("variable").str.starts_with(variable.name.rpartition(".")[0] or variable.name))
    if beside.select(oom.in_call(registry.patterns().metric_calls).any()).item():
        advice = [for_culprits.BOUND_THE_METRIC(name=variable.name, at=variable.holder.adding_lines)]
    is_models = variable.keeps is Keeps.MODELS
    is_needed = variable.keeps is Keeps.GRAPHS and _may_be_trained_on(variable, backward_follows)
    if is_needed and not variable.outlived_backward:
        advice.append(for_culprits.NO_GRAD_IF_NOT_TRAINED(line=oom.common_call_of(its_blocks.filter(IS_GRAPH))))
    evidence = [_ALSO_KEPT(also=variable.also)] if variable.also and not is_needed else []
    useless = wont_help.PILE_STILL_GROWS if oom.moment.activity in OUTSIDE_TRAINING else wont_help.ONLY_DELAYS
    culprit = Culprit(
        culprits.STALE_MODEL if is_models else culprits.KEPT_OUTPUTS,
        reason(variable),
        tuple(advice),
        tuple(evidence),
        () if is_needed else (useless(),),
        cause=causes.MODEL_STATE if is_models else causes.LEAK,
    )
    # A failed request that may be to concatenate these blocks, or to add to them, counts with them.
    explained = bytes_of(held) + bytes_of(oom.blocks.filter("failed", 2 * bytes_of(held) >= SIZE))
    # A peak is predicted only where the fix frees the blocks of earlier passes, and changes nothing else.
    if is_models or is_needed or variable.also or variable.holder.is_cache or not oom.has_several_passes:
        return culprit.with_blocks(its_blocks, explained=explained)
    earlier = its_blocks.filter(~pl.col("is_shared"), pl.col("passes_before").fill_null(0) < oom.passes_begun)
    return culprit.with_blocks(earlier, FixEffect.REMOVED, explained=explained)


def _growing_blocks(oom: CapturedOom, blocks: pl.DataFrame) -> pl.DataFrame:
    """Returns the blocks of the variables that keep gaining more."""
    # Graphs that a library keeps are left out: it does so on purpose, as a pipeline does for its micro-batches.
    data = blocks.filter(~IS_OF_A_MODEL, pl.col("is_users") | ~IS_GRAPH)
    if oom.has_several_passes:
        return data.filter((PASSES >= LEAST_PASSES).over(*_VARIABLE))
    # A job with no model has no passes to count, so there a variable grows if one line has added to it again and again.
    is_added = (_IS_IN_A_CONTAINER | IS_GRAPH) & ~oom.in_call(registry.patterns().model_calls)
    is_added &= pl.col("passes_before") == oom.passes_begun
    return data.filter((is_added & (pl.len().over(*_VARIABLE, "stack") >= LEAST_PASSES)).any().over(*_VARIABLE))


def _earlier_models(oom: CapturedOom, blocks: pl.DataFrame) -> pl.DataFrame:
    """Returns the model state under each variable that holds a replaced model, or a container of copied weights."""
    stale = [model.live_at(oom.instant) for model in oom.models if model.role is ModelRole.STALE]
    is_stale = pl.col("row").is_in([row for rows in stale for row in rows["row"]])
    is_later_copy = IS_WEIGHT & _IS_IN_A_CONTAINER & (pl.col("passes_before") > 0)
    return blocks.filter((is_stale | is_later_copy).any().over(*_VARIABLE), IS_OF_A_MODEL)


def reason(variable: HoldingVariable) -> Note:
    """Says what the variable keeps."""
    return _REASONS[variable.keeps](name=variable.name, gpu=None if variable.is_on_host else "GPU")


def fixes(variable: HoldingVariable, made_at: str | None, backward_follows: bool | None = False) -> list[Fix]:
    """Returns the fixes for what the variable keeps, the best first.

    `made_at` is the line that made the tensors. It is named where the source shows no line that stores them.
    """
    if _SHOWN_BY_A_CELL.fullmatch(variable.name):
        return [for_holders.FORGET_SHOWN()]
    backward = variable.holder.backward_at
    if (
        variable.keeps is Keeps.GRAPHS
        and backward
        and _RETAINING.search(backward.text or "")
        and variable.outlived_backward
    ):
        return [for_holders.CUT_THE_RETAINED_GRAPH(name=variable.name, at=backward)]
    at = variable.holder.adding_lines
    kinds = _for_graphs(variable, backward_follows) if variable.keeps is Keeps.GRAPHS else _for_tensors(variable)
    details = {"name": variable.name, "at": at, "made_at": None if at else made_at}
    lines = variable.holder.added_at
    split_line = split_after_tensor(lines[0].text or "", variable.tensors_beside) if len(lines) == 1 else None
    return [Fix(kind, details, {}, split_line=split_line) for kind in kinds]


def _for_graphs(variable: HoldingVariable, backward_follows: bool | None) -> list[FixKind]:
    if variable.holder.path.endswith(".grad.grad_fn"):
        return [for_holders.NO_GRAPH_OF_GRADIENTS]
    if _may_be_trained_on(variable, backward_follows):
        each_term = [for_holders.BACKWARD_EACH_TERM] if variable.is_scalar else []
        return [*each_term, for_holders.CHECKPOINT_THE_LOOP]
    if variable.is_scalar:
        return [for_holders.KEEP_A_NUMBER]
    should_move = variable.own_tensors_grow and not variable.is_on_host
    return [for_holders.KEEP_DETACHED_ON_THE_HOST if should_move else for_holders.KEEP_DETACHED]


def _for_tensors(variable: HoldingVariable) -> list[FixKind]:
    if variable.name.endswith("_hooks"):
        return [for_holders.REMOVE_HOOKS]
    keep_less = for_holders.KEEP_LESS_ON_THE_HOST if variable.is_on_host else for_holders.KEEP_LESS
    if variable.keeps is Keeps.VIEWS:
        return [for_holders.KEEP_A_COPY, keep_less]
    if variable.keeps is Keeps.MODELS:
        return [for_holders.KEEP_NO_MODELS]
    if variable.holder.is_cache or _NAMED_AS_A_CACHE.search(variable.name):
        return [for_holders.BOUND_THE_CACHE]
    return [keep_less]


def _may_be_trained_on(variable: HoldingVariable, backward_follows: bool | None) -> bool:
    """Tells whether a backward pass may still go through the kept graphs, so that detaching would stop training."""
    return bool(variable.holder.backward_at) or (not variable.outlived_backward and backward_follows is not False)
