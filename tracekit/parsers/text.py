"""Text as editors and shells save it."""

from __future__ import annotations

import codecs
import re

# Output appended by PowerShell has no mark, and shows its encoding by a zero beside each letter.
_WIDE_ENCODINGS = (
    (re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff"), "utf-32"),
    (re.compile(rb"\xff\xfe|\xfe\xff"), "utf-16"),
    (re.compile(rb"([\t\n\r\x1b -~]\0){8}"), "utf-16-le"),
    (re.compile(rb"(\0[\t\n\r\x1b -~]){8}"), "utf-16-be"),
)
_NOT_TEXT = re.compile(r"[\x01-\x06\x0e-\x1a\ufffd]")


def wide_decoder(head: bytes) -> codecs.IncrementalDecoder | None:
    """For text that is not UTF-8, or a single-byte encoding that can pass for it."""
    encoding = next((encoding for mark, encoding in _WIDE_ENCODINGS if mark.match(head)), None)
    return codecs.getincrementaldecoder(encoding)("replace") if encoding else None


def decode_text(data: bytes) -> str:
    decoder = wide_decoder(data)
    return decoder.decode(data, True) if decoder else data.decode("utf-8-sig", "replace")


def is_binary(opening: str) -> bool:
    """Zeros prove nothing alone: a killed job, a rotated log and appended UTF-16 all leave some in text."""
    sample = opening.replace("\0", "")[:1024]
    return "\0" in opening and len(_NOT_TEXT.findall(sample)) >= len(sample) / 10


def clean(text: str) -> str:
    """Without lone surrogates, which no table or terminal accepts."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
