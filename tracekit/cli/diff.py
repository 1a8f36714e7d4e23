"""tracekit diff."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tracekit.cli.common import PATH, echo, for_terminal, json_option, load, reading_options
from tracekit.cli.pictures import Pictures, picture_options
from tracekit.gate import FORMS, Gate
from tracekit.report.text import printable


def _gate(text: str) -> Gate:
    try:
        return Gate.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@json_option
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@click.option("--fail-on", "gates", multiple=True, type=_gate, metavar="GATE", help=f"Exit with 1 on: {FORMS}.")
@picture_options
@reading_options
def diff(
    a: Path,
    b: Path,
    as_json: bool,
    markdown: bool,
    gates: Sequence[Gate],
    html: Path | None,
    plot: Path | None,
    **reading: Any,
) -> None:
    """Explain what changed from run A to run B. Each is a file or a folder."""
    from tracekit.comparison import compare
    from tracekit.report import document, of_diff
    from tracekit.report import markdown as as_markdown

    if as_json and markdown:
        raise click.UsageError("--json and --markdown exclude each other.")
    pictures = Pictures(html, plot)
    pictures.check([a, b, *reading["rules"]])
    # Only the page needs more of a run than its summary.
    before, after = (load([path], **reading) if html else load([path], **reading).summarised() for path in (a, b))
    comparison = compare(before, after)
    pictures.write_diff(comparison)
    tripped = [reason for gate in gates if (reason := gate.tripped_by(comparison))]
    if as_json:
        echo(json.dumps(document.diff_document(comparison), indent=2))
    elif markdown:
        echo(as_markdown.render(of_diff.for_pull_request(comparison, tripped)))
    else:
        echo(for_terminal(of_diff.blocks(comparison)))
    for reason in tripped:
        click.echo(f"tracekit: failed on {printable(reason)}", err=True)
    click.get_current_context().exit(bool(tripped))
