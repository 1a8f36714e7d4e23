"""DeepSpeed's settings: those given, and the defaults of the release that ran."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Value = bool | int | float | str

ZERO = "zero_optimization."
STAGE = ZERO + "stage"
BUCKET = ZERO + "reduce_bucket_size"
OVERLAP = ZERO + "overlap_comm"
CONTIGUOUS = ZERO + "contiguous_gradients"
PREFETCH = ZERO + "stage3_prefetch_bucket_size"
MAX_LIVE = ZERO + "stage3_max_live_parameters"
MAX_REUSE = ZERO + "stage3_max_reuse_distance"
PERSISTENCE = ZERO + "stage3_param_persistence_threshold"
SUB_GROUP = ZERO + "sub_group_size"
OFFLOAD_OPTIMIZER = ZERO + "offload_optimizer"
OFFLOAD_PARAM = ZERO + "offload_param"
MICRO_BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
GLOBAL_BATCH = "train_batch_size"
ACCUMULATION_TYPE = "data_types.grad_accum_dtype"
AUTO = "auto"

DEFAULTS: dict[str, Value] = {
    STAGE: 0,
    BUCKET: 500_000_000,
    CONTIGUOUS: True,
    PREFETCH: 50_000_000,
    MAX_LIVE: 1_000_000_000,
    MAX_REUSE: 1_000_000_000,
    PERSISTENCE: 100_000,
    SUB_GROUP: 1_000_000_000,
    ZERO + "allgather_bucket_size": 500_000_000,
    ZERO + "reduce_scatter": True,
    OFFLOAD_OPTIMIZER + ".device": "none",
    OFFLOAD_PARAM + ".device": "none",
    "fp16.enabled": False,
    "bf16.enabled": False,
}
_PINS_BY_DEFAULT_FROM = (0, 19, 5)
# Hugging Face's Trainer fills these in from the model's hidden size.
_FROM_HIDDEN_SIZE = {BUCKET: (1, 2), PREFETCH: (0.9, 2), PERSISTENCE: (10, 1)}


def release(version: str | None) -> tuple[int, ...] | None:
    match = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", version or "")
    return tuple(map(int, match.groups())) if match else None


@dataclass(frozen=True)
class DeepSpeedConfig:
    path: Path
    given: dict[str, Value]  # by dotted key, under today's names
    version: str | None = None
    document: dict[str, Any] | None = field(default=None, compare=False)  # as in the user's file

    def get(self, key: str) -> Value | None:
        """None for "auto", and where the default depends on a release that is not known."""
        if key in self.given:
            return None if self.given[key] == AUTO else self.given[key]
        if key == OVERLAP:
            return None if self.stage is None else self.stage == 3
        if key.endswith(".pin_memory") and self.get(key.replace("pin_memory", "device")) in ("cpu", "nvme"):
            known = release(self.version)
            return None if known is None else known >= _PINS_BY_DEFAULT_FROM
        return DEFAULTS.get(key)

    def count(self, key: str) -> int | None:
        value = self.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**53:
            return None
        return math.floor(value)

    def effective(self) -> dict[str, Value | None]:
        """Every setting that was given, or that has a default which matters to memory or speed."""
        derived = (OVERLAP, OFFLOAD_OPTIMIZER + ".pin_memory", OFFLOAD_PARAM + ".pin_memory")
        return {key: self.get(key) for key in (*DEFAULTS, *derived)} | self.given

    def completed(self, printed: DeepSpeedConfig | None, version: str | None, hidden: int | None) -> DeepSpeedConfig:
        """With "auto" replaced by what the engine printed, or else by what the Trainer makes of it."""
        given = dict(self.given)
        for key in [key for key, value in given.items() if value == AUTO]:
            if printed and printed.given.get(key, AUTO) != AUTO:
                given[key] = printed.given[key]
            elif hidden and key in _FROM_HIDDEN_SIZE:
                factor, power = _FROM_HIDDEN_SIZE[key]
                given[key] = int(factor * hidden**power)
        return replace(self, given=given, version=self.version or version)

    @property
    def stage(self) -> int | None:
        stage = self.count(STAGE)
        return stage if stage in (0, 1, 2, 3) else None

    @property
    def micro_batch(self) -> int | None:
        return self.count(MICRO_BATCH) or None

    @property
    def accumulation(self) -> int | None:
        """None for "auto", and where DeepSpeed derives it from the global batch."""
        return self.count(ACCUMULATION) or (None if self.given.keys() & {ACCUMULATION, GLOBAL_BATCH} else 1)

    @property
    def world_size(self) -> int | None:
        total, batch, steps = self.count(GLOBAL_BATCH), self.micro_batch, self.count(ACCUMULATION)
        return total // (batch * steps) or None if total and batch and steps else None

    @property
    def reduce_bucket_size(self) -> int | None:
        return self.count(BUCKET)

    @property
    def overlap_comm(self) -> bool | None:
        overlap = self.get(OVERLAP)
        return overlap if isinstance(overlap, bool) else None

    @property
    def offload_optimizer(self) -> bool:
        return bool(self.stage != 0 and self.get(OFFLOAD_OPTIMIZER + ".device") in ("cpu", "nvme"))

    @property
    def offload_param(self) -> bool:
        return self.stage in (3, None) and self.get(OFFLOAD_PARAM + ".device") in ("cpu", "nvme")

    @property
    def weight_bytes(self) -> int | None:
        """Per element of the weights that forward uses."""
        halves = [self.get("fp16.enabled"), self.get("bf16.enabled")]
        return 2 if True in halves else None if None in halves else 4
