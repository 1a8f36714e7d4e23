"""tracekit analyze, and tracekit demo."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tracekit.cli.common import echo, for_terminal, json_option, load, paths_argument, reading_options
from tracekit.cli.pictures import Pictures, picture_options

_DEMO = Path(__file__).parent.parent / "demo"


@click.command()
@paths_argument
@json_option
@picture_options
@reading_options
def analyze(paths: Sequence[Path], as_json: bool, html: Path | None, plot: Path | None, **reading: Any) -> None:
    """Explain one run.

    Each PATH is a profiler trace, a memory snapshot, a DeepSpeed config, a log, or a folder of them.
    """
    _show(paths, as_json, Pictures(html, plot), reading)


@click.command()
@json_option
@picture_options
def demo(as_json: bool, html: Path | None, plot: Path | None) -> None:
    """Analyse a real ZeRO-3 out-of-memory error that ships with tracekit."""
    _show([_DEMO], as_json, Pictures(html, plot), {})


def _show(paths: Sequence[Path], as_json: bool, pictures: Pictures, reading: dict[str, Any]) -> None:
    from tracekit.report import document, of_run

    pictures.check([*paths, *reading.get("rules", ())])
    run = load(paths, **reading)
    pictures.write_run(run)
    echo(json.dumps(document.run_document(run), indent=2) if as_json else for_terminal(of_run.blocks(run)))
