"""Copies the job's standard output and error to the command's own, and to the log."""

from __future__ import annotations

import os
import select
import subprocess
import threading
import time
from contextlib import suppress
from typing import IO

from tracekit.record.job_log import JobLog

STANDARD_INPUT, STANDARD_OUTPUT, STANDARD_ERROR = 0, 1, 2
# One read of this size empties a pipe, even one that the job has enlarged.
_READ_BYTES = 1 << 20
_POLL_MILLISECONDS = 100
# For this long after the job's end, what its remaining children print still reaches the log.
_LINGER_SECONDS = 1


def reserve_closed_streams() -> None:
    """Opens the null device in place of each closed standard stream, whose number the log would otherwise take."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STANDARD_ERROR:
        pass
    os.close(descriptor)


def streams_share_a_file() -> bool:
    """Tells whether output and error go to one place. One pipe must then carry both, to keep their order."""
    # Windows gives pipes and consoles no identity, so they would all seem to be the same.
    return os.name == "posix" and os.path.sameopenfile(STANDARD_OUTPUT, STANDARD_ERROR)


class Relay:
    """Copies one pipe. It waits for a slow reader, as the job itself would."""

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
        # Closing the pipe passes a reader's departure on to the job, as in `train.py | head`.
        with self._pipe, suppress(BrokenPipeError, EOFError):
            while time.monotonic() < self._deadline:
                self._copy_some()
            # The first read takes what a slow reader kept waiting, and the second finds the pipe's end.
            self._copy_some()
            self._copy_some()
            self._hand_over()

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

    def _hand_over(self) -> None:
        """Leaves `cat` to serve a process that outlives the job, which a closed pipe would kill."""
        with suppress(OSError):
            subprocess.Popen(["cat"], stdin=self._pipe, stdout=self._destination, stderr=subprocess.DEVNULL)


def _becomes_ready(descriptor: int, for_writing: bool) -> bool:
    if not hasattr(select, "poll"):  # Windows cannot poll a pipe, so the read itself waits.
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT if for_writing else select.POLLIN)
    return bool(poller.poll(_POLL_MILLISECONDS))
