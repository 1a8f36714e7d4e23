"""A trace as plain pieces, which a second process can make and send. Nothing here may import polars."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.parsers.bounds import Bounds
from tracekit.parsers.source import Source
from tracekit.parsers.trace.rows import Block
from tracekit.parsers.trace.stream import EventStream
from tracekit.parsers.trace.tables import Tables
from tracekit.vocabulary.note import Note, NoteKind

_METADATA = ("baseTimeNanoseconds", "distributedInfo", "deviceProperties")

_TRUNCATED = NoteKind(
    "The trace is truncated at byte {at:,}: it was read to its last whole event, and the true peak may be missing.",
    hides_evidence=True,
)
_TRUNCATED_METADATA = NoteKind("The trace is truncated after its last event. Only metadata can be missing.")
_DAMAGED_METADATA = NoteKind(
    "The JSON around the events is damaged. The events, and the metadata that could be read, were used."
)
_REPAIRED_EVENTS = NoteKind(
    "Repaired {count:plural event} with text that JSON does not allow<, the first at byte {at:,}>."
)


class Blocks(NamedTuple):
    """Rows of the trace's tables, and how many of the file's stored bytes have been read."""

    blocks: list[Block]
    consumed: int


class Rest(NamedTuple):
    """The last piece: what is known of a trace besides its rows."""

    metadata: dict[str, Any]
    backend: str
    event_count: int
    python_call_count: int
    is_legacy: bool
    truncated: bool
    dropped: int
    dropped_at: int | None
    damage: list[Note]


Piece = Blocks | Rest


def pieces_of(path: Path, file: io.BufferedReader[Source], head: bytes, start: int, bounds: Bounds) -> Iterator[Piece]:
    stream, tables = EventStream(path, file, head, start, bounds), Tables()
    for batch in stream:
        tables.add(batch)
        if blocks := tables.take_full():
            yield Blocks(blocks, file.raw.consumed)
    yield Blocks(tables.take_all(), file.raw.consumed)
    yield Rest(
        metadata={key: stream.metadata(key) for key in _METADATA},
        backend=tables.backend,
        event_count=tables.event_count,
        python_call_count=tables.python_call_count,
        is_legacy=tables.legacy,
        truncated=stream.truncated,
        dropped=stream.dropped + tables.dropped,
        dropped_at=None if stream.repaired else stream.first_damage,
        damage=list(_damage(stream)),
    )


def _damage(stream: EventStream) -> Iterator[Note]:
    if stream.truncated:
        yield _TRUNCATED(at=stream.bytes_read)
    elif stream.cut_after_events():
        yield _TRUNCATED_METADATA()
    elif stream.damaged_outside():
        yield _DAMAGED_METADATA()
    if stream.repaired:
        yield _REPAIRED_EVENTS(count=stream.repaired, at=stream.first_damage)
