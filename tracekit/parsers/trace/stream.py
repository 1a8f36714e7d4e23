"""Decodes a chrome trace's events a chunk at a time, and repairs those that are not valid JSON.

The fast path cuts the text between two events and decodes all before the cut in one call. Whatever that refuses (the
array's end, a cut inside an event, damage) is decoded event by event.
"""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tracekit.errors import TracekitError
from tracekit.parsers.bounds import DEPTH_VARIABLE, EVENT_VARIABLE, Bounds
from tracekit.parsers.source import Source
from tracekit.units import format_bytes

CHUNK_BYTES = 1 << 18  # Larger ones leave the processor's cache.
# The other sizes are chosen. The windows set only how much text is searched at a time.
_LOOK_AHEAD = 1 << 16
_LOOK_BEHIND = 64
_BOUNDARY_WINDOW = 4096  # The last cut between events is looked for this near the end first.
# An error from `json` counts the lines of the text that it was given, so that window starts small and grows.
_EVENT_WINDOW, _WINDOW_GROWTH = 2048, 8
_MAX_DROPPED = 20_000  # A trace may lose this many events, or as many as were good if that is more.

_KEYS = rb'"(?:ph|name|cat|args|ts|dur|pid|tid|id|bp|s)"'
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[(?=\s*\{)")
_PH_FIELD = re.compile(rb'"ph"\s*:\s*"')
_BOUNDARY = re.compile(rb"\}\s*,\s*(?=\{\s*" + _KEYS + rb")")
_EVENT_START = re.compile(rb"\{\s*" + _KEYS + rb"\s*:")
_LAST_EVENT_END = re.compile(rb"\}\s*\]")
_BRACKET = re.compile(rb"[\[\]{}]")
_SEPARATORS = re.compile(rb"[\s,]*")
_NULL = msgspec.Raw(b"null")


# A float holds every nanosecond of the three months that Kineto counts from, and whole microseconds since 1970.
_ExactMicroseconds = Annotated[float, msgspec.Meta(ge=0, lt=2**43)] | Annotated[int, msgspec.Meta(ge=0, lt=3 * 10**15)]


class Event(msgspec.Struct, gc=False):
    """One event. Times stay text, since a float would lose nanoseconds, and args stay text until they are needed."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: msgspec.Raw = _NULL
    dur: msgspec.Raw = _NULL
    args: msgspec.Raw = _NULL


class PythonCall(msgspec.Struct, gc=False):
    """One Python call. With stacks, most chunks hold nothing else, and half an event's fields say all they need."""

    ph: Literal["X"]
    cat: Literal["python_function"]
    name: str
    tid: int | str
    ts: _ExactMicroseconds
    dur: _ExactMicroseconds


EventBatch = list[Event] | list[PythonCall]

_decode_python_calls = msgspec.json.Decoder(list[PythonCall]).decode
_decode_events = msgspec.json.Decoder(list[Event]).decode
_decode_event = msgspec.json.Decoder(Event).decode

_decode_anything = msgspec.json.Decoder(msgspec.Raw).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_lenient = json.JSONDecoder(strict=False, parse_float=Decimal, parse_constant=lambda _: None)


def find_events(head: bytes) -> int | None:
    """Returns where the first event may begin, or None if this is no trace."""
    bare = _BARE_ARRAY.match(head)
    match = bare if bare and _PH_FIELD.search(head, 0, _LOOK_AHEAD) else _EVENTS_KEY.search(head)
    return match.end() if match else None


class EventStream:
    """Yields a trace's events in batches, and counts those that it repairs and drops."""

    def __init__(self, path: Path, file: io.BufferedReader[Source], head: bytes, start: int, bounds: Bounds) -> None:
        self.truncated = False
        self.repaired = 0
        self.dropped = 0
        self._path = path
        self._file = file
        self._bounds = bounds
        self._around_events = head[:start]
        self._pending = head[start:]
        self.bytes_read = len(head)
        self._kept = 0
        self.first_damage: int | None = None
        self._ended = False

    def __iter__(self) -> Iterator[EventBatch]:
        while not self._ended:
            more = self._file.read(max(CHUNK_BYTES, len(self._pending)))
            self._pending += more
            self.bytes_read += len(more)
            events = (self._decode_to_last_boundary() if more else None) or self._decode_one_by_one(at_end=not more)
            self._kept += len(events)
            yield events
            if len(self._pending) > self._bounds.event_size and not self._ended:
                raise self._refusal(f"one event is longer than {format_bytes(self._bounds.event_size)}", EVENT_VARIABLE)
            if not more and not self._ended:
                self.truncated = True
                return
        self._around_events += self._pending + self._file.read(self._bounds.event_size)

    def metadata(self, key: str) -> Any:
        """Returns a value from before or after the events. It is found alone, so damage elsewhere does not cost it."""
        text = self._around_events.decode("utf-8", "replace")
        match = re.search(rf'"{key}"\s*:\s*', text)
        try:
            return _lenient.raw_decode(text, match.end())[0] if match else None
        except (ValueError, ArithmeticError, RecursionError):
            return None

    def is_cut_after_events(self) -> bool:
        """Tells whether the events are whole, but the file stops before its end."""
        closing = b"]" if self._around_events.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[") else b"}"
        unclosed = self.is_metadata_damaged() and not self._around_events.rstrip().endswith(closing)
        return self._ended and (self._file.raw.cut_short or unclosed)

    def is_metadata_damaged(self) -> bool:
        """Tells whether the text around the events is invalid JSON for a reason other than a cut among them."""
        with suppress(ValueError, RecursionError):
            _decode_anything(self._around_events.removeprefix(codecs.BOM_UTF8))
            return False
        return not self.truncated

    def _decode_to_last_boundary(self) -> EventBatch | None:
        """Decodes all before the last cut between events in one call, or returns None if that fails."""
        text = self._pending
        boundaries = list(_BOUNDARY.finditer(text, max(0, len(text) - _BOUNDARY_WINDOW))) or list(
            _BOUNDARY.finditer(text)
        )
        if not boundaries:
            return None
        array = b"".join((b"[", memoryview(text)[: boundaries[-1].start() + 1], b"]"))
        decoders: tuple[Callable[[bytes], EventBatch], ...] = (_decode_python_calls, _decode_events)
        for decode in decoders:
            with suppress(ValueError, RecursionError):
                events = decode(array)
                self._pending = text[boundaries[-1].end() :]
                return events
        return None

    def _decode_one_by_one(self, at_end: bool) -> list[Event]:
        """Decodes the pending text event by event, and leaves an unfinished one pending."""
        data, events, position = self._pending, [], 0
        while (position := _skip_separators(data, position)) < len(data):
            if data[position] == ord("]"):
                if not at_end and len(data) - position < _LOOK_AHEAD:
                    break
                # A bracket left over from a damaged event must not cost all that follows it.
                later = _PH_FIELD.search(data, position, position + _LOOK_AHEAD)
                if not later or _EVENTS_KEY.search(data, position, later.start()):
                    self._ended = True
                    break
            if (end := self._end_of_event(data, position, at_end)) is None:
                break
            offset = self.bytes_read - len(data) + position
            if event := self._decode_or_repair(data[position:end].rstrip(b", \t\r\n"), offset):
                events.append(event)
            elif self.dropped > max(_MAX_DROPPED, self._kept + len(events)):
                raise TracekitError(
                    self._path, "most of the trace is not events", "Export it again with export_chrome_trace()"
                )
            position = end
        self._pending = data[position:]
        return events

    def _end_of_event(self, data: bytes, position: int, at_end: bool) -> int | None:
        """Returns where the event at `position` ends, or None if more text is needed to tell."""
        width = _EVENT_WINDOW
        while True:
            stop = position + width
            try:
                # Latin-1 has one character a byte, so that offsets agree.
                return position + _lenient.raw_decode(data[position:stop].decode("latin-1"))[1]
            except (ValueError, ArithmeticError, RecursionError) as error:
                if isinstance(error, RecursionError) and _nests_deeper(data, position, self._bounds.depth):
                    raise self._refusal("the JSON nests deeper than any trace does", DEPTH_VARIABLE) from None
                # An error with no later event after it may only be the end of what was given.
                if _EVENT_START.search(data, position + getattr(error, "pos", 1), stop) or (
                    at_end and stop >= len(data)
                ):
                    last = None if (end := _next_event(data, position + 1)) else _LAST_EVENT_END.search(data, position)
                    return last.start() + 1 if last else end
            if stop >= len(data):
                return None
            width *= _WINDOW_GROWTH

    def _decode_or_repair(self, data: bytes, offset: int) -> Event | None:
        """Returns one event, repaired if need be, or None if it is beyond repair."""
        with suppress(ValueError, RecursionError):
            if (event := _decode_event(data)).ph or event.name:
                return event
        self.first_damage = offset if self.first_damage is None else self.first_damage
        for attempt in _repair_attempts(data.decode("utf-8", "replace")):
            with suppress(ValueError, ArithmeticError, RecursionError):
                event = _decode_event(_encode(_lenient.decode(_SURROGATE_ESCAPE.sub("?", attempt))))
                if event.ph or event.name:
                    self.repaired += 1
                    return event
        self.dropped += 1
        return None

    def _refusal(self, cause: str, variable: str) -> TracekitError:
        return TracekitError(self._path, cause, f"Export it again with export_chrome_trace(), or raise {variable}")


def _next_event(data: bytes, position: int) -> int | None:
    """Returns where the next event begins, or None if the text holds no more."""
    for start in _EVENT_START.finditer(data, position):
        before = data[max(0, start.start() - _LOOK_BEHIND) : start.start()]
        if not before.rstrip().endswith((b'":', b"[")):  # After either, it is a value inside an event.
            return start.start()
    return None


def _nests_deeper(data: bytes, position: int, limit: int) -> bool:
    """Tells whether the value at `position` has more than `limit` levels of brackets."""
    depth = 0
    for bracket in _BRACKET.finditer(data, position):
        depth += 1 if bracket[0] in b"[{" else -1
        if not 0 < depth <= limit:
            break
    return depth > limit


def _skip_separators(data: bytes, position: int) -> int:
    match = _SEPARATORS.match(data, position)
    return match.end() if match else position


# These patterns find what Kineto has written wrongly in an event.
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_NEXT_KEY = r'"\s*(?:,\s*"(?:ph|cat|pid|tid|ts|dur|id|args|s|bp|[A-Z][\w ]{1,30})"\s*:|\}(?:\s*\})?\Z)'
_TEXT_FIELD = re.compile(rf'(?s)("(?:name|Call stack|Module Hierarchy)"\s*:\s*")(.*?)(?={_NEXT_KEY}|\Z)')
_ESCAPE = re.compile(r'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}')
_BARE_WORD = re.compile(r"([:,\[]\s*)(?:N/A|-?nan|-?inf|None)(?=\s*[,}\]])")
_TRAILING_COMMA = re.compile(r",(?=\s*[}\]])")
_ARGS = re.compile(r'(?s),\s*"args"\s*:.*')


def _repair_attempts(event: str) -> Iterator[str]:
    """Yields versions of an event's text that may parse. Each gives up more than the one before.

    Kineto has written invalid JSON, by copying names and log text out unescaped.
    """
    yield event
    yield (event := _TEXT_FIELD.sub(_escaped, event))
    yield (event := _TRAILING_COMMA.sub("", _BARE_WORD.sub(r"\1null", event)))
    if "[memory]" not in event and "[OutOfMemory]" not in event:  # Those are nothing without their args.
        yield _ARGS.sub("}", event, 1)


def _escaped(match: re.Match[str]) -> str:
    """Returns a matched name with its quotes and backslashes escaped, unless they already are."""
    rest = _ESCAPE.sub("", match[2])
    return match[1] + json.dumps(match[2])[1:-1] if '"' in rest or "\\" in rest else match[0]


# In an unescaped Windows path such as C:\temp, these parse without complaint, as control characters.
_CONTROLS_AS_ESCAPES = str.maketrans({"\b": "\\b", "\f": "\\f", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_CORRUPTED_PATH = re.compile(r"[\w:./\\ ()~+@-]*[\b\f\n\r\t][\w:./\\ ()~+@\b\f\n\r\t-]*\.py\(\d+\): [\w<>]+")
# The pattern above backtracks, so it is not tried on a name longer than this. The length is chosen.
_MAX_PATH_CHARACTERS = 1000


def restore_windows_path(name: str) -> str:
    """Puts back the backslashes of a Windows path that parsed as control characters."""
    if name.isprintable() or len(name) > _MAX_PATH_CHARACTERS or not _CORRUPTED_PATH.fullmatch(name):
        return name
    return name.translate(_CONTROLS_AS_ESCAPES)
