"""The tables of a diff. Every difference is B minus A, and the largest comes first."""

from __future__ import annotations

from typing import Any

import polars as pl

from tracekit.runs.compare import ComparedRuns
from tracekit.vocabulary.step_parts import PARTS

_BYTES = dict.fromkeys(("before_bytes", "after_bytes", "delta_bytes"), pl.Int64)
_MS = dict.fromkeys(("before_ms", "after_ms", "delta_ms"), pl.Float64)


def categories(comparison: ComparedRuns) -> pl.DataFrame:
    memory = comparison.change.memory
    before, after = (memory.before.by_category, memory.after.by_category) if memory else ({}, {})
    rows = [(name, before.get(name, 0), after.get(name, 0)) for name in sorted({*before, *after})]
    return _table(rows, ["category"], _BYTES)


def sites(comparison: ComparedRuns) -> pl.DataFrame:
    memory = comparison.change.memory
    rows = [
        (change.site or None, change.category, change.before, change.after)
        for change in (memory.sites if memory else ())
    ]
    return _table(rows, ["site", "category"], _BYTES)


def holders(comparison: ComparedRuns) -> pl.DataFrame:
    memory = comparison.change.memory
    return _table([tuple(change) for change in (memory.holders if memory else ())], ["path"], _BYTES)


def parts(comparison: ComparedRuns) -> pl.DataFrame:
    time = comparison.change.time
    return _table([(part, time.before.of(part), time.after.of(part)) for part in PARTS] if time else [], ["part"], _MS)


def operators(comparison: ComparedRuns) -> pl.DataFrame:
    time = comparison.change.time
    before, after = (time.before.by_operator, time.after.by_operator) if time else ({}, {})
    rows = [
        (operator, part, before.get((part, operator), 0), after.get((part, operator), 0))
        for part, operator in sorted({*before, *after})
    ]
    return _table(rows, ["operator", "part"], _MS)


def kernels(comparison: ComparedRuns) -> pl.DataFrame:
    time = comparison.change.time
    sides = time.by_kernel if time else {}
    rows = [(name, before.calls, after.calls, before.ms, after.ms) for name, (before, after) in sides.items()]
    return _table(rows, ["kernel"], dict.fromkeys(("before_calls", "after_calls"), pl.Float64) | _MS)


def _table(rows: list[Any], keys: list[str], figures: dict[str, Any]) -> pl.DataFrame:
    """Makes a table from rows that end in a figure before and one after, and adds their difference."""
    schema = dict.fromkeys(keys, pl.String) | figures
    table = pl.DataFrame([(*row, row[-1] - row[-2]) for row in rows], schema, orient="row")
    return table.sort(pl.nth(-1).abs(), descending=True, maintain_order=True)
