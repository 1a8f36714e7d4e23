"""A trace for Perfetto: the user's own, byte for byte, with a counter for each category and the critical path added."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import polars as pl
from xopen import xopen

from tracekit.attribution.timed_tables import TimedTables
from tracekit.errors import TracekitError
from tracekit.memory.device_tables import DeviceTables
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.source import open_source
from tracekit.parsers.trace.stream import CHUNK_BYTES, EventStream, find_events
from tracekit.report.files import writing
from tracekit.runs.timeline import MemoryTimeline

_FIRST_PID = 1 << 30  # This is above the id of any process or GPU.
# These two are chosen: the text of one batch of counters takes a few megabytes, and a usual trace's metadata one read.
_ROWS_AT_ONCE = 50_000
_FIRST_READ_BYTES = 1 << 16
# This is the highest level at which xopen still uses ISA-L, its fastest compressor.
_GZIP_LEVEL = 2
_EVENT_END = re.compile(rb'\}(?=\s*,\s*\{\s*"(?:ph|name|cat|args|ts|pid)")')


class _TraceFraming(NamedTuple):
    """Where a trace's events begin, what their times count from, and whether they are cut short."""

    events_at: int
    base_ns: int  # The trace's own times count from this.
    truncated: bool


def write(histories: Sequence[MemoryTimeline], path: Path, time_only: Sequence[DeviceTables]) -> None:
    """Writes the counters of one rank's devices, inside its trace if it has one. A `.gz` file is compressed.

    `time_only` are the rank's devices that have a step time and no history, and so get only their critical path.
    """
    all_tables = [*(history.tables for history in histories), *time_only]
    trace = all_tables[0].trace
    pieces = _with_trace(histories, all_tables, trace.path) if trace else _counters_alone(histories)
    with writing(path) as file:
        zipped = path.suffix.lower() == ".gz"
        with xopen(file, "wb", _GZIP_LEVEL, threads=0, format="gz") if zipped else nullcontext(file) as output:
            output.writelines(pieces)


def _counters_alone(histories: Sequence[MemoryTimeline]) -> Iterator[bytes]:
    """Yields a trace of nothing but counters. Old snapshots have no times, and get a microsecond for each event."""
    clocks = [history.levels["time_ns"] for history in histories]
    if any(clock.has_nulls() for clock in clocks):
        clocks = [history.levels["event"] * 1000 for history in histories]
    start = min(clock[0] for clock in clocks)
    yield b'{"traceEvents":['
    for index, (history, clock) in enumerate(zip(histories, clocks, strict=True)):
        if index:
            yield b","
        yield from _counters(history, history.levels.with_columns(time_ns=clock - start), _FIRST_PID + index)
    yield b"]}\n"


def _with_trace(histories: Sequence[MemoryTimeline], all_tables: Sequence[DeviceTables], path: Path) -> Iterator[bytes]:
    """Yields the trace at `path`, with the counters and the critical paths put before its first event."""
    bounds = Bounds.from_environment()
    framing = _framing(path, bounds)
    with open_source(path, bounds) as file:
        opening = file.read(framing.events_at)
        yield opening
        for index, history in enumerate(histories):
            rows = _during_trace(history).with_columns(pl.col("time_ns") - framing.base_ns)
            yield from _counters(history, rows, _FIRST_PID + index)
            yield b",\n"
        for index, tables in enumerate(all_tables, len(histories)):
            yield from _critical_path(tables, framing.base_ns, _FIRST_PID + index)
        pending = b""  # The end of a truncated trace is cut back to a whole event, and closed.
        while chunk := file.read(CHUNK_BYTES):
            pending += chunk
            ends = [match.end() for match in _EVENT_END.finditer(pending)] if framing.truncated else [len(pending)]
            if ends:
                yield pending[: ends[-1]]
                pending = pending[ends[-1] :]
        if framing.truncated:
            yield b"]}" if b"{" in opening else b"]"


def _framing(path: Path, bounds: Bounds) -> _TraceFraming:
    """Reads a trace to its end, because `baseTimeNanoseconds` may come after the events."""
    with open_source(path, bounds) as file:
        head = b""
        while (start := find_events(head)) is None:
            if not (more := file.read(max(len(head), _FIRST_READ_BYTES))):
                raise TracekitError(path, "the file changed while it was read", "Export it again")
            head += more
        stream = EventStream(path, file, head, start, bounds)
        for _ in stream:
            pass
        base = str(stream.metadata("baseTimeNanoseconds"))
        return _TraceFraming(start, int(base) if re.fullmatch("[0-9]{1,19}", base) else 0, stream.truncated)


def _during_trace(history: MemoryTimeline) -> pl.DataFrame:
    """Returns the levels on the trace's clock. A snapshot has a clock of its own, and usually begins much earlier."""
    trace, places, rows = history.tables.trace, history.tables.places, history.levels
    assert trace
    if history.memory.capture.contents.operator_clock:
        return rows
    time, traced = pl.col("time_ns"), pl.col("traced")
    if places.height:
        rows = rows.join(places.select(event="born", traced="time_ns"), on="event", how="left", maintain_order="left")
        moved = time + (traced - time).forward_fill().backward_fill()
        rows = rows.with_columns(time_ns=pl.coalesce(moved, traced.forward_fill())).drop("traced")
    edges = pl.concat([trace.spans["start_ns"], trace.spans["end_ns"], trace.events["time_ns"]]).sort()
    inside = rows.filter(time.is_between(edges[0], edges[-1])) if len(edges) else rows.clear()
    if inside.is_empty() or history.tables.unjoined:
        raise TracekitError(trace.path, "it shares no stretch of time with the snapshot", "Export one of the two alone")
    opening = rows.filter(event=inside["event"][0] - 1).with_columns(time_ns=pl.lit(edges[0], pl.Int64))
    return pl.concat([opening, inside])


def _critical_path(tables: DeviceTables, base_ns: int, pid: int) -> Iterator[bytes]:
    """Yields a track with a slice for each piece of the path. Each event has a comma after it."""
    timed = TimedTables.of(tables)
    if not timed or timed.path is None:
        return
    yield _process_name(pid, f"Critical path of {tables.name}") + b",\n"
    track = f'"ph":"X","cat":"critical_path","pid":{pid},"tid":0'
    for part in timed.path.iter_slices(_ROWS_AT_ONCE):
        # The times are written as text, since a float would lose their nanoseconds.
        fields = pl.struct(name="operator", args=pl.struct("part", "runs_on", "line")).struct.json_encode()
        times = _microseconds(pl.col("start_ns") - base_ns), _microseconds(pl.col("end_ns") - pl.col("start_ns"))
        opening = pl.concat_str(pl.lit(f'{{{track},"ts":'), times[0], pl.lit(',"dur":'), times[1], pl.lit(","))
        yield part.select(pl.concat_str(opening, fields.str.slice(1), pl.lit(",\n")).str.join("")).item().encode()


def _process_name(pid: int, name: str) -> bytes:
    """Returns the event that gives a group of tracks its heading in Perfetto."""
    return json.dumps({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}).encode()


def _microseconds(nanoseconds: pl.Expr) -> pl.Expr:
    """Formats nanoseconds as microseconds with three decimals, which is the unit of a trace's times."""
    nanoseconds = nanoseconds.clip(0)
    return pl.format("{}.{}", nanoseconds // 1000, (nanoseconds % 1000).cast(pl.String).str.zfill(3))


def _counters(history: MemoryTimeline, rows: pl.DataFrame, pid: int) -> Iterator[bytes]:
    """Yields events with commas between them. A counter is written only where it changes, and at both ends."""
    kind = "Simulated memory" if history.device.facts.simulation else "Memory"
    yield _process_name(pid, f"{kind} on {history.device.label()}")
    rows = rows.with_columns(pl.col("time_ns").cum_max().clip(0))
    time, size = pl.col("time_ns"), pl.col("size")
    microseconds = _microseconds(time)
    for column in ("allocated_bytes", "reserved_bytes", *history.categories):
        track = column.removesuffix("_bytes") if column not in history.categories else column
        # polars writes the text of the counters, because a long history has millions of them.
        start = f',\n{{"ph":"C","name":{json.dumps(track)},"pid":{pid},"tid":0,"ts":'
        changes = rows.select(time, size=column).drop_nulls()
        changes = changes.filter(size.ne_missing(size.shift()) | size.shift(-1).is_null())
        for part in changes.iter_slices(_ROWS_AT_ONCE):
            lines = pl.concat_str(pl.lit(start), microseconds, pl.lit(',"args":{"bytes":'), size, pl.lit("}}"))
            yield part.select(lines.str.join("")).item().encode()
