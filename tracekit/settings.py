"""The settings that a prediction can change, and their values as people write them."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tracekit.errors import TracekitError

Value = bool | int | float | str | None

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0", "none")
# torch refuses a max_split_size_mb of 20 or less. The upper limits in `KEYS` are chosen, only to catch slips.
_LEAST_SPLIT_MB = 21


@dataclass(frozen=True)
class Times:
    """A multiple of the present value, for when the capture does not show what that is."""

    factor: float


# An offload key is True for the host's RAM, and NVME for the disk.
NVME = "nvme"
Setting = bool | int | str | Times | None
SettingEdits = dict[str, Setting]


def _count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        number = float(text) if re.fullmatch(r"[0-9][0-9_]*(\.[0-9]+)?(e\+?[0-9]{1,2})?", text) else math.nan
        if not (least <= number <= most and number.is_integer()):
            raise ValueError(f"a whole number from {least:,} to {most:,}")
        return int(number)

    return parse


def _count_or_times(text: str) -> int | Times:
    times = re.fullmatch(r"([0-9]{1,4}(\.[0-9]+)?)x", text)
    try:
        return Times(float(times[1])) if times and float(times[1]) > 0 else _count(1, 10**7)(text)
    except ValueError as error:
        raise ValueError(f"{error}, or a multiple such as 0.5x") from None


def _switch(text: str) -> bool:
    if text not in (*_YES, *_NO):
        raise ValueError("true or false")
    return text in _YES


def _offload_device(text: str) -> bool | str:
    if text not in (*_YES, *_NO, "cpu", NVME):
        raise ValueError("cpu, nvme or none")
    return NVME if text == NVME else text not in _NO


KEYS: dict[str, Callable[[str], Setting]] = {
    "micro_batch": _count_or_times,
    "sequence_length": _count_or_times,
    "gradient_accumulation_steps": _count(1, 10**6),
    "world_size": _count(1, 10**6),
    "zero_stage": _count(0, 3),
    "checkpointing": _switch,
    "offload_optimizer": _offload_device,
    "offload_param": _offload_device,
    "pin_memory": _switch,
    "sub_group_size": _count(1, 10**14),
    "reduce_bucket_size": _count(1, 10**12),
    "overlap_comm": _switch,
    "stage3_max_reuse_distance": _count(0, 10**14),
    "expandable_segments": _switch,
    "max_split_size_mb": lambda text: None if text in ("none", "unlimited") else _count(_LEAST_SPLIT_MB, 10**7)(text),
}


def parse_changes(given: Mapping[str, Value]) -> SettingEdits:
    changes: SettingEdits = {}
    for key, value in given.items():
        if key not in KEYS:
            near = "".join(f"Did you mean {match}? " for match in difflib.get_close_matches(key, KEYS, 1))
            raise TracekitError(key, "not a setting that can be predicted", f"{near}The keys are {', '.join(KEYS)}")
        try:
            changes[key] = KEYS[key](str(value).strip().lower())
        except ValueError as error:
            raise TracekitError(f"{key}={value}", "the value makes no sense", f"Give {error}") from None
    return changes


def spelled(key: str, value: Setting) -> Value:
    """Returns a value as a user would write it."""
    if isinstance(value, Times):
        return f"{value.factor:g}x"
    if key.startswith("offload") and value != NVME:
        return "cpu" if value else "none"
    return value
