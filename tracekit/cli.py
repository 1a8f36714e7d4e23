"""Arguments in, library call, exit status out. Heavy modules are imported by the commands that need them."""

from __future__ import annotations

import difflib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from tracekit._version import __version__
from tracekit.errors import TracekitError
from tracekit.report.progress import progress_bar
from tracekit.report.text import printable

if TYPE_CHECKING:
    from tracekit.run import Run

_DEMO = Path(__file__).parent / "demo"

# click's own checks would refuse a path in words other than ours.
_PATH = click.Path(path_type=Path, readable=False)
_paths = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_PATH)
_rules = click.option(
    "--rules", multiple=True, type=_PATH, metavar="FILE", help="A TOML file of your own category rules."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")


class _Refusal(click.ClickException):
    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"tracekit: {printable(self.message)}", err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TracekitError as error:
            raise _Refusal(str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(130)  # click would exit with 1, which is kept for a tripped gate


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="tracekit %(version)s")
def main() -> None:
    """Name the GPU memory of a PyTorch or DeepSpeed run, and explain its out-of-memory error."""


@main.command()
@_paths
@_json
@_rules
def analyze(paths: Sequence[Path], as_json: bool, rules: Sequence[Path]) -> None:
    """Explain one run.

    Each PATH is a profiler trace, a memory snapshot, a DeepSpeed config, a log, or a folder of them.
    """
    _show(_load(paths, rules), as_json)


@main.command()
@_json
def demo(as_json: bool) -> None:
    """Analyse a real ZeRO-3 out-of-memory error that ships with tracekit."""
    _show(_load([_DEMO], ()), as_json)


@main.command()
@_paths
@click.option("--table", type=click.Choice(["allocations"]), required=True, help="The table to write.")
@click.option("-o", "--output", type=_PATH, required=True, metavar="FILE", help="A .csv or .parquet file.")
@_rules
def export(paths: Sequence[Path], table: str, output: Path, rules: Sequence[Path]) -> None:
    """Write a table as CSV or Parquet."""
    from tracekit.report.tables import allocations_table, check_destination, write_table

    check_destination(output, [*paths, *rules])
    run = _load(paths, rules)
    check_destination(output, run.files)
    write_table({"allocations": allocations_table}[table](run), output)
    for note in run.notes:
        click.echo(f"Note: {printable(note)}", err=True)


@main.command()
@click.argument("code", required=False)
def explain(code: str | None) -> None:
    """List the findings, or explain a finding, a category or a rule."""
    from tracekit.report.catalogue import overview, topics

    pages = topics()
    if code is not None and code not in pages:
        near = "".join(f"Did you mean {match}? " for match in difflib.get_close_matches(code, pages, 1))
        raise _Refusal(f"nothing is called {code!r}. {near}`tracekit explain` lists the names.")
    _print(overview() if code is None else pages[code])


def _load(paths: Sequence[Path], rules: Sequence[Path]) -> Run:
    from tracekit.analysis import load_run
    from tracekit.inputs import list_files

    with progress_bar(list_files(paths)) as progress:
        return load_run(paths, rules, progress)


def _show(run: Run, as_json: bool) -> None:
    from tracekit.report.document import document
    from tracekit.report.terminal import render

    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    _print(json.dumps(document(run), indent=2) if as_json else render(run, colour))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    except OSError as error:
        # Python flushes again as it exits, and must find somewhere for the text to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise _Refusal(f"standard output cannot be written ({error.strerror}). Check the space there.") from error
