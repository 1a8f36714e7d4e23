"""The tables of a diff. Every difference is B minus A, and the largest comes first."""

from __future__ import annotations

from typing import Any

import polars as pl

from tracekit.comparison import Comparison
from tracekit.timing.model import PARTS

_BYTES = dict.fromkeys(("before_bytes", "after_bytes", "delta_bytes"), pl.Int64)
_MS = dict.fromkeys(("before_ms", "after_ms", "delta_ms"), pl.Float64)


def categories(comparison: Comparison) -> pl.DataFrame:
    memory = comparison.change.memory
    before, after = (memory.before.by_category, memory.after.by_category) if memory else ({}, {})
    rows = [(name, before.get(name, 0), after.get(name, 0)) for name in sorted({*before, *after})]
    return _table(rows, ["category"], _BYTES)


def sites(comparison: Comparison) -> pl.DataFrame:
    memory = comparison.change.memory
    rows = [(one.site or None, one.category, one.before, one.after) for one in (memory.sites if memory else ())]
    return _table(rows, ["site", "category"], _BYTES)


def parts(comparison: Comparison) -> pl.DataFrame:
    time = comparison.change.time
    return _table([(part, time.before.of(part), time.after.of(part)) for part in PARTS] if time else [], ["part"], _MS)


def operators(comparison: Comparison) -> pl.DataFrame:
    time = comparison.change.time
    before, after = (time.before.by_operator, time.after.by_operator) if time else ({}, {})
    rows = [(key[1], key[0], before.get(key, 0), after.get(key, 0)) for key in sorted({*before, *after})]
    return _table(rows, ["operator", "part"], _MS)


def _table(rows: list[Any], keys: list[str], figures: dict[str, Any]) -> pl.DataFrame:
    schema = dict.fromkeys(keys, pl.String) | figures
    table = pl.DataFrame([(*row, row[-1] - row[-2]) for row in rows], schema, orient="row")
    return table.sort(pl.nth(-1).abs(), descending=True, maintain_order=True)
