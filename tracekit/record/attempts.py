"""Tells a retry from another machine of the same job, since both come to a folder that is not empty.

A running command touches its progress file twice a second. If no file there shows that, the job has been started
again, and what the earlier attempt left is moved to a subfolder. No clock is compared and no lock of the file system
is taken, since the machines that share a folder may agree on neither.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tracekit.formats import ATTEMPT_FOLDER, LOG_BEGAN
from tracekit.record.folder import move_aside, new_log, recorded_files, writing_in
from tracekit.record.guard import say
from tracekit.record.progress import BEAT_SECONDS, PROGRESS_FILES, progress_file

_LOG_NAME = re.compile(r"job\d*\.log")
# A command that has missed this many beats was killed.
_MISSED_BEATS = 8
_POLL_SECONDS = 0.05
# Moving takes milliseconds, so a turn that lasts this long was left behind by a command that was killed.
_LONGEST_TURN_SECONDS = 10


@contextmanager
def joining_attempt(folder: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """Yields this command's log and progress file, in a folder that holds only the present attempt."""
    with ExitStack() as files:
        with writing_in(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with _turn(folder):
                moved, earlier = _moved_files(folder), _files_of_attempt(folder)
            is_retry = bool(earlier) and not _is_running(folder)
            with _turn(folder):
                # Of several machines that retry at once, only the first moves anything.
                if is_retry and _moved_files(folder) == moved:
                    _begin_anew(earlier, folder)
                log = files.enter_context(new_log(folder))
                progress = files.enter_context(progress_file(Path(log.name)))
        yield log, progress


def _files_of_attempt(folder: Path) -> list[Path]:
    """Lists what the recorder wrote. A log of the same name may be the user's own, as from `tee`."""
    ranks = recorded_files(folder)
    logs = [path for path in sorted(folder.iterdir()) if _LOG_NAME.fullmatch(path.name)]
    return [*ranks, *(path for path in logs if ranks or _is_recorders(path))]


def _is_recorders(log: Path) -> bool:
    with suppress(OSError), log.open("rb") as file:
        return file.read(len(LOG_BEGAN)) == LOG_BEGAN.encode()
    return False


def _moved_files(folder: Path) -> set[Path]:
    return set(folder.glob(f"{ATTEMPT_FOLDER}[0-9]*/*"))


def _is_running(folder: Path) -> bool:
    first = _beats(folder)
    deadline = time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
    while first and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if _beats(folder) != first:
            return True
    return False


def _beats(folder: Path) -> dict[Path, int]:
    beats = {}
    for path in folder.glob(PROGRESS_FILES):
        # Opening the file makes a network file system ask its server, and not its cache.
        with suppress(OSError), path.open("rb") as file:
            beats[path] = os.fstat(file.fileno()).st_mtime_ns
    return beats


def _begin_anew(earlier: list[Path], folder: Path) -> None:
    subfolder = move_aside(earlier, folder)
    for path in folder.glob(PROGRESS_FILES):
        path.unlink(missing_ok=True)
    say(f"this is a new attempt. The earlier recording is now in {subfolder.name}/ of the same folder")


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Lets one command at a time into the block. Making a folder is atomic on every file system."""
    token, deadline = folder / ".starting", time.monotonic() + _LONGEST_TURN_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileExistsError):
            token.mkdir()
            break
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):
            token.rmdir()
