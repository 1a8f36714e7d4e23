"""Arguments in, library call, exit status out. Heavy modules are imported by the commands that need them."""

from __future__ import annotations

import atexit
import gc
from typing import Any

import click

from tracekit._version import __version__
from tracekit.cli import analyze, diff, explain, export, record, whatif
from tracekit.cli.common import Refusal
from tracekit.errors import TracekitError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # Nearly all that a command makes lives to its end, and the collector would scan it again and again.
        thresholds = gc.get_threshold()
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except TracekitError as error:
            raise Refusal(str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(130)  # click would exit with 1, which is kept for a tripped gate
        finally:
            gc.set_threshold(*thresholds)


@click.group(
    cls=_Commands,
    commands=[analyze.analyze, analyze.demo, diff.diff, explain.explain, export.export, record.record, whatif.whatif],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="tracekit %(version)s")
def main() -> None:
    """Name the GPU memory of a PyTorch or DeepSpeed run, and explain its out-of-memory error."""
