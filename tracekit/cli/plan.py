"""tracekit plan."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from tracekit.cli.common import PATH, all_option, echo, for_terminal, json_option, verbose_option
from tracekit.cli.whatif import KEYS, room_options, set_option, settings_in
from tracekit.settings import parse_changes


@click.command(epilog=KEYS)
@click.argument("model")
@click.argument("config", type=PATH, required=False)
@set_option("A setting of the job.")
@room_options
@click.option("-o", "--output", type=PATH, metavar="DIR", help="Save the plan here, for the other commands to read.")
@all_option
@json_option
@verbose_option
def plan(
    model: str,
    config: Path | None,
    assignments: Sequence[str],
    capacity: str | None,
    gpu: str | None,
    host_ram: str | None,
    output: Path | None,
    show_all: bool,
    as_json: bool,
) -> None:
    """Predict a job that has never run. It needs no GPU and no weights.

    MODEL is a transformers config.json, its folder, or a model's name on the Hub. CONFIG is DeepSpeed's.
    A job's log may stand for either, and gives its settings and its GPU.
    """
    from tracekit.report.export import json_predictions, plan_file
    from tracekit.report.export.json_text import to_json
    from tracekit.report.screens import plan as plan_screen
    from tracekit.runs.logged_plan import plan_from
    from tracekit.runs.predict import capacity_of, host_ram_of

    settings, size, ram = settings_in(assignments), capacity_of(capacity, gpu), host_ram_of(host_ram)
    parse_changes(settings)  # A mistake is refused before anything is fetched.
    if output:
        plan_file.check_folder(output, [Path(model), *filter(None, [config])])
    answer = plan_from(model, config, settings, gpu, size, ram)
    if output:
        plan_file.save(answer.plan, output)
    if as_json:
        echo(to_json(json_predictions.plan_document(answer)))
    else:
        echo(for_terminal(plan_screen.screen(answer), show_all))
