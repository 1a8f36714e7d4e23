"""Reads a run's one large file in a second process, while the command is still importing polars and tracekit.

If anything goes wrong in that process, the parser reads the file again in the usual way, which gives the usual error.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from tracekit.errors import TracekitError

if TYPE_CHECKING:
    from concurrent.futures import Future
    from multiprocessing.connection import Connection

_Piece = TypeVar("_Piece")

# The process runs at most this many pieces ahead. It is chosen to last for as long as the command's imports do.
_PIECES_AHEAD = 24
_END = b""


class ProcessLostError(Exception):
    """The second process failed or was killed before it had sent all the pieces."""


class HeadStart(Generic[_Piece]):
    """Starts one parser early. `is_large` tells which files are worth it, and `pieces` reads one without polars."""

    def __init__(self, is_large: Callable[[Path], bool], pieces: Callable[[Path], Iterable[_Piece]]) -> None:
        self._is_large = is_large
        self._pieces = pieces
        self._started: dict[Path, Iterator[_Piece]] = {}

    def begin(self, paths: Sequence[Path]) -> None:
        """Starts reading the one large file among the paths or directly in them. Several are left to the workers."""
        if "polars" in sys.modules:  # There is then nothing to overlap, and its threads make a fork unsafe.
            return
        with suppress(OSError, TracekitError):
            files = (file for path in paths for file in (path.iterdir() if path.is_dir() else [path]))
            large = (file for file in files if file.is_file() and self._is_large(file))
            only = next(large, None)
            if only and not next(large, None):
                self._started[only.resolve()] = _run_ahead(self._pieces, only)

    def take(self, path: Path) -> Iterator[_Piece] | None:
        """Returns the pieces of a file that is being read early, or else None. They can be taken only once."""
        return self._started.pop(path.resolve(), None)


def _run_ahead(make: Callable[[Path], Iterable[_Piece]], path: Path) -> Iterator[_Piece]:
    from multiprocessing import Pipe, Process

    receiving, sending = Pipe(duplex=False)
    Process(target=_send, args=(make, path, sending, receiving), daemon=True).start()
    sending.close()
    return _received(receiving)


def _send(make: Callable[[Path], Iterable[object]], path: Path, sending: Connection, receiving: Connection) -> None:
    """Runs in the second process, which never prints and never returns."""
    try:
        from concurrent.futures import ThreadPoolExecutor

        receiving.close()  # Sending then fails, and so ends this process, if the command has been killed.
        gc.disable()
        # A pipe holds little, so a thread waits on it while the next pieces are made.
        sender = ThreadPoolExecutor(1)
        unsent: deque[Future[None]] = deque()
        for piece in make(path):
            unsent.append(sender.submit(sending.send_bytes, pickle.dumps(piece, pickle.HIGHEST_PROTOCOL)))
            if len(unsent) > _PIECES_AHEAD:
                unsent.popleft().result()
        sender.submit(sending.send_bytes, _END).result()
    finally:
        os._exit(0)


def _received(connection: Connection) -> Iterator[_Piece]:
    with connection:
        try:
            while (message := connection.recv_bytes()) != _END:
                yield pickle.loads(message)  # This is the second process's own pickle, and no input's.
        except (EOFError, OSError) as error:
            raise ProcessLostError from error
