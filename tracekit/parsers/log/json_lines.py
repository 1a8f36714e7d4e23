"""Logs in which each line is a JSON record, as Docker, log services and structured loggers write them."""

from __future__ import annotations

import re
from collections.abc import Iterator

import msgspec

_RECORD = re.compile(rb'(?m)^\{ ?"[^\n]*\}\r?$')
# These fields hold what the job printed. Under any other name, text counts if it has several lines, as a traceback has.
_MESSAGE_FIELDS = frozenset(("log", "message", "msg", "text", "textpayload", "event", "line", "error", "exception"))


def unwrapped(lines: bytes) -> bytes:
    """Returns whole lines with each record replaced by the text in it. One that holds only figures stays as it is."""
    return _RECORD.sub(_text_of, lines) if b'{"' in lines or b'{ "' in lines else lines


def _text_of(line: re.Match[bytes]) -> bytes:
    try:
        texts = list(_texts(msgspec.json.decode(line[0])))
    except (ValueError, RecursionError):
        return line[0]
    # A carriage return ends a line too, and leaves the file's lines their numbers.
    return "\r".join(texts).replace("\n", "\r").encode() if texts else line[0]


def _texts(value: object, field: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts(inner, name)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, field)
    elif isinstance(value, str) and ("\n" in value or field.lower() in _MESSAGE_FIELDS):
        yield value
