"""Text as editors and shells save it."""

from __future__ import annotations

import codecs
import re


def encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Output appended by PowerShell has no mark, and shows its encoding by a zero after each letter.
    return "utf-16-le" if re.match(rb"([\t\n\r\x1b -~]\0){8}", head) else "utf-8-sig"


def decode_text(data: bytes) -> str:
    return data.decode(encoding_of(data), "replace")


def clean(text: str) -> str:
    """Without lone surrogates, which no table or terminal accepts."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
