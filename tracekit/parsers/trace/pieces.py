"""A trace as plain pieces, which a second process can make and send. Nothing here may import polars."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.parsers.bounds import Bounds
from tracekit.parsers.source import Source
from tracekit.parsers.trace.stream import EventStream
from tracekit.parsers.trace.tables import RowBatch, TableBuilder
from tracekit.vocabulary.note import Importance, Note, NoteKind

_METADATA = ("baseTimeNanoseconds", "distributedInfo", "deviceProperties")

_TRUNCATED = NoteKind(
    "The trace is truncated at byte {at:,}: it was read to its last whole event, and the true peak may be missing.",
    hides_evidence=True,
)
_TRUNCATED_METADATA = NoteKind(
    "The trace is truncated after its last event. Only metadata can be missing.", Importance.ROUTINE
)
_DAMAGED_METADATA = NoteKind(
    "The JSON around the events is damaged. The events, and the metadata that could be read, were used."
)
_REPAIRED_EVENTS = NoteKind(
    "Repaired {count:plural event} with text that JSON does not allow<, the first at byte {at:,}>.", Importance.ROUTINE
)


class RowBatches(NamedTuple):
    """A piece with rows of the trace's tables. `consumed` counts the bytes read from disk so far, for progress."""

    batches: list[RowBatch]
    consumed: int


class Summary(NamedTuple):
    """The last piece: what is known of a trace besides its rows."""

    metadata: dict[str, Any]
    backend: str
    event_count: int
    python_call_count: int
    is_legacy: bool  # It is from the profiler before Kineto.
    truncated: bool
    dropped: int  # The events that could not be read.
    dropped_at: int | None  # The byte offset of the first, where it is known.
    damage: list[Note]


Piece = RowBatches | Summary


def pieces_of(path: Path, file: io.BufferedReader[Source], head: bytes, start: int, bounds: Bounds) -> Iterator[Piece]:
    """Yields a trace's rows, and then its summary. `head` is already read, and its events begin at `start`."""
    stream, tables = EventStream(path, file, head, start, bounds), TableBuilder()
    for events in stream:
        tables.add(events)
        if batches := tables.take_full():
            yield RowBatches(batches, file.raw.consumed)
    yield RowBatches(tables.take_all(), file.raw.consumed)
    yield Summary(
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
    """Yields a note for each kind of damage that the stream met."""
    if stream.truncated:
        yield _TRUNCATED(at=stream.bytes_read)
    elif stream.is_cut_after_events():
        yield _TRUNCATED_METADATA()
    elif stream.is_metadata_damaged():
        yield _DAMAGED_METADATA()
    if stream.repaired:
        yield _REPAIRED_EVENTS(count=stream.repaired, at=stream.first_damage)
