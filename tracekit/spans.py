"""Searches over stretches of time: tables with `start_ns` and `end_ns`."""

from __future__ import annotations

import polars as pl

START, END = pl.col("start_ns"), pl.col("end_ns")
LENGTH = END - START
NAME = pl.col("name").cast(pl.String)
NS_PER_MS = 1e6

BACKWARD_NODE = "autograd::engine::evaluate_function: "
# Before torch 1.10 a node ran without that wrapper.
RECEIVES_GRADIENT = "^torch::autograd::AccumulateGrad$"
BACKWARD = rf"^{BACKWARD_NODE}|^\w+Backward\d*$|{RECEIVES_GRADIENT}"
OPTIMIZER_STEP = r"^Optimizer\.step#"


def named(spans: pl.DataFrame, pattern: str) -> pl.DataFrame:
    """The rows whose name holds a match. Each distinct name is tried once."""
    names = spans["name"].unique()
    return spans.filter(pl.col("name").is_in(names.filter(names.cast(pl.String).str.contains(pattern)).implode()))


def in_order(spans: pl.DataFrame) -> pl.DataFrame:
    """By start, each span before those that it encloses."""
    return spans.sort("start_ns", "end_ns", descending=[False, True], maintain_order=True)


def outermost(spans: pl.DataFrame) -> pl.DataFrame:
    """The spans that no other of their thread encloses, in order."""
    return in_order(spans).filter((END.cum_max().shift().over("thread") <= START).fill_null(True))


def tensor_calls(spans: pl.DataFrame) -> pl.DataFrame:
    """The tensor operators that the program or autograd called, without those that they call in turn."""
    return outermost(named(spans, r"^(aten|c10d)::").filter(pl.col("thread").is_not_null()))


def disjoint(spans: pl.DataFrame) -> pl.DataFrame:
    """The same time covered once, whatever the thread. Where two overlap, the earlier keeps the overlap."""
    trimmed = in_order(spans).with_columns(start_ns=pl.max_horizontal(START, END.cum_max().shift()))
    return trimmed.filter(END > START)


def index_at(spans: pl.DataFrame, instant: pl.Expr) -> pl.Expr:
    """The row of the disjoint `spans` that holds each instant, or null."""
    if spans.is_empty():
        return pl.when(instant.is_null() & instant.is_not_null()).then(pl.lit(0, pl.Int64))
    index = pl.lit(spans["start_ns"]).search_sorted(instant, "right").cast(pl.Int64) - 1
    return pl.when((index >= 0) & (instant < pl.lit(spans["end_ns"]).gather(index))).then(index)


def within(spans: pl.DataFrame, instant: pl.Expr) -> pl.Expr:
    return index_at(disjoint(spans), instant).is_not_null()


def enclosing(rows: pl.DataFrame, instant: str, calls: pl.DataFrame, **columns: pl.Expr) -> pl.DataFrame:
    """`rows` with `columns` of the call that was running on each one's thread. `calls` must not nest."""
    calls = calls.select("thread", _start=START, _end=END, **columns).sort("_start")
    joined = (
        rows.with_row_index("_row")
        .with_columns(_at=pl.col(instant).fill_null(-(1 << 62)))
        .sort("_at")
        .join_asof(calls, left_on="_at", right_on="_start", by="thread", check_sortedness=False)
    )
    inside = pl.when(pl.col("_at") <= pl.col("_end")).then(pl.col(*columns))
    return joined.with_columns(inside).sort("_row").drop("_row", "_at", "_start", "_end")
