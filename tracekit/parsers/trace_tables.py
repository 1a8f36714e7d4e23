"""A trace's events folded into columns as they arrive, with names and threads kept as numbers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Annotated, Any

import msgspec
import polars as pl

from tracekit import capture as c
from tracekit.parsers.trace_stacks import SpanKind
from tracekit.parsers.trace_stream import Event


def _cases(*categories: str) -> frozenset[str]:
    return frozenset(spelling for name in categories for spelling in (name, name.capitalize(), name.upper()))


def _spellings(kind: SpanKind, *categories: str) -> dict[str | None, int]:
    return dict.fromkeys(_cases(*categories), kind.value)


_SPAN_KINDS = {
    **_spellings(SpanKind.PYTHON, "python_function"),
    **_spellings(SpanKind.ANNOTATION, "user_annotation"),
    **_spellings(SpanKind.OPERATOR, "cpu_op", "operator"),
    **_spellings(SpanKind.RUNTIME, "runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver"),
    **_spellings(SpanKind.RUNTIME, "mtia_runtime", "privateuse1_runtime", "privateuse1_driver"),
}
_KERNELS = _cases("kernel", "mtia_ccp_events")
_ACTIVITIES = _KERNELS | _cases("gpu_memcpy", "memcpy", "gpu_memset", "memset")
_BACKENDS: dict[str | None, str] = {
    "xpu_runtime": "xpu",
    "xpu_driver": "xpu",
    "mtia_runtime": "mtia",
    "mtia_ccp_events": "mtia",
}
_MEMORY_EVENTS = frozenset({"[memory]", "[OutOfMemory]"})
# The profiler before Kineto wrote no categories, and gave its two kinds of span a process each.
_LEGACY_CATEGORIES: dict[object, str] = {"CPU functions": "cpu_op", "CUDA functions": "kernel"}
# c10::DeviceType. torch calls ROCm devices "cuda" too.
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu", 19: "mtia"}
_SEQUENCE = re.compile(rb'"Sequence number"\s*:\s*"?(\d{1,18})')
_CORRELATION = re.compile(rb'"correlation"\s*:\s*"?(\d{1,40})')
_SHAPES = re.compile(rb'"Input [Dd]ims"\s*:\s*(\[[\[\]\d,\s]{0,400}\])\s*(?:,\s*"|\})')
_COPIED = re.compile(rb'"bytes"\s*:\s*"?(\d{1,15})\b')
# A base, a time and a duration must add up within 64 bits. Epoch nanoseconds pass this in the year 2064.
MAX_NS = 3 * 10**18

_Bytes = Annotated[int, msgspec.Meta(gt=-(1 << 50), lt=1 << 50)]


class _MemoryArgs(msgspec.Struct, gc=False):
    size: int = msgspec.field(name="Bytes")
    device_type: int = msgspec.field(name="Device Type")
    device_id: int = msgspec.field(name="Device Id", default=0)
    address: int | None = msgspec.field(name="Addr", default=None)
    total_allocated: _Bytes | None = msgspec.field(name="Total Allocated", default=None)
    total_reserved: _Bytes | None = msgspec.field(name="Total Reserved", default=None)


_decode_memory_args = msgspec.json.Decoder(_MemoryArgs, strict=False).decode


class _ThreadNumbers(dict[object, int]):
    """Old traces spell one thread both 123 and "123"."""

    def __missing__(self, thread: object) -> int:
        self[thread] = self.setdefault(str(thread), len(self))
        return self[thread]


class Tables:
    def __init__(self) -> None:
        self.event_count = 0
        self.dropped = 0
        self.legacy = False
        self.backend = "cuda"
        self.half_precision: bool | None = None
        self.names: defaultdict[str, int] = defaultdict(count().__next__)
        self.shapes: defaultdict[bytes, int] = defaultdict(count().__next__)
        self._threads: dict[object, int] = _ThreadNumbers()
        self.spans: list[pl.DataFrame] = []
        self.activities: list[pl.DataFrame] = []
        self.memory = [c.table(c.EVENTS)]
        self._add_spans([])
        self._add_activities([])

    def add(self, events: list[Event]) -> None:
        self.event_count += len(events)
        spans = [e for e in events if e.cat in _SPAN_KINDS and e.ph == "X" and e.name not in _MEMORY_EVENTS]
        if len(spans) < len(events):
            self._add_memory([event for event in events if event.name in _MEMORY_EVENTS])
            if legacy := [event for event in events if not event.cat and event.pid in _LEGACY_CATEGORIES]:
                self.legacy = True
                for event in legacy:
                    event.cat = _LEGACY_CATEGORIES[event.pid]
                    event.pid = event.tid
                spans += [event for event in legacy if event.cat in _SPAN_KINDS and event.ph == "X"]
            if activities := [event for event in events if event.cat in _ACTIVITIES and event.ph == "X"]:
                self._add_activities(activities)
        self._add_spans(spans)

    def _add_spans(self, events: list[Event]) -> None:
        python, operator, runtime = SpanKind.PYTHON.value, SpanKind.OPERATOR.value, SpanKind.RUNTIME.value
        threads = self._threads
        kinds = [_SPAN_KINDS[event.cat] for event in events]
        links: list[int | None] = [None] * len(events)  # an operator's sequence number, or a call's correlation
        shapes = links.copy()
        for index in [index for index, kind in enumerate(kinds) if kind != python]:
            event = events[index]
            args = bytes(event.args)
            if kinds[index] == runtime:
                links[index] = _correlation(args)
                if event.cat in _BACKENDS:
                    self.backend = _BACKENDS[event.cat]
            elif kinds[index] == operator:
                if found := _SHAPES.search(args):
                    shapes[index] = self.shapes[found[1]]
                if found := _SEQUENCE.search(args):
                    kinds[index], links[index] = SpanKind.TRACKED_OPERATOR.value, int(found[1])
                    if not self.half_precision and b'"Input type"' in args:
                        self.half_precision = b"c10::BFloat16" in args or b"c10::Half" in args
        self.spans.append(
            self._timed(
                events,
                kind=pl.Series(kinds, dtype=pl.UInt8),
                thread=pl.Series([threads[event.tid] for event in events], dtype=pl.UInt32),
                link=pl.Series(links, dtype=pl.Int64),
                shapes=pl.Series(shapes, dtype=pl.UInt32),
            )
        )

    def _add_activities(self, events: list[Event]) -> None:
        if events:
            self.backend = _BACKENDS.get(events[0].cat, self.backend)
        arguments = [bytes(event.args) for event in events]
        copied = [
            None if e.cat in _KERNELS else _COPIED.search(args) for e, args in zip(events, arguments, strict=True)
        ]
        self.activities.append(
            self._timed(
                events,
                gpu=pl.Series([_gpu_index(event.pid) for event in events], dtype=pl.UInt32),
                is_kernel=pl.Series([event.cat in _KERNELS for event in events], dtype=pl.Boolean),
                link=pl.Series([_correlation(args) for args in arguments], dtype=pl.Int64),
                size=pl.Series([match and int(match[1]) for match in copied], dtype=pl.Int64),
            )
        )

    def _timed(self, events: list[Event], **columns: Any) -> pl.DataFrame:
        names = self.names
        start = _nanoseconds([event.ts for event in events])
        table = pl.DataFrame(
            {
                "name": pl.Series([names[event.name] for event in events], dtype=pl.UInt32),
                "start_ns": start,
                "end_ns": start + _nanoseconds([event.dur for event in events]).clip(0),
                **columns,
            }
        )
        untimed = table["end_ns"].null_count()
        self.dropped += untimed
        return table.drop_nulls("end_ns") if untimed else table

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
        if rows:
            self.backend = _DEVICE_TYPES.get(rows[0][1].device_type, self.backend)
        self.dropped += len(events) - memory.height
        self.memory.append(memory.filter(pl.col("size") > 0))


def _correlation(args: bytes) -> int | None:
    match = _CORRELATION.search(args)
    return int(match[1]) % (1 << 63) if match else None


def _gpu_index(process: object) -> int:
    digits = re.search(r"\d{1,4}$", str(process).removesuffix(".0"))
    return int(digits[0]) if digits else 0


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
    """Decimal text to integers without passing through a float. Null where it is no number, or absurd."""
    joined = b"\0".join(microseconds).decode("ascii", "replace").replace('"', "")
    texts = pl.Series([joined]).str.split("\0")[0] if microseconds else pl.Series(dtype=pl.String)
    exact: pl.Series = texts.cast(pl.Decimal(38, 3), strict=False).to_physical().cast(pl.Int64, strict=False)
    absurd = ~exact.is_between(-MAX_NS, MAX_NS)
    return exact.set(absurd.fill_null(False), None) if absurd.any() else exact
