"""What the commands share: options, loading a run, and printing."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import click

from tracekit.cli.progress import download_bar, progress_bar
from tracekit.inputs.sources import PathOrUrl, local_path, path_or_url
from tracekit.parsers.snapshot.head_start import SNAPSHOT_HEAD_START
from tracekit.parsers.trace.head_start import TRACE_HEAD_START
from tracekit.prose import printable

if TYPE_CHECKING:
    from tracekit.inputs.workspace import Workspace
    from tracekit.report.blocks import Block, Screen
    from tracekit.runs.run import Run

# click's context keeps the command's `Workspace`, its folder of temporary files, under this key.
WORKSPACE = "tracekit.workspace"
# Windows has no SIGHUP.
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SHELL_STATUS_BASE = 128  # A shell reports an end by signal N as this plus N.

_Command = TypeVar("_Command", bound=Callable[..., None])


class _PathType(click.Path):
    """A path that the shell can complete. It skips click's checks, so that tracekit words any error itself."""

    def __init__(self, read: Callable[[str], PathOrUrl]) -> None:
        super().__init__()
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._read(value)


PATH = _PathType(local_path)
INPUT = _PathType(path_or_url)
paths_argument = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=INPUT)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
all_option = click.option("--all", "show_all", is_flag=True, help="Show every finding, table and note.")


class _PrintableFormatter(logging.Formatter):
    """Escapes control characters, since a message may quote a name from a capture."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


def _log_to_stderr(context: click.Context, _: click.Parameter, is_wanted: bool) -> None:
    """Shows tracekit's debug log until the command ends. It is the callback of -v."""
    logger = logging.getLogger("tracekit")
    if not is_wanted or logger.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(name)s: %(message)s"))
    context.call_on_close(partial(logger.setLevel, logger.level))
    context.call_on_close(partial(logger.removeHandler, handler))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)


verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_log_to_stderr,
    help="Log each decision to standard error.",
)


def reading_options(command: _Command) -> _Command:
    """Adds -v to a command, and --rules, --jobs and --scheduler, which it passes on to `load`."""
    for option in (
        verbose_option,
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


def begin_reading(paths: Sequence[PathOrUrl]) -> None:
    """Has a second process start on a large capture, while this one is still importing the analysis."""
    files = [path for path in paths if isinstance(path, Path)]
    SNAPSHOT_HEAD_START.begin(files)
    TRACE_HEAD_START.begin(files)


def load(
    paths: Sequence[PathOrUrl], rules: Sequence[Path] = (), jobs: int | None = None, scheduler: str | None = None
) -> Run:
    """Reads a run, with a progress bar if that takes a while."""
    from tracekit.inputs.folders import list_files
    from tracekit.inputs.workspace import STANDARD_INPUT
    from tracekit.parsers.bounds import Bounds
    from tracekit.rules.custom import load_rules
    from tracekit.runs.load import load_run
    from tracekit.runs.workers import Workers

    own_rules, workspace, bounds = load_rules(rules), _workspace(), Bounds.from_environment()
    if STANDARD_INPUT in paths and sys.stdin is not None and sys.stdin.isatty():
        click.echo("Paste the log, and then press Ctrl-D.", err=True)
    with progress_bar(list_files(workspace.locate(path, bounds).path for path in paths)) as progress:
        return load_run(paths, own_rules, Workers(jobs, scheduler), progress, workspace)


def _workspace() -> Workspace:
    """Returns the command's workspace, which is removed however the command ends."""
    from tracekit.inputs.workspace import Workspace

    context = click.get_current_context()
    if WORKSPACE not in context.meta:
        context.with_resource(_exiting_on_signals())
        context.meta[WORKSPACE] = Workspace(download_bar)
        context.call_on_close(context.meta[WORKSPACE].close)
    workspace: Workspace = context.meta[WORKSPACE]
    return workspace


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into an exit, which ends the workers and removes temporary and partial files."""
    is_main = threading.current_thread() is threading.main_thread()
    # A signal that is ignored, as under nohup, stays so.
    taken = [number for number in _ENDING_SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]

    def leave(received: int, _: object) -> None:
        for number in taken:  # A second signal must not interrupt the cleaning up.
            signal.signal(number, signal.SIG_IGN)
        raise SystemExit(_SHELL_STATUS_BASE + received)

    for number in taken:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


class Refusal(click.ClickException):
    """An error that is shown as one line on standard error, with exit status 2."""

    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        try:
            click.echo(f"tracekit: {printable(self.message)}", err=True)
        except OSError:  # The exit status must still say it.
            _discard(sys.stderr)


def for_terminal(screen: Screen, show_all: bool, ending: Sequence[Block] = ()) -> str:
    """Returns a screen as text, in colour if standard output is a terminal that wants it."""
    from tracekit.report.first_screen import first_screen
    from tracekit.report.terminal import render

    blocks = [*screen.everything(), *ending] if show_all else first_screen(screen, ending)
    on_terminal = sys.stdout is not None and sys.stdout.isatty()
    return render(blocks, on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb")


def echo(text: str) -> None:
    """Prints text, with escapes for what the terminal's encoding lacks. A closed pipe is no error."""
    if sys.stdout is None:
        raise Refusal("standard output is closed. Send it to a file or a terminal.")
    encoding = sys.stdout.encoding or "utf-8"
    try:
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise Refusal(f"standard output cannot be written ({error.strerror}). Check the space there.") from error


def _discard(stream: IO[str]) -> None:
    """Points a stream at the null device. Python flushes again as it exits, and the text must have somewhere to go."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
