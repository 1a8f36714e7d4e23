"""A job as the predictor sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tracekit.frameworks.deepspeed import sizing
from tracekit.frameworks.deepspeed.host_buffers import Offload
from tracekit.frameworks.names import FSDP
from tracekit.summary.setting_edits import NVME
from tracekit.vocabulary import categories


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
