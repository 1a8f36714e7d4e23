"""Writes one process's files, and settles which process a rank's files belong to."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tracekit.record.folder import SIDECAR, SNAPSHOT, START, TRACE, atomically, move_aside, rank_file, recorded_files
from tracekit.record.guard import harmless, warn
from tracekit.record.options import RecorderOptions
from tracekit.record.progress import Event, note
from tracekit.record.session import Session

# A file's inode and time of change tell whether it is still the one that this process wrote.
_Stamp = tuple[int, int]


class RankFiles:
    def __init__(self, options: RecorderOptions) -> None:
        self._options = options
        self._folder = Path(options.folder)
        self._written: dict[Path, _Stamp | None] = {}
        self._whole_history: Path | None = None  # The snapshot on disk, while it begins with the recording.

    def claim(self, rank: int, may_replace: bool) -> bool:
        """Tells whether this process may write the rank's files, and moves those of another process aside if so."""
        foreign = [path for path in recorded_files(self._folder, rank) if self._written.get(path) != _stamp(path)]
        if not foreign:
            return True
        if not may_replace:
            return False
        subfolder = move_aside(foreign, self._folder)
        warn(
            f"an earlier process was recorded as rank {rank}, and its files are now in {subfolder.name}/. "
            "Unless the job was restarted, give each process its own RANK"
        )
        return True

    def write_trace(self, rank: int, session: Session) -> None:
        with self._writing("trace", rank, TRACE) as path:
            session.write(path)

    def write_snapshot(self, rank: int) -> None:
        """Replaces the rank's snapshot, but keeps the last whole one beside the first whose history has wrapped."""
        with self._writing("snapshot", rank, SNAPSHOT) as path, atomically(path) as partial:
            snapshot = torch.cuda.memory._snapshot()
            with partial.open("wb") as file:
                pickle.dump(snapshot, file)
            has_wrapped = any(len(history) >= self._options.max_entries for history in snapshot["device_traces"])
            if has_wrapped and self._whole_history == path:
                with self._writing("start of the history", rank, START) as start:
                    path.rename(start)
            self._whole_history = None if has_wrapped else path

    def write_sidecar(self, rank: int, text: str) -> None:
        with self._writing("sidecar", rank, SIDECAR) as path, atomically(path) as partial:
            partial.write_text(text)

    @contextmanager
    def _writing(self, what: str, rank: int, suffix: str) -> Iterator[Path]:
        path = rank_file(self._folder, rank, suffix)
        with harmless(f"write the {what}"):
            try:
                yield path
            except Exception:
                note(self._options, Event.COULD_NOT_WRITE)
                raise
            self._written[path] = _stamp(path)


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
