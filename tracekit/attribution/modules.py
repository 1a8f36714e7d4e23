"""Module calls as paths, such as Model_0/Block_1/Linear_3."""

from __future__ import annotations

import polars as pl

from tracekit import spans as sp
from tracekit.spans import END, NAME, START

_LONGEST_PATH = 400


def with_paths(modules: pl.DataFrame) -> pl.DataFrame:
    """With the `path` of each call, and the `lineage`: its own path and those of the modules around it.

    A module that checkpointing calls again has no callers around it, and keeps the path of its first call.
    """
    modules = sp.in_order(modules)
    lineages: dict[str, list[str]] = {}
    running: list[tuple[int, list[str]]] = []
    for name, start, end in modules.select(NAME, START, END).iter_rows():
        running = [entry for entry in running if entry[0] > start]
        if name not in lineages:
            around = running[-1][1] if running else []
            lineages[name] = [*around, f"{around[-1][-_LONGEST_PATH:]}/{name}" if around else name]
        running.append((end, lineages[name]))
    lineage = pl.Series([lineages[name] for name in modules["name"]], dtype=pl.List(pl.String))
    return modules.select(START, END, path=lineage.list.last(), lineage=lineage)


def innermost_at(modules: pl.DataFrame, *instants: str) -> pl.Expr:
    """The row of the deepest module running, at the first of the `instants` at which one is."""
    pieces = _pieces(modules)
    return pl.coalesce(pl.lit(pieces["row"]).gather(sp.index_at(pieces, pl.col(instant))) for instant in instants)


def _pieces(modules: pl.DataFrame) -> pl.DataFrame:
    """The same time, cut into pieces that each belong to the deepest module running."""
    pieces, running, at = [], list[tuple[int, int]](), 0
    for row, (start, end) in enumerate([*modules.select(START, END).iter_rows(), (1 << 63, 0)]):
        while running:
            until = min(running[-1][0], start)
            pieces.append((at, until, running[-1][1]))
            at = max(at, until)
            if running[-1][0] > start:
                break
            running.pop()
        running.append((end, row))
        at = start
    schema = dict.fromkeys(("start_ns", "end_ns", "row"), pl.Int64)
    return pl.DataFrame([piece for piece in pieces if piece[0] < piece[1]], schema, orient="row")
