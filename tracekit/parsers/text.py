"""Text as editors and shells save it."""

from __future__ import annotations

import codecs


def encoding_of(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode_text(data: bytes) -> str:
    return data.decode(encoding_of(data), "replace")


def clean(text: str) -> str:
    """Without lone surrogates, which no table or terminal accepts."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
