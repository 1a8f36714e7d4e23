"""Edits a config's ZeRO block and optimizer keys for a change, and mends what DeepSpeed would reject beside it."""

from __future__ import annotations

import json

from tracekit.frameworks.deepspeed import config_keys, sizing
from tracekit.frameworks.deepspeed.requirements import REQUIREMENTS, ZeroSetup, broken_by
from tracekit.scenario import Scenario
from tracekit.settings import NVME, SETTINGS, Setting
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import Importance, NoteKind
from tracekit.whatif.configs.draft import Draft, TrainingLoop

# Each offload block has switches of older releases, which DeepSpeed refuses beside it.
_OLD_SWITCHES = {"offload_optimizer": ("cpu_offload",), "offload_param": ("cpu_offload_param", "cpu_offload_params")}
_GATHER_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"
_OTHER_NAMES_OF_GATHER_ON_SAVE = ("gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save")
_SAVING_CALLS = {
    TrainingLoop.TRAINER: "trainer.save_model()",
    TrainingLoop.ACCELERATE: "accelerator.get_state_dict(model)",
    TrainingLoop.SCRIPT: "engine.save_16bit_model(folder)",
    TrainingLoop.UNKNOWN: "engine.save_16bit_model(folder), or trainer.save_model()",
}

REMOVED = NoteKind("Removed {key}, which needs {needs}.")
_WHOLE_OFFLOAD = NoteKind("Removed offload_optimizer.ratio: the prediction is for offloading all of the state.")
_DORMANT_OFFLOAD = NoteKind(
    "Removed {block}: it did nothing under stage {present}, and would take effect under stage {stage}."
)
_NVME_NEEDS_STAGE_3 = NoteKind('Set offload_optimizer.device to "cpu": only stage 3 offloads to NVMe.')
_LIVE_PARAMETERS = NoteKind(
    "Set stage3_max_live_parameters to {count:elements}, to go with the reuse distance.", Importance.ROUTINE
)
_ALSO_SET = NoteKind("Set {key} to {value}, which this {by} needs after the change.")
_GATHERS_ON_SAVE = NoteKind(
    "Added stage3_gather_16bit_weights_on_model_save, without which stage 3 saves no weights. Every rank must call "
    "{call}: the model's own state_dict() now holds empty tensors.",
    Importance.TO_DO,
)
_SAVES_SHARDS = NoteKind(
    "Under stage 3, Lightning saves a checkpoint as shards: join them with "
    "convert_zero_checkpoint_to_fp32_state_dict. The model's own state_dict() now holds empty tensors.",
    Importance.TO_DO,
)
BREAKS_RESUMING = NoteKind(
    "DeepSpeed cannot resume from the job's earlier checkpoints as they are, since {key} has changed.", Importance.TO_DO
)

# The rest are for `edit_optimizer`.
_TESTED_WITH_ZERO = ("adam", "adamw", "adagrad", "lion", "muon")
_ALLOW_UNTESTED = "zero_allow_untested_optimizer"
_FORCE_CPU_OPTIMIZER = "zero_force_ds_cpu_optimizer"
_TORCH_ADAM = "optimizer.params.torch_adam"
# The Trainer goes through accelerate, which allows any optimizer, and under offload swaps it for Adam.
_THROUGH_ACCELERATE = (TrainingLoop.TRAINER, TrainingLoop.ACCELERATE)

_UNTESTED_OPTIMIZER = NoteKind(
    "Added zero_allow_untested_optimizer, without which ZeRO refuses all but Adam, Adagrad and Lion. ZeRO steps flat "
    "slices of the weights, which changes an optimizer that works tensor by tensor, such as LAMB or Adafactor.",
    Importance.TO_DO,
)
NEEDS_CPU_ADAM = NoteKind(
    "The script builds the optimizer, and offload refuses torch's own: build deepspeed.ops.adam.DeepSpeedCPUAdam "
    "there instead. To keep another kind, or to resume from its state, set zero_force_ds_cpu_optimizer to false.",
    Importance.TO_DO,
)
KEEPS_ITS_OPTIMIZER = NoteKind(
    "Set zero_force_ds_cpu_optimizer to false, or accelerate would swap any optimizer for DeepSpeedCPUAdam, which "
    "cannot resume from its state. For a new run of Adam remove the key: that one is faster, as predicted.",
    Importance.TO_DO,
)
SLOW_HOST_OPTIMIZER = NoteKind(
    "Because of {key}, the present optimizer must now be able to step on the host. DeepSpeedCPUAdam is faster.",
    Importance.TO_DO,
)
DROP_CPU_ADAM = NoteKind(
    "If the script builds DeepSpeedCPUAdam, build FusedAdam or torch.optim.AdamW instead: it cannot step on the GPU.",
    Importance.TO_DO,
)


def edit_zero(draft: Draft) -> None:
    """Writes the changed ZeRO settings into the draft, with whatever else they need."""
    if "zero_stage" in draft.changes:
        _set_stage(draft)
    for setting in SETTINGS.values():
        if setting.needs_stage and setting.key in draft.changes:
            _set_plain_key(draft, setting)
    if "stage3_max_reuse_distance" in draft.changes:
        _match_live_parameters(draft)
    for block in _OLD_SWITCHES:
        _edit_offload(draft, block)
    _meet_requirements(draft)


def _set_plain_key(draft: Draft, setting: Setting) -> None:
    """Writes a setting that lies directly in the ZeRO block. Those in an offload block have editors of their own."""
    name = setting.spellings[DEEPSPEED].removeprefix(config_keys.ZERO)
    if "." in name:
        return
    before, after = draft.now.value(setting.key), draft.after.value(setting.key)
    draft.zero[name] = after
    # A change of stage has a note of its own on checkpoints.
    if setting.breaks_resuming and before != after and draft.now.zero_stage == draft.after.zero_stage:
        draft.notes.append(BREAKS_RESUMING(key=name))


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
    if draft.loop is TrainingLoop.LIGHTNING:
        draft.notes.append(_SAVES_SHARDS())
    else:
        draft.notes.append(_GATHERS_ON_SAVE(call=_SAVING_CALLS[draft.loop]))


def _match_live_parameters(draft: Draft) -> None:
    """Sets stage3_max_live_parameters to what the prediction took it to be for the new reuse distance."""
    distance = draft.after.stage3_max_reuse_distance
    draft.zero.pop("max_reuse_distance", None)
    wanted = sizing.live_parameters_for(draft.now, distance)
    if wanted != draft.now.stage3_max_live_parameters:
        draft.zero.pop("max_live_parameters", None)
        draft.zero["stage3_max_live_parameters"] = wanted
        draft.notes.append(_LIVE_PARAMETERS(count=wanted))


def _edit_offload(draft: Draft, block: str) -> None:
    present, stage = draft.now.zero_stage, draft.after.zero_stage
    device = draft.settings.get(f"{config_keys.ZERO}{block}.device", "none")
    if not getattr(draft.after, block):
        if block in draft.changes:
            _remove_offload(draft, block)
        elif stage > present and device in ("cpu", "nvme") and (block == "offload_optimizer" or stage == 3):
            _remove_offload(draft, block)
            draft.notes.append(_DORMANT_OFFLOAD(block=block, present=present, stage=stage))
        return
    if block in draft.changes:
        _turn_on_offload(draft, block)
    elif device == "nvme" and stage < present == 3:
        draft.zero[block]["device"] = "cpu"
        draft.notes.append(_NVME_NEEDS_STAGE_3())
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
            draft.notes.append(_WHOLE_OFFLOAD())
    draft.zero[block] = settings


def _nvme_path(draft: Draft, block: str) -> str:
    """Returns the NVMe folder that the config names, or raises an error.

    None is made up, since DeepSpeed would create any folder that is named, on whatever disk it lies.
    """
    paths = (draft.settings.get(f"{config_keys.ZERO}{name}.nvme_path") for name in (block, *_OLD_SWITCHES))
    if path := next(filter(None, paths), None):
        return str(path)
    raise draft.refusal("it names no folder for NVMe offload", f"Add an nvme_path on a local drive under {block}")


def _meet_requirements(draft: Draft) -> None:
    """Mends each setting that the change makes DeepSpeed reject, or refuses if the job would not be the same."""
    # An empty block turns its feature on, but has no setting of its own.
    present = {requirement.key: True for requirement in REQUIREMENTS if draft.has(requirement.key)}
    for requirement in broken_by(present | draft.settings, _zero_setup(draft.now), _zero_setup(draft.after)):
        name = requirement.key.removeprefix(config_keys.ZERO)
        if requirement.is_met_by:
            key, value = requirement.is_met_by
            draft.zero[key.removeprefix(config_keys.ZERO)] = value
            draft.notes.append(_ALSO_SET(key=key, value=json.dumps(value), by=name))
        elif requirement.can_be_removed:
            draft.remove(requirement.key)
            draft.notes.append(REMOVED(key=name, needs=requirement.needs))
        else:
            cause = f"DeepSpeed would reject the change: as it is set, {name} needs {requirement.needs}"
            raise draft.refusal(cause, f"Choose another change, or first try the job with another {name}")


def _zero_setup(job: Scenario) -> ZeroSetup:
    return ZeroSetup(job.zero_stage, job.offload_optimizer, job.offload_param, job.overlap_comm, job.world_size)


def edit_optimizer(draft: Draft) -> None:
    """Sets the keys that the optimizer needs under the new stage or offload, and notes what the script must do."""
    now, after, settings = draft.now, draft.after, draft.settings
    named = str(settings["optimizer.type"]).lower() if "optimizer.type" in settings else None
    if after.zero_stage and not now.zero_stage and not settings.get(_ALLOW_UNTESTED):
        accelerate_allows_it = named is None and draft.loop in _THROUGH_ACCELERATE
        if named not in _TESTED_WITH_ZERO and not accelerate_allows_it:
            draft.document[_ALLOW_UNTESTED] = True
            draft.notes.append(_UNTESTED_OPTIMIZER())
    script_builds_it = named is None and draft.loop is not TrainingLoop.TRAINER
    if after.offload_optimizer and not now.offload_optimizer:
        _offload_the_optimizer(draft, is_named=named is not None)
    elif now.offload_optimizer and not after.offload_optimizer and script_builds_it:
        draft.notes.append(DROP_CPU_ADAM())


def _offload_the_optimizer(draft: Draft, is_named: bool) -> None:
    settings = draft.settings
    if is_named:
        if settings.get(_TORCH_ADAM):
            draft.notes.append(SLOW_HOST_OPTIMIZER(key=_TORCH_ADAM))
    elif settings.get(_FORCE_CPU_OPTIMIZER) is False:
        draft.notes.append(SLOW_HOST_OPTIMIZER(key=_FORCE_CPU_OPTIMIZER))
    elif draft.loop in _THROUGH_ACCELERATE:
        draft.document[_FORCE_CPU_OPTIMIZER] = False
        draft.notes.append(KEEPS_ITS_OPTIMIZER())
    else:
        draft.notes.append(NEEDS_CPU_ADAM())
