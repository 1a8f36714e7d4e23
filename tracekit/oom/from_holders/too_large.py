"""What is larger than the job meant it to be: one request, one weight, the user's own data, or a whole step."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import polars as pl

from tracekit.allocator.sizes import MIN_BLOCK
from tracekit.fix_catalogue import for_culprits, for_holders, wont_help
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.predicates import SIZE, labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.forward_passes import batch_ratio
from tracekit.memory.holders import IS_GRAPH, IS_OF_A_MODEL
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit
from tracekit.oom.from_stacks import attention_scores
from tracekit.oom.request import Request, spelled_shape, spelled_tensor
from tracekit.vocabulary import categories, causes, culprits, holder_kinds, phases
from tracekit.vocabulary.note import NoteKind

# One formula makes at most so many tensors of one size. More than that come from a model's layers. It is chosen.
_MOST_TEMPORARIES = 6
# A square with sides this long has an entry for each pair of items. A smaller one may be an image. It is chosen.
_LEAST_PAIRED = 8192
# Both are chosen. A batch is outsized at this many times the largest before it, of which there must be so many.
OUTSIZED_RATIO = 2
_LEAST_EARLIER_PASSES = 2

_ATTENTION_CODE = re.compile(r"\bq\w* @ k|(matmul|bmm)\(q|einsum\(.*\bq\w*, k|softmax\(")
_MOVES_TO_DEVICE = re.compile(r"\.(to|cuda)\(|\bdevice=")
_MAKES_A_WEIGHT = re.compile(r"\bParameter\(")

_ONE_REQUEST = NoteKind("one statement asks for {size:bytes}<, as {tensor}>")
_ONE_WEIGHT = NoteKind("one weight, {name}, is {tensor} and takes {size:bytes}")
_COPIES_OF_A_WEIGHT = NoteKind("its gradient is as large again, and so is each of the optimizer's tensors for it")
_RESIDENT = NoteKind("your own tensors keep {size:bytes} on the GPU throughout, the largest part in {name}")
_OUTSIZED_BATCH = NoteKind("this batch is {ratio:.1f}x the size of the largest before it")
_CHECKPOINTING_IN_EVAL_MODE = NoteKind("checkpointing is switched on, but does nothing while {name} is in eval mode")
_DOUBLES = NoteKind("{size:bytes} is in 64-bit floats, which take twice the usual room")


def broadcast(oom: CapturedOom) -> Culprit | None:
    """Finds an accidental broadcast, such as [N] minus [N, 1], which makes [N, N]."""
    request = oom.request
    if request is None or request.broadcast is None:
        return None
    flat, column = sorted(request.broadcast, key=lambda operand: len(operand.shape))
    if len(flat.shape) == len(column.shape) or math.prod(flat.shape) != math.prod(column.shape):
        return None
    fixes = (
        for_holders.MAKE_SHAPES_AGREE(
            name=column.name, other=flat.name, shape=spelled_shape(flat.shape), at=request.broadcast_at
        ),
        for_holders.PAIRS_IN_PIECES(),
    )
    reason = _ONE_REQUEST(size=oom.account.request, tensor=request.tensor)
    culprit = Culprit(None, reason, fixes, cause=causes.LARGE_ALLOCATION)
    return culprit.with_blocks(_of_the_requests_size(oom), explained=bytes_of(oom.blocks))


def one_request(oom: CapturedOom) -> Culprit | None:
    """Finds a huge request of the user's own formula. One inside a library's layer only follows the batch."""
    request, held = oom.request, _of_the_requests_size(oom)
    if request is None or request.own is None or oom.moment.phase in (phases.BACKWARD, phases.OPTIMIZER):
        return None
    if held.height > _MOST_TEMPORARIES or 2 * bytes_of(held) < bytes_of(oom.blocks):
        return None
    if not (fixes := _fixes_for(request, oom)):
        return None
    reason = _ONE_REQUEST(size=oom.account.request, tensor=request.tensor)
    culprit = Culprit(None, reason, tuple(fixes), cause=causes.LARGE_ALLOCATION)
    return culprit.with_blocks(held)


def _fixes_for(request: Request, oom: CapturedOom) -> list[Fix]:
    """Returns the fixes for one huge request, or none where it is an ordinary part of a model's forward pass."""
    inner, own = request.inner or request.own, request.own
    assert inner and own and oom.walk
    if _MAKES_A_WEIGHT.search(inner.text or ""):
        return [for_holders.SHRINK_THE_LAYER(name="the layer that is being built", at=own)]
    is_given = any(operand.shape == request.shape for operand in inner.operands if not operand.is_new)
    is_new = any(operand.is_new for operand in inner.operands)
    is_in_model = oom.walk.running_model is not None
    is_moved = (is_given or request.shape is None) and _MOVES_TO_DEVICE.search(own.text or "")
    sides = sorted(request.shape or ())[-2:]
    if is_new and inner.is_users and len(sides) > 1 and min(sides) >= _LEAST_PAIRED and len(set(sides)) == 1:
        return [for_holders.SPARSE_OR_PIECES(at=own)]
    if not is_in_model and ((is_new and inner.is_users) or is_moved):
        return [for_holders.STORE_ON_THE_HOST(name="it", at=own), for_culprits.NARROWER_DATA()]
    if is_in_model and (not inner.is_users or is_given):
        return []
    if not is_in_model and not oom.moment.is_outside_the_model:
        return []
    is_trained = oom.failure and oom.failure.grad_enabled and oom.failure.backward_follows is not False
    if not request.is_by_rows:  # Pieces of an unknown computation may not add up to it.
        return [for_holders.ASK_FOR_LESS(at=own), for_holders.PIECES_IF_INDEPENDENT()]
    return [for_holders.CHECKPOINTED_PIECES(at=own) if is_trained else for_culprits.COMPUTE_IN_PIECES(at=own)]


def own_attention(oom: CapturedOom) -> Culprit | None:
    """Finds attention scores that the user's own model computes, by the failed statement and its square result."""
    request = oom.request
    if not (request and request.shape and request.own and request.inner is request.own and request.inputs):
        return None
    is_square = len(request.shape) > len(sides := request.shape[-2:]) and len(set(sides)) == 1
    if not is_square or not _ATTENTION_CODE.search(request.own.text or ""):
        return None
    held = _of_the_requests_size(oom)
    evidence = attention_scores.SCORES_HELD(size=bytes_of(held), each=oom.account.request)
    fix = for_culprits.FUSE_ATTENTION(line=request.own)
    culprit = Culprit(culprits.ATTENTION_SCORES, attention_scores.ATTENTION_SCORES(), (fix,), (evidence,))
    return culprit.with_blocks(held)


def _of_the_requests_size(oom: CapturedOom) -> pl.DataFrame:
    """Returns the failed request and the live blocks of its size, since a formula makes several of one shape."""
    return oom.blocks.filter(pl.col("failed") | ((oom.account.request == SIZE) & ~labelled(*categories.MODEL_STATE)))


def one_weight(oom: CapturedOom) -> Culprit | None:
    """Finds a weight that is most of its model. Its gradient and its optimizer's state are as large again."""
    weights = oom.named_blocks.filter(holds=holder_kinds.WEIGHTS, reach=holder_kinds.NAMED).sort("size")
    if weights.is_empty() or 2 * weights["size"][-1] < bytes_of(weights):
        return None
    weight = weights.row(-1, named=True)
    alike = oom.blocks.filter((SIZE - weight["size"]).abs() < MIN_BLOCK)  # A failed request is rounded up to this.
    if weight["layer"] is None or weight["shape"] is None or 2 * bytes_of(alike) < bytes_of(oom.blocks):
        return None
    name, line = weight["holder"], oom.line_of(weights.tail(1))
    fixes = [for_holders.SHRINK_THE_LAYER(name=name, at=line)]
    if weight["layer"].startswith("Embedding"):
        fixes = [for_holders.SHRINK_THE_TABLE(name=name, at=line)]
        if weight["weight_role"] == holder_kinds.TRAINED:
            fixes.insert(0, for_holders.SPARSE_GRADIENTS(name=name, at=line))
    tensor = spelled_tensor(tuple(weight["shape"]), weight["dtype"])
    evidence = [_COPIES_OF_A_WEIGHT()] if weight["weight_role"] == holder_kinds.TRAINED else []
    reason = _ONE_WEIGHT(name=name, tensor=tensor, size=weight["size"])
    useless = (wont_help.NOT_THE_BATCH(),)
    culprit = Culprit(None, reason, tuple(fixes), tuple(evidence), useless, causes.MODEL_STATE)
    return culprit.with_blocks(alike)


def resident_data(oom: CapturedOom) -> Culprit | None:
    """Finds the user's own tensors that have been on the GPU since before the first pass, such as a data set."""
    is_early = pl.col("passes_before").fill_null(0) == 0
    held = oom.named_blocks.filter("is_users", ~IS_OF_A_MODEL, ~IS_GRAPH, ~pl.col("is_in_model"), is_early)
    held = held.filter(~labelled(*categories.MODEL_STATE, categories.CHECKPOINT, categories.COMM_BUFFER))
    variable = oom.memory.walked.main_variable(oom.blocks.join(held, on="row", how="semi"))
    if variable is None or 2 * bytes_of(held) < oom.moment.size:
        return None
    line = oom.line_of(held.filter(pl.col("variable") == variable.name))
    fixes = for_holders.STORE_ON_THE_HOST(name=variable.name, at=line), for_culprits.NARROWER_DATA()
    culprit = Culprit(None, _RESIDENT(name=variable.name, size=bytes_of(held)), fixes)
    return culprit.with_blocks(held)


def outsized_batch(oom: CapturedOom) -> Culprit | None:
    """Finds a batch far larger than any before it. Stacks show that, so this finder also runs without a recording."""
    now = oom.memory.steps.at(oom.instant)[1]
    ratio = batch_ratio(oom.history, now, pl.col("micro_step") < now, _LEAST_EARLIER_PASSES)
    if ratio is None or ratio < OUTSIZED_RATIO:
        return None
    fixes = for_holders.LIMIT_THE_LONGEST(), for_holders.BATCH_BY_SIZE()
    culprit = Culprit(None, _OUTSIZED_BATCH(ratio=ratio), fixes, cause=causes.ACTIVATIONS)
    return replace(culprit, size=oom.pass_bytes)


def checkpointing_in_eval_mode(oom: CapturedOom) -> Culprit | None:
    """Finds a model whose checkpointing is switched on, and which runs in eval mode, where libraries skip it."""
    model, failure = oom.walk.running_model if oom.walk else None, oom.failure
    if not (model and model.checkpointing and not model.training and failure and failure.grad_enabled):
        return None
    culprit = Culprit(
        None,
        _CHECKPOINTING_IN_EVAL_MODE(name=model.path),
        (for_holders.TRAIN_MODE(name=model.path, line=oom.moment.call),),
        cause=causes.ACTIVATIONS,
    )
    return culprit.with_blocks(oom.named_blocks.filter(IS_GRAPH), explained=oom.pass_bytes)


def double_precision(oom: CapturedOom) -> Culprit | None:
    """Finds a job that is mostly in float64, as many are by accident, since that is NumPy's default."""
    held = oom.named_blocks.filter(dtype="float64")
    if 2 * bytes_of(held) <= oom.moment.size:
        return None
    fix = for_holders.USE_32_BITS(line=oom.line_of(held.head(1)))
    culprit = Culprit(None, _DOUBLES(size=bytes_of(held)), (fix,))
    return culprit.with_blocks(held)
