"""The `tracekit` command. Each subcommand imports the heavy modules itself, so that `--help` is quick."""

from __future__ import annotations

import atexit
import gc
from typing import Any

import click

from tracekit._version import __version__
from tracekit.cli import analyze, diff, explain, export, plan, record, tune, whatif
from tracekit.cli.common import WORKSPACE, Refusal, verbose_option
from tracekit.errors import TracekitError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# This is the shell's status for Ctrl-C. click would exit with 1, which is kept for a tripped gate.
_INTERRUPTED = 130


class _Commands(click.Group):
    """Runs a subcommand, and turns a `TracekitError` or Ctrl-C into its exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        # Nearly all that a command makes lives to its end, and Python's gc would scan it again and again.
        thresholds = gc.get_threshold()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except TracekitError as error:
            workspace = ctx.meta.get(WORKSPACE)
            raise Refusal(workspace.shown(str(error)) if workspace else str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        finally:
            gc.set_threshold(*thresholds)


@click.group(
    cls=_Commands,
    commands=[
        analyze.analyze,
        analyze.demo,
        diff.diff,
        explain.explain,
        export.export,
        plan.plan,
        record.record,
        tune.tune,
        whatif.whatif,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@verbose_option
@click.version_option(__version__, message="tracekit %(version)s")
def main() -> None:
    """Name the GPU memory of a PyTorch or DeepSpeed run, and explain its out-of-memory error."""
