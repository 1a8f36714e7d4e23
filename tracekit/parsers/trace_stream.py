"""A chrome trace's events, a few megabytes at a time.

The fast path cuts the text between two events and decodes all before the cut in one call. Whatever
that refuses (the array's end, a cut inside an event, damage) is walked event by event.
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from tracekit.errors import TracekitError
from tracekit.parsers.source import Source

CHUNK_BYTES = 1 << 20
_MAX_EVENT_BYTES = 64 << 20
_MAX_TAIL_BYTES = 64 << 20

_KEYS = rb'"(?:ph|name|cat|args|ts|dur|pid|tid|id|bp|s)"'
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[(?=\s*\{\s*" + _KEYS + rb")")
_BOUNDARY = re.compile(rb"\}\s*,\s*(?=\{\s*" + _KEYS + rb")")
_SEPARATORS = re.compile(rb"[\s,]*")
_NOTHING = msgspec.Raw(b"null")


class Event(msgspec.Struct, gc=False):
    """Times stay text, since a float would lose nanoseconds; args stay text until someone needs them."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: msgspec.Raw = _NOTHING
    dur: msgspec.Raw = _NOTHING
    args: msgspec.Raw = _NOTHING


_decode_events = msgspec.json.Decoder(list[Event]).decode
_decode_event = msgspec.json.Decoder(Event).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_lenient = json.JSONDecoder(strict=False, parse_float=Decimal, parse_constant=lambda _: None)


def find_events(head: bytes) -> int | None:
    """Where the first event may begin, if this is a trace."""
    match = _BARE_ARRAY.match(head) or _EVENTS_KEY.search(head)
    return match.end() if match else None


class EventStream:
    def __init__(self, path: Path, file: io.BufferedReader[Source], head: bytes, start: int) -> None:
        self.truncated = False
        self.repaired = 0
        self.dropped = 0
        self._path = path
        self._file = file
        self._outside = head[:start]
        self._pending = head[start:]
        self._ended = False

    def __iter__(self) -> Iterator[list[Event]]:
        while not self._ended:
            more = self._file.read(max(CHUNK_BYTES, len(self._pending)))
            self._pending += more
            try:
                yield (self._decode_to_last_boundary() if more else None) or self._walk()
            except RecursionError:
                raise self._refusal("the JSON nests deeper than any trace does") from None
            if len(self._pending) > _MAX_EVENT_BYTES:
                raise self._refusal(f"one event is longer than {_MAX_EVENT_BYTES >> 20} MiB")
            if not more and not self._ended:
                self.truncated = True
                return
        self._outside += self._pending + self._file.read(_MAX_TAIL_BYTES)

    def metadata(self, key: str) -> Any:
        """A value from before or after the events. Found alone, so damage elsewhere does not cost it."""
        text = self._outside.decode("utf-8", "replace")
        match = re.search(rf'"{key}"\s*:\s*', text)
        try:
            return _lenient.raw_decode(text, match.end())[0] if match else None
        except (ValueError, ArithmeticError, RecursionError):
            return None

    def _decode_to_last_boundary(self) -> list[Event] | None:
        text = self._pending
        boundaries = list(_BOUNDARY.finditer(text, max(0, len(text) - 4096))) or list(_BOUNDARY.finditer(text))
        if not boundaries:
            return None
        try:
            events = _decode_events(b"".join((b"[", memoryview(text)[: boundaries[-1].start() + 1], b"]")))
        except ValueError:
            return None
        self._pending = text[boundaries[-1].end() :]
        return events

    def _walk(self) -> list[Event]:
        data, events, at = self._pending, [], 0
        text = data.decode("latin-1")  # one character a byte, so that offsets agree
        while (at := _skip_separators(data, at)) < len(data):
            if text[at] == "]":
                self._ended = True
                break
            try:
                end = _lenient.raw_decode(text, at)[1]
            except (ValueError, ArithmeticError) as error:
                if not _BOUNDARY.search(data, getattr(error, "pos", at)):
                    break  # the event goes on in the next chunk
                boundary = _BOUNDARY.search(data, at)
                assert boundary
                self.dropped += 1
                at = boundary.end()
                continue
            if event := self._decode(data[at:end]):
                events.append(event)
            at = end
        self._pending = data[at:]
        return events

    def _decode(self, data: bytes) -> Event | None:
        try:
            return _decode_event(data)
        except ValueError:
            pass
        try:
            event = _decode_event(_encode(_lenient.decode(data.decode("utf-8", "replace"))))
        except (ValueError, ArithmeticError):
            self.dropped += 1
            return None
        self.repaired += 1
        return event

    def _refusal(self, cause: str) -> TracekitError:
        return TracekitError(self._path, cause, "Export the trace again with export_chrome_trace()")


def _skip_separators(data: bytes, at: int) -> int:
    match = _SEPARATORS.match(data, at)
    return match.end() if match else at
