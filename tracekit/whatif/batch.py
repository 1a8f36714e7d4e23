"""The blocks that follow the batch: scaled with it, or dropped and recomputed under checkpointing."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import polars as pl

from tracekit import categories as cat
from tracekit.errors import TracekitError
from tracekit.whatif.blocks import DATA, END, FIXED, PART, SIZE, START, BlockHistory, Pass, made
from tracekit.whatif.extension import hidden_bytes
from tracekit.whatif.setup import Setup

_SCALAR = 64
_IS_ACTIVATION = pl.col("category") == cat.ACTIVATION


def scaled(history: BlockHistory, now: Setup, after: Setup) -> BlockHistory:
    linear = after.batch_factor * after.length_factor
    if after.batch_factor == after.length_factor == 1:
        return history
    factor = pl.when(_is_scores(history, now)).then(linear * after.length_factor).otherwise(linear)
    size = pl.when((PART == DATA) & (SIZE > _SCALAR)).then((SIZE * factor).clip(1, 2.0**55).round().cast(pl.Int64))
    return replace(history, blocks=history.blocks.with_columns(size=pl.coalesce(size, SIZE)))


def _is_scores(history: BlockHistory, now: Setup) -> pl.Expr:
    """Attention written out in operators makes length x length scores, which its softmax gives away."""
    square = (now.tokens or 0) * (now.sequence_length or 0)
    softmax = history.blocks.filter("softmax", "attention", PART == DATA)
    sizes = (softmax.filter(SIZE % square == 0) if square else softmax)["size"].top_k(1).to_list()
    in_forward = pl.lit(False)
    for one in history.passes:
        in_forward |= START.is_between(one.start, one.backward or float("inf"), "left")
    # They come in 32 and 16 bits, and as a dropout mask. Backward has no stacks to say more.
    widths = [size // divisor for size in sizes for divisor in (1, 2, 4)]
    elsewhere = history.blocks.filter(in_forward, ~pl.col("attention"), PART == DATA)["size"].unique().implode()
    return SIZE.is_in(widths) & (pl.col("attention") | (~in_forward & ~SIZE.is_in(elsewhere)))


def with_checkpointing(history: BlockHistory) -> BlockHistory:
    passes = [one for one in history.passes if one.backward is not None and one.end is not None]
    if not passes or not all(one.layers_ended for one in passes):
        remedy = "Record a whole step with Python stacks, of a model whose layers repeat"
        raise TracekitError("checkpointing", "the capture shows no run of repeated layers", remedy)
    for one in passes:
        history = _checkpointed(history, one)
    return history


def _checkpointed(history: BlockHistory, one: Pass) -> BlockHistory:
    """Each layer keeps only its input. It makes the rest again just before backward first lets go of any."""
    saved_here = START.is_between(one.layers[0], one.layers[-1], "left") & _IS_ACTIVATION & PART.is_in([DATA, FIXED])
    saved_here &= END.is_between(one.backward or 0, (one.end or 0) + 1)
    saved = history.blocks.filter(saved_here)
    hidden, edges = hidden_bytes(saved), pl.lit(pl.Series(one.layers, dtype=pl.Float64))
    saved = saved.with_columns(layer=edges.search_sorted(START, "right"))
    large = END.filter(SIZE.max() / 50 < SIZE)
    # Where a repeat begins is arbitrary, so a block may be the neighbour's. The next layer's last free is the cut.
    needed = saved.group_by("layer").agg(first=large.min(), last=END.max(), usual=large.median()).sort("layer")
    gap = (pl.col("usual") - pl.col("usual").shift(-1)).median().fill_null(0)
    needed = needed.with_columns(first=pl.max_horizontal(pl.col("first"), pl.col("usual") - gap * 0.75))
    again = (
        saved.join(needed, on="layer", maintain_order="left")
        .with_columns(
            start=pl.min_horizontal("first", "end") - 0.9 + pl.int_range(pl.len()) / pl.len() / 2, recomputed=True
        )
        .select(history.blocks.columns)
    )
    # Autocast keeps its copies of the weights until the whole pass is over.
    until = pl.when(PART == DATA).then(edges.gather(pl.col("layer")) - 0.01).otherwise(one.backward)
    briefly = saved.with_columns(end=pl.max_horizontal(until, START + 0.01)).drop("layer")
    lasts = dict(needed.select("layer", "last").iter_rows())
    inputs = [
        (start, lasts[layer], hidden, cat.ACTIVATION)
        for layer, (start, _) in enumerate(pairwise(one.layers), 1)
        if layer in lasts
    ]
    return history.changed(saved_here, [briefly, again, made(DATA, inputs)])


def without_checkpointing(history: BlockHistory) -> BlockHistory:
    """What each recomputation leaves for its backward would have been kept from the forward pass."""
    blocks = history.blocks.sort("start", maintain_order=True)
    if not blocks["recomputed"].any():
        raise TracekitError("checkpointing", "the capture shows no recomputation", "Record a whole step with stacks")
    remade = pl.col("recomputed") & (PART == DATA)
    blocks = blocks.with_columns(burst=pl.when(PART == DATA).then("recomputed").forward_fill().rle_id())
    # Scratch is gone before backward makes its next block. The layer's output is made twice, and outlives the rest.
    resumed = pl.when(pl.col("burst") != pl.col("burst").shift()).then(START).shift(-1).backward_fill()
    resumed = resumed.fill_null(START.max())
    output = (START.filter(remade).max().over("burst") == START) & (END.filter(remade).max().over("burst") == END)
    blocks = blocks.with_columns(kept=remade & (resumed < END) & ~(output & (remade.sum().over("burst") > 1)))
    edges = pl.lit(pl.Series([one.start for one in history.passes], dtype=pl.Float64))
    forward = edges.gather((edges.search_sorted(START, "right").cast(pl.Int64) - 1).clip(0))
    blocks = _without_unsaved_inputs(blocks, history).with_columns(start=pl.when("kept").then(forward).otherwise(START))
    return replace(history, blocks=blocks.filter(pl.col("kept") | ~remade).drop("burst", "kept"))


def _without_unsaved_inputs(blocks: pl.DataFrame, history: BlockHistory) -> pl.DataFrame:
    """A layer that opens by keeping a 32-bit copy of its input has no use for the input itself."""
    for one in history.passes:
        if one.backward is None or one.end is None:
            continue
        again = blocks.filter(START.is_between(one.backward, one.end), "recomputed", PART == DATA, SIZE > 1 << 16)
        if again.is_empty() or not again["kept"][0]:
            continue
        inputs = START.is_between(one.start, one.backward) & END.is_between(again["start"][0], one.end + 1)
        inputs &= _IS_ACTIVATION & (again["size"][0] == 2 * SIZE)
        blocks = blocks.with_columns(end=pl.when(inputs).then(START + 0.5).otherwise(END))
    return blocks
