"""Predictions from the fixtures beside the same jobs, really run with the change."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

import tracekit
from tracekit.units import GIB

FIXTURES = Path(__file__).parent.parent / "fixtures"
# Each has the capture, the settings, and the changed job's own counters.
RUNS: list[dict[str, Any]] = json.loads((FIXTURES / "changed-runs.json").read_text())


def described(run: dict[str, Any]) -> str:
    """Spells a run's settings as `--set` takes them, or as "none"."""
    return " ".join(f"{key}={value}" for key, value in run["set"].items()) or "none"


def predict(run: dict[str, Any], analyses: dict[str, tracekit.Analysis]) -> dict[str, Any]:
    """Predicts one changed run from its capture. `analyses` keeps each capture's analysis for the next call."""
    if run["case"] not in analyses:
        folder = FIXTURES / run["case"]
        inputs = [folder / name for name in ("rank0.snapshot.pickle.gz", "rank0.log", "ds_config.json")]
        analyses[run["case"]] = tracekit.analyze(*(path for path in inputs if path.exists()))
    return analyses[run["case"]].whatif(**run["set"]).to_dict()


@click.command()
def main() -> None:
    """Prints a Markdown table."""
    analyses: dict[str, tracekit.Analysis] = {}
    click.echo(
        "| Capture | Change | Predicted, GiB | Measured | Error | Error in reserved |\n|---|---|--:|--:|--:|--:|"
    )
    for run in RUNS:
        found = predict(run, analyses)
        # Adding zero turns -0.0 into 0.0, which prints with a plus.
        errors = [round(found[key] / run[key] - 1, 3) + 0.0 for key in ("peak_bytes", "reserved_bytes")]
        sizes = f"{found['peak_bytes'] / GIB:.2f} | {run['peak_bytes'] / GIB:.2f}"
        click.echo(f"| {run['case']} | {described(run)} | {sizes} | {errors[0]:+.1%} | {errors[1]:+.1%} |")


if __name__ == "__main__":
    main()
