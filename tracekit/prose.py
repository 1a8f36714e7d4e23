"""Small helpers for writing sentences, and for keeping text from a capture mere text."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from string import Formatter
from typing import Any

from tracekit.units import format_bytes, format_ms, scientific


def printable(text: str) -> str:
    """With control characters spelled out, so that none reaches a terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def signed(text: str) -> str:
    return text if text.startswith("-") else f"+{text}"


def fill(template: str, details: Mapping[str, object]) -> str:
    """Puts `details` into the template of a note or a fix.

    Besides Python's own formats, a field may ask for `bytes`, `ms`, `elements`, `list` or `plural NOUN`.
    A stretch between < and > is left out if a detail in it is None.
    """

    def kept(stretch: re.Match[str]) -> str:
        return stretch[1] if can_fill(stretch[1], details) else ""

    return _DetailFormatter().vformat(_OPTIONAL_STRETCH.sub(kept, template), (), details)


def can_fill(template: str, details: Mapping[str, object]) -> bool:
    """Tells whether every detail that a template names, outside its optional stretches, is known."""
    fields = Formatter().parse(_OPTIONAL_STRETCH.sub("", template))
    return all(details.get(name) is not None for _, name, _, _ in fields if name)


_OPTIONAL_STRETCH = re.compile(r"<([^<>]*)>")
_FORMATS: dict[str, Callable[[Any], str]] = {
    "bytes": format_bytes,
    "ms": format_ms,
    "elements": scientific,
    "list": listed,
}


class _DetailFormatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        if format_spec.startswith("plural "):
            return plural(value, format_spec.removeprefix("plural "))
        return format(value, format_spec)


def capitalised(text: str) -> str:
    """Returns text with a capital first letter, unless it begins with a name from code, whose case matters."""
    first_word = text.partition(" ")[0].rstrip(",:")
    return text[0].upper() + text[1:] if first_word.isalpha() else text
