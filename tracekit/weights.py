"""What a capture shows of the model's size. Every stage of ZeRO lets autograd make each gradient whole."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import polars as pl

from tracekit import categories as cat
from tracekit import spans as sp
from tracekit.lifetimes import bytes_of
from tracekit.rules.categories import rule as r
from tracekit.stacks import Kind, Stacks, frame_test

_CERTAIN = ("autograd.gradient-freed", "autograd.gradient-kept")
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


@dataclass(frozen=True)
class Weights:
    """Zero where the capture does not say."""

    trained_bytes: int = 0
    largest_bytes: int = 0
    trained_elements: int = 0  # from operators' shapes
    frozen_elements: int = 0  # likewise: those that forward used, beyond the trained ones
    built_bytes: int = 0  # all that the model's constructors made, frozen weights included
    shard_elements: int = 0  # this rank's share of the trained ones, where an offloaded optimizer shows it

    def element_bytes(self) -> int | None:
        size = round(self.trained_bytes / self.trained_elements) if self.trained_elements else None
        return size if size in (2, 4) else None


def weigh(table: pl.DataFrame, spans: pl.DataFrame, stacks: Stacks) -> Weights:
    gradients = one_pass_of_gradients(table)
    built = table.filter(pl.col("rule") == "model.weights")
    trained = _accumulated_elements(spans)
    return Weights(
        # ZeRO-1/2 flattens just the trained weights, and needs no freeing stack to be recognised.
        trained_bytes=bytes_of(gradients) and (_flat_bytes(table) or bytes_of(gradients)),
        largest_bytes=max(gradients["size"], default=0),
        trained_elements=trained,
        frozen_elements=_frozen_elements(spans, trained) if trained else 0,
        built_bytes=bytes_of(built),
        shard_elements=_normed_elements(table, stacks),
    )


def _normed_elements(table: pl.DataFrame, stacks: Stacks) -> int:
    """With offload, ZeRO takes the norm of its own slice of each gradient in backward, from a 64-bit copy."""
    test = frame_test(Kind.PYTHON, r"set_norm_for_param_grad_in_gpu|_constant_buffered_norm2", "deepspeed/")
    copies = table.filter(r.IN_BACKWARD, r.RECORDED, pl.col("stack").is_in(stacks.ending_in(test)), r.SIZE > 512)
    # A pass that failed, or that the history lacks the start of, shows only some of them.
    sums = copies.group_by("micro_step").agg(r.SIZE.sum())["size"].top_k(2)
    return int(sums[0]) // 8 if len(sums) == 2 and sums[0] == sums[1] else 0


def _flat_bytes(table: pl.DataFrame) -> int:
    sharded = table["rule"].str.starts_with("zero3.").any()
    return 0 if sharded else bytes_of(table.filter(r.HAS_STACK, rule="deepspeed.flat-weights"))


def one_pass_of_gradients(table: pl.DataFrame) -> pl.DataFrame:
    rows = table.filter(r.IN_BACKWARD, r.RECORDED, ~r.INTERRUPTED, r.labelled(cat.GRADIENT))
    rows = rows.filter(pl.col("rule").str.starts_with("autograd."))
    if rows.is_empty():
        return rows
    fullest = rows.group_by("micro_step").agg(r.SIZE.sum()).sort("size", "micro_step")["micro_step"][-1]
    rows = rows.filter(micro_step=fullest)
    largest = rows.filter(r.SIZE.max() == r.SIZE)
    certain = rows.filter(pl.col("rule").is_in(_CERTAIN))
    # What is known by size alone includes copies in another layout, and a tied weight's partial sums.
    if certain.height >= rows.height / 3:
        return certain if largest["size"][0] in certain["size"] else pl.concat([certain, largest.head(1)])
    waits = (pl.col("freed") - pl.col("born") > 0.4 * (pl.col("phase_end") - pl.col("phase_start"))).any()
    return pl.concat([rows.filter(r.SIZE.max() > r.SIZE), largest.head(1)]) if largest.select(waits).item() else rows


def _accumulated_elements(spans: pl.DataFrame) -> int:
    """Each weight receives its gradient once in a backward pass, and the passes repeat."""
    shapes = sp.in_order(sp.named(spans, sp.RECEIVES_GRADIENT))["shapes"].drop_nulls().to_list()
    if not shapes:
        return 0
    nodes = sp.named(spans, sp.BACKWARD)["start_ns"].sort()
    forward = sp.named(spans, r"^aten::(embedding|linear|conv\w+)$").filter(
        ~sp.within(sp.named(spans, sp.BACKWARD), sp.START)
    )
    passes = forward["start_ns"].sort().search_sorted(nodes).n_unique()
    elements = {shape: _elements(shape, 0) for shape in set(shapes)}
    total = sum(elements[shape] for shape in shapes)
    return total // passes if len(shapes) % passes == 0 and total < 1 << 44 else 0


def _frozen_elements(spans: pl.DataFrame, trained: int) -> int:
    """From the last forward pass that a backward one followed. An estimate: a tied weight counts twice."""
    backward = sp.named(spans, sp.BACKWARD)
    calls = sp.outermost(sp.named(spans, f"^({'|'.join(_WEIGHT_AT)})$").drop_nulls("shapes"))
    calls = calls.filter(~sp.within(backward, sp.START), backward["start_ns"].max() > sp.START)
    nodes_before = pl.lit(backward["start_ns"].sort()).search_sorted(sp.START)
    last = calls.filter(nodes_before == nodes_before.max()).select("name", "shapes").rows()
    sizes = [(name, _elements(shapes, _WEIGHT_AT[name])) for name, shapes in last]
    # Embeddings are the weights that are commonly tied, so they are no evidence of frozen ones.
    if sum(size for name, size in sizes if name != "aten::embedding") < 1.2 * trained:
        return 0
    return sum(size for _, size in sizes) - trained


def _elements(shapes: str, argument: int) -> int:
    found = re.findall(r"\[([\d, ]*)\]", shapes)[argument : argument + 1]
    return math.prod(map(int, re.findall(r"\d+", found[0]))) if found else 0
