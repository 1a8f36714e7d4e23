"""The memory behind a call: what it allocates, what it keeps, how high it goes, and which block it returns.

A call is given as a row of `extents`: the allocator's events from `first` up to, but without, `stop`.
"""

from __future__ import annotations

import polars as pl

from tracekit.evidence.stacks import Stacks, frame_test
from tracekit.lifetimes.replay import Lifetimes
from tracekit.vocabulary.frames import Kind

MEMORY_COLUMNS = ("allocated", "kept", "peak")

# Autocast's copies of the weights and inputs, and contiguous copies, are kept for backward and not returned.
_COPY = frame_test(Kind.OPERATOR, r"aten::(_to_copy|to|clone|contiguous)")
# These allocate their result, and then perhaps a library's workspace.
_RESULT_FIRST = frame_test(Kind.OPERATOR, r"aten::(addmm|mm|bmm|baddbmm|_?convolution|max_pool\dd_with_indices)")
# These also keep statistics, a mask or a seed, all smaller than their result.
_RESULT_LARGEST = frame_test(
    Kind.OPERATOR,
    r"aten::((native|cudnn|miopen)_(layer|batch|group)_norm|_fused_rms_norm|native_dropout"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention\w*)",
)


def memory_within(extents: pl.DataFrame, lifetimes: Lifetimes) -> pl.DataFrame:
    """Returns the `MEMORY_COLUMNS` of each call, in the order of `extents`.

    They are the bytes `allocated`, those of them `kept` past its end, and its `peak` above the level at its start.
    """
    level, size = pl.lit(lifetimes.allocated), pl.col("size")
    sums = (
        _events_within(extents, lifetimes)
        .with_columns(above=level.gather(pl.col("born") + 1) - level.gather("first"))
        .group_by("index")
        .agg(allocated=size.sum(), kept=size.filter("survives").sum(), peak=pl.max("above").clip(0))
    )
    return _in_order_of(extents, sums).select(pl.col(MEMORY_COLUMNS).fill_null(0))


def find_outputs(extents: pl.DataFrame, lifetimes: Lifetimes, stacks: Stacks) -> pl.DataFrame:
    """Finds the size of the block that each operator call returned and when it was freed, or nulls if in doubt."""
    stack, size, copy = pl.col("stack"), pl.col("size"), pl.col("copy")
    survivors = (
        _events_within(extents, lifetimes).filter("survives").with_columns(copy=stack.is_in(stacks.containing(_COPY)))
    )
    survivors = survivors.filter(~copy | copy.all().over("index"))
    certain = (
        (pl.len() == 1)
        | (stack.is_in(stacks.containing(_RESULT_FIRST)).all() & ~copy.any())
        | (stack.is_in(stacks.containing(_RESULT_LARGEST)).all() & (size == size.max()))
    )
    found = survivors.filter(certain.over("index")).unique("index", keep="first", maintain_order=True)
    return _in_order_of(extents, found).select(output="size", output_freed="freed")


def exploded(table: pl.DataFrame, column: str) -> pl.DataFrame:
    """Returns a row for each item of a column of lists."""
    return table.explode(column, empty_as_null=False, keep_nulls=False)


def _events_within(extents: pl.DataFrame, lifetimes: Lifetimes) -> pl.DataFrame:
    """Returns a row for each event of each call, with the block that it made and whether that outlives it."""
    numbered = extents.select(pl.col("first", "stop").cast(pl.Int64)).with_row_index()
    events = exploded(numbered.with_columns(born=pl.int_ranges("first", "stop")), "born")
    blocks = lifetimes.allocations.select("born", "size", "freed", "stack")
    events = events.join(blocks, on="born", how="left", maintain_order="left")
    return events.with_columns(survives=pl.col("freed") >= pl.col("stop"))


def _in_order_of(extents: pl.DataFrame, figures: pl.DataFrame) -> pl.DataFrame:
    """Returns a row of `figures` for each row of `extents`, with nulls where it has none."""
    return extents.with_row_index().select("index").join(figures, on="index", how="left", maintain_order="left")
