"""The library's view of two runs."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import polars as pl

from tracekit.analysis import Analysis, PathLike, Rules, analyze
from tracekit.comparison import Comparison, compare
from tracekit.report import document, of_diff, terminal
from tracekit.timing.model import PARTS

_BYTES = dict.fromkeys(("before_bytes", "after_bytes", "delta_bytes"), pl.Int64)
_MS = dict.fromkeys(("before_ms", "after_ms", "delta_ms"), pl.Float64)


class Diff:
    """What `diff` found. Every difference is B minus A, and tables list the largest first."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    @property
    def regression(self) -> bool:
        """Whether step time or peak memory is worse by more than noise, or only B runs out of memory."""
        return self._comparison.regression

    @cached_property
    def categories(self) -> pl.DataFrame:
        """Each run's peak by category."""
        memory = self._comparison.change.memory
        before, after = (memory.before.by_category, memory.after.by_category) if memory else ({}, {})
        rows = [(name, before.get(name, 0), after.get(name, 0)) for name in sorted({*before, *after})]
        return _table(rows, ["category"], _BYTES)

    @cached_property
    def sites(self) -> pl.DataFrame:
        """The allocation sites whose share of the peak changed."""
        memory = self._comparison.change.memory
        rows = [(one.site or None, one.category, one.before, one.after) for one in (memory.sites if memory else ())]
        return _table(rows, ["site", "category"], _BYTES)

    @cached_property
    def parts(self) -> pl.DataFrame:
        """Each run's step time by part."""
        time = self._comparison.change.time
        return _table(
            [(part, time.before.of(part), time.after.of(part)) for part in PARTS] if time else [], ["part"], _MS
        )

    @cached_property
    def operators(self) -> pl.DataFrame:
        """Each run's step time by the operator that the GPU ran or waited for."""
        time = self._comparison.change.time
        before, after = (time.before.by_operator, time.after.by_operator) if time else ({}, {})
        rows = [(key[1], key[0], before.get(key, 0), after.get(key, 0)) for key in sorted({*before, *after})]
        return _table(rows, ["operator", "part"], _MS)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit diff --json` prints."""
        return document.diff_document(self._comparison)

    def __str__(self) -> str:
        return terminal.render(of_diff.blocks(self._comparison))

    def __repr__(self) -> str:
        return f"<Diff {self._comparison.trade!r}>"


def _table(rows: list[Any], keys: list[str], figures: dict[str, Any]) -> pl.DataFrame:
    schema = dict.fromkeys(keys, pl.String) | figures
    table = pl.DataFrame([(*row, row[-1] - row[-2]) for row in rows], schema, orient="row")
    return table.sort(pl.nth(-1).abs(), descending=True, maintain_order=True)


def diff(a: PathLike | Analysis, b: PathLike | Analysis, *, rules: Rules = ()) -> Diff:
    """Explains what changed from run `a` to run `b`.

    Args:
        a: A file, a folder, or an analysis already made.
        b: Likewise.
        rules: As for `analyze`, for the sides that are paths.

    Raises:
        TracekitError: An input cannot be used, or the runs have no evidence in common.
    """
    rules = rules if isinstance(rules, str) or not isinstance(rules, Iterable) else list(rules)
    before, after = (side if isinstance(side, Analysis) else analyze(side, rules=rules) for side in (a, b))
    return Diff(compare(before._run, after._run, "B" if isinstance(b, Analysis) else str(b)))
