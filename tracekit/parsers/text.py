"""Decoding text as editors and shells save it, and telling it from binary data."""

from __future__ import annotations

import json
import re

from tracekit.privacy import masked

# These are the control characters that terminals do not use, and the mark for a byte that could not be decoded.
_NOT_TEXT = re.compile(r"[\x01-\x06\x0e-\x1a\ufffd]")
# These are chosen. Text has next to none of those characters, and in random bytes they are about one in two.
_SAMPLE_CHARACTERS = 1024
_BINARY_ONE_IN = 10
# Every file that tracekit reads has such a run, and binary data that was taken for UTF-16 has none.
_ASCII_RUN = re.compile(r"[\0 -~]{8}")


def encoding_of(head: bytes) -> str:
    """Returns the encoding of the text that begins with `head`: UTF-8, UTF-16 or UTF-32, with or without a BOM.

    Only the first four bytes count, so stray bytes further on, or a cut in the middle of a character, change nothing.
    """
    if head.startswith(bytes(4)):
        # A log that was truncated while its job wrote on, as logrotate does it, begins with zeros that are no text.
        return "utf-8"
    return json.detect_encoding(head)


def decode_text(data: bytes) -> str:
    """Returns the text without its byte-order mark, and with U+FFFD for bytes that are not of its encoding."""
    return data.decode(encoding_of(data), "replace")


def is_binary(head: bytes, opening: str) -> bool:
    """Tells whether a file is something other than text, from its first bytes and the text that they decode to.

    Zeros prove nothing alone: a killed job, a rotated log and UTF-16 all leave some in text.
    """
    if b"\0" not in head:
        return False
    sample = opening.replace("\0", "")[:_SAMPLE_CHARACTERS]
    return len(_NOT_TEXT.findall(sample)) >= len(sample) / _BINARY_ONE_IN or not _ASCII_RUN.search(opening)


def clean(text: str) -> str:
    """Returns a capture's text without secrets, and without the lone surrogates that no table or terminal accepts."""
    return masked(text if text.isascii() else text.encode("utf-8", "replace").decode())
