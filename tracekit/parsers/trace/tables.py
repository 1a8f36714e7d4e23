"""A trace's events folded into columns as they arrive, with threads kept as numbers."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, cast

import msgspec

from tracekit.parsers.bounds import IMPOSSIBLE_BYTES, IMPOSSIBLE_REQUEST
from tracekit.parsers.trace.rows import Block, Rows, SpanKind, Table
from tracekit.parsers.trace.stream import Batch, Event, PythonCall
from tracekit.vocabulary.elements import ELEMENT_BYTES, ELEMENT_OF_SPELLING

_BACKENDS: dict[str | None, str] = {
    "xpu_runtime": "xpu",
    "xpu_driver": "xpu",
    "mtia_runtime": "mtia",
    "mtia_ccp_events": "mtia",
}
_MEMORY_EVENTS = frozenset({"[memory]", "[OutOfMemory]"})
# The profiler before Kineto wrote no categories, and gave its two kinds of span a process each.
_LEGACY_CATEGORIES: dict[object, str] = {"CPU functions": "cpu_op", "CUDA functions": "kernel"}
# The keys are the values of c10::DeviceType. torch calls ROCm devices "cuda" too.
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu", 19: "mtia"}

_Bytes = Annotated[int, msgspec.Meta(gt=-IMPOSSIBLE_BYTES, lt=IMPOSSIBLE_BYTES)]


# No message has this many elements, and no group this many ranks. It keeps products within 64 bits.
_IMPOSSIBLE_COUNT = 1 << 48
# A group's list of ranks is cut to this length, which is chosen to fit in a table's cell.
_GROUP_CHARACTERS = 80


def _cases(*categories: str) -> frozenset[str]:
    """Returns each category in the three cases that releases have written it in."""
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
_COLLECTIVES = _cases("collective_comm")
_KERNELS = _cases("kernel", "mtia_ccp_events") | _COLLECTIVES
_ACTIVITIES = _KERNELS | _cases("gpu_memcpy", "memcpy", "gpu_memset", "memset")


class _MemoryArgs(msgspec.Struct, gc=False):
    size: int = msgspec.field(name="Bytes")
    device_type: int = msgspec.field(name="Device Type")
    device_id: int = msgspec.field(name="Device Id", default=0)
    address: int | None = msgspec.field(name="Addr", default=None)
    total_allocated: _Bytes | None = msgspec.field(name="Total Allocated", default=None)
    total_reserved: _Bytes | None = msgspec.field(name="Total Reserved", default=None)


_decode_memory_args = msgspec.json.Decoder(_MemoryArgs, strict=False).decode


class _ThreadNumbers(dict[object, int]):
    """Numbers threads as they are met. Old traces spell one thread both 123 and "123"."""

    def __missing__(self, thread: object) -> int:
        self[thread] = self.setdefault(str(thread), len(self))
        return self[thread]


class Tables:
    """The spans, the GPU's work and the memory events of a trace, as far as it has been read."""

    def __init__(self) -> None:
        self.event_count = 0
        self.python_call_count = 0
        self.dropped = 0
        self.legacy = False
        self.backend = "cuda"
        self._threads: dict[object, int] = _ThreadNumbers()
        self._full: list[Block] = []
        self._calls, self._spans = Rows(Table.CALLS, self._full), Rows(Table.SPANS, self._full)
        self._gpu_work, self._memory = Rows(Table.GPU_WORK, self._full), Rows(Table.MEMORY, self._full)
        self._latest = self._spans

    def add(self, batch: Batch) -> None:
        self.event_count += len(batch)
        if batch and isinstance(batch[0], PythonCall):
            self._add_python_calls(batch)
        else:
            self._add_events(cast("list[Event]", batch))

    def take_full(self) -> list[Block]:
        """Returns the blocks that have filled since the last call."""
        blocks = self._full.copy()
        self._full.clear()
        return blocks

    def take_all(self) -> list[Block]:
        for rows in (self._latest, self._gpu_work, self._memory):
            rows.close_block()
        return self.take_full()

    def _turn_to(self, rows: Rows) -> Rows:
        """Keeps spans in the file's order, which says which of two with the same times encloses the other."""
        if rows is not self._latest:
            self._latest.close_block()
            self._latest = rows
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
            if gpu_work := [event for event in events if event.cat in _ACTIVITIES and event.ph == "X"]:
                self._add_activities(gpu_work)
        if spans:
            self._add_spans(spans)

    def _add_python_calls(self, calls: list[PythonCall]) -> None:
        self.python_call_count += len(calls)
        threads = self._threads
        self._turn_to(self._calls).add(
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
        self._turn_to(self._spans).add(**_common(events), kind=kinds, thread=[threads[event.tid] for event in events])

    def _add_activities(self, events: list[Event]) -> None:
        """Adds kernels, copies and memsets."""
        self.backend = _BACKENDS.get(events[0].cat, self.backend)
        named, sizes, groups, group_sizes = zip(*[message_of(bytes(event.args)) for event in events], strict=True)
        self._gpu_work.add(
            **_common(events),
            gpu=[_number_in(event.pid) for event in events],
            stream=[_number_in(event.tid) for event in events],
            is_kernel=[event.cat in _KERNELS for event in events],
            size=sizes,
            collective=[
                event.name if event.cat in _COLLECTIVES else name for event, name in zip(events, named, strict=True)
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


def _common(events: list[Event]) -> dict[str, list[Any]]:
    """Returns the columns that the host's spans and the GPU's work both have."""
    return {
        "name": [event.name for event in events],
        "ts": [event.ts for event in events],
        "dur": [event.dur for event in events],
        "args": [event.args for event in events],
    }


@lru_cache(maxsize=4096)
def _number_in(identity: object) -> int:
    """Returns the GPU that a process id names, or the stream that a thread id does: the number at its end."""
    digits = re.search(r"\d{1,4}$", str(identity).removesuffix(".0"))
    return int(digits[0]) if digits else 0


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


class Message(NamedTuple):
    """What torch 2.2 and later write on a collective's kernel."""

    collective: str | None = None
    size: int | None = None  # The larger of its input and its output, in bytes.
    group: str | None = None
    group_size: int | None = None


NO_MESSAGE = Message()


class _MessageArgs(msgspec.Struct, gc=False):
    collective: str = msgspec.field(name="Collective name")
    received: int = msgspec.field(name="Out msg nelems", default=0)
    sent: int = msgspec.field(name="In msg nelems", default=0)
    dtype: str = ""
    group_size: int = msgspec.field(name="Group size", default=0)
    group: str | int = msgspec.field(name="Process Group Name", default="")
    ranks: str | list[int] = msgspec.field(name="Process Group Ranks", default="")


_decode_message = msgspec.json.Decoder(_MessageArgs, strict=False).decode


def message_of(args: bytes) -> Message:
    """Returns what a kernel's args say of its collective, which is nothing if it is none or they are damaged."""
    if b'"Collective name"' not in args:
        return NO_MESSAGE
    try:
        found = _decode_message(args)
    except ValueError:
        return NO_MESSAGE
    elements, element = max(found.sent, found.received), ELEMENT_OF_SPELLING.get(found.dtype.lower())
    return Message(
        found.collective,
        elements * ELEMENT_BYTES[element] if element and 0 <= elements < _IMPOSSIBLE_COUNT else None,
        f"{found.group} {found.ranks}".strip()[:_GROUP_CHARACTERS] or None,
        found.group_size if 0 < found.group_size < _IMPOSSIBLE_COUNT else None,
    )
