"""`tracekit.plan()`, and the `Plan` that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from tracekit.api.analysis import Analysis, PathLike
from tracekit.api.predictions import Prediction
from tracekit.evidence.model import Model, OwnModule
from tracekit.parsers.model_config import read_model_config
from tracekit.report import terminal
from tracekit.report.export import json_predictions, plan_file
from tracekit.report.screens import plan as plan_screen
from tracekit.runs.logged_plan import plan_from
from tracekit.runs.planning import PlanAnswer, run_of
from tracekit.runs.predict import capacity_of, host_ram_of
from tracekit.units import format_bytes


class Plan(Prediction):
    """What `plan` expects of a job that has never run. `print()` it for the command's report, as `--all` gives it."""

    def __init__(self, answer: PlanAnswer) -> None:
        super().__init__(answer.prediction)
        self._planned = answer

    @cached_property
    def analysis(self) -> Analysis:
        """The simulated steps as a run, with its tables, its plots, `whatif` and `tune`."""
        return Analysis(run_of(self._planned.plan, self._planned.plan.job.sizes.name))

    def save(self, folder: PathLike) -> Path:
        """Writes the plan into a folder, as `tracekit plan -o` does, and returns the file."""
        return plan_file.save(self._planned.plan, Path(folder).expanduser())

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit plan --json` prints."""
        return json_predictions.plan_document(self._planned)

    def __str__(self) -> str:
        return terminal.render(plan_screen.screen(self._planned).everything())

    def _repr_html_(self) -> str:
        from tracekit.report import html

        return html.for_notebook(plan_screen.screen(self._planned))

    def __repr__(self) -> str:
        return f"<Plan {format_bytes(self.peak_bytes)}, fits={self.fits}, simulated>"


def plan(
    model: Any,
    config: PathLike | None = None,
    *,
    inputs: Any = None,
    loss: Callable[[Any], Any] | None = None,
    capacity: int | str | None = None,
    gpu: str | None = None,
    host_ram: int | str | None = None,
    **settings: bool | float | str | None,
) -> Plan:
    """Predicts a job that has never run, from its model's own code on tensors without data. It needs no GPU.

    Args:
        model: The path of a transformers config.json or of its folder, a model's name on the Hub, a transformers
            config, or a `torch.nn.Module`. A module may be on any device, the meta one included, and is not changed.
        config: The path of a DeepSpeed config. A job's log may stand for it or for the model, and gives its settings.
        inputs: One micro-batch for a module: a tensor, a tuple of arguments or a dict of them. A transformers model
            needs none.
        loss: Takes a module's output and returns the loss, if the module returns none.
        capacity: The GPU's memory, in bytes or such as "80GiB".
        gpu: A card whose memory to use instead, such as "H100" or "A100-40GB".
        host_ram: One machine's RAM, which its ranks share.
        settings: The keys and values of `tracekit plan --set`, such as lora_rank=16.

    Raises:
        TracekitError: The model cannot be found or run, the settings exclude each other, or the extra is missing.
    """
    size, ram = capacity_of(capacity, gpu), host_ram_of(host_ram)
    path = None if config is None else Path(config).expanduser()
    return Plan(plan_from(_model(model, inputs, loss), path, settings, gpu, size, ram))


def _model(given: Any, inputs: Any, loss: Callable[[Any], Any] | None) -> Model | str | Path:
    # These are told by their methods, since asking for their classes would import torch.
    if hasattr(given, "named_parameters"):
        return OwnModule(given, inputs, loss)
    if inputs is not None or loss is not None:
        raise TypeError("inputs and loss go with a module. For a config, set micro_batch and sequence_length")
    if hasattr(given, "to_json_string"):
        return read_model_config(type(given).__name__, given.to_json_string(use_diff=False))
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"the model is a path, a name, a transformers config or a module, not {type(given).__name__}")
    return given if isinstance(given, str) else Path(given)
