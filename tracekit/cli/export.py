"""tracekit export."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tracekit.cli.common import PATH, load, paths_argument, reading_options
from tracekit.report.text import printable

_TABLES = ("allocations", "operators", "modules", "timeline", "steps", "ranks", "findings")


@click.command()
@paths_argument
@click.option("--table", type=click.Choice(_TABLES), required=True, help="The table to write.")
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="A .csv or .parquet file.")
@reading_options
def export(paths: Sequence[Path], table: str, output: Path, **reading: Any) -> None:
    """Write a table as CSV or Parquet."""
    from tracekit.report.files import check_destination
    from tracekit.report.tables import TABLES, write_table

    check_destination(output, [*paths, *reading["rules"]], (".csv", ".parquet"))
    run = load(paths, **reading)
    check_destination(output, run.files)
    write_table(TABLES[table](run), output)
    for note in run.notes:
        click.echo(f"Note: {printable(note)}", err=True)
