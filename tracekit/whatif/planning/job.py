"""The settings of a planned job: the user's, over those of a DeepSpeed config, over the defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tracekit.errors import TracekitError
from tracekit.evidence.model import Model, has_example_inputs
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.privacy import without_secrets
from tracekit.scenario import Scenario
from tracekit.settings import ADAMW, BF16, FP32, NVME, SETTINGS, Changes, Times
from tracekit.units import HALF_BYTES
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.changed_job import changed_scenario
from tracekit.whatif.planning.config_coverage import unmodelled_keys

_OFFLOAD_KEYS = ("offload_optimizer", "offload_param")


@dataclass(frozen=True)
class PlannedJob:
    """A job whose model has not been counted yet. What the model itself decides is None in its `scenario`."""

    model: Model
    settings: Changes
    scenario: Scenario
    deepspeed_config: dict[str, Any] | None  # It has the settings written into it.
    unmodelled_keys: tuple[str, ...]  # These are in that config.
    gpu: str | None
    capacity: int | None
    host_ram: int | None


def planned_job(
    model: Model,
    config: DeepSpeedConfig | None,
    changes: Changes,
    gpu: str | None,
    capacity: int | None,
    host_ram: int | None,
) -> PlannedJob:
    """Decides the job's settings, or raises TracekitError if they exclude each other."""
    if multiple := next((key for key, value in changes.items() if isinstance(value, Times)), None):
        raise TracekitError(multiple, "a plan has no present value to multiply", "Give a count")
    if has_example_inputs(model) and (decided := [key for key in ("sequence_length", "padding") if key in changes]):
        raise TracekitError(decided[0], "the example inputs decide this", "Leave it out, and give inputs of that kind")
    if changes.get("fsdp") and (config or "zero_stage" in changes):
        raise TracekitError("fsdp", "a job uses either FSDP or DeepSpeed", "Leave out one of them")
    settings = (_settings_in(config, changes) if config else {}) | changes
    # Any size lets the checks pass that ask whether the model's is known.
    undecided = Scenario(parameters=1, micro_batch=1, sequence_length=1, is_simulated=True)
    checked = changed_scenario(undecided, settings)
    if checked.fsdp and checked.has_other_offload:
        settings |= dict.fromkeys(_OFFLOAD_KEYS, True)
    left_to_model: Changes = dict.fromkeys(("micro_batch", "sequence_length", "precision", "attention"))
    scenario = checked.with_values(left_to_model | settings)
    document = _with_settings(config, settings) if scenario.framework == DEEPSPEED else None
    unmodelled = unmodelled_keys(config) if config else ()
    return PlannedJob(model, settings, scenario, document, unmodelled, gpu, capacity, host_ram)


def _settings_in(config: DeepSpeedConfig, changes: Changes) -> Changes:
    """Returns the settings that a config decides. Its sizes and switches are read from it later."""
    if config.stage is None and "zero_stage" not in changes:
        raise TracekitError(config.path, 'its stage is "auto"', "Add --set zero_stage=N")
    settings: Changes = {"zero_stage": config.stage, "micro_batch": config.micro_batch, "world_size": config.world_size}
    for key in _OFFLOAD_KEYS:
        device = config.get(SETTINGS[key].spellings[DEEPSPEED])
        if getattr(config, key):  # The lower stages keep an optimizer in RAM, whatever its device.
            settings[key] = NVME if device == NVME and changes.get("zero_stage", config.stage) == 3 else True
    if config.weight_bytes:
        settings["precision"] = BF16 if config.weight_bytes == HALF_BYTES else FP32
    settings = {key: value for key, value in settings.items() if value is not None}
    return settings | _accumulation(config, settings | changes)


def _accumulation(config: DeepSpeedConfig, settings: Changes) -> Changes:
    """Returns the batch's settings that follow from the config's global batch, as DeepSpeed works them out."""
    total, steps = config.count(config_keys.GLOBAL_BATCH), settings.get(config_keys.ACCUMULATION, config.accumulation)
    ranks, batch = settings.get("world_size", 1), settings.get("micro_batch")
    if not total or not isinstance(ranks, int) or not isinstance(steps, int | None):
        return {config_keys.ACCUMULATION: steps or 1}
    if isinstance(batch, int):
        return {config_keys.ACCUMULATION: steps or max(1, total // (batch * ranks))}
    return {config_keys.ACCUMULATION: steps or 1, "micro_batch": max(1, total // (ranks * (steps or 1)))}


def _with_settings(config: DeepSpeedConfig | None, settings: Changes) -> dict[str, Any]:
    """Returns the config that the job would run with. Without one of the user's, all else has DeepSpeed's default."""
    given = config.document if config and config.document else {}
    document: dict[str, Any] = without_secrets(
        {key: given[key] for key in given if config_keys.TRAINING_SECTIONS.fullmatch(key)}
    )
    document.pop(config_keys.GLOBAL_BATCH, None)  # It follows from the other three.
    if settings.get("optimizer", ADAMW) != ADAMW:
        document.pop("optimizer", None)  # It would overrule the script's choice.
    is_wide = settings.get("precision") == FP32
    if is_wide or not (config and config.weight_bytes == HALF_BYTES):
        document = {key: value for key, value in document.items() if key not in ("bfloat16", "fp16")}
        document["bf16"] = {"enabled": not is_wide}
    values = {SETTINGS[key].spellings.get(DEEPSPEED): SETTINGS[key].written(value) for key, value in settings.items()}
    for block in (config_keys.OFFLOAD_OPTIMIZER, config_keys.OFFLOAD_PARAM):
        if "pin_memory" in settings and values.get(f"{block}.device", "none") != "none":
            values[f"{block}.pin_memory"] = SETTINGS["pin_memory"].written(settings["pin_memory"])
    for dotted, value in values.items():
        if dotted:
            _put(document, dotted.split("."), value)
    return document


def _put(block: dict[str, Any], names: list[str], value: Any) -> None:
    *outer, last = names
    for name in outer:
        if not isinstance(block.get(name), dict):
            block[name] = {}
        block = block[name]
    block[last] = value
