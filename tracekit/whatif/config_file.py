"""The user's DeepSpeed config, with a prediction's changes made in it."""

from __future__ import annotations

import copy
from typing import Any

from tracekit import ds_config as ds
from tracekit.errors import TracekitError
from tracekit.whatif.estimate import Estimate
from tracekit.whatif.keys import spelled
from tracekit.whatif.setup import Setup

_PLAIN_KEYS = {
    "zero_stage": "stage",
    **{key: key for key in ("reduce_bucket_size", "overlap_comm", "stage3_max_reuse_distance")},
}
_OLD_SWITCHES = {"offload_optimizer": ("cpu_offload",), "offload_param": ("cpu_offload_param", "cpu_offload_params")}
IN_CONFIG = {*_PLAIN_KEYS, *_OLD_SWITCHES, "micro_batch", "world_size", ds.ACCUMULATION}


def changed_config(config: ds.DeepSpeedConfig, now: Setup, estimate: Estimate) -> tuple[dict[str, Any], list[str]]:
    """The document, and notes on what must be changed elsewhere."""
    document, after = copy.deepcopy(config.document or {}), estimate.setup
    if not isinstance(document.get("zero_optimization"), dict):
        document["zero_optimization"] = {"stage": now.zero_stage}
    zero = document["zero_optimization"]
    for key in estimate.changes:
        if key in _PLAIN_KEYS:
            zero[_PLAIN_KEYS[key]] = getattr(after, key)
        elif key in _OLD_SWITCHES:
            _set_offload(zero, key, getattr(after, key))
    if "stage3_max_reuse_distance" in estimate.changes:
        zero.pop("max_reuse_distance", None)
        if (config.count(ds.MAX_LIVE) or 0) > max(after.stage3_max_reuse_distance, int(ds.DEFAULTS[ds.MAX_LIVE])):
            zero.pop("max_live_parameters", None)
            zero["stage3_max_live_parameters"] = max(after.stage3_max_reuse_distance, int(ds.DEFAULTS[ds.MAX_LIVE]))
    if after.zero_stage != now.zero_stage and "overlap_comm" in zero:
        zero["overlap_comm"] = after.overlap_comm
    notes = _keep_global_batch(document, config, now, after)
    if after.offload_optimizer > now.offload_optimizer and "optimizer" not in document:
        notes.append("With offload, pass DeepSpeedCPUAdam as the optimizer, or name one in the config.")
    elsewhere = [f"{key}={spelled(key, value)}" for key, value in estimate.changes.items() if key not in IN_CONFIG]
    return document, notes + [f"A DeepSpeed config cannot hold {', '.join(elsewhere)}: set that in the job."] * bool(
        elsewhere
    )


def _set_offload(zero: dict[str, Any], key: str, on: bool) -> None:
    for old in _OLD_SWITCHES[key]:
        zero.pop(old, None)
    block = zero.pop(key, None)
    if on:
        zero[key] = {"pin_memory": True, **(block if isinstance(block, dict) else {}), "device": "cpu"}


def _keep_global_batch(document: dict[str, Any], config: ds.DeepSpeedConfig, now: Setup, after: Setup) -> list[str]:
    growth = after.batch_factor * after.world_size / now.world_size
    chosen = after.gradient_accumulation_steps != now.gradient_accumulation_steps
    if after.batch_factor == 1 and after.world_size == now.world_size and not chosen:
        return []
    if not now.world_size_known and after.world_size != now.world_size:
        raise TracekitError(
            config.path,
            "the present number of ranks is unknown, and so is the global batch",
            "Add train_batch_size to it",
        )
    if chosen and abs(after.gradient_accumulation_steps * growth / now.gradient_accumulation_steps - 1) > 1e-6:
        raise TracekitError(config.path, f"that {ds.ACCUMULATION} would change the global batch", "Leave it out")
    if ds.AUTO in (document.get(ds.MICRO_BATCH), document.get(ds.ACCUMULATION)):
        return [
            f'The batch is "auto". In the Trainer, multiply per_device_train_batch_size by {after.batch_factor:g} '
            f"and gradient_accumulation_steps by {1 / growth:g}."
        ]
    batch, total = config.micro_batch or now.micro_batch, config.count(ds.GLOBAL_BATCH)
    if not batch:
        raise TracekitError(config.path, "it does not give the micro-batch", f"Add {ds.MICRO_BATCH} to it")
    steps = config.count(ds.ACCUMULATION) or (total / batch / now.world_size if total else 1)
    batch_after, steps_after = batch * after.batch_factor, steps / growth
    if any(abs(number - round(number)) > 1e-6 or round(number) < 1 for number in (batch_after, steps_after)):
        cause = (
            f"the global batch of {batch * steps * now.world_size:g} cannot be kept: "
            f"it would take {steps_after:.3g} micro-batches of {batch_after:.3g}"
        )
        raise TracekitError(config.path, cause, "Choose a micro-batch and a world size whose product divides it")
    document[ds.MICRO_BATCH], document[ds.ACCUMULATION] = round(batch_after), round(steps_after)
    return []
