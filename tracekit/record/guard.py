"""Keeps the recorder's own errors, warnings and threads from disturbing the job."""

from __future__ import annotations

import _thread
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

# This is an entry of `warnings.filters`: an action, a message, a category, a module and a line.
_IGNORE_OWN_WARNINGS = ("ignore", None, Warning, re.compile(r"(torch|tracekit)\."), 0)


def say(message: str) -> None:
    """Writes a line to standard error. The line is lost if that is full or closed."""
    line = f"tracekit: {message}\n"
    with suppress(OSError, ValueError):
        original = sys.__stderr__
        if original is not None and original is sys.stderr:
            # Text left in the buffer of a full stream would fail again at exit, and change the exit status.
            os.write(original.fileno(), line.encode(original.encoding, "backslashreplace"))
        elif sys.stderr is not None:
            sys.stderr.write(line)


def warn(message: str) -> None:
    say(f"warning: {message}")


@contextmanager
def warn_on_failure(doing: str) -> Iterator[None]:
    """Turns a failure of the recorder into a warning, so that the job goes on."""
    try:
        yield
    except Exception as error:
        warn(f"could not {doing} ({type(error).__name__}: {error})")


@contextmanager
def ignoring_own_warnings() -> Iterator[None]:
    """Hides torch's and tracekit's warnings inside the block, since the job may have turned warnings into errors."""
    # The list is edited directly, since catch_warnings() would make Python repeat each warning that it showed once.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_OWN_WARNINGS)
    try:
        yield
    finally:
        with suppress(ValueError):  # Another thread may have reset the filters.
            filters.remove(_IGNORE_OWN_WARNINGS)


def start_unlisted_thread(run: Callable[[], None]) -> None:
    """Starts a thread that `threading.enumerate()` omits. A script that joins all those would wait for it for ever."""
    _thread.start_new_thread(run, ())
