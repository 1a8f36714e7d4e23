"""Memory that the job keeps and does not need: garbage, a caught error's variables, a pile, a forgotten variable."""

from __future__ import annotations

import polars as pl

from tracekit.fix_catalogue import for_culprits, for_holders, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import SIZE, labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.holders import IS_GRAPH, IS_OF_A_MODEL, LEAST_PASSES, PASSES, Content
from tracekit.memory.models import ModelRole
from tracekit.oom import keepers
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.scene import Scene, blaming
from tracekit.vocabulary import categories, causes, culprits, holdings
from tracekit.vocabulary.activities import OUTSIDE_TRAINING
from tracekit.vocabulary.note import NoteKind

_IS_WEIGHT = pl.col("holds") == holdings.WEIGHTS
_VARIABLE = ("variable", "function")
_IS_IN_A_CONTAINER = pl.col("holder").str.starts_with(pl.col("variable") + "[")

_GARBAGE = NoteKind("{size:bytes} is garbage, which a reference cycle keeps until Python collects it")
_CAUGHT_ERROR = NoteKind("a caught error in {name} keeps {size:bytes} of the variables of the calls that it ended")
_FORGOTTEN = NoteKind("{size:bytes} is held only by {names:list}, which the running code does not read again")
_CYCLE = NoteKind("no variable leads to it<, and it refers to itself through {cycle}>")
_ALSO_KEPT = NoteKind("{also} refers to most of the same tensors, and must let go too")


def garbage(scene: Scene) -> Culprit | None:
    held = scene.named.filter(reach=holdings.GARBAGE)
    if held.is_empty():
        return None
    has_models = held.select(_IS_WEIGHT.any()).item()
    culprit = Culprit(
        culprits.STALE_MODEL if has_models else culprits.KEPT_OUTPUTS,
        _GARBAGE(size=bytes_of(held)),
        (for_holders.COLLECT_GARBAGE(line=scene.outermost_call_of(held.filter(_IS_WEIGHT) if has_models else held)),),
        evidence=(_CYCLE(cycle=scene.memory.walked.found(held).cycle),),
        wont_help=(wont_help.CYCLES_OUTLIVE_DEL(),),
        cause=causes.MODEL_STATE if has_models else causes.LEAK,
    )
    return blaming(culprit, held, FixEffect.FREED_WITH_NEXT_MODEL if has_models else None)


def caught_error(scene: Scene) -> Culprit | None:
    held = scene.named.filter("is_in_traceback", reach=holdings.NAMED)
    if held.is_empty():
        return None
    found = scene.memory.walked.found(held)
    fix = for_holders.KEEP_ONLY_THE_MESSAGE(name=found.variable, at=found.adding_lines)
    if found.variable.startswith("sys.last_"):
        fix = for_holders.CLEAR_THE_LAST_ERROR()
    elif not found.added_at and "[" not in found.path.partition(".__traceback__")[0]:
        fix = for_holders.RETRY_OUTSIDE_THE_HANDLER()
    reason = _CAUGHT_ERROR(name=found.variable, size=bytes_of(held))
    useless = (wont_help.STILL_REFERENCED(),)
    return blaming(Culprit(culprits.KEPT_OUTPUTS, reason, (fix,), wont_help=useless, cause=causes.LEAK), held, None)


def pile(scene: Scene) -> Culprit | None:
    """Finds variables that gain blocks pass after pass, or that have the models of earlier trials."""
    loose = scene.named.filter(~pl.col("is_in_model"), ~labelled(categories.KV_CACHE), reach=holdings.NAMED)
    held = pl.concat([_growing(scene, loose), _earlier_models(scene, loose)])
    keeper = scene.memory.walked.keeper_of(scene.rows.join(held, on="row", how="semi"))
    if keeper is None:
        return None
    own = held.filter(pl.col("variable") == keeper.name)
    backward_follows = scene.failure.backward_follows if scene.failure else None
    fixes = keepers.fixes(keeper, scene.call_of(own), backward_follows)
    # A metric keeps the targets too, which the loader made, so its other attributes count.
    beside = held.filter(pl.col("variable").str.starts_with(keeper.name.rpartition(".")[0] or keeper.name))
    if beside.select(scene.in_call(registry.patterns().metric_calls).any()).item():
        fixes = [for_culprits.BOUND_THE_METRIC(name=keeper.name, at=keeper.found.adding_lines)]
    is_models = keeper.content is Content.MODELS
    is_needed = keeper.content is Content.GRAPHS and keepers.may_be_trained_on(keeper, backward_follows)
    if is_needed and not keeper.outlived_backward:
        fixes.append(for_culprits.NO_GRAD_IF_NOT_TRAINED(line=scene.call_of(own.filter(IS_GRAPH))))
    evidence = [_ALSO_KEPT(also=keeper.also)] if keeper.also and not is_needed else []
    useless = wont_help.PILE_STILL_GROWS if scene.moment.activity in OUTSIDE_TRAINING else wont_help.ONLY_DELAYS
    culprit = Culprit(
        culprits.STALE_MODEL if is_models else culprits.KEPT_OUTPUTS,
        keepers.reason(keeper),
        tuple(fixes),
        tuple(evidence),
        () if is_needed else (useless(),),
        cause=causes.MODEL_STATE if is_models else causes.LEAK,
    )
    # A request to join the pile, or to add to it, goes with it.
    weight = bytes_of(held) + bytes_of(scene.rows.filter("failed", 2 * bytes_of(held) >= SIZE))
    # The fix is priced only if it is all that the blocks of earlier passes need, and does no more than drop them.
    if is_models or is_needed or keeper.also or keeper.found.is_cache or not scene.has_passes:
        return blaming(culprit, own, None, weight=weight)
    earlier = own.filter(~pl.col("is_shared"), pl.col("passes_before").fill_null(0) < scene.passes_begun)
    return blaming(culprit, earlier, FixEffect.REMOVED, weight=weight)


def _growing(scene: Scene, loose: pl.DataFrame) -> pl.DataFrame:
    # A library keeps graphs on purpose, as a pipeline does those of its micro-batches.
    data = loose.filter(~IS_OF_A_MODEL, pl.col("is_users") | ~IS_GRAPH)
    if scene.has_passes:
        return data.filter((PASSES >= LEAST_PASSES).over(*_VARIABLE))
    # A job with no model has no passes to count, so there a variable grows if one line has added to it again and again.
    is_added = (_IS_IN_A_CONTAINER | IS_GRAPH) & ~scene.in_call(registry.patterns().model_calls)
    is_added &= pl.col("passes_before") == scene.passes_begun
    return data.filter((is_added & (pl.len().over(*_VARIABLE, "stack") >= LEAST_PASSES)).any().over(*_VARIABLE))


def _earlier_models(scene: Scene, loose: pl.DataFrame) -> pl.DataFrame:
    """Returns the state under each variable that has a model with a successor, or a container of copies."""
    stale = [model.live_at(scene.instant) for model in scene.models if model.role is ModelRole.STALE]
    is_stale = pl.col("row").is_in([row for rows in stale for row in rows["row"]])
    is_later_copy = _IS_WEIGHT & _IS_IN_A_CONTAINER & (pl.col("passes_before") > 0)
    return loose.filter((is_stale | is_later_copy).any().over(*_VARIABLE), IS_OF_A_MODEL)


def forgotten_variable(scene: Scene) -> Culprit | None:
    held = scene.named.filter("is_unused")
    if held.is_empty():
        return None
    found = (scene.memory.walked.found(rows) for rows in held.partition_by("number"))
    names = tuple(dict.fromkeys(name for holder in found for name in holder.unused_variables))
    if not names:
        return None
    has_models = held.select(_IS_WEIGHT.any()).item()
    function = scene.memory.walked.found(held).function
    fix = for_holders.DELETE_VARIABLES(names=", ".join(names), line=scene.running_line_in(function))
    culprit = Culprit(
        culprits.STALE_MODEL if has_models else None,
        _FORGOTTEN(names=names, size=bytes_of(held)),
        (fix,),
        wont_help=(wont_help.STILL_REFERENCED(),),
    )
    return blaming(culprit, held, None)
