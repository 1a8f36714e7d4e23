"""tracekit tune."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracekit.cli.common import (
    PATH,
    all_option,
    begin_reading,
    echo,
    for_terminal,
    json_option,
    load,
    paths_argument,
    reading_options,
)
from tracekit.cli.pictures import Pictures
from tracekit.cli.whatif import KEYS, room_options, set_option, settings_in
from tracekit.cli.write_config import write_config
from tracekit.inputs.sources import PathOrUrl
from tracekit.report.files import PLOT, check_destination
from tracekit.settings import parse_changes

if TYPE_CHECKING:
    from tracekit.runs.tuning import TuneAnswer


@click.command(epilog=KEYS)
@paths_argument
@set_option("A setting that every candidate must have.")
@room_options
@click.option(
    "--write-config", "config_path", type=PATH, metavar="FILE", help="Write the first candidate's DeepSpeed config."
)
@click.option("--plot", type=PATH, metavar="FILE", help="Also draw step time against memory, as a .png or .svg file.")
@click.option("--html", type=PATH, metavar="FILE", help="Also write a page with this answer, and the run behind it.")
@all_option
@json_option
@reading_options
def tune(
    paths: Sequence[PathOrUrl],
    assignments: Sequence[str],
    capacity: str | None,
    gpu: str | None,
    host_ram: str | None,
    config_path: Path | None,
    plot: Path | None,
    html: Path | None,
    show_all: bool,
    as_json: bool,
    **reading: Any,
) -> None:
    """Rank the settings that keep the global batch, fastest that fits first."""
    begin_reading(paths)
    from tracekit.report.export import json_predictions
    from tracekit.report.export.json_text import to_json
    from tracekit.report.screens import tune as tune_screen
    from tracekit.runs.predict import capacity_of, host_ram_of
    from tracekit.runs.tuning import config_of_the_best, tune_run

    settings, size, ram = settings_in(assignments), capacity_of(capacity, gpu), host_ram_of(host_ram)
    parse_changes(settings)  # A mistake is refused before the captures are read.
    if plot:
        check_destination(plot, [], PLOT)
    page = Pictures(html, plot=None)
    page.check([*paths, *reading["rules"]])
    run = load(paths, **reading)
    answer = tune_run(run, size, ram, settings, gpu)
    if config_path:
        config = config_of_the_best(answer, str(config_path))
        answer = write_config(answer, config, config_path, [*run.files, *reading["rules"]])
    if plot:
        check_destination(plot, run.files, PLOT)
        _draw(answer, plot)
    page.write_run(run, answer)
    if as_json:
        echo(to_json(json_predictions.tune_document(answer)))
    else:
        echo(for_terminal(tune_screen.screen(answer), show_all))


def _draw(answer: TuneAnswer, path: Path) -> None:
    from tracekit.report.plots import figure
    from tracekit.report.screens import tune as tune_screen

    figure.write([figure.of_tuning(answer)], tune_screen.screen(answer).answer, path)
