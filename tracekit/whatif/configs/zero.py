"""Edits the ZeRO block: the changes themselves, what they need, and what DeepSpeed would reject beside them."""

from __future__ import annotations

import json

from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.requirements import REQUIREMENTS, ZeroSetup, broken_by
from tracekit.settings import NVME
from tracekit.vocabulary.notes import on_configs
from tracekit.whatif.configs.draft import Draft, Driver
from tracekit.whatif.scenario import Scenario

# Each offload block has switches of older releases, which DeepSpeed refuses beside it.
_OLD_SWITCHES = {"offload_optimizer": ("cpu_offload",), "offload_param": ("cpu_offload_param", "cpu_offload_params")}
_GATHER_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"
_OTHER_NAMES_OF_GATHER_ON_SAVE = ("gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save")
_SAVING_CALLS = {
    Driver.TRAINER: "trainer.save_model()",
    Driver.ACCELERATE: "accelerator.get_state_dict(model)",
    Driver.SCRIPT: "engine.save_16bit_model(folder)",
    Driver.UNKNOWN: "engine.save_16bit_model(folder), or trainer.save_model()",
}
ZERO_KEYS = (
    "zero_stage",
    "reduce_bucket_size",
    "overlap_comm",
    "stage3_max_reuse_distance",
    "pin_memory",
    "sub_group_size",
    *_OLD_SWITCHES,
)


_TESTED_WITH_ZERO = ("adam", "adamw", "adagrad", "lion", "muon")
_ALLOW_UNTESTED = "zero_allow_untested_optimizer"
_FORCE_CPU_OPTIMIZER = "zero_force_ds_cpu_optimizer"
_TORCH_ADAM = "optimizer.params.torch_adam"
# The Trainer goes through accelerate, which allows any optimizer, and under offload swaps it for Adam.
_THROUGH_ACCELERATE = (Driver.TRAINER, Driver.ACCELERATE)


def edit_zero(draft: Draft) -> None:
    if "zero_stage" in draft.changes:
        _set_stage(draft)
    for key in ("reduce_bucket_size", "overlap_comm", "sub_group_size"):
        if key in draft.changes:
            draft.zero[key] = getattr(draft.after, key)
    if draft.now.zero_stage == draft.after.zero_stage == 3 and draft.now.sub_group_size != draft.after.sub_group_size:
        draft.notes.append(on_configs.OTHER_SUB_GROUPS())
    if "stage3_max_reuse_distance" in draft.changes:
        _set_reuse_distance(draft)
    for block in _OLD_SWITCHES:
        _edit_offload(draft, block)
    _meet_requirements(draft)


def _set_stage(draft: Draft) -> None:
    present, stage = draft.now.zero_stage, draft.after.zero_stage
    draft.zero["stage"] = stage
    if stage == present:
        return
    # Where overlap_comm is left out, its default follows the stage, as the prediction has it.
    if draft.has(config_keys.OVERLAP):
        draft.zero["overlap_comm"] = draft.after.overlap_comm
    if stage == 3:
        _keep_saving_weights(draft)


def _keep_saving_weights(draft: Draft) -> None:
    for name in _OTHER_NAMES_OF_GATHER_ON_SAVE:
        draft.zero.pop(name, None)
    draft.zero[_GATHER_ON_SAVE] = True
    if draft.driver is Driver.LIGHTNING:
        draft.notes.append(on_configs.SAVES_SHARDS())
    else:
        draft.notes.append(on_configs.GATHERS_ON_SAVE(call=_SAVING_CALLS[draft.driver]))


def _set_reuse_distance(draft: Draft) -> None:
    distance = draft.after.stage3_max_reuse_distance
    draft.zero.pop("max_reuse_distance", None)
    draft.zero["stage3_max_reuse_distance"] = distance
    # The prediction takes the limit on live weights to allow that many, and otherwise to be no more than usual.
    default = int(config_keys.DEFAULTS[config_keys.MAX_LIVE])
    present = draft.config.count(config_keys.MAX_LIVE)
    live = default if present is None else present
    wanted = min(live, max(distance, default))
    if distance > draft.now.stage3_max_reuse_distance:
        wanted = max(wanted, distance)
    if wanted != live:
        draft.zero.pop("max_live_parameters", None)
        draft.zero["stage3_max_live_parameters"] = wanted
        draft.notes.append(on_configs.LIVE_PARAMETERS(count=wanted))


def _edit_offload(draft: Draft, block: str) -> None:
    present, stage = draft.now.zero_stage, draft.after.zero_stage
    device = draft.settings.get(f"{config_keys.ZERO}{block}.device", "none")
    if not getattr(draft.after, block):
        if block in draft.changes:
            _remove_offload(draft, block)
        elif stage > present and device in ("cpu", "nvme") and (block == "offload_optimizer" or stage == 3):
            _remove_offload(draft, block)
            draft.notes.append(on_configs.DORMANT_OFFLOAD(block=block, present=present, stage=stage))
        return
    if block in draft.changes:
        _turn_on_offload(draft, block)
    elif device == "nvme" and stage < present == 3:
        draft.zero[block]["device"] = "cpu"
        draft.notes.append(on_configs.NVME_NEEDS_STAGE_3())
    if "pin_memory" in draft.changes:
        if not isinstance(draft.zero.get(block), dict):
            _turn_on_offload(draft, block)  # An old switch has no place for the setting.
        draft.zero[block]["pin_memory"] = bool(draft.changes["pin_memory"])


def _remove_offload(draft: Draft, block: str) -> None:
    for name in (block, *_OLD_SWITCHES[block]):
        draft.remove(config_keys.ZERO + name)


def _turn_on_offload(draft: Draft, block: str) -> None:
    for switch in _OLD_SWITCHES[block]:
        draft.zero.pop(switch, None)
    present = draft.zero.get(block)
    settings = {**(present if isinstance(present, dict) else {}), "device": "cpu"}
    if draft.changes.get(block) == NVME:
        settings |= {"device": NVME, "nvme_path": _nvme_path(draft, block)}
    if not getattr(draft.now, block):
        # Older releases do not pin unless told to, and their copies are then several times slower.
        settings.setdefault("pin_memory", True)
        if settings.pop("ratio", 1) != 1:
            draft.notes.append(on_configs.WHOLE_OFFLOAD())
    draft.zero[block] = settings


def _nvme_path(draft: Draft, block: str) -> str:
    """DeepSpeed would make any folder that is named, on whatever disk it lies, so none is made up."""
    paths = (draft.settings.get(f"{config_keys.ZERO}{name}.nvme_path") for name in (block, *_OLD_SWITCHES))
    if path := next(filter(None, paths), None):
        return str(path)
    raise draft.refusal("it names no folder for NVMe offload", f"Add an nvme_path on a local drive under {block}")


def _meet_requirements(draft: Draft) -> None:
    """Mends each setting that the change makes DeepSpeed reject, or refuses if the job would not be the same."""
    # An empty block turns its feature on, but has no setting of its own.
    present = {requirement.key: True for requirement in REQUIREMENTS if draft.has(requirement.key)}
    for requirement in broken_by(present | draft.settings, _setup(draft.now), _setup(draft.after)):
        name = requirement.key.removeprefix(config_keys.ZERO)
        if requirement.is_met_by:
            key, value = requirement.is_met_by
            draft.zero[key.removeprefix(config_keys.ZERO)] = value
            draft.notes.append(on_configs.ALSO_SET(key=key, value=json.dumps(value), by=name))
        elif requirement.can_be_removed:
            draft.remove(requirement.key)
            draft.notes.append(on_configs.REMOVED(key=name, needs=requirement.needs))
        else:
            cause = f"DeepSpeed would reject the change: as it is set, {name} needs {requirement.needs}"
            raise draft.refusal(cause, f"Choose another change, or first try the job with another {name}")


def _setup(now: Scenario) -> ZeroSetup:
    return ZeroSetup(now.zero_stage, now.offload_optimizer, now.offload_param, now.overlap_comm, now.world_size)


def fit_optimizer(draft: Draft) -> None:
    now, after, settings = draft.now, draft.after, draft.settings
    named = str(settings["optimizer.type"]).lower() if "optimizer.type" in settings else None
    if after.zero_stage and not now.zero_stage and not settings.get(_ALLOW_UNTESTED):
        is_allowed_for_us = named is None and draft.driver in _THROUGH_ACCELERATE
        if named not in _TESTED_WITH_ZERO and not is_allowed_for_us:
            draft.document[_ALLOW_UNTESTED] = True
            draft.notes.append(on_configs.UNTESTED_OPTIMIZER())
    if after.offload_optimizer and not now.offload_optimizer:
        _move_to_host(draft, is_named=named is not None)
    elif now.offload_optimizer and not after.offload_optimizer and named is None and draft.driver is not Driver.TRAINER:
        draft.notes.append(on_configs.DROP_CPU_ADAM())


def _move_to_host(draft: Draft, is_named: bool) -> None:
    settings = draft.settings
    if is_named:
        if settings.get(_TORCH_ADAM):
            draft.notes.append(on_configs.SLOW_HOST_OPTIMIZER(key=_TORCH_ADAM))
    elif settings.get(_FORCE_CPU_OPTIMIZER) is False:
        draft.notes.append(on_configs.SLOW_HOST_OPTIMIZER(key=_FORCE_CPU_OPTIMIZER))
    elif draft.driver in _THROUGH_ACCELERATE:
        draft.document[_FORCE_CPU_OPTIMIZER] = False
        draft.notes.append(on_configs.KEEPS_ITS_OPTIMIZER())
    else:
        draft.notes.append(on_configs.NEEDS_CPU_ADAM())
