"""Recognises the copies that move offloaded activations or weights between the GPU and the host.

No operator marks such copies, so they are known by their sizes, their shapes and their place in the step.
"""

from __future__ import annotations

import polars as pl

from tracekit.evidence.capture import TO_DEVICE, TO_HOST
from tracekit.evidence.spans import NAME, START, index_at, named
from tracekit.vocabulary import phases

# Smaller copies than this are values that the program reads or sets, and no saved tensors. It is chosen.
_LEAST_SAVED_BYTES = 1024
# These operators take a weight, as the argument with this index.
_WEIGHT_ARGUMENT = {
    "aten::linear": 1,
    "aten::addmm": 2,
    "aten::embedding": 0,
    **{f"aten::conv{form}{axes}d": 1 for form in ("", "_transpose") for axes in (1, 2, 3)},
}
# A batch comes once for a whole model, and an offloaded cache once for a block of layers. So uploads before each of
# this many layers in a row bring their weights. It is chosen: a transformer's block has at least four.
LEAST_LAYERS = 4
# A smaller upload before a layer is a scale or an index, and shows no weight. It is chosen.
_LEAST_WEIGHT_BYTES = 64 * 1024
_ONE_SHAPE = r"\[[\d,]*\]"
_LAUNCH = pl.col("launch_ns")


def is_offloaded_activation() -> pl.Expr:
    """Tells the copies of tensors that leave for the host in forward, and return at the same size in backward."""
    size, kind, phase = pl.col("size"), pl.col("kind"), pl.col("phase")
    leaves = (kind == TO_HOST) & (phase == phases.FORWARD) & (size >= _LEAST_SAVED_BYTES)
    returns = (kind == TO_DEVICE) & (phase == phases.BACKWARD)
    # An offloaded weight may have an activation's size, so no more can return than left.
    matched = returns.fill_null(False).cum_sum().over("size") <= leaves.sum().over("size")
    return (leaves & returns.any().over("size")) | (returns & matched)


def weight_copies(copies: pl.DataFrame, calls: pl.DataFrame, breaks: pl.Series) -> pl.Series:
    """Returns the `work_row` of each copy that uploads an offloaded weight, or takes one back to the host.

    Such weights are kept on the host, as under `device_map` or a pipeline's CPU offload. Their copies are known by the
    operators that use what they bring.

    `copies` have the `call_shapes` of the operators that launched them. `breaks` are the instants that no forward pass
    runs across, such as the start of a step.
    """
    layers = named(calls, f"^({'|'.join(_WEIGHT_ARGUMENT)})$").sort("start_ns")
    if layers.is_empty() or copies.is_empty():
        return copies["work_row"].clear()
    copies = copies.with_columns(shape=_shapes(pl.col("call_shapes")).list.first())
    uploads = copies.filter(kind=TO_DEVICE)
    weights, activations = _operand_shapes(layers)
    like_a_weight = pl.col("shape").is_in(weights.implode()).fill_null(False)
    like_an_activation = pl.col("shape").is_in(activations.implode()).fill_null(False)
    by_shape = uploads.filter(like_a_weight, ~like_an_activation)
    # Where the shape is not known, or is that of both, only the place of an upload tells.
    possible = uploads.filter(
        like_a_weight | ~like_an_activation, pl.col("size").fill_null(_LEAST_WEIGHT_BYTES) >= _LEAST_WEIGHT_BYTES
    )
    found = pl.concat([by_shape, _uploads_layer_by_layer(possible, layers, breaks)])
    # Weights that all come before the first layer runs are a model being loaded, and they stay.
    if found.filter(layers["start_ns"][0] < _LAUNCH).is_empty():
        return copies["work_row"].clear()
    returns = copies.filter(pl.col("shape").is_in(by_shape["shape"].implode()), kind=TO_HOST)
    return pl.concat([found["work_row"], returns["work_row"]])


def _shapes(inputs: pl.Expr) -> pl.Expr:
    return inputs.cast(pl.String).str.extract_all(_ONE_SHAPE)


def _operand_shapes(layers: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    """Returns the shapes of the layers' weights, and those of what they are applied to, where shapes were recorded."""
    distinct = layers.select(NAME, "shapes").unique().drop_nulls()
    place, shapes = NAME.replace_strict(_WEIGHT_ARGUMENT, return_dtype=pl.Int64), _shapes(pl.col("shapes"))
    operands = distinct.select(
        weight=shapes.list.get(place, null_on_oob=True),
        # The other operand is next to the weight, and comes first except in an embedding.
        activation=shapes.list.get((place - 1).abs(), null_on_oob=True),
    )
    return operands["weight"].drop_nulls(), operands["activation"].drop_nulls()


def _uploads_layer_by_layer(uploads: pl.DataFrame, layers: pl.DataFrame, breaks: pl.Series) -> pl.DataFrame:
    """Returns the uploads that alternate with layers: one or more before each of `LEAST_LAYERS` layers in a row."""
    instants = pl.lit(breaks.sort())
    # Each layer's turn lasts from the start of the one before it, or from the last break, to its own start.
    last_break = instants.gather((instants.search_sorted(START, "right").cast(pl.Int64) - 1).clip(0))
    turns = layers.select(start_ns=pl.max_horizontal(START.shift(), last_break), end_ns=START, after=last_break)
    turns = turns.filter(pl.col("end_ns") > START)
    turn = index_at(turns, _LAUNCH)
    fed = uploads.select(turn).to_series().drop_nulls()
    turns = turns.with_columns(turn=pl.int_range(pl.len())).with_columns(fed=pl.col("turn").is_in(fed.implode()))
    in_a_row = pl.len().over(pl.struct("fed", "after").rle_id())
    return uploads.filter(turn.is_in(turns.filter("fed", in_a_row >= LEAST_LAYERS)["turn"].implode()))
