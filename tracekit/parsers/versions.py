"""tracekit's own JSON files, each of which names its format and version."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import msgspec

from tracekit.errors import TracekitError

_Content = TypeVar("_Content")


class _Header(msgspec.Struct):
    version: int


def check_version(path: Path, text: str, newest: int, content: type[_Content], noun: str) -> _Content:
    """The file's content. Keys that this release does not know are ignored."""
    try:
        if (version := msgspec.json.decode(text, type=_Header).version) > newest:
            raise TracekitError(path, f"the {noun} is of version {version}, from a later tracekit", "Upgrade tracekit")
        return msgspec.json.decode(text, type=content)
    except (ValueError, RecursionError) as error:
        raise TracekitError(
            path, f"the {noun} is damaged ({str(error)[:100]})", "Copy it again, or leave it out"
        ) from error
