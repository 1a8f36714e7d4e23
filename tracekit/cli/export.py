"""tracekit export."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracekit.cli.common import PATH, load, paths_argument, reading_options
from tracekit.errors import TracekitError
from tracekit.report.files import check_destination
from tracekit.report.text import printable

if TYPE_CHECKING:
    from tracekit.run import Run

_TABLES = ("allocations", "operators", "modules", "timeline", "steps", "ranks", "findings")


@click.command()
@paths_argument
@click.option("--table", type=click.Choice(_TABLES), help="The table to write, to a .csv or .parquet file.")
@click.option("--perfetto", is_flag=True, help="Write the trace with a counter per category, to a .json or .json.gz.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="The rank for --perfetto. [default: the fullest]")
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="The file to write.")
@reading_options
def export(
    paths: Sequence[Path], table: str | None, perfetto: bool, rank: int | None, output: Path, **reading: Any
) -> None:
    """Write a table as CSV or Parquet, or a trace for Perfetto."""
    if perfetto == bool(table):
        raise click.UsageError("Give either --table NAME or --perfetto.")
    if table and rank is not None:
        raise click.UsageError("--rank goes with --perfetto. A table holds every rank.")
    check_destination(output, [*paths, *reading["rules"]], (".csv", ".parquet") if table else (".json", ".gz"))
    run = load(paths, **reading)
    check_destination(output, run.files)
    if table:
        from tracekit.report.tables import TABLES, write_table

        write_table(rows := TABLES[table](run), output)
        if rows.is_empty():
            click.echo(f"Note: The input gives no {table}, so the table has no rows.", err=True)
    else:
        _write_for_perfetto(run, rank, output)
    for note in run.notes:
        click.echo(f"Note: {printable(note)}", err=True)


def _write_for_perfetto(run: Run, rank: int | None, output: Path) -> None:
    from tracekit.history import choose_devices, history_of
    from tracekit.report import perfetto

    devices = [device for device in choose_devices(run, rank, None) if device.footprint]
    histories = [found for one in devices if one.rank == devices[0].rank and (found := history_of(run, one))]
    if not histories:
        remedy = "Record a snapshot, or a trace with profile_memory=True"
        raise TracekitError(run.files[0], "no allocations were recorded, so there is nothing to count", remedy)
    perfetto.write(histories, output)
    if len({device.rank for device in devices}) > 1:
        click.echo(f"Note: This is rank {devices[0].rank}. --rank chooses another.", err=True)
