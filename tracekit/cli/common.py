"""What the commands share: options, loading a run, and printing."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import click

from tracekit.report.progress import progress_bar
from tracekit.report.text import printable

if TYPE_CHECKING:
    from tracekit.report.layout import Block
    from tracekit.run import Run

_Command = TypeVar("_Command", bound=Callable[..., None])

# click's own checks would refuse a path in words other than ours.
PATH = click.Path(path_type=Path, readable=False)
paths_argument = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")


def reading_options(command: _Command) -> _Command:
    for option in (
        click.option("--scheduler", metavar="ADDRESS", help="Read the ranks on this Dask cluster."),
        click.option(
            "--jobs", type=click.IntRange(1), metavar="N", help="Ranks read at once. [default: cores, up to 8]"
        ),
        click.option(
            "--rules", multiple=True, type=PATH, metavar="FILE", help="A TOML file of your own category rules."
        ),
    ):
        command = option(command)
    return command


class Refusal(click.ClickException):
    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        try:
            click.echo(f"tracekit: {printable(self.message)}", err=True)
        except OSError:  # the exit status must still say it
            _discard(sys.stderr)


def load(
    paths: Sequence[Path], rules: Sequence[Path] = (), jobs: int | None = None, scheduler: str | None = None
) -> Run:
    from tracekit.inputs import list_files
    from tracekit.rules.categories.custom import load_rules
    from tracekit.run import load_run
    from tracekit.workers import Workers

    with progress_bar(list_files(paths)) as progress:
        return load_run(paths, load_rules(rules), Workers(jobs, scheduler), progress)


def for_terminal(blocks: Iterable[Block]) -> str:
    from tracekit.report.terminal import render

    on_terminal = sys.stdout is not None and sys.stdout.isatty()
    return render(blocks, on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb")


def _discard(stream: IO[str]) -> None:
    """Python flushes again as it exits, and must find somewhere for the text to go."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def echo(text: str) -> None:
    if sys.stdout is None:
        raise Refusal("standard output is closed. Send it to a file or a terminal.")
    encoding = sys.stdout.encoding or "utf-8"
    try:
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise Refusal(f"standard output cannot be written ({error.strerror}). Check the space there.") from error
