"""One tensor that is too large: a request, a weight, or the user's own data."""

from __future__ import annotations

import math
import re

import polars as pl

from tracekit.allocator.sizes import MIN_BLOCK
from tracekit.fix_catalogue import for_culprits, for_holders, wont_help
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.predicates import SIZE, labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.holders import IS_GRAPH, IS_OF_A_MODEL
from tracekit.oom.culprit import Culprit
from tracekit.oom.from_stacks import attention_scores
from tracekit.oom.request import Request, spelled_shape, spelled_tensor
from tracekit.oom.scene import Scene, blaming
from tracekit.vocabulary import categories, causes, culprits, holdings, phases
from tracekit.vocabulary.note import NoteKind

# More tensors of one size than this are those of a model's layers. It is chosen.
_MOST_OF_A_FORMULA = 6
# Two equal sides of this length are items set against each other. Shorter ones may be an image's. It is chosen.
_LEAST_PAIRED = 8192
_ATTENDING = re.compile(r"\bq\w* @ k|(matmul|bmm)\(q|einsum\(.*\bq\w*, k|softmax\(")
_MOVING = re.compile(r"\.(to|cuda)\(|\bdevice=")
_MAKING_A_WEIGHT = re.compile(r"\bParameter\(")

_ONE_REQUEST = NoteKind("one statement asks for {size:bytes}<, as {tensor}>")
_ONE_WEIGHT = NoteKind("one weight, {name}, is {tensor} and takes {size:bytes}")
_RESIDENT = NoteKind("your own tensors keep {size:bytes} on the GPU throughout, the largest part in {name}")
_COPIES_OF_A_WEIGHT = NoteKind("its gradient is as large again, and so is each of the optimizer's tensors for it")


def _of_the_requests_size(scene: Scene) -> pl.DataFrame:
    """Returns the request and its like, since a formula makes several tensors of one shape."""
    return scene.rows.filter(pl.col("failed") | ((scene.account.request == SIZE) & ~labelled(*categories.MODEL_STATE)))


def broadcast(scene: Scene) -> Culprit | None:
    """Finds two tensors with the same elements in different shapes, which nobody sets against each other on purpose."""
    request = scene.request
    if request is None or request.broadcast is None:
        return None
    flat, column = sorted(request.broadcast, key=lambda operand: len(operand.shape))
    if len(flat.shape) == len(column.shape) or math.prod(flat.shape) != math.prod(column.shape):
        return None
    fixes = (
        for_holders.MAKE_SHAPES_AGREE(name=column.name, shape=spelled_shape(flat.shape), at=request.broadcast_at),
        for_holders.PAIRS_IN_PIECES(),
    )
    reason = _ONE_REQUEST(size=scene.account.request, tensor=request.tensor)
    culprit = Culprit(None, reason, fixes, cause=causes.LARGE_ALLOCATION)
    return blaming(culprit, _of_the_requests_size(scene), None, weight=bytes_of(scene.rows))


def one_request(scene: Scene) -> Culprit | None:
    """Finds a huge request of the user's own formula. One inside a library's layer only follows the batch."""
    request, held = scene.request, _of_the_requests_size(scene)
    if request is None or request.own is None or scene.moment.phase in (phases.BACKWARD, phases.OPTIMIZER):
        return None
    if held.height > _MOST_OF_A_FORMULA or 2 * bytes_of(held) < bytes_of(scene.rows):
        return None
    if not (fixes := _fixes_for(request, scene)):
        return None
    reason = _ONE_REQUEST(size=scene.account.request, tensor=request.tensor)
    return blaming(Culprit(None, reason, tuple(fixes), cause=causes.LARGE_ALLOCATION), held, None)


def _fixes_for(request: Request, scene: Scene) -> list[Fix]:
    inner, own = request.inner or request.own, request.own
    assert inner and own and scene.walk
    if _MAKING_A_WEIGHT.search(inner.text or ""):
        return [for_holders.SHRINK_THE_LAYER(name="the layer that is being built", at=own)]
    is_given = any(operand.shape == request.shape for operand in inner.operands if not operand.is_new)
    is_new = any(operand.is_new for operand in inner.operands)
    is_in_model = scene.walk.running_model is not None
    is_moved = (is_given or request.shape is None) and _MOVING.search(own.text or "")
    sides = sorted(request.shape or ())[-2:]
    if is_new and inner.is_users and len(sides) > 1 and min(sides) >= _LEAST_PAIRED and len(set(sides)) == 1:
        return [for_holders.SPARSE_OR_PIECES(at=own)]
    if not is_in_model and ((is_new and inner.is_users) or is_moved):
        return [for_holders.STORE_ON_THE_HOST(name="it", at=own), for_culprits.NARROWER_DATA()]
    if is_in_model and (not inner.is_users or is_given):
        return []
    if not is_in_model and not scene.moment.is_outside_the_model:
        return []
    is_trained = scene.failure and scene.failure.grad_enabled and scene.failure.backward_follows is not False
    if not request.is_by_rows:  # Pieces of an unknown computation may not add up to it.
        return [for_holders.ASK_FOR_LESS(at=own), for_holders.PIECES_IF_INDEPENDENT()]
    return [for_holders.CHECKPOINTED_PIECES(at=own) if is_trained else for_culprits.COMPUTE_IN_PIECES(line=own)]


def own_attention(scene: Scene) -> Culprit | None:
    """Finds a square matrix for each sample and head, which a statement in the user's own model makes or works on."""
    request = scene.request
    if not (request and request.shape and request.own and request.inner is request.own and request.inputs):
        return None
    is_square = len(request.shape) > len(sides := request.shape[-2:]) and len(set(sides)) == 1
    if not is_square or not _ATTENDING.search(request.own.text or ""):
        return None
    held = _of_the_requests_size(scene)
    evidence = attention_scores.SCORES_HELD(size=bytes_of(held), each=scene.account.request)
    fix = for_culprits.FUSE_ATTENTION(line=request.own)
    return blaming(
        Culprit(culprits.ATTENTION_SCORES, attention_scores.ATTENTION_SCORES(), (fix,), (evidence,)), held, None
    )


def one_weight(scene: Scene) -> Culprit | None:
    """Finds a weight that is most of its model. Its gradient and its optimizer's state are as large again."""
    weights = scene.named.filter(holds=holdings.WEIGHTS, reach=holdings.NAMED).sort("size")
    if weights.is_empty() or 2 * weights["size"][-1] < bytes_of(weights):
        return None
    weight = weights.row(-1, named=True)
    alike = scene.rows.filter((SIZE - weight["size"]).abs() < MIN_BLOCK)  # A failed request is rounded up to this.
    if weight["layer"] is None or weight["shape"] is None or 2 * bytes_of(alike) < bytes_of(scene.rows):
        return None
    name, line = weight["holder"], scene.line_of(weights.tail(1))
    fixes = [for_holders.SHRINK_THE_LAYER(name=name, at=line)]
    if weight["layer"].startswith("Embedding"):
        fixes = [for_holders.SHRINK_THE_TABLE(name=name, at=line)]
        if weight["weight_role"] == holdings.TRAINED:
            fixes.insert(0, for_holders.SPARSE_GRADIENTS(name=name, at=line))
    tensor = spelled_tensor(tuple(weight["shape"]), weight["dtype"])
    evidence = [_COPIES_OF_A_WEIGHT()] if weight["weight_role"] == holdings.TRAINED else []
    reason = _ONE_WEIGHT(name=name, tensor=tensor, size=weight["size"])
    useless = (wont_help.NOT_THE_BATCH(),)
    return blaming(Culprit(None, reason, tuple(fixes), tuple(evidence), useless, causes.MODEL_STATE), alike, None)


def resident_data(scene: Scene) -> Culprit | None:
    """Finds the user's own tensors that have been on the GPU since before the first pass, such as a data set."""
    is_early = pl.col("passes_before").fill_null(0) == 0
    held = scene.named.filter("is_users", ~IS_OF_A_MODEL, ~IS_GRAPH, ~pl.col("is_in_model"), is_early)
    held = held.filter(~labelled(*categories.MODEL_STATE, categories.CHECKPOINT, categories.COMM_BUFFER))
    keeper = scene.memory.walked.keeper_of(scene.rows.join(held, on="row", how="semi"))
    if keeper is None or 2 * bytes_of(held) < scene.moment.size:
        return None
    line = scene.line_of(held.filter(pl.col("variable") == keeper.name))
    fixes = for_holders.STORE_ON_THE_HOST(name=keeper.name, at=line), for_culprits.NARROWER_DATA()
    return blaming(Culprit(None, _RESIDENT(name=keeper.name, size=bytes_of(held)), fixes), held, None)
