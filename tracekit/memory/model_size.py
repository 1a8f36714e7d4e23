"""What a capture shows of the model's size, and of the number of shards that it is cut into.

Much of it comes from the gradients, which autograd makes at full size under every stage of ZeRO.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import polars as pl

from tracekit.evidence.spans import BACKWARD_OPERATOR, RECEIVES_GRADIENT, START, in_order, named, outermost, within
from tracekit.evidence.stacks import Stacks, frame_test
from tracekit.frameworks.predicates import (
    HAS_STACK,
    IN_BACKWARD,
    IN_SETUP,
    INTERRUPTED,
    LARGER_THAN_A_SCALAR,
    OUTLIVES_PHASE,
    RECORDED,
    SIZE,
    has_role,
    labelled,
    scales_with,
)
from tracekit.lifetimes.replay import bytes_of
from tracekit.vocabulary import categories
from tracekit.vocabulary.frames import NO_STACK, Kind
from tracekit.vocabulary.labels import Role, Scaling

# Operators that take a weight, and which argument it is.
_WEIGHT_AT = {
    "aten::embedding": 0,
    "aten::linear": 1,
    "aten::addmm": 2,
    "aten::conv1d": 1,
    "aten::conv2d": 1,
    "aten::conv3d": 1,
    "LinearFunctionForZeroStage3": 1,
}
_NORM_COPY_BYTES = 8
# These thresholds are chosen, not measured.
# If one gradient in so many is certain, those known by size alone are left out.
_CERTAIN_ONE_IN = 3
# A gradient that lives through this share of backward is waiting for that of a tied weight.
_WAITING_SHARE = 0.4
# No model has so many elements, so such shapes are damaged.
_ABSURD_ELEMENTS = 1 << 44
# Forward must use this many times the trained elements to show frozen ones, since a weight may be used twice.
_FROZEN_RATIO = 1.2
# A norm's or a bias's vector has between these bytes. They are chosen.
_VECTOR_BYTES = 64, 1 << 16
# Weights built in 32 bits and trained in 16 are twice the size of their gradients. More than that is frozen.
_MOST_BUILT_PER_TRAINED = 2.1
# Padding, buffers and the rounding of blocks move a quotient by up to this share. It is chosen.
_SLACK = 0.02
# Padding may be much of a shard of fewer bytes.
_SMALLEST_SHARD = 1024
_BUILT = has_role(Role.BUILT_WEIGHT)


@dataclass(frozen=True)
class Weights:
    """Holds what the capture shows of the model's size. A field is zero where it does not say."""

    trained_bytes: int = 0
    largest_bytes: int = 0
    trained_elements: int = 0  # from operators' shapes
    frozen_elements: int = 0  # likewise: those that forward used, beyond the trained ones
    built_bytes: int = 0  # all that the model's constructors made, frozen weights included
    shard_elements: int = 0  # this rank's share of the trained ones, where an offloaded optimizer shows it
    flat_bytes: int = 0  # the trained ones, which ZeRO-1/2 joins in set-up
    shards: int = 0  # the number of pieces that set-up cut each weight into, under ZeRO-3 or FSDP

    def element_bytes(self) -> int | None:
        size = round(self.trained_bytes / self.trained_elements) if self.trained_elements else None
        return size if size in (2, 4) else None

    def shows_frozen_ones(self, trained_bytes: int) -> bool:
        return bool(self.frozen_elements) or 0 < _MOST_BUILT_PER_TRAINED * trained_bytes < self.built_bytes


def measure_weights(table: pl.DataFrame, spans: pl.DataFrame, stacks: Stacks) -> Weights:
    """Measures the model's weights, from the blocks in `table` and the operators' shapes in `spans`."""
    gradients = one_pass_of_gradients(table)
    built = table.filter(has_role(Role.BUILT_WEIGHT), HAS_STACK)
    trained, flat = _accumulated_elements(spans), _flat_bytes(table)
    return Weights(
        # ZeRO-1/2 flattens just the trained weights, and needs no freeing stack to be recognised.
        trained_bytes=bytes_of(gradients) and (flat or bytes_of(gradients)),
        largest_bytes=max(gradients["size"], default=0),
        trained_elements=trained,
        frozen_elements=_frozen_elements(spans, trained) if trained else 0,
        built_bytes=bytes_of(built),
        shard_elements=_normed_elements(table, stacks),
        flat_bytes=flat,
        shards=_count_shards(table),
    )


def _normed_elements(table: pl.DataFrame, stacks: Stacks) -> int:
    """Counts the elements of this rank's shard.

    With offload, ZeRO takes the norm of its own slice of each gradient in backward, from a 64-bit copy.
    """
    test = frame_test(Kind.PYTHON, r"set_norm_for_param_grad_in_gpu|_constant_buffered_norm2", "deepspeed/")
    copies = table.filter(IN_BACKWARD, RECORDED, pl.col("stack").is_in(stacks.ending_in(test)), LARGER_THAN_A_SCALAR)
    # A pass that failed, or that the history lacks the start of, shows only some of them.
    sums = copies.group_by("micro_step").agg(SIZE.sum())["size"].top_k(2)
    return int(sums[0]) // _NORM_COPY_BYTES if len(sums) == 2 and sums[0] == sums[1] else 0


def _flat_bytes(table: pl.DataFrame) -> int:
    """Returns the bytes of the flat buffers into which ZeRO-1/2 copies the trained weights, or 0."""
    sharded = table.select((has_role(Role.WEIGHT_SHARD) | scales_with(Scaling.GATHERING)).any()).item()
    return 0 if sharded else bytes_of(table.filter(HAS_STACK, has_role(Role.FLAT_WEIGHTS)))


def one_pass_of_gradients(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the weights' gradients of the fullest backward pass that finished."""
    rows = table.filter(IN_BACKWARD, RECORDED, ~INTERRUPTED, has_role(Role.WEIGHT_GRADIENT, Role.WEIGHT_SIZED))
    if rows.is_empty():
        return rows
    fullest = rows.group_by("micro_step").agg(SIZE.sum()).sort("size", "micro_step")["micro_step"][-1]
    rows = rows.filter(micro_step=fullest)
    largest = rows.filter(SIZE.max() == SIZE)
    certain = rows.filter(has_role(Role.WEIGHT_GRADIENT))
    # What is known by size alone includes copies in another layout, and a tied weight's partial sums.
    if certain.height >= rows.height / _CERTAIN_ONE_IN:
        return certain if largest["size"][0] in certain["size"] else pl.concat([certain, largest.head(1)])
    waits = (pl.col("freed") - pl.col("born") > _WAITING_SHARE * (pl.col("phase_end") - pl.col("phase_start"))).any()
    return pl.concat([rows.filter(SIZE.max() > SIZE), largest.head(1)]) if largest.select(waits).item() else rows


def _accumulated_elements(spans: pl.DataFrame) -> int:
    """Counts the trained elements. Each weight receives its gradient once in a backward pass, and passes repeat."""
    shapes = in_order(named(spans, RECEIVES_GRADIENT))["shapes"].drop_nulls().to_list()
    if not shapes:
        return 0
    nodes = named(spans, BACKWARD_OPERATOR)["start_ns"].sort()
    forward = named(spans, r"^aten::(embedding|linear|conv\w+)$").filter(
        ~within(named(spans, BACKWARD_OPERATOR), START)
    )
    passes = forward["start_ns"].sort().search_sorted(nodes).n_unique()
    elements = {shape: _elements(shape, 0) for shape in set(shapes)}
    total = sum(elements[shape] for shape in shapes)
    return total // passes if len(shapes) % passes == 0 and total < _ABSURD_ELEMENTS else 0


def _frozen_elements(spans: pl.DataFrame, trained: int) -> int:
    """Estimates frozen elements from the last forward pass that a backward followed. A tied weight counts twice."""
    backward = named(spans, BACKWARD_OPERATOR)
    calls = outermost(named(spans, f"^({'|'.join(_WEIGHT_AT)})$").drop_nulls("shapes"))
    calls = calls.filter(~within(backward, START), backward["start_ns"].max() > START)
    nodes_before = pl.lit(backward["start_ns"].sort()).search_sorted(START)
    last = calls.filter(nodes_before == nodes_before.max()).select("name", "shapes").rows()
    sizes = [(name, _elements(shapes, _WEIGHT_AT[name])) for name, shapes in last]
    # Embeddings are the weights that are commonly tied, so they are no evidence of frozen ones.
    if sum(size for name, size in sizes if name != "aten::embedding") < _FROZEN_RATIO * trained:
        return 0
    return sum(size for _, size in sizes) - trained


def _elements(shapes: str, argument: int) -> int:
    found = re.findall(r"\[([\d, ]*)\]", shapes)[argument : argument + 1]
    return math.prod(map(int, re.findall(r"\d+", found[0]))) if found else 0


def width_by_squares(table: pl.DataFrame) -> int | None:
    """Returns the bytes of a weight's element, 2 or 4, or None if the sizes do not tell.

    A norm's weight has H elements and a square projection H x H, so their sizes in bytes give it away.
    """
    weights = table.filter(
        (has_role(Role.BUILT_WEIGHT) & HAS_STACK)
        | (has_role(Role.WEIGHT_GRADIENT) & (pl.col("free_stack") != NO_STACK))
    )["size"]
    vectors, sizes = weights.filter(weights.is_between(*_VECTOR_BYTES)), set(weights.unique())
    vector = max(vectors.mode(), default=0)
    widths = [width for width in (2, 4) if vector and vector**2 // width in sizes]
    return widths[0] if len(widths) == 1 else None


def whole_number(quotient: float) -> int | None:
    """Returns the number of ranks that a quotient of sizes implies. One that is no whole number implies nothing."""
    nearest = round(quotient)
    return nearest if nearest and abs(quotient - nearest) <= _SLACK * nearest else None


def _count_shards(table: pl.DataFrame) -> int:
    """Returns the number of shards that set-up cut each weight into, or 0 if it was not seen to cut them."""
    weights = table.filter(RECORDED, HAS_STACK, labelled(categories.PARAMETER))
    if weights.select(has_role(Role.WEIGHT_SHARD).any()).item():
        return _zero3_shards(weights)
    return _fsdp_shards(weights.filter(IN_SETUP))


def _zero3_shards(weights: pl.DataFrame) -> int:
    """Counts the shards from each weight's size and its shard's.

    ZeRO-3 frees each weight as soon as it has cut its shard, whatever its type and whether or not it is trained.
    """
    shards = weights.filter(has_role(Role.WEIGHT_SHARD), SIZE >= _SMALLEST_SHARD).select("size", at="born").sort("at")
    wholes = weights.filter(_BUILT).select(whole="size", at="freed").sort("at")
    pairs = shards.join_asof(wholes, on="at", strategy="forward").drop_nulls()
    counts = [whole_number(whole / size) for size, whole in pairs.select("size", "whole").iter_rows()]
    return next((count for count in set(counts) if count and 2 * counts.count(count) > shards.height), 0)


def _fsdp_shards(weights: pl.DataFrame) -> int:
    """Counts the shards from the bytes of the weights as they were built, and of the shards that replaced them.

    A model that is built on the meta device, or on the host, is never whole on the GPU. So a count of 1 proves nothing.
    """
    shards = weights.filter(~_BUILT, OUTLIVES_PHASE)
    if not bytes_of(shards):
        return 0
    replaced = weights.filter(_BUILT, ~OUTLIVES_PHASE, pl.col("freed") > weights.filter(~_BUILT)["born"].min())
    count = whole_number(bytes_of(replaced) / bytes_of(shards)) or 0
    return count if count > 1 else 0
