"""tracekit whatif."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from tracekit.cli import completion
from tracekit.cli.common import (
    PATH,
    Refusal,
    all_option,
    echo,
    for_terminal,
    json_option,
    load,
    paths_argument,
    reading_options,
)
from tracekit.cli.write_config import with_config_written
from tracekit.gpus import GPU_NAMES
from tracekit.inputs.sources import PathOrUrl
from tracekit.settings import SETTINGS, parse_changes

KEYS = f"Keys: {', '.join(SETTINGS)}."

_Command = TypeVar("_Command", bound=Callable[..., None])


def room_options(command: _Command) -> _Command:
    """Adds --capacity, --gpu and --host-ram to a command."""
    capacity = click.option("--capacity", metavar="SIZE", help="The GPU's memory as torch reports it, such as 79GiB.")
    gpu = click.option(
        "--gpu",
        metavar="NAME",
        shell_complete=completion.gpus,
        help=f"A card whose memory to use: {', '.join(GPU_NAMES)}.",
    )
    host_ram = click.option("--host-ram", metavar="SIZE", help="One machine's RAM, which its ranks share.")
    return capacity(gpu(host_ram(command)))


def set_option(help_text: str) -> Callable[[_Command], _Command]:
    """Returns the option --set, whose values `settings_in` reads."""
    return click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", shell_complete=completion.settings, help=help_text
    )


@click.command(epilog=KEYS)
@paths_argument
@set_option("A setting to change.")
@room_options
@click.option("--write-config", type=PATH, metavar="FILE", help="Write the DeepSpeed config with the change.")
@all_option
@json_option
@reading_options
def whatif(
    paths: Sequence[PathOrUrl],
    assignments: Sequence[str],
    capacity: str | None,
    gpu: str | None,
    host_ram: str | None,
    write_config: Path | None,
    show_all: bool,
    as_json: bool,
    **reading: Any,
) -> None:
    """Predict the peak, host RAM and step time after a change. With no --set, rank a failed job's fixes."""
    from tracekit.report.export import json_predictions
    from tracekit.report.export.json_text import to_json
    from tracekit.report.screens import whatif as whatif_screen
    from tracekit.runs.predict import capacity_of, host_ram_of, predict_run

    settings, size, ram = settings_in(assignments), capacity_of(capacity, gpu), host_ram_of(host_ram)
    parse_changes(settings)  # A mistake is refused before the captures are read, which can take a while.
    run = load(paths, **reading)
    answer = predict_run(run, settings, size, ram, gpu)
    if write_config:
        inputs = [*run.files, *reading["rules"]]
        answer = with_config_written(
            answer, write_config, inputs, lambda more: predict_run(run, {**settings, **more}, size, ram, gpu)
        )
    if as_json:
        echo(to_json(json_predictions.whatif_document(answer)))
    else:
        echo(for_terminal(whatif_screen.screen(answer), show_all))


def settings_in(assignments: Sequence[str]) -> dict[str, str]:
    """Returns the value of each key in the --set options, and refuses a key that has two."""
    settings: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals or settings.setdefault(key, value) != value:
            problem = f"{key} is set twice" if equals else "not of the form KEY=VALUE"
            raise Refusal(f"--set {assignment}: {problem}. Give each setting once, as in --set micro_batch=2.")
    return settings
