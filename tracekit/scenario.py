"""A job with every setting decided, and what its framework does with the model's state.

`JobFacts` leaves what the input does not show as None. A `Scenario` fills those gaps, so that sizes can be worked out.
Its `StateModel` is what the job's strategy declares, which includes the `HostBuffer`s that it makes under offload.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tracekit.settings import ADAFACTOR, ADAMW, ADAMW_8BIT, BF16, NVME, SDPA, SETTINGS, SGD, UNQUANTISED, Changes, Times
from tracekit.units import GIB
from tracekit.vocabulary import optimizers
from tracekit.vocabulary.frameworks import DEEPSPEED

# Where nothing shows the type of the weights, they are taken for 16-bit, and the answer says so.
USUAL_WEIGHT_BYTES = 2
# This category of the host's memory is how far an earlier peak, such as loading the model, exceeded that of training.
LOADING = "loading"
# Separate weights, each rounded up to a power of two, took 1.24 and 1.29 times their bytes in two Llama jobs.
_ROUNDING_OF_MANY = 1.3
_ON_NVME = {"offload_optimizer": "optimizer_on_nvme", "offload_param": "weights_on_nvme"}
# An optimizer keeps so many copies of a flat 32-bit buffer. bitsandbytes has a byte for each of two moments, and a
# 32-bit scale for each 256 of those. Adafactor cannot factor a tensor of one dimension.
_FLAT_MOMENTS = {ADAMW: optimizers.ADAM.state.usual, ADAMW_8BIT: 2 * (1 + 4 / 256) / 4, ADAFACTOR: 1, SGD: 0}
# A difference in one of these fields moves or resizes the model's state on the GPU.
_STATE_FIELDS = (
    "parameters",
    "frozen_bytes",
    "weight_bytes",
    "fp32_gradients",
    "world_size",
    "zero_stage",
    "offload_optimizer",
    "offload_param",
    "has_other_offload",
    "fsdp",
    "optimizer",
)


class HostBuffer(NamedTuple):
    """Memory that a framework keeps on the host."""

    category: str
    size: int
    rounding: int = 0  # What torch adds to it in pinned memory.
    pinned: bool = False

    @property
    def resident(self) -> int:
        return self.size + self.rounding


def one_block(category: str, size: int, pinned: bool) -> HostBuffer:
    """Returns a single allocation. torch rounds a pinned one up to a power of two, and all of that is resident."""
    rounding = (1 << (size - 1).bit_length()) - size if pinned and size else 0
    return HostBuffer(category, size, rounding, pinned)


def many_blocks(category: str, size: int, pinned: bool) -> HostBuffer:
    """Returns the sum of one allocation for each weight."""
    return HostBuffer(category, size, round(size * (_ROUNDING_OF_MANY - 1)) if pinned else 0, pinned)


def _offloads_nothing(_: Scenario) -> list[HostBuffer]:
    return []


@dataclass(frozen=True)
class StateModel:
    """How a strategy such as DDP keeps the model's state. The defaults are those of plain PyTorch."""

    framework: str | None = None
    title: str = ""  # Messages call it this.
    # The predictor can make its blocks anew for other settings. Otherwise it only scales the recorded ones.
    can_be_rebuilt: bool = True
    shards_everything: bool = False  # It shards weights, gradients and optimizer state, as ZeRO-3 does.
    may_replicate_shards: bool = False  # Several ranks may hold the same shard.
    has_masters: bool = False  # It joins the weights into flat buffers, and steps 32-bit master copies.
    has_whole_buckets: bool = False  # Its buckets stay, and are as large as all the gradients.
    always_overlaps: bool = True  # Its collectives run beside the passes, whatever `overlap_comm` says.
    # Plain jobs with no offload and no data set held this much RAM.
    process_bytes: int = round(1.55 * GIB)
    host_buffers: Callable[[Scenario], list[HostBuffer]] = _offloads_nothing


PLAIN_PYTORCH = StateModel()


@dataclass(frozen=True)
class Scenario:
    state_model: StateModel = PLAIN_PYTORCH

    # These describe the model and its optimizer.
    parameters: int = 0  # Only the trained ones count. It is 0 if their number is unknown.
    frozen_bytes: int = 0  # These are of the whole model, and not of one rank's shard.
    weight_bytes: int = USUAL_WEIGHT_BYTES  # The size of one element.
    embedding_bytes: int = 0  # It is 0 if the output layer shares the embedding.
    vocabulary_bytes: int = 0  # These are of the tables that tokens are looked up in, shared or not.
    largest_weight_bytes: int = 0
    layer_bytes: tuple[int, ...] = ()  # These are the weights of each repeated layer, frozen ones included.
    factored_bytes: int | None = None  # This is what Adafactor would keep, which only the weights' shapes tell.
    # The sizes of DeepSpeed's state and of offload count so many copies of the stepped weights. They are Adam's unless
    # `optimizer` is set: no capture shows an optimizer's arguments, and offload usually brings DeepSpeed's CPU Adam.
    optimizer_moments: float = optimizers.ADAM.state.usual
    has_other_offload: bool = False  # The optimizer is on the host by other means than ZeRO's, such as FSDP's offload.
    fp32_shards: bool = False  # FSDP keeps 32-bit shards of the trained weights, and gathers them in 16 bits.
    accumulates_unsharded: bool = False  # FSDP reduces only in a step's last pass, as accelerate has it do.

    # These are the settings, named as in their table. An offload to NVMe is True here, and has a field of its own.
    micro_batch: int | None = None
    sequence_length: int | None = None
    gradient_accumulation_steps: int = 1
    padding: bool | None = None
    # Each of the next four is None in a job whose capture does not show it, or whose value is not in the table.
    precision: str | None = BF16
    attention: str | None = SDPA
    lora_rank: int | None = 0
    optimizer: str | None = ADAMW
    quantization: str = UNQUANTISED
    fused_loss: bool = False
    world_size: int = 1
    fsdp: bool = False
    zero_stage: int = 0
    checkpointing: bool = False
    offload_optimizer: bool = False
    offload_param: bool = False
    pin_memory: bool = True  # Where nothing is offloaded, this is what offload would be given.
    sub_group_size: int = SETTINGS["sub_group_size"].default
    reduce_bucket_size: int = SETTINGS["reduce_bucket_size"].default
    overlap_comm: bool = False
    stage3_max_reuse_distance: int = SETTINGS["stage3_max_reuse_distance"].default
    expandable_segments: bool = False
    max_split_size_mb: int | None = None

    # These follow from changes of those settings.
    optimizer_on_nvme: bool = False
    weights_on_nvme: bool = False
    # These are multiples of the recorded micro-batch and length. A change such as 0.5x sets only them.
    batch_factor: float = 1
    length_factor: float = 1
    tokens: int | None = None  # Those of one recorded micro-batch.

    # These are DeepSpeed's too, and no prediction changes them.
    fp32_gradients: bool = False
    bf16: bool = True
    stage3_prefetch_bucket_size: int = 0  # This and the next are filled in from the config, or from its defaults.
    stage3_max_live_parameters: int = 0
    release: tuple[int, ...] | None = None  # An unknown release is taken for the latest.
    saves_gathered_weights: bool = False  # Whether autograd would hold what ZeRO-3 gathers until backward.

    # These say how much of the above is only assumed.
    is_simulated: bool = False  # The job has never run.
    world_size_known: bool = True
    weight_bytes_known: bool = True
    # The number of ranks rests on the guess that the weights are 16-bit. With 32-bit ones it would be half as many.
    ranks_follow_width: bool = False
    inferred: frozenset[str] = frozenset()  # The values of these settings rest on the sizes of blocks alone.

    @property
    def framework(self) -> str | None:
        return self.state_model.framework

    @property
    def optimizer_on_host(self) -> bool:
        return self.offload_optimizer if self.framework == DEEPSPEED else self.has_other_offload

    @property
    def sharding_stage(self) -> int:
        """The ZeRO stage that shards what this job shards, whatever its framework."""
        return 3 if self.state_model.shards_everything else self.zero_stage

    @property
    def shards_on_gpu(self) -> bool:
        """Whether the model's state on the GPU depends on the number of ranks."""
        has_weight_shards = self.sharding_stage == 3 and not self.offload_param
        return has_weight_shards or (self.sharding_stage > 0 and not self.offload_optimizer)

    @property
    def frozen_share(self) -> int:
        """One rank's bytes of the frozen weights under ZeRO."""
        return self.frozen_bytes // (self.world_size if self.zero_stage == 3 else 1)

    @property
    def all_weights_bytes(self) -> int:
        """The bytes of the whole model, as its passes use it."""
        return self.parameters * self.weight_bytes + self.frozen_bytes

    def share(self, bytes_per_element: float, from_stage: int) -> int:
        """Returns one rank's bytes of something that ZeRO shards from `from_stage` on. With 1, it counts elements."""
        return round(bytes_per_element * self.parameters / (self.world_size if self.zero_stage >= from_stage else 1))

    def has_other_state_than(self, other: Scenario) -> bool:
        return any(getattr(self, name) != getattr(other, name) for name in _STATE_FIELDS)

    def value(self, key: str) -> Any:
        """Returns a setting's value in the form that a change gives it."""
        if key in _ON_NVME and getattr(self, _ON_NVME[key]):
            return NVME
        if key in _ON_NVME and self.fsdp:
            return self.has_other_offload
        return getattr(self, key)

    def with_values(self, changes: Changes) -> Scenario:
        """Returns a copy with those settings, unchecked. A multiple is left to `batch_factor` and `length_factor`."""
        values: dict[str, Any] = {key: value for key, value in changes.items() if not isinstance(value, Times)}
        for key in changes.keys() & _ON_NVME.keys():
            if changes.get("fsdp", self.fsdp):
                values["has_other_offload"] = bool(values.pop(key))
            else:
                values |= {key: bool(changes[key]), _ON_NVME[key]: changes[key] == NVME}
        if changes.get("optimizer", self.optimizer) != self.optimizer:
            values["optimizer_moments"] = _FLAT_MOMENTS[values["optimizer"]]
        return replace(self, **values)

    def known_values(self) -> Changes:
        return {key: self.known_value(key) for key in SETTINGS}

    def known_value(self, key: str) -> Any:
        """Returns a setting's value, or None where it is only assumed or means nothing."""
        if key == "world_size" and not self.world_size_known:
            return None
        if key == "pin_memory" and not (self.offload_optimizer or self.offload_param):
            return None
        return self.value(key)
