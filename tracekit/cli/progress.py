"""A progress bar on standard error, for reads that take a while."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

# Most reads are over before a bar would be more than a flicker. The delay is chosen by eye.
QUIET_SECONDS = 0.4
# This is chosen too: often enough to look alive, and seldom enough to take nothing from the reading.
_SECONDS_BETWEEN_DRAWINGS = 0.1


@contextmanager
def progress_bar(files: Iterable[Path]) -> Iterator[Callable[[Path, int], None] | None]:
    """Yields a callback for the bytes that the parsers have read, or None if standard error is no terminal."""
    if not _on_terminal():
        yield None
        return
    total = 0
    for path in files:
        with suppress(OSError):  # Reading the file reports this.
            total += path.stat().st_size
    with _delayed_bar("Reading", total) as advance:
        yield lambda _, consumed: advance(consumed)


def download_bar(total: int | None) -> AbstractContextManager[Callable[[int], None] | None]:
    """Returns a progress bar for a download. `total` is None if the server did not state a size."""
    return _delayed_bar("Downloading", total) if _on_terminal() else nullcontext()


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def _delayed_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds up bytes, and draws a bar once the work has taken a while."""
    next_drawing, done = time.monotonic() + QUIET_SECONDS, 0
    draw: Callable[[int], None] | None = None

    with ExitStack() as cleanup:

        def advance(consumed: int) -> None:
            nonlocal done, draw, next_drawing
            done += consumed
            if time.monotonic() >= next_drawing:
                draw = draw or cleanup.enter_context(_bar(label, total))
                draw(done)
                next_drawing = time.monotonic() + _SECONDS_BETWEEN_DRAWINGS

        yield advance


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that draws the bar at a number of bytes, and erases the bar at the end."""
    # The import takes 30 ms, which a short read does not pay.
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    class KeepsCursor(Console):
        """Never hides the cursor, which a reader that is killed for want of memory could not bring back."""

        def show_cursor(self, show: bool = True) -> bool:
            return False

    console = KeepsCursor(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        DownloadColumn(binary_units=True),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=console.is_dumb_terminal,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)
