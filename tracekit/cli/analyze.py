"""tracekit analyze, and tracekit demo."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracekit.cli.common import echo, for_terminal, json_option, load, paths_argument, reading_options

if TYPE_CHECKING:
    from tracekit.run import Run

_DEMO = Path(__file__).parent.parent / "demo"


@click.command()
@paths_argument
@json_option
@reading_options
def analyze(paths: Sequence[Path], as_json: bool, **reading: Any) -> None:
    """Explain one run.

    Each PATH is a profiler trace, a memory snapshot, a DeepSpeed config, a log, or a folder of them.
    """
    _show(load(paths, **reading), as_json)


@click.command()
@json_option
def demo(as_json: bool) -> None:
    """Analyse a real ZeRO-3 out-of-memory error that ships with tracekit."""
    _show(load([_DEMO]), as_json)


def _show(run: Run, as_json: bool) -> None:
    from tracekit.report import document, of_run

    echo(json.dumps(document.run_document(run), indent=2) if as_json else for_terminal(of_run.blocks(run)))
