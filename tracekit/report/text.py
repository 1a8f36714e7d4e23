"""Text from a capture stays text."""

from __future__ import annotations


def printable(text: str) -> str:
    """With control characters spelled out, so that none reaches a terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
