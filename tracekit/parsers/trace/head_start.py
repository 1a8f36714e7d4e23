"""Which traces are decoded in a second process, and what that process does.

This is imported before anything else, so its other imports wait until they are needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tracekit.parsers.second_process import HeadStart

if TYPE_CHECKING:
    from tracekit.parsers.trace.pieces import Piece

# This size on disk is chosen. A smaller file is read in less time than a process takes to start.
_LEAST_BYTES = 1 << 20
_HEAD_BYTES = 1 << 16


def _is_large_trace(path: Path) -> bool:
    if path.stat().st_size < _LEAST_BYTES:
        return False
    from tracekit.parsers.bounds import Bounds
    from tracekit.parsers.source import open_source
    from tracekit.parsers.trace.stream import find_events

    with open_source(path, Bounds.from_environment()) as file:
        return find_events(file.read(_HEAD_BYTES)) is not None


def _pieces(path: Path) -> Iterator[Piece]:
    from tracekit.parsers.bounds import Bounds
    from tracekit.parsers.source import open_source
    from tracekit.parsers.trace.pieces import pieces_of
    from tracekit.parsers.trace.stream import find_events

    bounds = Bounds.from_environment()
    with open_source(path, bounds) as file:
        start = find_events(head := file.read(_HEAD_BYTES))
        assert start is not None
        yield from pieces_of(path, file, head, start, bounds)


TRACE_HEAD_START = HeadStart(_is_large_trace, _pieces)
