"""Searches over spans: the rows of any table that has `start_ns` and `end_ns`.

An instant here is a time in nanoseconds.
"""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

START, END = pl.col("start_ns"), pl.col("end_ns")
LENGTH = END - START
NAME = pl.col("name").cast(pl.String)
NS_PER_MS = 1e6
BEFORE_ANY_TIME = -(1 << 62)

# These match the names of spans. autograd runs each node of the graph inside a span with the first as its prefix.
BACKWARD_NODE = "autograd::engine::evaluate_function: "
RECEIVES_GRADIENT = "^torch::autograd::AccumulateGrad$"
# Before torch 1.10 a node ran without that wrapper.
BACKWARD_OPERATOR = rf"^{BACKWARD_NODE}|^\w+Backward\d*$|{RECEIVES_GRADIENT}"
OPTIMIZER_STEP = r"^Optimizer\.step#"


def named(spans: pl.DataFrame, pattern: str) -> pl.DataFrame:
    """Returns the rows whose name contains a match of `pattern`. Each distinct name is tried once."""
    return spans.filter(_has_name(spans, pattern))


def _has_name(spans: pl.DataFrame, pattern: str) -> pl.Expr:
    names = spans["name"].unique()
    return pl.col("name").is_in(names.filter(names.cast(pl.String).str.contains(pattern)).implode())


def in_order(spans: pl.DataFrame) -> pl.DataFrame:
    """Sorts spans by start, each before those that it encloses."""
    return spans.sort("start_ns", "end_ns", descending=[False, True], maintain_order=True)


def outermost(spans: pl.DataFrame, among: pl.Expr | bool = True) -> pl.DataFrame:
    """Returns the spans that no other of their thread encloses, in order. `among` narrows down which count."""
    # Most are enclosed, so only the columns that decide it are copied and sorted.
    edges = in_order(spans.select("name", "thread", START, END).with_row_index("row").filter(among))
    return spans[
        edges.select(pl.col("row").filter((END.cum_max().shift().over("thread") <= START).fill_null(True)))["row"]
    ]


def tensor_calls(spans: pl.DataFrame) -> pl.DataFrame:
    """Returns the tensor operators that the program or autograd called, without those that they call in turn."""
    return outermost(spans, _has_name(spans, r"^(aten|c10d)::") & pl.col("thread").is_not_null())


def disjoint(spans: pl.DataFrame) -> pl.DataFrame:
    """Trims spans so that none overlaps another, whatever the thread. Of two that overlap, the earlier stays whole."""
    trimmed = in_order(spans).with_columns(start_ns=pl.max_horizontal(START, END.cum_max().shift()))
    return trimmed.filter(END > START)


def index_at(spans: pl.DataFrame, instant: pl.Expr) -> pl.Expr:
    """Gives the row of the disjoint `spans` that holds each instant, or null."""
    if spans.is_empty():
        # The condition never holds. It is there to give one null for each instant.
        return pl.when(instant.is_null() & instant.is_not_null()).then(pl.lit(0, pl.Int64))
    index = pl.lit(spans["start_ns"]).search_sorted(instant, "right").cast(pl.Int64) - 1
    return pl.when((index >= 0) & (instant < pl.lit(spans["end_ns"]).gather(index))).then(index)


def within(spans: pl.DataFrame, instant: pl.Expr) -> pl.Expr:
    """Tells whether each instant lies in any of the spans."""
    return index_at(disjoint(spans), instant).is_not_null()


def enclosing(rows: pl.DataFrame, instant: str, calls: pl.DataFrame, **columns: pl.Expr) -> pl.DataFrame:
    """Adds to `rows` the `columns` of the call that ran on each one's thread at its `instant`, or nulls.

    `calls` must not nest.
    """
    calls = calls.select("thread", _start=START, _end=END, **columns).sort("_start")
    joined = (
        rows.with_row_index("_row")
        .with_columns(_at=pl.col(instant).fill_null(BEFORE_ANY_TIME))
        .sort("_at")
        .join_asof(calls, left_on="_at", right_on="_start", by="thread", check_sortedness=False)
    )
    inside = pl.when(pl.col("_at") <= pl.col("_end")).then(pl.col(*columns))
    return joined.with_columns(inside).sort("_row").drop("_row", "_at", "_start", "_end")


def divide(stretches: pl.DataFrame, layers: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Cuts `stretches` at the edges of the layers' spans, and gives each piece to the first layer that covers it.

    A piece has its stretch's columns and those of the span that covers it, or nulls. The stretches and each layer must
    be disjoint and in order, and all layers must have the same columns.
    """
    unowned = (
        stretches.select(START, END, _owner=pl.lit(None, pl.UInt32)).with_row_index("_stretch").filter(END > START)
    )
    claimed, offset = [], 0
    for layer in filter(len, layers):
        pieces = _cut(unowned, layer, offset)
        claimed.append(pieces.drop_nulls("_owner"))
        unowned = pieces.filter(pl.col("_owner").is_null())
        offset += layer.height
    pieces = pl.concat([*claimed, unowned]).sort("start_ns")
    sources = (stretches, pieces["_stretch"]), (pl.concat(layers), pieces["_owner"])
    columns = (column.gather(rows) for table, rows in sources for column in table.drop("start_ns", "end_ns"))
    return pieces.select(START, END).with_columns(columns)


def _cut(pieces: pl.DataFrame, layer: pl.DataFrame, offset: int) -> pl.DataFrame:
    """Cuts pieces at a layer's edges. The `_owner` of one is the row that covers it, counted from `offset`, or null."""
    # Cell n runs from edge n to the next. The odd cells are the layer's rows, and the even ones the gaps around them.
    ends_of_time = pl.Series([BEFORE_ANY_TIME, -2 * BEFORE_ANY_TIME - 1])
    edges, cell = pl.lit(pl.concat([ends_of_time, layer["start_ns"], layer["end_ns"]]).sort()), pl.col("_cell")
    cells = pl.int_ranges(edges.search_sorted(START, "right") - 1, edges.search_sorted(END, "left"), dtype=pl.UInt32)
    return (
        pieces.lazy()
        .select("_stretch", START, END, _cell=cells)
        .explode("_cell")
        .select(
            "_stretch",
            start_ns=pl.max_horizontal(START, edges.gather(cell)),
            end_ns=pl.min_horizontal(END, edges.gather(cell + 1)),
            _owner=pl.when(cell % 2 == 1).then(cell // 2 + offset),
        )
        .filter(END > START)
        .collect(engine="in-memory")
    )


def innermost(spans: pl.DataFrame, instants: pl.Series) -> pl.Series:
    """Gives the row of the last span to start among those that hold each instant, or null. Threads are ignored."""
    at = instants.to_frame("at").with_row_index("row").drop_nulls().sort("at")
    times = pl.lit(at["at"])
    holding = (
        spans.select(START, END)
        .with_row_index("span")
        .with_columns(first=times.search_sorted(START, "left"), stop=times.search_sorted(END, "left"))
        .filter(pl.col("stop") > pl.col("first"))
    )
    # Each span claims its instants in turn, so that those which start later overwrite those that enclose them.
    found: list[int | None] = [None] * at.height
    for span, first, stop in in_order(holding).select("span", "first", "stop").iter_rows():
        found[first:stop] = [span] * (stop - first)
    rows = pl.repeat(None, len(instants), dtype=pl.UInt32, eager=True)
    return rows.scatter(at["row"], pl.Series(found, dtype=pl.UInt32))
