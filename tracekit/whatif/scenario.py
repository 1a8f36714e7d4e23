"""A job as the predictor sees it, and the scenario that a change of settings leads to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tracekit.errors import TracekitError
from tracekit.frameworks.deepspeed import sizing
from tracekit.frameworks.deepspeed.host_buffers import Offload
from tracekit.frameworks.names import DEEPSPEED, FSDP
from tracekit.settings import NVME, SettingEdits, Times
from tracekit.vocabulary import categories

_DEEPSPEED_KEYS = (
    "offload_optimizer",
    "offload_param",
    "pin_memory",
    "sub_group_size",
    "reduce_bucket_size",
    "overlap_comm",
    "stage3_max_reuse_distance",
)


@dataclass(frozen=True)
class Scenario:
    """Fields named as keys hold those settings. None means that the input does not show it."""

    framework: str | None
    parameters: int  # trained; 0 if unknown
    frozen_bytes: int
    weight_bytes: int
    tokens: int | None  # in a micro-batch
    micro_batch: int | None
    sequence_length: int | None
    gradient_accumulation_steps: int
    world_size: int
    zero_stage: int
    checkpointing: bool
    offload_optimizer: bool
    offload_param: bool
    reduce_bucket_size: int
    overlap_comm: bool
    stage3_max_reuse_distance: int
    expandable_segments: bool
    max_split_size_mb: int | None
    world_size_known: bool = True
    weight_bytes_known: bool = True
    # The number of ranks is unknown only as the weights' type is: 32-bit ones would be half as many, on half the ranks.
    ranks_follow_width: bool = False
    inferred: frozenset[str] = frozenset()  # keys whose values rest on the sizes of blocks alone
    fp32_gradients: bool = False
    embedding_bytes: int = 0  # unless the output layer shares it
    prefetch: int = 0
    max_live_parameters: int = 0
    sub_group_size: int = 0
    pin_memory: bool = True  # Where nothing is offloaded, this is what offload would be given.
    optimizer_on_nvme: bool = False
    weights_on_nvme: bool = False
    release: tuple[int, ...] | None = None  # of DeepSpeed
    bf16: bool = True
    saves_gathered_weights: bool = False  # Whether autograd would hold what ZeRO-3 gathers until backward.
    # These are multiples of the present batch and length.
    batch_factor: float = 1
    length_factor: float = 1

    @property
    def plan(self) -> sizing.Plan:
        return sizing.Plan(
            self.parameters,
            self.world_size,
            self.zero_stage,
            self.weight_bytes,
            self.offload_optimizer,
            self.offload_param,
            self.fp32_gradients,
            self.frozen_bytes,
        )

    @property
    def shards_on_gpu(self) -> bool:
        """Tells whether the model's state on the GPU depends on the number of ranks."""
        if self.framework == FSDP:
            return True
        has_weight_shards = self.zero_stage == 3 and not self.offload_param
        return has_weight_shards or (self.zero_stage > 0 and not self.offload_optimizer)

    @property
    def offload(self) -> Offload:
        return Offload(
            self.pin_memory,
            self.gradient_accumulation_steps > 1,
            self.optimizer_on_nvme,
            self.weights_on_nvme,
            self.sub_group_size,
            self.release,
        )

    @property
    def bytes_on_nvme(self) -> int:
        """Returns what one rank keeps on its disk."""
        state = sizing.on_host(self.plan)
        weights = state.pop(categories.PARAMETER)
        return (sum(state.values()) if self.optimizer_on_nvme else 0) + (weights if self.weights_on_nvme else 0)

    def value(self, key: str) -> Any:
        """Returns a setting's value in the form that a change gives it."""
        on_nvme = {"offload_optimizer": self.optimizer_on_nvme, "offload_param": self.weights_on_nvme}
        return NVME if on_nvme.get(key) else getattr(self, key)

    def known_value(self, key: str) -> Any:
        """Returns a setting's value, or None where it is only assumed or means nothing."""
        if key == "world_size" and not self.world_size_known:
            return None
        if key == "pin_memory" and not (self.offload_optimizer or self.offload_param):
            return None
        return self.value(key)


def changed_scenario(now: Scenario, changes: SettingEdits) -> Scenario:
    absolute = {key: value for key, value in changes.items() if not isinstance(value, Times)}
    for key, on_nvme in (("offload_optimizer", "optimizer_on_nvme"), ("offload_param", "weights_on_nvme")):
        if key in changes:
            absolute |= {key: bool(changes[key]), on_nvme: changes[key] == NVME}
    after = replace(
        now,
        **absolute,  # type: ignore[arg-type]
        batch_factor=_factor(now.micro_batch, "micro_batch", changes),
        length_factor=_factor(now.sequence_length, "sequence_length", changes),
    )
    if "world_size" in changes:
        after = replace(after, world_size_known=True)
    if "zero_stage" in changes and now.framework != DEEPSPEED:
        after = replace(after, framework=DEEPSPEED)
    if after.zero_stage != now.zero_stage and "overlap_comm" not in changes and 3 in (now.zero_stage, after.zero_stage):
        after = replace(after, overlap_comm=after.zero_stage == 3)
    if after.zero_stage < 3 and NVME not in changes.values():
        after = replace(after, optimizer_on_nvme=False)  # The lower stages keep the optimizer in RAM.
    if "pin_memory" in changes and after.known_value("pin_memory") is None:
        raise TracekitError("pin_memory", "DeepSpeed offloads nothing in this job", "Add offload_optimizer=cpu")
    for key in changes:
        _check(key, now, after)
    if now.framework == FSDP and "world_size" in changes and not now.world_size_known:
        remedy = "Give a trace too, or record the job with tracekit record"
        raise TracekitError("world_size", "the input does not show the present number of ranks", remedy)
    moves_state = after.zero_stage != now.zero_stage or now.offload_optimizer > after.offload_optimizer
    moves_state = moves_state or now.offload_param > after.offload_param
    if moves_state and after.shards_on_gpu and not after.world_size_known:
        raise TracekitError(next(iter(changes)), "the input does not show the number of ranks", "Add world_size=N")
    if after.offload_param and after.zero_stage < 3:
        raise TracekitError(f"zero_stage={after.zero_stage}", "offload_param needs stage 3", "Add offload_param=none")
    if after.offload_optimizer and after.zero_stage == 0:
        raise TracekitError("zero_stage=0", "offload needs a ZeRO stage", "Add offload_optimizer=none")
    return after


def _factor(present: int | None, key: str, changes: SettingEdits) -> float:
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


def _check(key: str, now: Scenario, after: Scenario) -> None:
    """Raises an error if `key` was changed and means nothing for this job."""

    def refuse(cause: str, remedy: str) -> TracekitError:
        return TracekitError(key, cause, remedy)

    if now.value(key) == after.value(key):
        return
    if key in (*_DEEPSPEED_KEYS, "zero_stage") and now.framework == FSDP:
        raise refuse("the job uses FSDP, and this is DeepSpeed's setting", "Change world_size, or the batch")
    if key in _DEEPSPEED_KEYS and not after.zero_stage:
        raise refuse("this setting is ZeRO's, and the job has no ZeRO stage", "Add zero_stage=2, or 3")
    is_stage_3s = key in ("offload_param", "stage3_max_reuse_distance", "sub_group_size") or after.value(key) == NVME
    if is_stage_3s and after.zero_stage != 3 and after.value(key):
        raise refuse("this setting is ZeRO-3's", "Add zero_stage=3")
    if key in (*_DEEPSPEED_KEYS, "zero_stage", "world_size") and not now.parameters:
        raise refuse("the capture does not show the model's size", "Record from before the model is built")
