"""Which snapshots are unpickled in a second process, and what that process does.

This is imported before anything else, so its other imports wait until they are needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tracekit.parsers.second_process import HeadStart

if TYPE_CHECKING:
    from tracekit.parsers.snapshot.pieces import FinalState, HistoryBatch

# This is chosen. A smaller file is read in less time than a process takes to start.
_LEAST_BYTES = 16 << 20
_PICKLE_MARK = b"\x80"

# What is kept here lasts until the process ends, which is quicker than freeing a million entries one by one.
_never_freed: list[object] = []


def _is_large_pickle(path: Path) -> bool:
    if path.stat().st_size < _LEAST_BYTES:
        return False
    with path.open("rb") as file:
        return file.read(1) == _PICKLE_MARK


def _pieces(path: Path) -> Iterator[HistoryBatch | FinalState]:
    from tracekit.parsers.bounds import Bounds
    from tracekit.parsers.snapshot.pieces import load_snapshot, pieces_of
    from tracekit.parsers.source import open_source

    bounds = Bounds.from_environment()
    with open_source(path, bounds) as file:
        yield from pieces_of(load_snapshot(path, file, bounds), file.raw.delivered, keep_in=_never_freed)


SNAPSHOT_HEAD_START = HeadStart(_is_large_pickle, _pieces)
