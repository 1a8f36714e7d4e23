"""A trace for Perfetto: the user's own, byte for byte, with a counter track for each category added."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import polars as pl
from isal import igzip

from tracekit.errors import TracekitError
from tracekit.history import History
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.source import open_source
from tracekit.parsers.trace_stream import CHUNK_BYTES, EventStream, find_events
from tracekit.report.files import writing

_FIRST_PID = 1 << 30  # above those of any process or GPU
_ROWS_AT_ONCE = 50_000
_EVENT_END = re.compile(rb'\}(?=\s*,\s*\{\s*"(?:ph|name|cat|args|ts|pid)")')


class _Layout(NamedTuple):
    events_at: int
    base_ns: int  # what the trace's own times count from
    truncated: bool


def write(histories: Sequence[History], path: Path) -> None:
    """`histories` are the devices of one rank."""
    trace = histories[0].detail.trace
    pieces = _with_trace(histories, trace.path) if trace else _alone(histories)
    zipped = path.suffix.lower() == ".gz"
    with writing(path) as file, igzip.IGzipFile("", "wb", fileobj=file) if zipped else nullcontext(file) as output:  # type: ignore[no-untyped-call]
        for piece in pieces:
            output.write(piece)


def _alone(histories: Sequence[History]) -> Iterator[bytes]:
    """Old snapshots have no times, and get a microsecond for each event."""
    clocks = [history.levels["time_ns"] for history in histories]
    if any(clock.has_nulls() for clock in clocks):
        clocks = [history.levels["event"] * 1000 for history in histories]
    start = min(clock[0] for clock in clocks)
    yield b'{"traceEvents":['
    for index, (history, clock) in enumerate(zip(histories, clocks, strict=True)):
        yield b"," * bool(index)
        yield from _counters(history, history.levels.with_columns(time_ns=clock - start), _FIRST_PID + index)
    yield b"]}\n"


def _with_trace(histories: Sequence[History], path: Path) -> Iterator[bytes]:
    bounds = Bounds.from_environment()
    layout = _layout(path, bounds)
    with open_source(path, bounds) as file:
        opening = file.read(layout.events_at)
        yield opening
        for index, history in enumerate(histories):
            rows = _during_trace(history).with_columns(pl.col("time_ns") - layout.base_ns)
            yield from _counters(history, rows, _FIRST_PID + index)
            yield b",\n"
        held = b""  # the end of a truncated trace is cut back to a whole event, and closed
        while chunk := file.read(CHUNK_BYTES):
            held += chunk
            ends = [match.end() for match in _EVENT_END.finditer(held)] if layout.truncated else [len(held)]
            if ends:
                yield held[: ends[-1]]
                held = held[ends[-1] :]
        if layout.truncated:
            yield b"]}" if b"{" in opening else b"]"


def _layout(path: Path, bounds: Bounds) -> _Layout:
    """The base may come after the events, so this reads to the end."""
    with open_source(path, bounds) as file:
        head = b""
        while (start := find_events(head)) is None:
            if not (more := file.read(max(len(head), 1 << 16))):
                raise TracekitError(path, "the file changed while it was read", "Export it again")
            head += more
        stream = EventStream(path, file, head, start, bounds)
        for _ in stream:
            pass
        base = str(stream.metadata("baseTimeNanoseconds"))
        return _Layout(start, int(base) if re.fullmatch("[0-9]{1,19}", base) else 0, stream.truncated)


def _during_trace(history: History) -> pl.DataFrame:
    """The levels on the trace's clock. A snapshot has a clock of its own, and usually begins much earlier."""
    trace, places, rows = history.detail.trace, history.detail.places, history.levels
    assert trace
    if history.memory.capture.rounded_sizes:
        return rows
    time, traced = pl.col("time_ns"), pl.col("traced")
    if places.height:
        rows = rows.join(places.select(event="born", traced="time_ns"), on="event", how="left", maintain_order="left")
        moved = time + (traced - time).forward_fill().backward_fill()
        rows = rows.with_columns(time_ns=pl.coalesce(moved, traced.forward_fill())).drop("traced")
    edges = pl.concat([trace.spans["start_ns"], trace.spans["end_ns"], trace.events["time_ns"]]).sort()
    inside = rows.filter(time.is_between(edges[0], edges[-1])) if len(edges) else rows.clear()
    if inside.is_empty() or history.detail.unjoined:
        raise TracekitError(trace.path, "it shares no stretch of time with the snapshot", "Export one of the two alone")
    opening = rows.filter(event=inside["event"][0] - 1).with_columns(time_ns=pl.lit(edges[0], pl.Int64))
    return pl.concat([opening, inside])


def _counters(history: History, rows: pl.DataFrame, pid: int) -> Iterator[bytes]:
    """Events with commas between them. A counter is written only where it changes, and at both ends."""
    name = {"name": f"Memory on {history.device.label()}"}
    yield json.dumps({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": name}).encode()
    rows = rows.with_columns(pl.col("time_ns").cum_max().clip(0))
    time, size = pl.col("time_ns"), pl.col("size")
    microseconds = pl.format("{}.{}", time // 1000, (time % 1000).cast(pl.String).str.zfill(3))
    for column in ("allocated_bytes", "reserved_bytes", *history.categories):
        track = column.removesuffix("_bytes") if column not in history.categories else column
        start = f',\n{{"ph":"C","name":{json.dumps(track)},"pid":{pid},"tid":0,"ts":'
        changes = rows.select(time, size=column).drop_nulls()
        changes = changes.filter(size.ne_missing(size.shift()) | size.shift(-1).is_null())
        for part in changes.iter_slices(_ROWS_AT_ONCE):
            lines = pl.concat_str(pl.lit(start), microseconds, pl.lit(',"args":{"bytes":'), size, pl.lit("}}"))
            yield part.select(lines.str.join("")).item().encode()
