"""tracekit analyze, and tracekit demo."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tracekit.cli.common import (
    all_option,
    begin_reading,
    json_option,
    load,
    paths_argument,
    reading_options,
    verbose_option,
)
from tracekit.cli.gating import Output, gate_options
from tracekit.cli.pictures import Pictures, picture_options
from tracekit.inputs.sources import PathOrUrl

_DEMO = Path(__file__).parent.parent / "demo"


@click.command()
@paths_argument
@all_option
@json_option
@gate_options("peak=70GiB or step-time=800ms")
@picture_options
@reading_options
def analyze(
    paths: Sequence[PathOrUrl],
    show_all: bool,
    as_json: bool,
    markdown: bool,
    gates: Sequence[str],
    html: Path | None,
    plot: Path | None,
    **reading: Any,
) -> None:
    """Explain one run.

    Each PATH is a profiler trace, a memory snapshot, a DeepSpeed config, a log, or a folder, tar or zip archive of
    them. It may be an s3://, gs:// or https:// URL, and - is standard input.
    """
    begin_reading(paths)
    _show(paths, Output(as_json, markdown, show_all), gates, Pictures(html, plot), reading)


@click.command()
@all_option
@json_option
@picture_options
@verbose_option
def demo(show_all: bool, as_json: bool, html: Path | None, plot: Path | None) -> None:
    """Analyse the recording of a real out-of-memory error, which ships with tracekit."""
    _show([_DEMO], Output(as_json, show_all=show_all), (), Pictures(html, plot), {})


def _show(
    paths: Sequence[PathOrUrl], output: Output, gate_texts: Sequence[str], pictures: Pictures, reading: dict[str, Any]
) -> None:
    """Reads a run, writes its pictures, prints its report and judges its gates."""
    from tracekit.gates.gate import gate_for_run
    from tracekit.gates.on_run import judge_run
    from tracekit.report.screens import run as run_screen

    gates = [gate_for_run(text) for text in gate_texts]
    pictures.check([*paths, *reading.get("rules", ())])
    run = load(paths, **reading)
    pictures.write_run(run)
    outcomes = [judge_run(gate, run) for gate in gates]
    output.finish(run, run_screen.screen(run), f"Run: {run.name}.", outcomes)
