"""Sorts a trace's events into the rows of four tables, as they arrive. Nothing here may import polars.

Rows wait in plain lists until there are enough for a data frame, since a frame for each chunk of the file would cost
more.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, cast

import msgspec

from tracekit.parsers.bounds import IMPOSSIBLE_BYTES, IMPOSSIBLE_REQUEST
from tracekit.parsers.trace.stream import Event, EventBatch, PythonCall
from tracekit.units import MIB
from tracekit.vocabulary.elements import ELEMENT_BYTES, ELEMENT_OF_SPELLING

# These are chosen: enough to spread the cost of a query, and little enough that what waits stays small.
_ROWS_AT_ONCE = 12_000
_TEXT_AT_ONCE = 4 * MIB

_MEMORY_EVENTS = frozenset({"[memory]", "[OutOfMemory]"})
# These categories show which accelerator the trace is of.
_BACKENDS: dict[str | None, str] = {
    "xpu_runtime": "xpu",
    "xpu_driver": "xpu",
    "mtia_runtime": "mtia",
    "mtia_ccp_events": "mtia",
}
# The profiler before Kineto wrote no categories, and gave its two kinds of span a process each.
_LEGACY_CATEGORIES: dict[object, str] = {"CPU functions": "cpu_op", "CUDA functions": "kernel"}
# The keys are the values of c10::DeviceType. torch calls ROCm devices "cuda" too.
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu", 19: "mtia"}
# No collective has this many elements, and no group this many ranks. It keeps products within 64 bits.
_IMPOSSIBLE_COUNT = 1 << 48
# A group's list of ranks is cut to this length, which is chosen to fit in a table's cell.
_GROUP_CHARACTERS = 80


class SpanKind(IntEnum):
    """What a span on the host stands for. A tracked operator is one that has a sequence number from autograd."""

    PYTHON = 0
    ANNOTATION = 1
    OPERATOR = 2
    TRACKED_OPERATOR = 3
    RUNTIME = 4


class Table(Enum):
    """The tables that a trace's events are sorted into."""

    CALLS = auto()  # spans from chunks that hold only Python calls
    SPANS = auto()
    GPU_WORK = auto()
    MEMORY = auto()


class RowBatch(NamedTuple):
    """Some rows of one table.

    `columns` has the decoded values. `texts` has those that are still JSON: each entry holds several rows, with zero
    bytes between them.
    """

    table: Table
    columns: dict[str, list[Any]]
    texts: dict[str, list[bytes]]


def _in_any_case(*categories: str) -> frozenset[str]:
    """Returns each category in the three cases that releases have written it in."""
    return frozenset(spelling for name in categories for spelling in (name, name.capitalize(), name.upper()))


def _spellings(kind: SpanKind, *categories: str) -> dict[str | None, int]:
    return dict.fromkeys(_in_any_case(*categories), kind.value)


_SPAN_KINDS = {
    **_spellings(SpanKind.PYTHON, "python_function"),
    **_spellings(SpanKind.ANNOTATION, "user_annotation"),
    **_spellings(SpanKind.OPERATOR, "cpu_op", "operator"),
    **_spellings(SpanKind.RUNTIME, "runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver"),
    **_spellings(SpanKind.RUNTIME, "mtia_runtime", "privateuse1_runtime", "privateuse1_driver"),
}
_COLLECTIVE_CATEGORIES = _in_any_case("collective_comm")
_KERNEL_CATEGORIES = _in_any_case("kernel", "mtia_ccp_events") | _COLLECTIVE_CATEGORIES
_GPU_CATEGORIES = _KERNEL_CATEGORIES | _in_any_case("gpu_memcpy", "memcpy", "gpu_memset", "memset")


class TableBuilder:
    """Takes in events, and hands out batches of spans, of the GPU's work and of memory events."""

    def __init__(self) -> None:
        self.event_count = 0
        self.python_call_count = 0
        self.dropped = 0
        self.legacy = False
        self.backend = "cuda"
        self._threads: dict[object, int] = _ThreadNumbers()
        self._full: list[RowBatch] = []
        self._calls, self._spans = _RowBuffer(Table.CALLS, self._full), _RowBuffer(Table.SPANS, self._full)
        self._gpu_work, self._memory = _RowBuffer(Table.GPU_WORK, self._full), _RowBuffer(Table.MEMORY, self._full)
        self._latest_spans = self._spans

    def add(self, batch: EventBatch) -> None:
        self.event_count += len(batch)
        if batch and isinstance(batch[0], PythonCall):
            self._add_python_calls(batch)
        else:
            self._add_events(cast("list[Event]", batch))

    def take_full(self) -> list[RowBatch]:
        """Returns the batches that have filled since the last call."""
        batches = self._full.copy()
        self._full.clear()
        return batches

    def take_all(self) -> list[RowBatch]:
        for rows in (self._latest_spans, self._gpu_work, self._memory):
            rows.flush()
        return self.take_full()

    def _switch_to(self, rows: _RowBuffer) -> _RowBuffer:
        """Flushes the other buffer of spans, so that spans stay in the file's order.

        Of two spans with the same times, that order says which encloses the other.
        """
        if rows is not self._latest_spans:
            self._latest_spans.flush()
            self._latest_spans = rows
        return rows

    def _add_events(self, events: list[Event]) -> None:
        """Sorts a mixed batch into spans, the GPU's work and memory events."""
        spans = [
            event
            for event in events
            if event.cat in _SPAN_KINDS and event.ph == "X" and event.name not in _MEMORY_EVENTS
        ]
        if len(spans) < len(events):
            self._add_memory([event for event in events if event.name in _MEMORY_EVENTS])
            if legacy := [event for event in events if not event.cat and event.pid in _LEGACY_CATEGORIES]:
                self.legacy = True
                for event in legacy:
                    event.cat = _LEGACY_CATEGORIES[event.pid]
                    event.pid = event.tid
                spans += [event for event in legacy if event.cat in _SPAN_KINDS and event.ph == "X"]
            if gpu_work := [event for event in events if event.cat in _GPU_CATEGORIES and event.ph == "X"]:
                self._add_gpu_work(gpu_work)
        if spans:
            self._add_spans(spans)

    def _add_python_calls(self, calls: list[PythonCall]) -> None:
        self.python_call_count += len(calls)
        threads = self._threads
        self._switch_to(self._calls).add(
            name=[call.name for call in calls],
            thread=[threads[call.tid] for call in calls],
            ts=[call.ts for call in calls],
            dur=[call.dur for call in calls],
        )

    def _add_spans(self, events: list[Event]) -> None:
        threads, categories = self._threads, [event.cat for event in events]
        kinds = [_SPAN_KINDS[category] for category in categories]
        self.python_call_count += kinds.count(SpanKind.PYTHON.value)
        if foreign := _BACKENDS.keys() & categories:
            self.backend = min(_BACKENDS[category] for category in foreign)
        self._switch_to(self._spans).add(
            **_common_columns(events), kind=kinds, thread=[threads[event.tid] for event in events]
        )

    def _add_gpu_work(self, events: list[Event]) -> None:
        """Adds kernels, copies and memsets."""
        self.backend = _BACKENDS.get(events[0].cat, self.backend)
        named, sizes, groups, group_sizes = zip(*[_collective_in(bytes(event.args)) for event in events], strict=True)
        self._gpu_work.add(
            **_common_columns(events),
            gpu=[_trailing_number(event.pid) for event in events],
            stream=[_trailing_number(event.tid) for event in events],
            is_kernel=[event.cat in _KERNEL_CATEGORIES for event in events],
            size=sizes,
            collective=[
                event.name if event.cat in _COLLECTIVE_CATEGORIES else name
                for event, name in zip(events, named, strict=True)
            ],
            group=groups,
            group_size=group_sizes,
        )

    def _add_memory(self, events: list[Event]) -> None:
        """Adds allocations, frees and failures, and counts those that cannot be read."""
        rows = [(event, args) for event in events if (args := _memory_args(event))]
        self.dropped += len(events) - len(rows)
        if not rows:
            return
        self.backend = _DEVICE_TYPES.get(rows[0][1].device_type, self.backend)
        threads = self._threads
        self._memory.add(
            device=[_device(args.device_type, args.device_id) for _, args in rows],
            failed=[event.name == "[OutOfMemory]" for event, _ in rows],
            address=[None if args.address is None else args.address % (1 << 64) for _, args in rows],
            size=[args.size for _, args in rows],
            ts=[event.ts for event, _ in rows],
            thread=[threads[event.tid] for event, _ in rows],
            total_allocated=[args.total_allocated for _, args in rows],
            total_reserved=[args.total_reserved for _, args in rows],
        )


class _ThreadNumbers(dict[object, int]):
    """Numbers threads as they are met. Old traces spell one thread both 123 and "123"."""

    def __missing__(self, thread: object) -> int:
        self[thread] = self.setdefault(str(thread), len(self))
        return self[thread]


class _RowBuffer:
    """Collects one table's rows, and appends them to `full` whenever they fill a batch."""

    def __init__(self, table: Table, full: list[RowBatch]) -> None:
        self._table, self._full = table, full
        self._begin()

    def _begin(self) -> None:
        self._batch = RowBatch(self._table, defaultdict(list), defaultdict(list))
        self._rows = self._text = 0

    def add(self, **columns: Sequence[Any]) -> None:
        """Adds the same number of rows, at least one, to every column."""
        for name, values in columns.items():
            if isinstance(values[0], msgspec.Raw):
                # JSON holds no zero byte. Joining also copies the values, which would keep their whole chunk alive.
                self._batch.texts[name].append(text := b"\0".join(values))
                self._text += len(text)
            else:
                self._batch.columns[name] += values
        self._rows += len(values)
        if self._rows >= _ROWS_AT_ONCE or self._text >= _TEXT_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            self._full.append(self._batch)
            self._begin()


def _common_columns(events: list[Event]) -> dict[str, list[Any]]:
    """Returns the columns that the host's spans and the GPU's work both have."""
    return {
        "name": [event.name for event in events],
        "ts": [event.ts for event in events],
        "dur": [event.dur for event in events],
        "args": [event.args for event in events],
    }


@lru_cache(maxsize=4096)
def _trailing_number(identity: object) -> int:
    """Returns the GPU that a process id names, or the stream that a thread id does: the number at its end."""
    digits = re.search(r"\d{1,4}$", str(identity).removesuffix(".0"))
    return int(digits[0]) if digits else 0


_Bytes = Annotated[int, msgspec.Meta(gt=-IMPOSSIBLE_BYTES, lt=IMPOSSIBLE_BYTES)]


class _MemoryArgs(msgspec.Struct, gc=False):
    size: int = msgspec.field(name="Bytes")
    device_type: int = msgspec.field(name="Device Type")
    device_id: int = msgspec.field(name="Device Id", default=0)
    address: int | None = msgspec.field(name="Addr", default=None)
    total_allocated: _Bytes | None = msgspec.field(name="Total Allocated", default=None)
    total_reserved: _Bytes | None = msgspec.field(name="Total Reserved", default=None)


_decode_memory_args = msgspec.json.Decoder(_MemoryArgs, strict=False).decode


def _memory_args(event: Event) -> _MemoryArgs | None:
    """Returns a memory event's args, or None if they are damaged or its size is impossible."""
    try:
        args = _decode_memory_args(event.args)
    except ValueError:
        return None
    # A request that failed may be absurd; one that succeeded may not.
    limit = IMPOSSIBLE_BYTES if event.name == "[memory]" else IMPOSSIBLE_REQUEST
    return args if abs(args.size) < limit else None


@lru_cache(maxsize=4096)
def _device(device_type: int, number: int) -> str:
    if device_type == 0:
        return "cpu"
    return f"{_DEVICE_TYPES.get(device_type, f'type{device_type}')}:{number}"


class _Collective(NamedTuple):
    """What torch 2.2 and later record on a collective's kernel."""

    collective: str | None = None
    size: int | None = None  # The larger of its input and its output, in bytes.
    group: str | None = None
    group_size: int | None = None


_NO_COLLECTIVE = _Collective()


class _CollectiveArgs(msgspec.Struct, gc=False):
    collective: str = msgspec.field(name="Collective name")
    received: int = msgspec.field(name="Out msg nelems", default=0)
    sent: int = msgspec.field(name="In msg nelems", default=0)
    dtype: str = ""
    group_size: int = msgspec.field(name="Group size", default=0)
    group: str | int = msgspec.field(name="Process Group Name", default="")
    ranks: str | list[int] = msgspec.field(name="Process Group Ranks", default="")


_decode_collective_args = msgspec.json.Decoder(_CollectiveArgs, strict=False).decode


def _collective_in(args: bytes) -> _Collective:
    """Returns the collective that a kernel's args describe, or an empty one if there is none or they are damaged."""
    if b'"Collective name"' not in args:
        return _NO_COLLECTIVE
    try:
        found = _decode_collective_args(args)
    except ValueError:
        return _NO_COLLECTIVE
    elements, element = max(found.sent, found.received), ELEMENT_OF_SPELLING.get(found.dtype.lower())
    return _Collective(
        found.collective,
        elements * ELEMENT_BYTES[element] if element and 0 <= elements < _IMPOSSIBLE_COUNT else None,
        f"{found.group} {found.ranks}".strip()[:_GROUP_CHARACTERS] or None,
        found.group_size if 0 < found.group_size < _IMPOSSIBLE_COUNT else None,
    )
