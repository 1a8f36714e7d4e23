"""The copy of a job's output. It keeps the start and the end, whatever the job prints and however full the disk is."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import BinaryIO

from tracekit.formats import LOG_BEGAN, LOG_ENDED, LOG_GAP

# This is chosen to hold DeepSpeed's timers for 200,000 steps, and still be read in seconds.
LIMIT_BYTES = 64 << 20
# A full log keeps one part in this many at each end, and so has half of its room again.
_KEPT_ONE_IN = 4
_GAP = f"{LOG_GAP}.\n".encode()


class JobLog:
    """All of it is on disk at every moment, since a scheduler may kill the command along with the job."""

    def __init__(self, file: BinaryIO, limit: int = LIMIT_BYTES) -> None:
        self.failure: OSError | None = None  # The first write that failed.
        self._file = file
        self._limit = limit
        self._size = 0
        self._ends_a_line = True
        self._lock = threading.Lock()
        self.write_line(LOG_BEGAN)

    def write(self, chunk: bytes) -> None:
        with self._lock:
            while chunk:
                written = self._append(chunk[: self._limit - self._size])
                # Whether the log is full or the disk is, the end matters more than the middle.
                if not written and not self._drop_the_middle():
                    return
                chunk = chunk[written:]

    def write_line(self, line: str) -> None:
        opening = "" if self._ends_a_line else "\n"
        self.write(f"{opening}{line}\n".encode(errors="replace"))

    def end(self, status: int) -> None:
        self.write_line(f"{LOG_ENDED} {status}.")

    def _append(self, chunk: bytes) -> int:
        """Returns how much was written."""
        try:
            written = self._file.write(chunk)
        except OSError as error:
            self.failure = self.failure or error
            return 0
        self._size += written
        if written:
            self._ends_a_line = chunk[:written].endswith(b"\n")
        return written

    def _drop_the_middle(self) -> bool:
        """Moves the end of the file up to its start, and tells whether that made room."""
        kept = self._size // _KEPT_ONE_IN
        if kept <= len(_GAP):
            return False
        try:
            start, end = self._read(0, kept).partition(_GAP)[0], self._read(self._size - kept, kept)
            # Half a line could be misread, as 3,500 ms for 500.
            start = start[: _last_line_break(start) + 1]
            end = end[_first_line_break(end) + 1 :]
            self._file.seek(len(start))
            self._file.write(_GAP + end)
            self._size = self._file.truncate()
        except OSError as error:
            self.failure = self.failure or error
            with suppress(OSError):
                self._file.seek(self._size)
            return False
        return True

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


def _last_line_break(text: bytes) -> int:
    return max(text.rfind(b"\n"), text.rfind(b"\r"))


def _first_line_break(text: bytes) -> int:
    return min((found for found in (text.find(b"\n"), text.find(b"\r")) if found >= 0), default=-1)
