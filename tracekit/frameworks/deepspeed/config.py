"""DeepSpeed's settings: those given, and the defaults of the release that ran."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config_keys import ConfigValue

_PINS_BY_DEFAULT_FROM = (0, 19, 5)
# Hugging Face's Trainer fills these in from the model's hidden size, as a factor times a power of it.
_FROM_HIDDEN_SIZE = {config_keys.BUCKET: (1, 2), config_keys.PREFETCH: (0.9, 2), config_keys.PERSISTENCE: (10, 1)}
# Above this a float cannot hold every whole number.
_EXACT_FLOAT_LIMIT = 2**53


def release(version: str | None) -> tuple[int, ...] | None:
    match = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", version or "")
    return tuple(map(int, match.groups())) if match else None


class Origin(Enum):
    """Where a config's document comes from. The members are in order, from the closest to what the user wrote."""

    FILE = auto()
    RECORDED_COPY = auto()  # The recorder took it before any library filled it in, and left out credentials.
    LOG = auto()  # The engine printed it, with "auto" filled in.
    RECORDED_VALUES = auto()  # The recorder took it from the engine, with "auto" filled in and no monitor blocks.


@dataclass(frozen=True)
class DeepSpeedConfig:
    path: Path
    given: dict[str, ConfigValue]  # The keys are dotted, and an old name is replaced by its current one.
    version: str | None = None
    document: dict[str, Any] | None = field(default=None, compare=False)  # This is the nested JSON, for editing.
    origin: Origin = field(default=Origin.FILE, compare=False)
    original_path: str | None = field(default=None, compare=False)  # This is its path on the job's machine.

    def get(self, key: str) -> ConfigValue | None:
        """Returns a setting, or None for "auto" and where the default depends on a release that is not known."""
        if key in self.given:
            return None if self.given[key] == config_keys.AUTO else self.given[key]
        if key == config_keys.OVERLAP:
            return None if self.stage is None else self.stage == 3
        if key.endswith(".pin_memory") and self.get(key.replace("pin_memory", "device")) in ("cpu", "nvme"):
            known = release(self.version)
            return None if known is None else known >= _PINS_BY_DEFAULT_FROM
        return config_keys.DEFAULTS.get(key)

    def count(self, key: str) -> int | None:
        """Returns a setting as a whole number, or None if it is unknown, negative, too large or not a number."""
        value = self.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < _EXACT_FLOAT_LIMIT:
            return None
        return math.floor(value)

    def effective(self) -> dict[str, ConfigValue | None]:
        """Returns every setting that was given, or that has a default which matters to memory or speed."""
        derived = (
            config_keys.OVERLAP,
            config_keys.OFFLOAD_OPTIMIZER + ".pin_memory",
            config_keys.OFFLOAD_PARAM + ".pin_memory",
        )
        return {key: self.get(key) for key in (*config_keys.DEFAULTS, *derived)} | self.given

    def completed(self, printed: DeepSpeedConfig | None, version: str | None, hidden: int | None) -> DeepSpeedConfig:
        """Returns a copy with "auto" filled in: from what the engine printed, or else from the `hidden` size."""
        given = dict(self.given)
        for key in [key for key, value in given.items() if value == config_keys.AUTO]:
            if printed and printed.given.get(key, config_keys.AUTO) != config_keys.AUTO:
                given[key] = printed.given[key]
            elif hidden and key in _FROM_HIDDEN_SIZE:
                factor, power = _FROM_HIDDEN_SIZE[key]
                given[key] = int(factor * hidden**power)
        return replace(self, given=given, version=self.version or version)

    @property
    def stage(self) -> int | None:
        stage = self.count(config_keys.STAGE)
        return stage if stage in (0, 1, 2, 3) else None

    @property
    def micro_batch(self) -> int | None:
        return self.count(config_keys.MICRO_BATCH) or None

    @property
    def accumulation(self) -> int | None:
        """Returns the micro-steps in a step, or None for "auto" and where they follow from the global batch."""
        if steps := self.count(config_keys.ACCUMULATION):
            return steps
        return None if self.given.keys() & {config_keys.ACCUMULATION, config_keys.GLOBAL_BATCH} else 1

    @property
    def world_size(self) -> int | None:
        total = self.count(config_keys.GLOBAL_BATCH)
        steps = self.count(config_keys.ACCUMULATION)
        if not (total and self.micro_batch and steps):
            return None
        return total // (self.micro_batch * steps) or None

    @property
    def reduce_bucket_size(self) -> int | None:
        return self.count(config_keys.BUCKET)

    @property
    def overlap_comm(self) -> bool | None:
        overlap = self.get(config_keys.OVERLAP)
        return overlap if isinstance(overlap, bool) else None

    @property
    def offload_optimizer(self) -> bool:
        return bool(self.stage != 0 and self.get(config_keys.OFFLOAD_OPTIMIZER + ".device") in ("cpu", "nvme"))

    @property
    def offload_param(self) -> bool:
        return self.stage in (3, None) and self.get(config_keys.OFFLOAD_PARAM + ".device") in ("cpu", "nvme")

    @property
    def weight_bytes(self) -> int | None:
        """Returns the bytes per element of the weights that forward uses."""
        halves = [self.get("fp16.enabled"), self.get("bf16.enabled")]
        if True in halves:
            return 2
        return None if None in halves else 4
