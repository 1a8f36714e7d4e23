"""A trace's times, turned from decimal microseconds into exact integer nanoseconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, cast

import msgspec
import polars as pl

from tracekit import capture as c
from tracekit.parsers.trace_stream import Batch

# A base, a time and a duration must add up within 64 bits. Epoch nanoseconds pass this in the year 2064.
MAX_NS = 3 * 10**18
_ROWS_AT_ONCE = 50_000


def nanoseconds(numbers: Iterable[msgspec.Raw]) -> pl.Series:
    """Null where one is no number, or absurd."""
    return _converted([b"\0".join(numbers)])


def _converted(batches: list[bytes]) -> pl.Series:
    if not any(batches):
        return pl.Series(dtype=pl.Int64)
    joined = b"\0".join(batches).decode("ascii", "replace").replace('"', "")
    exact = pl.col("text").cast(pl.Decimal(38, 3), strict=False).to_physical().cast(pl.Int64, strict=False)
    # Older releases of polars read no exponent into a decimal.
    exact = exact.fill_null((pl.col("text").cast(pl.Float64, strict=False) * 1000).round().cast(pl.Int64, strict=False))
    texts = pl.Series([joined]).str.split("\0")[0].to_frame("text")
    converted: pl.Series = texts.select(pl.when(exact.is_between(-MAX_NS, MAX_NS)).then(exact)).to_series()
    return converted


def _from_floats(microseconds: list[float]) -> pl.Series:
    numbers = pl.Series(microseconds, dtype=pl.Float64)
    whole = numbers.floor()  # apart from the fraction, since their product with 1000 would be rounded
    return whole.cast(pl.Int64) * 1000 + ((numbers - whole) * 1000).round().cast(pl.Int64)


class TimedRows:
    """A table that grows batch by batch. Rows wait in lists, since a frame for each batch would cost more."""

    def __init__(self, schema: pl.Schema) -> None:
        self.untimed = 0
        self._schema = schema
        self._frames: list[pl.DataFrame] = []
        self._as_text = True
        self._begin()

    def _begin(self) -> None:
        self._starts: list[Any] = []
        self._lengths: list[Any] = []
        self._columns: defaultdict[str, list[object]] = defaultdict(list)

    def add(self, events: Batch, **columns: Iterable[object]) -> None:
        """A column that is left out is null."""
        if not events:
            return
        as_text = isinstance(events[0].ts, msgspec.Raw)
        if as_text != self._as_text or len(self._columns["name"]) >= _ROWS_AT_ONCE:
            self._close_frame()
        self._as_text = as_text
        for times, values in ((self._starts, [e.ts for e in events]), (self._lengths, [e.dur for e in events])):
            # Text is copied, because a Raw keeps its whole chunk alive.
            times += [b"\0".join(cast("list[bytes]", values))] if as_text else values
        for name, column in columns.items():
            self._columns[name] += column

    def _close_frame(self) -> None:
        convert = _converted if self._as_text else _from_floats
        start, length = convert(self._starts), convert(self._lengths)
        frame = c.table(self._schema, len(start), **self._columns)
        self._frames.append(frame.with_columns(start_ns=start, end_ns=start + length.clip(0)))
        self._begin()

    def table(self) -> pl.DataFrame:
        """With `start_ns` and `end_ns`, and without the rows that have none."""
        self._close_frame()
        table = pl.concat(self._frames, rechunk=False)
        self._frames.clear()
        self.untimed = table["end_ns"].null_count()
        return table.drop_nulls("end_ns") if self.untimed else table
