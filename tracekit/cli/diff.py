"""tracekit diff."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tracekit.cli.common import INPUT, all_option, json_option, load, reading_options
from tracekit.cli.gating import Output, gate_options
from tracekit.cli.pictures import Pictures, picture_options
from tracekit.inputs.sources import PathOrUrl


@click.command()
@click.argument("a", type=INPUT)
@click.argument("b", type=INPUT)
@all_option
@json_option
@gate_options("regression, peak=5%, peak=500MiB or step-time=10%")
@picture_options
@reading_options
def diff(
    a: PathOrUrl,
    b: PathOrUrl,
    show_all: bool,
    as_json: bool,
    markdown: bool,
    gates: Sequence[str],
    html: Path | None,
    plot: Path | None,
    **reading: Any,
) -> None:
    """Explain what changed from run A to run B. Each is a file, folder, archive or URL, or - for standard input."""
    from tracekit.gates.gate import gate_for_diff
    from tracekit.gates.on_diff import judge_diff
    from tracekit.inputs.workspace import refuse_standard_input_twice
    from tracekit.report.screens import diff as diff_screen
    from tracekit.runs.compare import compare

    output, parsed_gates = Output(as_json, markdown, show_all), [gate_for_diff(text) for text in gates]
    refuse_standard_input_twice(a, b)
    pictures = Pictures(html, plot)
    pictures.check([a, b, *reading["rules"]])
    # Only the page needs a run's large tables, so without --html they are dropped at once.
    before, after = (load([path], **reading) if html else load([path], **reading).without_tables() for path in (a, b))
    comparison = compare(before, after)
    pictures.write_diff(comparison)
    outcomes = [judge_diff(gate, comparison) for gate in parsed_gates]
    screen, names = diff_screen.screen(comparison), diff_screen.run_names(comparison)
    output.finish(comparison, screen, names, outcomes)
