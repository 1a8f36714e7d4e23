"""Tensors that autograd saves for a gradient which nobody wants."""

from __future__ import annotations

import polars as pl

from tracekit.fix_catalogue import for_culprits, for_holders, wont_help
from tracekit.frameworks import registry
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.holders import IS_GRAPH, LEAST_PASSES, PASSES
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.from_stacks import unused_graph
from tracekit.oom.scene import Scene, blaming
from tracekit.vocabulary import causes, culprits, holdings
from tracekit.vocabulary.note import NoteKind

_UNTRAINED = NoteKind("{size:bytes} serves the gradients of weights in {name} that no optimizer steps")
_NO_BACKWARD = NoteKind("autograd has saved {size:bytes}< below {line}>, and no running call goes on to backward")


def no_backward_follows(scene: Scene) -> Culprit | None:
    """Finds a pass with autograd on, in calls whose source never goes on to backward."""
    walk, failure, held = scene.walk, scene.failure, scene.named.filter(IS_GRAPH)
    if not (walk and failure and failure.grad_enabled) or failure.backward_follows is not False or held.is_empty():
        return None
    # The batch is saved too, and was made by another line.
    line = scene.call_of(held.filter(scene.in_call(registry.patterns().model_calls))) or scene.call_of(held)
    if scene.is_trained(line) or scene.memory.walked.found(held).backward_at:
        return None
    is_piled = held.select(PASSES >= LEAST_PASSES).item()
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
        cause=causes.LEAK if is_piled else causes.ACTIVATIONS,
        is_inferred=not is_sure,
    )
    return blaming(culprit, held, FixEffect.FREED_AFTER_USE, weight=_explained_by(held, scene))


def untrained_weights(scene: Scene) -> Culprit | None:
    """Finds weights that ask for gradients though no optimizer steps them, such as a teacher's."""
    idle = scene.named.filter(weight_role=holdings.UNSTEPPED, reach=holdings.NAMED)
    weights = idle.filter(holds=holdings.WEIGHTS)
    if weights.is_empty() or not (scene.walk and any(optimizer.steps for optimizer in scene.walk.optimizers)):
        return None
    graphs = scene.named.filter("trains_nothing")
    held = pl.concat([graphs, idle.filter(holds=holdings.GRADIENTS)])
    if held.is_empty():
        return None
    name = scene.memory.walked.found(weights).variable
    # A model of which only a part is trained cannot be frozen whole.
    trained = scene.named.filter(weight_role=holdings.TRAINED, holds=holdings.WEIGHTS)["variable"]
    is_part = any(_is_within(other, name) or _is_within(name, other) for other in trained.unique())
    fix = for_holders.FREEZE_THE_REST(name=name) if is_part else for_holders.FREEZE(name=name)
    reason = _UNTRAINED(name=name, size=bytes_of(held))
    culprit = Culprit(culprits.UNUSED_GRAPH, reason, (fix,), wont_help=(wont_help.EVAL_IS_NOT_NO_GRAD(),))
    return blaming(culprit, held, None, weight=_explained_by(graphs, scene))


def _is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith((f"{outer}.", f"{outer}["))


def _explained_by(graphs: pl.DataFrame, scene: Scene) -> int:
    """Graphs explain a whole pass only if they are most of it. One huge request would fail without them too."""
    return scene.pass_bytes if 2 * bytes_of(graphs) > scene.pass_bytes else 0
