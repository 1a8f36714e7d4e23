"""Memory that the job holds and does not need: garbage, a caught error, a forgotten variable, an autograd graph."""

from __future__ import annotations

import polars as pl

from tracekit.fix_catalogue import for_culprits, for_holders, wont_help
from tracekit.frameworks import registry
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.holders import IS_GRAPH, IS_WEIGHT, LEAST_PASSES, PASSES
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.from_stacks import unused_graph
from tracekit.vocabulary import causes, culprits, holder_kinds
from tracekit.vocabulary.note import NoteKind

_GARBAGE = NoteKind("{size:bytes} is garbage, which a reference cycle keeps until Python collects it")
_CYCLE = NoteKind("no variable leads to it<, and it refers to itself through {cycle}>")
_CAUGHT_ERROR = NoteKind("a caught error in {name} keeps {size:bytes} of the variables of the calls that it ended")
_FORGOTTEN = NoteKind("{size:bytes} is held only by {names:list}, which the running code does not read again")
_NO_BACKWARD = NoteKind("autograd has saved {size:bytes}< below {line}>, and no running call goes on to backward")
_UNTRAINED = NoteKind("{size:bytes} serves the gradients of weights in {name} that no optimizer steps")


def garbage(oom: CapturedOom) -> Culprit | None:
    """Finds tensors in a reference cycle that no variable leads to."""
    held = oom.named_blocks.filter(reach=holder_kinds.GARBAGE)
    if held.is_empty():
        return None
    has_models = held.select(IS_WEIGHT.any()).item()
    culprit = Culprit(
        culprits.STALE_MODEL if has_models else culprits.KEPT_OUTPUTS,
        _GARBAGE(size=bytes_of(held)),
        (for_holders.COLLECT_GARBAGE(line=oom.building_call_of(held.filter(IS_WEIGHT) if has_models else held)),),
        evidence=(_CYCLE(cycle=oom.memory.walked.main_holder(held).cycle),),
        wont_help=(wont_help.CYCLES_OUTLIVE_DEL(),),
        cause=causes.MODEL_STATE if has_models else causes.LEAK,
    )
    return culprit.with_blocks(held, FixEffect.FREED_WITH_NEXT_MODEL if has_models else None)


def caught_error(oom: CapturedOom) -> Culprit | None:
    """Finds tensors that a stored exception keeps alive, through the frames of its traceback."""
    held = oom.named_blocks.filter("is_in_traceback", reach=holder_kinds.NAMED)
    if held.is_empty():
        return None
    holder = oom.memory.walked.main_holder(held)
    fix = for_holders.KEEP_ONLY_THE_MESSAGE(name=holder.variable, at=holder.adding_lines)
    if holder.variable.startswith("sys.last_"):
        fix = for_holders.CLEAR_THE_LAST_ERROR()
    elif not holder.added_at and "[" not in holder.path.partition(".__traceback__")[0]:
        fix = for_holders.RETRY_OUTSIDE_THE_HANDLER()
    reason = _CAUGHT_ERROR(name=holder.variable, size=bytes_of(held))
    useless = (wont_help.STILL_REFERENCED(),)
    culprit = Culprit(culprits.KEPT_OUTPUTS, reason, (fix,), wont_help=useless, cause=causes.LEAK)
    return culprit.with_blocks(held)


def forgotten_variable(oom: CapturedOom) -> Culprit | None:
    """Finds tensors whose only variables the running code never reads again."""
    held = oom.named_blocks.filter("is_unused")
    if held.is_empty():
        return None
    holders = (oom.memory.walked.main_holder(rows) for rows in held.partition_by("number"))
    names = tuple(dict.fromkeys(name for holder in holders for name in holder.unused_variables))
    if not names:
        return None
    has_models = held.select(IS_WEIGHT.any()).item()
    function = oom.memory.walked.main_holder(held).function
    fix = for_holders.DELETE_VARIABLES(names=", ".join(names), line=oom.running_line_in(function))
    culprit = Culprit(
        culprits.STALE_MODEL if has_models else None,
        _FORGOTTEN(names=names, size=bytes_of(held)),
        (fix,),
        wont_help=(wont_help.STILL_REFERENCED(),),
    )
    return culprit.with_blocks(held)


def no_backward_follows(oom: CapturedOom) -> Culprit | None:
    """Finds a pass with autograd on, in calls whose source never goes on to backward."""
    walk, failure, held = oom.walk, oom.failure, oom.named_blocks.filter(IS_GRAPH)
    if not (walk and failure and failure.grad_enabled) or failure.backward_follows is not False or held.is_empty():
        return None
    # The batch is saved too, and was made by another line.
    line = oom.common_call_of(held.filter(oom.in_call(registry.patterns().model_calls))) or oom.common_call_of(held)
    if oom.backward_ran_through(line) or oom.memory.walked.main_holder(held).backward_at:
        return None
    spans_passes = held.select(PASSES >= LEAST_PASSES).item()
    # Code that the source does not show could still train on these passes, but not with no optimizer, and it would
    # hardly do so in eval mode.
    called = [model for model in walk.models if model.is_running] or walk.models
    is_sure = not walk.optimizers or not any(model.training for model in called)
    fixes = [for_culprits.NO_GRAD(line=line)]
    if not is_sure:
        fixes = [for_culprits.NO_GRAD_IF_NOT_TRAINED(line=line), for_culprits.BACKWARD_EACH_PASS()]
    culprit = Culprit(
        culprits.UNUSED_GRAPH,
        unused_graph.UNUSED_GRAPH(),
        tuple(fixes),
        evidence=(_NO_BACKWARD(line=line, size=bytes_of(held)),),
        wont_help=(wont_help.EVAL_IS_NOT_NO_GRAD(),),
        cause=causes.LEAK if spans_passes else causes.ACTIVATIONS,
        is_inferred=not is_sure,
    )
    return culprit.with_blocks(held, FixEffect.FREED_AFTER_USE, explained=_explained_by(held, oom))


def untrained_weights(oom: CapturedOom) -> Culprit | None:
    """Finds weights that ask for gradients though no optimizer steps them, such as a teacher's."""
    unstepped = oom.named_blocks.filter(weight_role=holder_kinds.UNSTEPPED, reach=holder_kinds.NAMED)
    weights = unstepped.filter(holds=holder_kinds.WEIGHTS)
    if weights.is_empty() or not (oom.walk and any(optimizer.steps for optimizer in oom.walk.optimizers)):
        return None
    graphs = oom.named_blocks.filter("trains_nothing")
    held = pl.concat([graphs, unstepped.filter(holds=holder_kinds.GRADIENTS)])
    if held.is_empty():
        return None
    name = oom.memory.walked.main_holder(weights).variable
    # A model of which only a part is trained cannot be frozen whole.
    trained = oom.named_blocks.filter(weight_role=holder_kinds.TRAINED, holds=holder_kinds.WEIGHTS)["variable"]
    is_part = any(_is_within(other, name) or _is_within(name, other) for other in trained.unique())
    fix = for_holders.FREEZE_THE_REST(name=name) if is_part else for_holders.FREEZE(name=name)
    reason = _UNTRAINED(name=name, size=bytes_of(held))
    culprit = Culprit(culprits.UNUSED_GRAPH, reason, (fix,), wont_help=(wont_help.EVAL_IS_NOT_NO_GRAD(),))
    return culprit.with_blocks(held, explained=_explained_by(graphs, oom))


def _is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith((f"{outer}.", f"{outer}["))


def _explained_by(graphs: pl.DataFrame, oom: CapturedOom) -> int:
    """Returns the whole pass's bytes if the graphs are most of it, else 0: a huge request fails without them too."""
    return oom.pass_bytes if 2 * bytes_of(graphs) > oom.pass_bytes else 0
