"""What each collective and each copy carries, and how many bytes it puts on the links."""

from __future__ import annotations

import json
from contextlib import suppress
from math import prod

import polars as pl

from tracekit.evidence.capture import COLLECTIVE, GPU_WORK, TO_DEVICE, TO_HOST, table_of
from tracekit.evidence.spans import NAME, START, enclosing, index_at, named, outermost
from tracekit.frameworks.communication import WORDS_OF_KIND
from tracekit.vocabulary import collectives
from tracekit.vocabulary.elements import ELEMENT_BYTES

# These libraries move the data on the host's threads, so their spans are the collectives themselves.
_ON_HOST = r"^(gloo|mpi|ccl):"
_ANNOUNCEMENT = r"^(nccl|xccl|ucc|gloo|mpi|ccl):"
# A larger tensor than this can only come from a damaged trace.
_IMPOSSIBLE_ELEMENTS = 1 << 48


# These operators take a weight, as the input at this place.
_PLACE_OF_WEIGHT = {
    "aten::linear": 1,
    "aten::addmm": 2,
    "aten::embedding": 0,
    **{f"aten::conv{form}{axes}d": 1 for form in ("", "_transpose") for axes in (1, 2, 3)},
}
# A batch comes once for a whole model, and an offloaded cache once for a block of layers. So uploads before each of
# this many layers in a row bring their weights. It is chosen: a transformer's block has at least four.
_LEAST_LAYERS = 4
# A smaller upload before a layer is a scale or an index, and shows no weight. It is chosen.
_LEAST_BYTES = 64 * 1024
_ONE_SHAPE = r"\[[\d,]*\]"
_LAUNCH = pl.col("launch_ns")


def on_the_host(spans: pl.DataFrame) -> pl.DataFrame:
    """Returns the collectives that ran on the host's threads, in the form of a GPU's work on no stream."""
    found = outermost(named(spans, _ON_HOST).drop_nulls("thread"))
    columns = {name: found[name] for name in ("name", "start_ns", "end_ns", "thread")}
    launch = dict.fromkeys(("launch_ns", "launched_ns"), found["start_ns"])
    return table_of(GPU_WORK, found.height, kind=[COLLECTIVE] * found.height, **columns, **launch)


def with_kinds(work: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """Gives each collective its kind, and its size where only the call that launched it was recorded with one.

    `work` has the `call` that launched each row, and that call's `call_shapes`.
    """
    is_collective = pl.col("kind") == COLLECTIVE
    found = work.filter(is_collective)
    if found.is_empty():
        return work.with_columns(pl.col("collective").cast(pl.String), bus_size=pl.lit(None, pl.Float64))
    announced = outermost(named(spans, _ANNOUNCEMENT))
    found = enclosing(found, "launch_ns", announced, announced=NAME, shapes=pl.col("shapes"), element=pl.col("element"))
    # NCCL runs an all-to-all as a kernel called SendRecv, so the kernel's name is asked last.
    kind = pl.coalesce(*map(_kind_in, ("collective", "announced", "call", "name")), pl.lit(collectives.OTHER))
    found = found.with_columns(collective=kind)
    # An all-gather is announced with its shard. Only the call has the whole output.
    shapes = pl.when(collective=collectives.ALL_GATHER).then("call_shapes").otherwise("shapes").cast(pl.String)
    counts = {text: _elements(text) for text in found.select(shapes.drop_nulls().unique()).to_series()}
    width = pl.col("element").cast(pl.String).replace_strict(ELEMENT_BYTES, default=None, return_dtype=pl.Int64)
    size = shapes.replace_strict(counts, default=None, return_dtype=pl.Int64) * width if counts else None
    found = found.select("work_row", "collective", size=pl.coalesce("size", size))
    work = work.with_columns(pl.col("collective").cast(pl.String)).update(found, on="work_row")
    return work.with_columns(bus_size=pl.when(is_collective).then(pl.col("size") * _bus_factor()))


def _kind_in(column: str) -> pl.Expr:
    text = pl.col(column).cast(pl.String).str.replace(r"[(<].*", "")
    kinds = WORDS_OF_KIND.items()
    return pl.coalesce(pl.when(text.str.contains(f"(?i){words}")).then(pl.lit(kind)) for kind, words in kinds)


def _elements(shapes: str) -> int | None:
    """Counts the elements of a call's first input, or returns None where that is a list whose shapes are not given."""
    with suppress(ValueError, LookupError, TypeError):
        first = json.loads(shapes)[0]
        if first and all(isinstance(length, int) for length in first) and prod(first) < _IMPOSSIBLE_ELEMENTS:
            return int(prod(first))
    return None


def _bus_factor() -> pl.Expr:
    """Gives the bytes that cross each link for one byte of the message, as nccl-tests counts them."""
    kind, others = pl.col("collective"), (pl.col("group_size") - 1) / pl.col("group_size")
    spread = kind.is_in([collectives.ALL_GATHER, collectives.REDUCE_SCATTER, collectives.ALL_TO_ALL])
    return pl.when(kind == collectives.ALL_REDUCE).then(2 * others).when(spread).then(others).otherwise(1.0)


def weight_copies(copies: pl.DataFrame, calls: pl.DataFrame, breaks: pl.Series) -> pl.Series:
    """Returns the `work_row` of each copy that brings a weight, or takes one back.

    `copies` have the `call_shapes` of the operators that launched them. No pass runs across any instant of `breaks`.

    Such weights are kept on the host, as under `device_map` or a pipeline's CPU offload. No operator marks their
    copies, so they are known by the operators that use what they bring.
    """
    layers = named(calls, f"^({'|'.join(_PLACE_OF_WEIGHT)})$").sort("start_ns")
    if layers.is_empty() or copies.is_empty():
        return copies["work_row"].clear()
    copies = copies.with_columns(shape=_shapes(pl.col("call_shapes")).list.first())
    uploads = copies.filter(kind=TO_DEVICE)
    weights, activations = _operands(layers)
    like_a_weight = pl.col("shape").is_in(weights.implode()).fill_null(False)
    like_an_activation = pl.col("shape").is_in(activations.implode()).fill_null(False)
    by_shape = uploads.filter(like_a_weight, ~like_an_activation)
    # Where the shape is not known, or is that of both, only the place of an upload tells.
    possible = uploads.filter(
        like_a_weight | ~like_an_activation, pl.col("size").fill_null(_LEAST_BYTES) >= _LEAST_BYTES
    )
    found = pl.concat([by_shape, _layer_by_layer(possible, layers, breaks)])
    # Weights that all come before the first layer runs are a model being loaded, and they stay.
    if found.filter(layers["start_ns"][0] < _LAUNCH).is_empty():
        return copies["work_row"].clear()
    returns = copies.filter(pl.col("shape").is_in(by_shape["shape"].implode()), kind=TO_HOST)
    return pl.concat([found["work_row"], returns["work_row"]])


def _shapes(inputs: pl.Expr) -> pl.Expr:
    return inputs.cast(pl.String).str.extract_all(_ONE_SHAPE)


def _operands(layers: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    """Returns the shapes of the layers' weights, and those of what they are applied to, where shapes were recorded."""
    sorts = layers.select(NAME, "shapes").unique().drop_nulls()
    place, shapes = NAME.replace_strict(_PLACE_OF_WEIGHT, return_dtype=pl.Int64), _shapes(pl.col("shapes"))
    operands = sorts.select(
        weight=shapes.list.get(place, null_on_oob=True),
        # The other operand is next to the weight, and comes first except in an embedding.
        activation=shapes.list.get((place - 1).abs(), null_on_oob=True),
    )
    return operands["weight"].drop_nulls(), operands["activation"].drop_nulls()


def _layer_by_layer(uploads: pl.DataFrame, layers: pl.DataFrame, breaks: pl.Series) -> pl.DataFrame:
    """Returns the uploads in those stretches of a pass in which every layer has one of its own just before it."""
    instants = pl.lit(breaks.sort())
    # Each layer's turn lasts from the start of the one before it, or from the last break, to its own start.
    last_break = instants.gather((instants.search_sorted(START, "right").cast(pl.Int64) - 1).clip(0))
    turns = layers.select(start_ns=pl.max_horizontal(START.shift(), last_break), end_ns=START, after=last_break)
    turns = turns.filter(pl.col("end_ns") > START)
    turn = index_at(turns, _LAUNCH)
    fed = uploads.select(turn).to_series().drop_nulls()
    turns = turns.with_columns(turn=pl.int_range(pl.len())).with_columns(fed=pl.col("turn").is_in(fed.implode()))
    in_a_row = pl.len().over(pl.struct("fed", "after").rle_id())
    return uploads.filter(turn.is_in(turns.filter("fed", in_a_row >= _LEAST_LAYERS)["turn"].implode()))
