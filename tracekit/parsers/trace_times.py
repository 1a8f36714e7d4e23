"""A trace's times, turned from decimal microseconds into integer nanoseconds without passing through a float."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future
from operator import attrgetter

import msgspec
import polars as pl

from tracekit.parsers.trace_stream import Batch

# A base, a time and a duration must add up within 64 bits. Epoch nanoseconds pass this in the year 2064.
MAX_NS = 3 * 10**18
_ROWS_AT_ONCE = 50_000
_START, _LENGTH = attrgetter("ts"), attrgetter("dur")


def nanoseconds(numbers: Iterable[msgspec.Raw]) -> pl.Series:
    """Null where one is no number, or absurd."""
    return _converted([b"\0".join(numbers)])


def _converted(batches: list[bytes]) -> pl.Series:
    if not any(batches):
        return pl.Series(dtype=pl.Int64)
    joined = b"\0".join(batches).decode("ascii", "replace").replace('"', "")
    exact = pl.col("text").cast(pl.Decimal(38, 3), strict=False).to_physical().cast(pl.Int64, strict=False)
    texts = pl.Series([joined]).str.split("\0")[0].to_frame("text")
    converted: pl.Series = texts.select(pl.when(exact.is_between(-MAX_NS, MAX_NS)).then(exact)).to_series()
    return converted


class TimedRows:
    """A table that grows batch by batch. Its times are converted on another core while the reading goes on."""

    def __init__(self, converter: Executor, schema: dict[str, pl.DataType]) -> None:
        self.untimed = 0
        self._converter = converter
        self._schema = schema
        self._parts: list[Future[pl.DataFrame]] = []
        self._begin()

    def _begin(self) -> None:
        self._count = 0
        self._starts: list[bytes] = []
        self._lengths: list[bytes] = []
        self._frames = [pl.DataFrame(schema=self._schema)]

    def add(self, events: Batch, **columns: pl.Series | Sequence[object]) -> None:
        if not events:
            return
        self._starts.append(b"\0".join(map(_START, events)))
        self._lengths.append(b"\0".join(map(_LENGTH, events)))
        self._frames.append(pl.DataFrame(columns, self._schema))
        self._count += len(events)
        if self._count >= _ROWS_AT_ONCE:
            self._hand_over()

    def _hand_over(self) -> None:
        self._parts.append(self._converter.submit(_with_times, self._frames, self._starts, self._lengths))
        self._begin()

    def table(self) -> pl.DataFrame:
        """With `start_ns` and `end_ns`, and without the rows that have none."""
        self._hand_over()
        table = pl.concat([part.result() for part in self._parts], rechunk=False)
        self._parts.clear()
        self.untimed = table["end_ns"].null_count()
        return table.drop_nulls("end_ns") if self.untimed else table


def _with_times(frames: list[pl.DataFrame], starts: list[bytes], lengths: list[bytes]) -> pl.DataFrame:
    start = _converted(starts)
    return pl.concat(frames, rechunk=True).with_columns(start_ns=start, end_ns=start + _converted(lengths).clip(0))
