"""Chrome traces: the JSON of torch.profiler's export_chrome_trace()."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import msgspec
import polars as pl

from tracekit import capture as c
from tracekit.errors import TracekitError
from tracekit.parsers.source import Source
from tracekit.parsers.trace_stacks import SpanKind, attach_stacks
from tracekit.parsers.trace_stream import Event, EventStream
from tracekit.units import plural

_SPAN_KINDS = {
    "python_function": SpanKind.PYTHON.value,
    "user_annotation": SpanKind.ANNOTATION.value,
    "cpu_op": SpanKind.OPERATOR.value,
    "operator": SpanKind.OPERATOR.value,
    "Operator": SpanKind.OPERATOR.value,
}
_MEMORY_EVENTS = frozenset({"[memory]", "[OutOfMemory]"})
# c10::DeviceType. torch calls ROCm devices "cuda" too.
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu", 19: "mtia"}
_RECORD_MEMORY = "add profile_memory=True to the profiler: torch.profiler.profile(..., profile_memory=True)"

_Bytes = Annotated[int, msgspec.Meta(gt=-(1 << 50), lt=1 << 50)]


class _MemoryArgs(msgspec.Struct, gc=False):
    size: int = msgspec.field(name="Bytes")
    device_type: int = msgspec.field(name="Device Type")
    device_id: int = msgspec.field(name="Device Id", default=0)
    address: int | None = msgspec.field(name="Addr", default=None)
    total_allocated: _Bytes | None = msgspec.field(name="Total Allocated", default=None)
    total_reserved: _Bytes | None = msgspec.field(name="Total Reserved", default=None)


_decode_memory_args = msgspec.json.Decoder(_MemoryArgs, strict=False).decode


def read_trace(path: Path, file: io.BufferedReader[Source], head: bytes, start: int) -> c.Capture:
    stream, tables = EventStream(path, file, head, start), _Tables()
    for batch in stream:
        tables.add(batch)
    if not tables.event_count:
        raise TracekitError(
            path,
            "the trace is truncated before its first event" if stream.truncated else "the trace holds no events",
            "Check that the profiler's schedule reached an active step, and export the trace again",
        )
    base = pl.lit(_integer(stream.metadata("baseTimeNanoseconds")) or 0, dtype=pl.Int64)
    names = list(tables.names)
    spans = pl.concat(tables.spans, rechunk=False)
    events = pl.concat(tables.memory).sort("time_ns", maintain_order=True)
    event_stacks, stacks = attach_stacks(events, spans, names)
    spans = spans.filter(pl.col("kind") != SpanKind.PYTHON.value)
    distributed = stream.metadata("distributedInfo")
    distributed = distributed if isinstance(distributed, dict) else {}
    return c.Capture(
        path=path,
        events=events.with_columns(pl.col("time_ns") + base, stack=event_stacks),
        stacks=stacks,
        spans=spans.select(
            pl.lit(pl.Series("name", names, dtype=pl.Categorical)).gather(pl.col("name")),
            "thread",
            pl.col("start_ns", "end_ns") + base,
        ),
        rank=_integer(distributed.get("rank")),
        world_size=_integer(distributed.get("world_size")),
        main_device="cpu" if tables.gpu is None else f"cuda:{tables.gpu}",
        capacities=_capacities(stream.metadata("deviceProperties")),
        rounded_sizes=True,
        half_precision=tables.half_precision,
        missing_history=_RECORD_MEMORY if events.is_empty() else None,
        notes=_notes(stream, tables.dropped),
    )


class _ThreadNumbers(dict[object, int]):
    """Old traces spell one thread both 123 and "123"."""

    def __missing__(self, thread: object) -> int:
        self[thread] = self.setdefault(str(thread), len(self))
        return self[thread]


class _Tables:
    """Events folded into columns as they arrive, with names and threads kept as numbers."""

    def __init__(self) -> None:
        self.event_count = 0
        self.dropped = 0
        self.gpu: int | None = None
        self.half_precision: bool | None = None
        self.names: defaultdict[str, int] = defaultdict(count().__next__)
        self._threads: dict[object, int] = _ThreadNumbers()
        self.spans: list[pl.DataFrame] = []
        self.memory = [c.table(c.EVENTS)]

    def add(self, events: list[Event]) -> None:
        self.event_count += len(events)
        spans = [event for event in events if event.cat in _SPAN_KINDS and event.ph == "X"]
        if len(spans) < len(events):
            self._add_memory([event for event in events if event.name in _MEMORY_EVENTS])
            if self.gpu is None:
                kernels = (event.pid for event in events if event.cat in ("kernel", "Kernel"))
                self.gpu = next((pid if isinstance(pid, int) else 0 for pid in kernels), None)
        self._add_spans(spans)

    def _add_spans(self, events: list[Event]) -> None:
        names, threads, operator = self.names, self._threads, SpanKind.OPERATOR.value
        kinds = [_SPAN_KINDS[event.cat] for event in events]
        if operator in kinds:
            for index, event in enumerate(events):
                if kinds[index] == operator and b'"Sequence number"' in (args := bytes(event.args)):
                    kinds[index] = SpanKind.TRACKED_OPERATOR.value
                    if not self.half_precision and b'"Input type"' in args:
                        self.half_precision = b"c10::BFloat16" in args or b"c10::Half" in args
        start = _nanoseconds([event.ts for event in events])
        spans = pl.DataFrame(
            {
                "name": pl.Series([names[event.name] for event in events], dtype=pl.UInt32),
                "kind": pl.Series(kinds, dtype=pl.UInt8),
                "thread": pl.Series([threads[event.tid] for event in events], dtype=pl.UInt32),
                "start_ns": start,
                "end_ns": start + _nanoseconds([event.dur for event in events]),
            }
        )
        if untimed := spans["end_ns"].null_count():
            self.dropped += untimed
            spans = spans.drop_nulls()
        self.spans.append(spans)

    def _add_memory(self, events: list[Event]) -> None:
        if not events:
            return
        rows = [(event, args) for event in events if (args := _memory_args(event))]
        memory = c.table(
            c.EVENTS,
            len(rows),
            device=[_device(args) for _, args in rows],
            action=[_action(event, args) for event, args in rows],
            address=[None if args.address is None else args.address % (1 << 64) for _, args in rows],
            size=[abs(args.size) for _, args in rows],
            time_ns=_nanoseconds([event.ts for event, _ in rows]),
            thread=[self._threads[event.tid] for event, _ in rows],
            total_allocated=[args.total_allocated for _, args in rows],
            total_reserved=[args.total_reserved for _, args in rows],
        ).drop_nulls("time_ns")
        self.dropped += len(events) - memory.height
        self.memory.append(memory.filter(pl.col("size") > 0))


def _memory_args(event: Event) -> _MemoryArgs | None:
    try:
        args = _decode_memory_args(event.args)
    except ValueError:
        return None
    # A request that failed may be absurd; one that succeeded may not.
    return args if abs(args.size) < 1 << (50 if event.name == "[memory]" else 62) else None


def _action(event: Event, args: _MemoryArgs) -> str:
    if event.name == "[OutOfMemory]":
        return c.OOM
    return c.ALLOC if args.size > 0 else c.FREE


def _device(args: _MemoryArgs) -> str:
    if args.device_type == 0:
        return "cpu"
    return f"{_DEVICE_TYPES.get(args.device_type, f'type{args.device_type}')}:{args.device_id}"


def _nanoseconds(microseconds: Sequence[msgspec.Raw]) -> pl.Series:
    """Decimal text to integers without passing through a float. Null where it is no number."""
    joined = b"\0".join(microseconds).decode("ascii", "replace").replace('"', "")
    texts = pl.Series([joined]).str.split("\0")[0] if microseconds else pl.Series(dtype=pl.String)
    nanoseconds: pl.Series = texts.cast(pl.Decimal(38, 3), strict=False).to_physical()
    return nanoseconds.cast(pl.Int64, strict=False)


def _integer(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 62 else None


def _capacities(properties: Any) -> dict[str, int]:
    devices = [device for device in properties if isinstance(device, dict)] if isinstance(properties, list) else []
    return {
        f"cuda:{device.get('id', index)}": size
        for index, device in enumerate(devices)
        if (size := _integer(device.get("totalGlobalMem")))
    }


def _notes(stream: EventStream, unusable: int) -> tuple[str, ...]:
    notes = []
    if stream.truncated:
        notes.append("The trace is truncated: it was read to its last whole event, and the true peak may be missing.")
    if stream.repaired:
        notes.append(f"Repaired {plural(stream.repaired, 'event')} with bytes that JSON does not allow.")
    if dropped := stream.dropped + unusable:
        notes.append(f"Left out {plural(dropped, 'event')} that could not be read.")
    return tuple(notes)
