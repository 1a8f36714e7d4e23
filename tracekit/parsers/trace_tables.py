"""A trace's events folded into columns as they arrive, with names and threads kept as numbers."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import count
from typing import Annotated, cast

import msgspec
import polars as pl

from tracekit import capture as c
from tracekit.parsers.trace_stacks import BUILT_IN, SpanKind
from tracekit.parsers.trace_stream import Batch, Event, PythonCall
from tracekit.parsers.trace_times import TimedRows, nanoseconds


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
_SPANS = pl.Schema(
    {"name": pl.UInt32(), "kind": pl.UInt8(), "thread": pl.UInt32(), "link": pl.Int64(), "shapes": pl.UInt32()}
)
_ACTIVITY_COLUMNS = pl.Schema(
    {"name": pl.UInt32(), "gpu": pl.UInt32(), "is_kernel": pl.Boolean(), "link": pl.Int64(), "size": pl.Int64()}
)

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
        self.built_in_calls = 0  # not kept, since no stack uses them
        self.legacy = False
        self.backend = "cuda"
        self.half_precision: bool | None = None
        self.names: defaultdict[str, int] = defaultdict(count().__next__)
        self.shapes: defaultdict[bytes, int] = defaultdict(count().__next__)
        self._threads: dict[object, int] = _ThreadNumbers()
        self.spans = TimedRows(_SPANS)
        self.activities = TimedRows(_ACTIVITY_COLUMNS)
        self.memory = [c.table(c.EVENTS)]

    def add(self, batch: Batch) -> None:
        self.event_count += len(batch)
        if batch and isinstance(batch[0], PythonCall):
            self._add_python_calls(batch)
        else:
            self._add_events(cast("list[Event]", batch))

    def _add_events(self, events: list[Event]) -> None:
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

    def _add_python_calls(self, calls: list[PythonCall]) -> None:
        events = [call for call in calls if not call.name.startswith(BUILT_IN)]
        self.built_in_calls += len(calls) - len(events)
        threads = self._threads
        kinds, thread = [SpanKind.PYTHON.value] * len(events), [threads[event.tid] for event in events]
        self.spans.add(events, name=self._numbered(events), kind=kinds, thread=thread)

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
        thread = [threads[event.tid] for event in events]
        self.spans.add(events, name=self._numbered(events), kind=kinds, thread=thread, link=links, shapes=shapes)

    def _add_activities(self, events: list[Event]) -> None:
        if events:
            self.backend = _BACKENDS.get(events[0].cat, self.backend)
        arguments = [bytes(event.args) for event in events]
        copied = [
            None if e.cat in _KERNELS else _COPIED.search(args) for e, args in zip(events, arguments, strict=True)
        ]
        self.activities.add(
            events,
            name=self._numbered(events),
            gpu=[_gpu_index(event.pid) for event in events],
            is_kernel=[event.cat in _KERNELS for event in events],
            link=[_correlation(args) for args in arguments],
            size=[match and int(match[1]) for match in copied],
        )

    def _numbered(self, events: Batch) -> list[int]:
        names = self.names
        return [names[event.name] for event in events]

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
            time_ns=nanoseconds(event.ts for event, _ in rows),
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
