"""Copies the job's standard output and error to the command's own, and to job.log."""

from __future__ import annotations

import os
import select
import subprocess
import threading
import time
from contextlib import suppress
from typing import IO, BinaryIO

from tracekit.formats import LOG_BEGAN, LOG_ENDED, LOG_GAP

STANDARD_OUTPUT, STANDARD_ERROR = 1, 2
# One read of this size empties a pipe, even one that the job has enlarged.
_READ_BYTES = 1 << 20
_POLL_MILLISECONDS = 100
# For this long after the job's end, what its remaining children print still reaches the log.
_LINGER_SECONDS = 1

# This is chosen to hold DeepSpeed's timers for 200,000 steps, and still be read in seconds.
LIMIT_BYTES = 64 << 20
# A full log keeps a quarter of itself at each end, and so has half of its room again.
_KEPT_ONE_IN = 4
_GAP = f"{LOG_GAP}.\n".encode()


def reserve_closed_streams() -> None:
    """Opens the null device in place of each closed standard stream, whose number the log would otherwise take."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STANDARD_ERROR:
        pass
    os.close(descriptor)


def streams_share_a_file() -> bool:
    """Tells whether output and error go to one place. One pipe must then carry both, to keep their order."""
    # Windows gives pipes and consoles no identity, so they would all seem to be the same.
    return os.name == "posix" and os.path.sameopenfile(STANDARD_OUTPUT, STANDARD_ERROR)


class JobLog:
    """Writes job.log. It keeps the output's start and end, whatever the job prints and however full the disk is.

    Nothing is buffered, since a scheduler may kill the command along with the job.
    """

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
        """Cuts out the middle of the file, and tells whether that made room."""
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


class Relay:
    """Copies one of the job's pipes to the log and to a stream. It waits for a slow reader, as the job would."""

    def __init__(self, pipe: IO[bytes], destination: int, log: JobLog) -> None:
        self._pipe = pipe
        self._destination = destination
        self._log = log
        self._deadline = float("inf")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def job_has_ended(self) -> None:
        self._deadline = time.monotonic() + _LINGER_SECONDS

    def wait(self) -> None:
        """Returns once all that the job wrote has been delivered."""
        self._thread.join()

    def _run(self) -> None:
        # If the reader leaves, as in `train.py | head`, closing the pipe gives the job its SIGPIPE.
        with self._pipe, suppress(BrokenPipeError, EOFError):
            while time.monotonic() < self._deadline:
                self._copy_some()
            # The first read takes what a slow reader kept waiting, and the second finds the pipe's end.
            self._copy_some()
            self._copy_some()
            self._leave_to_cat()

    def _copy_some(self) -> None:
        if not _becomes_ready(self._pipe.fileno(), for_writing=False):
            return
        chunk = self._pipe.read(_READ_BYTES)
        if not chunk:
            raise EOFError
        self._log.write(chunk)
        self._deliver(chunk)

    def _deliver(self, chunk: bytes) -> None:
        while chunk:
            try:
                chunk = chunk[os.write(self._destination, chunk) :]
            except BlockingIOError:
                _becomes_ready(self._destination, for_writing=True)
            except BrokenPipeError:
                raise
            except OSError:  # A full disk costs this copy of the output, and does not stop the job.
                return

    def _leave_to_cat(self) -> None:
        """Has `cat` go on copying for a process that outlives the job, which a closed pipe would kill."""
        with suppress(OSError):
            subprocess.Popen(["cat"], stdin=self._pipe, stdout=self._destination, stderr=subprocess.DEVNULL)


def _becomes_ready(descriptor: int, for_writing: bool) -> bool:
    if not hasattr(select, "poll"):  # Windows cannot poll a pipe, so the read itself waits.
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT if for_writing else select.POLLIN)
    return bool(poller.poll(_POLL_MILLISECONDS))
