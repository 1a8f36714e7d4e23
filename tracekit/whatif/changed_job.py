"""The scenario that a change of settings leads to, and the changes that make no sense for a job."""

from __future__ import annotations

from dataclasses import replace

from tracekit.errors import TracekitError
from tracekit.frameworks import fsdp
from tracekit.frameworks.deepspeed import definition as deepspeed
from tracekit.scenario import PLAIN_PYTORCH, Scenario
from tracekit.settings import ADAMW, NF4, NVME, SETTINGS, SGD, Affects, Changes, Times
from tracekit.units import FP32_BYTES


def changed_scenario(now: Scenario, changes: Changes) -> Scenario:
    """Returns the job with the changes and what follows from them, or raises TracekitError if they make no sense."""
    after = replace(
        _with_strategy(now, changes).with_values(changes),
        batch_factor=_factor(now.micro_batch, "micro_batch", changes),
        length_factor=_factor(now.sequence_length, "sequence_length", changes),
    )
    if "world_size" in changes:
        after = replace(after, world_size_known=True)
    if "zero_stage" in changes and after.state_model.can_be_rebuilt:
        after = replace(after, state_model=deepspeed.STATE_MODEL)
    if after.zero_stage != now.zero_stage and "overlap_comm" not in changes and 3 in (now.zero_stage, after.zero_stage):
        after = replace(after, overlap_comm=after.zero_stage == 3)
    if after.zero_stage < 3 and NVME not in changes.values():
        after = replace(after, optimizer_on_nvme=False)  # The lower stages keep the optimizer in RAM.
    _check_changes(now, after, changes)
    return after


def _with_strategy(now: Scenario, changes: Changes) -> Scenario:
    """Returns the job with FSDP turned on or off, if that is a change, and without the other strategy's settings."""
    if changes.get("fsdp", now.fsdp) == now.fsdp:
        return now
    if now.fsdp:
        return replace(now, state_model=PLAIN_PYTORCH, has_other_offload=False, fp32_shards=False)
    # This is how accelerate sets FSDP up.
    return replace(
        now.with_values({"zero_stage": 0, "offload_optimizer": False, "offload_param": False}),
        state_model=fsdp.STATE_MODEL,
        fp32_shards=now.weight_bytes < FP32_BYTES,
        accumulates_unsharded=True,
    )


def _check_combination(after: Scenario, changes: Changes) -> None:
    """Raises an error for settings that no real job can have together."""
    if after.fsdp and NVME in changes.values():
        raise TracekitError("fsdp", "FSDP cannot offload to NVMe", "Offload to the cpu, or use zero_stage=3")
    if after.fsdp and len({changes[key] for key in ("offload_optimizer", "offload_param") if key in changes}) > 1:
        raise TracekitError("fsdp", "FSDP offloads the weights and the optimizer together", "Set only one of the two")
    if after.quantization == NF4 and after.lora_rank == 0:
        raise TracekitError("quantization=nf4", "4-bit weights cannot be trained", "Add lora_rank=16, or another rank")
    if after.optimizer == ADAMW or not ("optimizer" in changes or after.is_simulated):
        return
    subject = f"optimizer={after.optimizer}"
    if after.fsdp and after.optimizer != SGD:
        raise TracekitError(subject, "it cannot step FSDP 2's shards", "Use adamw, or ZeRO in place of fsdp")
    if after.offload_optimizer:
        raise TracekitError(
            subject, "DeepSpeed steps an offloaded optimizer with its own Adam", "Leave one of them out"
        )


def _check_changes(now: Scenario, after: Scenario, changes: Changes) -> None:
    """Raises an error for changes that contradict each other, or that need what the input does not show."""
    if "pin_memory" in changes and after.known_value("pin_memory") is None:
        raise TracekitError("pin_memory", "DeepSpeed offloads nothing in this job", "Add offload_optimizer=cpu")
    for key in changes:
        _check_setting(key, now, after)
    _check_combination(after, changes)
    if (
        not (now.state_model.can_be_rebuilt or after.state_model.can_be_rebuilt)
        and "world_size" in changes
        and not now.world_size_known
    ):
        remedy = "Give a trace too, or record the job with tracekit record"
        raise TracekitError("world_size", "the input does not show the present number of ranks", remedy)
    ends_an_offload = now.offload_optimizer > after.offload_optimizer or now.offload_param > after.offload_param
    moves_state = after.sharding_stage != now.sharding_stage or ends_an_offload
    moves_state = moves_state or now.has_other_offload > after.has_other_offload
    if moves_state and after.shards_on_gpu and not after.world_size_known:
        raise TracekitError(next(iter(changes)), "the input does not show the number of ranks", "Add world_size=N")
    if after.offload_param and after.zero_stage < 3:
        raise TracekitError(f"zero_stage={after.zero_stage}", "offload_param needs stage 3", "Add offload_param=none")
    if after.offload_optimizer and after.zero_stage == 0:
        raise TracekitError("zero_stage=0", "offload needs a ZeRO stage", "Add offload_optimizer=none")


def _factor(present: int | None, key: str, changes: Changes) -> float:
    """Returns how many times its present value a setting becomes."""
    value = changes.get(key)
    if value is None:
        return 1
    if isinstance(value, Times):
        return value.factor
    if present is None:
        remedy = f"Give a multiple, such as {key}=0.5x"
        if key == "micro_batch":
            remedy += ", or the DeepSpeed config"
        raise TracekitError(f"{key}={value}", "the input does not show the present value", remedy)
    return int(value) / present


def _check_setting(key: str, now: Scenario, after: Scenario) -> None:
    """Raises an error if `key` was changed and means nothing for this job."""
    if now.value(key) == after.value(key):
        return
    setting = SETTINGS[key]
    if after.fsdp and key in ("offload_optimizer", "offload_param"):  # FSDP has these too.
        setting = replace(setting, needs_stage=0)
    if (setting.needs_stage or key == "zero_stage") and not after.state_model.can_be_rebuilt:
        cause = f"the job uses {after.state_model.title}, and this is DeepSpeed's setting"
        raise TracekitError(key, cause, "Leave it out, or set fsdp=false")
    if setting.needs_stage and not after.zero_stage:
        raise TracekitError(key, "this setting is ZeRO's, and the job has no ZeRO stage", "Add zero_stage=2, or 3")
    needs_stage_3 = setting.needs_stage == 3 or after.value(key) == NVME
    if needs_stage_3 and after.zero_stage != 3 and after.value(key):
        raise TracekitError(key, "this setting is ZeRO-3's", "Add zero_stage=3")
    if (setting.needs_stage or setting.affects in (Affects.PLACEMENT, Affects.OPTIMIZER)) and not now.parameters:
        raise TracekitError(key, "the capture does not show the model's size", "Record from before the model is built")
