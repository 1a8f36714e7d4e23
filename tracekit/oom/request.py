"""The shape of the request that failed, from the shapes of the tensors that its statement names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product, zip_longest

from tracekit.allocator.sizes import block_for
from tracekit.evidence.walk import Failure, Operand, SourceLine, Statement, Walk
from tracekit.vocabulary import holder_kinds
from tracekit.vocabulary.elements import BYTES_OF_DTYPE

_Shape = tuple[int, ...]

_DEFAULT_DTYPE = "float32"
_NAMED_DTYPE = re.compile(rf"\b({'|'.join(BYTES_OF_DTYPE)})\b")
# Only a statement with one of these pairs each row of a tensor with each of another. Elsewhere such a size is chance.
_PAIRING = re.compile(r"@|None|unsqueeze|matmul|mm\(|cdist|einsum|outer|attention|similarity|expand|repeat")
_COMPARING = re.compile(r" (?:[<>]=?|[=!]=) ")
# A padded convolution, a pooling or an upsampling multiplies the sides of an image by one of these.
_RESIZINGS = (1, 0.5, 2, 0.25, 4)
_DIMENSIONS_OF_A_MATRIX = 2
_DIMENSIONS_BEFORE_THE_SIDES = 2
# A broadcast is worth telling if it makes this many times the elements of either tensor. It is chosen.
_LEAST_BROADCAST_RATIO = 8
# So many unnamed results of calls, such as `f(x)` in `f(x) - y`, are tried as operands.
_MOST_RESULTS = 8
# Smaller requests are rounded by so much of their size that many shapes would match.
_LEAST_BYTES = 1 << 20


@dataclass(frozen=True)
class Request:
    """The statement whose request failed, and the tensor that it asked for if that can be worked out."""

    own: Statement | None  # The innermost running statement in the user's own code.
    inner: Statement | None  # The innermost that names a tensor, or the node that backward was running.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    is_by_rows: bool = False  # Each of its rows comes from one row of an operand, so it can be made in pieces.
    broadcast: tuple[Operand, Operand] | None = None  # These two were broadcast to the shape.
    broadcast_at: SourceLine | None = None
    inputs: tuple[Operand, ...] = ()  # The model was called with these.
    batch: int | None = None  # Their first dimension, if they share it and the pass's memory follows it.

    @property
    def tensor(self) -> str | None:
        return None if self.shape is None else spelled_tensor(self.shape, self.dtype)


def spelled_shape(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def spelled_tensor(shape: tuple[int, ...], dtype: str | None) -> str:
    return f"{dtype} {spelled_shape(shape)}" if dtype else spelled_shape(shape)


def request_of(walk: Walk, failure: Failure, size: int) -> Request:
    """Finds the failed request's shape and dtype, by trying what its statement could make against its `size`."""
    own = next((statement for statement in failure.statements if statement.is_users), None)
    # What the callers of the user's own statement name has nothing to do with its request.
    near = failure.statements[: failure.statements.index(own) + 1] if own else failure.statements
    inner = failure.node or next((statement for statement in near if statement.operands), None)
    # The result of a call has no name, but the walk met it as a tensor that only the interpreter holds.
    results = [
        Operand("the other operand", block.shape, block.dtype)
        for block in walk.blocks
        if block.shape and (holder := walk.holders[block.holder]).reach == holder_kinds.UNNAMED
        if holder.path == holder.variable
    ][:_MOST_RESULTS]
    if size < _LEAST_BYTES:
        return Request(own, inner, inputs=walk.inputs)
    # A loss is handed the tensors as the user made them, and broadcasts them in its own code.
    for statement in sorted(failure.statements, key=lambda statement: not statement.is_users):
        for one, other in product(statement.operands, (*statement.operands, *results)):
            shape = _broadcast_shape(one, other)
            if shape and (dtype := _dtype_for(shape, size, _dtypes(statement, failure, one))):
                return Request(own, inner, shape, dtype, True, (one, other), statement, walk.inputs)
    if inner is None:
        return Request(own, inner, inputs=walk.inputs)
    for shape, like in _shapes_made_by(inner, results):
        if dtype := _dtype_for(shape, size, _dtypes(inner, failure, like)):
            return Request(own, inner, shape, dtype, not like.is_new, inputs=walk.inputs)
    # A decomposition or a dense form of a matrix may be square, though nothing in the statement pairs its rows.
    for like in inner.operands:
        side = max(like.shape, default=0)
        if dtype := _dtype_for((side, side), size, [like.dtype]):
            return Request(own, inner, (side, side), dtype, inputs=walk.inputs)
    return Request(own, inner, inputs=walk.inputs)


def _broadcast_shape(one: Operand, other: Operand) -> _Shape | None:
    """Returns the shape that two tensors broadcast to, if that is far larger than either."""
    pairs = list(zip_longest(reversed(one.shape), reversed(other.shape), fillvalue=1))
    if one.is_new or other.is_new or any(first != second and 1 not in (first, second) for first, second in pairs):
        return None
    shape = tuple(map(max, reversed(pairs)))
    return (
        shape
        if math.prod(shape) >= _LEAST_BROADCAST_RATIO * max(math.prod(one.shape), math.prod(other.shape))
        else None
    )


def _shapes_made_by(statement: Statement, results: Sequence[Operand]) -> Iterator[tuple[_Shape, Operand]]:
    """Yields the shapes that a statement may make, the likeliest first, each with the operand that it follows."""
    operands = statement.operands
    yield from ((operand.shape, operand) for operand in operands if operand.is_new)
    given = [operand for operand in operands if not operand.is_new and operand.shape]
    for data, weight in permutations(given, 2):
        if weight.is_weight and not data.is_weight and len(weight.shape) > 1:
            yield from ((shape, weight) for shape in _layer_output_shapes(data.shape, weight.shape))
    is_pairing = bool(_PAIRING.search(statement.text or ""))
    for one, other in product(given, repeat=2) if is_pairing else ():
        yield from product(_pairwise_shapes(one.shape, other.shape), (one, other))
    yield from ((operand.shape, operand) for operand in (*given, *results))


def _layer_output_shapes(data: _Shape, weight: _Shape) -> Iterator[_Shape]:
    """Yields the shapes that a linear layer, an embedding or a convolution with this weight may make of `data`."""
    if len(weight) == _DIMENSIONS_OF_A_MATRIX:
        # A linear layer replaces the last dimension, and an embedding adds one.
        yield (*data[:-1], weight[0]) if data[-1] == weight[1] else (*data, weight[1])
        return
    sides = data[_DIMENSIONS_BEFORE_THE_SIDES:]
    for channels, factor in product(weight[:_DIMENSIONS_BEFORE_THE_SIDES], _RESIZINGS):
        yield (data[0], channels, *(math.ceil(side * factor) for side in sides))


def _pairwise_shapes(one: _Shape, other: _Shape) -> Iterator[_Shape]:
    """Yields the shapes of a matrix product, and of an operation on each pair of rows, such as a distance."""
    if len(one) == 1 or len(other) == 1:
        yield (*one, other[0])
        return
    if one[-1] == other[-2]:
        yield (*one[:-1], other[-1])
    if one[-1] == other[-1]:
        yield (*one[:-1], other[-2])
        yield (*one[:-1], other[-2], one[-1])


def _dtypes(statement: Statement, failure: Failure, like: Operand) -> list[str | None]:
    """Returns the dtypes that a statement's result may have, the likeliest first."""
    text = statement.text or ""
    dtypes = [*_NAMED_DTYPE.findall(text), like.dtype or _DEFAULT_DTYPE, failure.autocast]
    if failure.autocast or ".float()" in text:
        dtypes.append(_DEFAULT_DTYPE)
    return [*dtypes, "bool"] if _COMPARING.search(text) else dtypes


def _dtype_for(shape: _Shape, size: int, dtypes: Sequence[str | None]) -> str | None:
    """Returns the first dtype in which a tensor of this shape takes `size` bytes, exactly or rounded to a block."""
    for dtype in dtypes:
        exact = math.prod(shape) * BYTES_OF_DTYPE.get(dtype or "", 0)
        if exact and size in (exact, block_for(exact, 0)):
            return dtype
    return None
