"""tracekit whatif."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tracekit.cli.common import PATH, Refusal, echo, for_terminal, json_option, load, paths_argument, reading_options
from tracekit.whatif.keys import KEYS, parse_changes


@click.command(epilog=f"Keys: {', '.join(KEYS)}.")
@paths_argument
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting to change.")
@click.option("--capacity", metavar="SIZE", help="The GPU's memory, such as 80GiB.")
@click.option("--write-config", type=PATH, metavar="FILE", help="Write the DeepSpeed config with the change.")
@json_option
@reading_options
def whatif(
    paths: Sequence[Path],
    assignments: Sequence[str],
    capacity: str | None,
    write_config: Path | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Predict the peak after a change. With no --set, predict what a failed job needs, and rank its fixes."""
    from tracekit.report import of_whatif
    from tracekit.report.files import check_destination, writing
    from tracekit.whatif.outlook import capacity_of, look_ahead

    settings, size = _settings(assignments), capacity_of(capacity)
    parse_changes(settings)  # before the captures are read, which can take a while
    run = load(paths, **reading)
    outlook = look_ahead(run, settings, size)
    if write_config:
        check_destination(write_config, [*run.files, *reading["rules"]])
        config, notes = outlook.config(str(write_config))
        with writing(write_config) as file:
            file.write(json.dumps(config, indent=2).encode() + b"\n")
        outlook = replace(outlook, notes=[*outlook.notes, f"Wrote {write_config}.", *notes])
    echo(json.dumps(of_whatif.document(outlook), indent=2) if as_json else for_terminal(of_whatif.blocks(outlook)))


def _settings(assignments: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals or settings.setdefault(key, value) != value:
            problem = f"{key} is set twice" if equals else "not of the form KEY=VALUE"
            raise Refusal(f"--set {assignment}: {problem}. Give each setting once, as in --set micro_batch=2.")
    return settings
