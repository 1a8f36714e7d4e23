"""What to say of a variable that keeps blocks from pass to pass, whether or not the job has failed yet."""

from __future__ import annotations

import re

from tracekit.fix_catalogue import for_holders
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.memory.holders import Content, Keeper
from tracekit.vocabulary.note import Note, NoteKind

_RETAINING = re.compile(r"retain_graph=(?!False)")
_SHOWN_BY_A_CELL = re.compile(r"Out|_oh|_+\d*(\..*)?")
_NAMED_AS_A_CACHE = re.compile(r"cache|memo(?!r)", re.IGNORECASE)

_KEEPS_GRAPHS = NoteKind("{name} keeps every pass's graph alive")
_KEEPS_VIEWS = NoteKind("{name} keeps views, and each keeps the whole tensor that it is a slice of")
_KEEPS_MODELS = NoteKind("{name} keeps earlier models on the GPU")
_KEEPS_TENSORS = NoteKind("{name} keeps more and more tensors on the GPU")

_REASONS = {
    Content.GRAPHS: _KEEPS_GRAPHS,
    Content.VIEWS: _KEEPS_VIEWS,
    Content.MODELS: _KEEPS_MODELS,
    Content.TENSORS: _KEEPS_TENSORS,
}


def reason(keeper: Keeper) -> Note:
    return _REASONS[keeper.content](name=keeper.name)


def fixes(keeper: Keeper, made_at: str | None, backward_follows: bool | None = False) -> list[Fix]:
    """`made_at` is the line that made the tensors. It stands in where the source shows none that stores them."""
    if _SHOWN_BY_A_CELL.fullmatch(keeper.name):
        return [for_holders.FORGET_SHOWN()]
    backward = keeper.found.backward_at
    if (
        keeper.content is Content.GRAPHS
        and backward
        and _RETAINING.search(backward.text or "")
        and keeper.outlived_backward
    ):
        return [for_holders.CUT_THE_RETAINED_GRAPH(name=keeper.name, at=backward)]
    at = keeper.found.adding_lines or (made_at and f"the line that stores what {made_at} makes")
    kinds = _for_graphs(keeper, backward_follows) if keeper.content is Content.GRAPHS else _for_tensors(keeper)
    return [kind(name=keeper.name, at=at) for kind in kinds]


def may_be_trained_on(keeper: Keeper, backward_follows: bool | None) -> bool:
    """Tells whether a backward pass may still go through a keeper's graphs, so that detaching would stop training."""
    return bool(keeper.found.backward_at) or (not keeper.outlived_backward and backward_follows is not False)


def _for_graphs(keeper: Keeper, backward_follows: bool | None) -> list[FixKind]:
    if keeper.found.path.endswith(".grad.grad_fn"):
        return [for_holders.NO_GRAPH_OF_GRADIENTS]
    if may_be_trained_on(keeper, backward_follows):
        each_term = [for_holders.BACKWARD_EACH_TERM] if keeper.is_scalar else []
        return [*each_term, for_holders.CHECKPOINT_THE_LOOP]
    if keeper.is_scalar:
        return [for_holders.KEEP_A_NUMBER]
    return [for_holders.KEEP_DETACHED_ON_THE_HOST if keeper.own_tensors_pile_up else for_holders.KEEP_DETACHED]


def _for_tensors(keeper: Keeper) -> list[FixKind]:
    if keeper.name.endswith("_hooks"):
        return [for_holders.REMOVE_HOOKS]
    if keeper.content is Content.VIEWS:
        return [for_holders.KEEP_A_COPY, for_holders.KEEP_LESS]
    if keeper.content is Content.MODELS:
        return [for_holders.KEEP_NO_MODELS]
    if keeper.found.is_cache or _NAMED_AS_A_CACHE.search(keeper.name):
        return [for_holders.BOUND_THE_CACHE]
    return [for_holders.KEEP_LESS]
