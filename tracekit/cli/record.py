"""tracekit record."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from tracekit.cli.common import PATH
from tracekit.record.options import Options
from tracekit.report.text import printable


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="A new folder for the recording.")
@click.option("--steps", type=click.IntRange(0), default=Options.steps, show_default=True, help="Steps to trace.")
@click.option("--stacks", is_flag=True, help="Put Python stacks in the trace too. They name modules, and slow it.")
@click.option(
    "--max-entries",
    type=click.IntRange(1000, 10**9),
    default=Options.max_entries,
    show_default=True,
    metavar="N",
    help="Allocator events kept for each GPU.",
)
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def record(output: Path, steps: int, stacks: bool, max_entries: int, command: Sequence[str]) -> None:
    """Run a training job unedited, and record every rank. Exits with the job's own status.

    \b
    tracekit record -o run -- python train.py
    tracekit record -o run -- torchrun --nproc-per-node 8 train.py
    """
    from tracekit.record.folder import recorded_files
    from tracekit.record.launch import run_job

    status = run_job(command, Options(str(output.absolute()), steps, stacks, max_entries))
    files = recorded_files(output)
    if any(path.suffix != ".json" for path in files):
        message = f"recorded. Next: tracekit analyze {shlex.quote(str(output))}"
    elif files:
        message = (
            "no memory was recorded: a job without a GPU needs a second optimizer step, "
            "and no profiler of its own before that"
        )
    else:
        message = (
            "only the log was recorded: no process used a GPU or took an "
            "optimizer step (python -I, -E and -S keep the recorder out)"
        )
    click.echo(f"tracekit: {printable(message)}", err=True)
    click.get_current_context().exit(status)
