"""A progress bar on standard error, for reads that take a while."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import click

# Most reads are over before a bar would be more than a flicker.
QUIET_SECONDS = 0.4


@contextmanager
def progress_bar(files: Iterable[Path]) -> Iterator[Callable[[Path, int], None] | None]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    total = 0
    for path in files:
        with suppress(OSError):  # reading the file reports this
            total += path.stat().st_size
    began, unshown = time.monotonic(), 0
    update: Callable[[int], None] | None = None

    with ExitStack() as cleanup:

        def advance(_: Path, consumed: int) -> None:
            nonlocal unshown, update
            unshown += consumed
            if update is None and time.monotonic() - began >= QUIET_SECONDS:
                cleanup.callback(click.echo, "\x1b[A\x1b[2K", nl=False, err=True)  # erase the finished bar
                update = cleanup.enter_context(click.progressbar(length=total, label="Reading", file=sys.stderr)).update
            if update:
                update(unshown)
                unshown = 0

        yield advance
