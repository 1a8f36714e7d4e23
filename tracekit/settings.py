"""The table of settings that a prediction can change, and their values as people write them.

`whatif`, `tune`, `diff`, the config writer, completion and docs/whatif.md all read this table.
"""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from tracekit.errors import TracekitError
from tracekit.units import scientific
from tracekit.vocabulary.frameworks import ACCELERATE, DEEPSPEED, LIGHTNING, TRAINER, TRANSFORMERS

# An offload setting is True for the host's RAM, and this for the disk.
NVME = "nvme"
# These are the values of `precision`, `optimizer`, `attention` and `quantization`.
BF16, MIXED, FP32 = "bf16", "mixed", "fp32"
ADAMW, ADAMW_8BIT, ADAFACTOR, SGD = "adamw", "adamw_8bit", "adafactor", "sgd"
SDPA, EAGER = "sdpa", "eager"
UNQUANTISED, NF4 = "none", "nf4"
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0", "none")


@dataclass(frozen=True)
class Times:
    """A multiple of the present value, for when the capture does not show what that is."""

    factor: float


# A user gives and sees a `Written` value, such as "cpu" or "0.5x". The predictor works with a `Value`.
Written = bool | int | float | str | None
Value = bool | int | str | Times | None
Changes = dict[str, Value]


@dataclass(frozen=True)
class ValueType:
    description: str
    parse: Callable[[str], Value]  # It raises a ValueError that says what to give instead.
    least: int | None = None  # Only a plain count, which takes no multiple and no `none`, has one.


def _parse_count(least: int, most: int, text: str) -> int:
    number = float(text) if re.fullmatch(r"[0-9][0-9_]*(\.[0-9]+)?(e\+?[0-9]{1,2})?", text) else math.nan
    if not (least <= number <= most and number.is_integer()):
        raise ValueError(f"a whole number from {least:,} to {most:,}")
    return int(number)


def _parse_count_or_times(text: str) -> int | Times:
    times = re.fullmatch(r"([0-9]{1,4}(\.[0-9]+)?)x", text)
    if times and float(times[1]) > 0:
        return Times(float(times[1]))
    try:
        return _parse_count(1, 10**7, text)
    except ValueError as error:
        raise ValueError(f"{error}, or a multiple such as 0.5x") from None


def _parse_switch(text: str) -> bool:
    if text not in (*_YES, *_NO):
        raise ValueError("true or false")
    return text in _YES


def _parse_offload_device(text: str) -> bool | str:
    if text not in (*_YES, *_NO, "cpu", NVME):
        raise ValueError("cpu, nvme or none")
    return NVME if text == NVME else text not in _NO


def _parse_split_size(text: str) -> int | None:
    # torch refuses a max_split_size_mb of 20 or less.
    return None if text in ("none", "unlimited") else _parse_count(21, 10**7, text)


def _parse_choice(choices: tuple[str, ...], text: str) -> str:
    if text not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return text


def _choice(*choices: str) -> ValueType:
    quoted = [f"`{choice}`" for choice in choices]
    return ValueType(f"{', '.join(quoted[:-1])} or {quoted[-1]}", partial(_parse_choice, choices))


def _count(description: str, least: int, most: int) -> ValueType:
    """Returns the type of a whole number. The upper limits in the table are chosen, only to catch slips."""
    return ValueType(description, partial(_parse_count, least, most), least=least)


_COUNT_OR_TIMES = ValueType("A count, or a multiple such as `0.5x`", _parse_count_or_times)
_SWITCH = ValueType("`true` or `false`", _parse_switch)
_OFFLOAD_DEVICE = ValueType("`cpu`, `none`, or under stage 3 `nvme`", _parse_offload_device)
_SPLIT_SIZE = ValueType("Above 20, or `none`", _parse_split_size)


class Affects(Enum):
    """The memory that a setting changes. It decides what a capture must show for the change to be predicted."""

    BATCH = auto()  # The size of each tensor that follows the batch.
    ACTIVATIONS = auto()  # Which of those tensors are kept for backward.
    MODEL = auto()  # The tensors that the model's own code makes, which only a dry run shows.
    LOSS = auto()  # The logits, and the loss's copies of them.
    OPTIMIZER = auto()  # What the optimizer keeps, and the scratch of its step.
    PLACEMENT = auto()  # Where the weights, gradients and optimizer state lie.
    BUFFERS = auto()  # The framework's buckets, gathered weights and staging.
    ALLOCATOR = auto()  # Only how the caching allocator places blocks.


@dataclass(frozen=True)
class Setting:
    """One row of the table. `Scenario` has a field of the same name."""

    key: str
    value_type: ValueType
    default: Any  # It is None where the job, the stage or the release decides.
    help: str
    affects: Affects
    spellings: Mapping[str, str] = field(default_factory=dict)  # Its name in each framework that has it.
    needs_stage: int = 0  # It means nothing below this ZeRO stage.
    breaks_resuming: bool = False  # DeepSpeed cannot load a checkpoint that was saved with another value.
    changes_learning: bool = False  # With another value, the same data trains other weights.
    # These name a value in `tune`'s table: the words before a count, or those for off, on and NVMe.
    labels: tuple[str, ...] = ()

    def written(self, value: Value) -> Written:
        """Returns a value as a user would write it."""
        if isinstance(value, Times):
            return f"{value.factor:g}x"
        if self.value_type is _OFFLOAD_DEVICE and value != NVME:
            return "cpu" if value else "none"
        return value

    def text(self, value: Value) -> str:
        """Returns a value as `--set` takes it, with a large count in short."""
        written = self.written(value)
        return scientific(written) if type(written) is int else str(written).lower()

    def label(self, value: Value) -> str:
        """Names a value in a few words."""
        if not self.labels:
            return f"{self.key} {self.text(value)}"
        if len(self.labels) == 1:
            return self.labels[0] + self.text(value)
        return self.labels[-1 if value == NVME else bool(value)]


_TABLE = (
    Setting(
        "micro_batch",
        _COUNT_OR_TIMES,
        None,
        "The samples in one pass on one rank. Give a multiple if the input does not show the present value",
        Affects.BATCH,
        {DEEPSPEED: "train_micro_batch_size_per_gpu", TRAINER: "per_device_train_batch_size"},
    ),
    Setting("sequence_length", _COUNT_OR_TIMES, None, "The tokens in one sample", Affects.BATCH),
    Setting(
        "gradient_accumulation_steps",
        _count("A count", 1, 10**6),
        1,
        "The passes in one optimizer step. Changing the micro-batch alone leaves it as it is",
        Affects.BUFFERS,
        {
            DEEPSPEED: "gradient_accumulation_steps",
            TRAINER: "gradient_accumulation_steps",
            ACCELERATE: "gradient_accumulation_steps",
            LIGHTNING: "accumulate_grad_batches",
        },
    ),
    Setting(
        "padding",
        _SWITCH,
        None,
        "Whether a batch's samples differ in length, so that attention needs a mask. Unless you say, a plan's peak is "
        "without one, and it fits only if it does with one",
        Affects.MODEL,
        labels=("no padding", "padding"),
    ),
    Setting(
        "precision",
        _choice(BF16, MIXED, FP32),
        BF16,
        "The type of the weights. `mixed` is 32-bit weights under bf16 autocast. fp16 takes as much as bf16",
        Affects.MODEL,
        changes_learning=True,
        labels=("",),
    ),
    Setting(
        "attention",
        _choice(SDPA, EAGER),
        SDPA,
        "A fused kernel, or attention's scores written out. A model that has no fused attention is `eager`",
        Affects.MODEL,
        {TRANSFORMERS: "attn_implementation"},
    ),
    Setting(
        "lora_rank",
        _count("A count", 0, 10**4),
        0,
        "The rank of LoRA adapters on all linear layers, with every other weight frozen. 0 trains all the weights",
        Affects.MODEL,
        changes_learning=True,
        labels=("LoRA of rank ",),
    ),
    Setting(
        "quantization",
        _choice(UNQUANTISED, NF4),
        UNQUANTISED,
        "Whether the frozen linear layers are in bitsandbytes' 4 bits",
        Affects.MODEL,
        changes_learning=True,
    ),
    Setting(
        "fused_loss",
        _SWITCH,
        False,
        "Whether the output layer and the loss are Liger's fused linear cross-entropy, which keeps no logits",
        Affects.LOSS,
        {TRAINER: "use_liger_kernel"},
        labels=("plain loss", "fused loss"),
    ),
    Setting(
        "optimizer",
        _choice(ADAMW, ADAMW_8BIT, ADAFACTOR, SGD),
        ADAMW,
        "torch's fused AdamW, bitsandbytes' 8-bit one, transformers' Adafactor, or SGD without momentum",
        Affects.OPTIMIZER,
        {TRAINER: "optim"},
        changes_learning=True,
        labels=("",),
    ),
    Setting("world_size", _count("A count", 1, 10**6), 1, "The number of ranks", Affects.PLACEMENT),
    Setting(
        "fsdp",
        _SWITCH,
        False,
        "Whether FSDP 2 shards the model, with each layer a unit. Several ranks with no ZeRO stage are otherwise DDP",
        Affects.PLACEMENT,
        labels=("no FSDP", "FSDP"),
    ),
    Setting(
        "zero_stage",
        _count("0 to 3", 0, 3),
        0,
        "What ZeRO shards: the optimizer's state from 1, the gradients from 2, and the weights at 3",
        Affects.PLACEMENT,
        {DEEPSPEED: "zero_optimization.stage"},
        labels=("ZeRO-",),
    ),
    Setting(
        "checkpointing",
        _SWITCH,
        False,
        "Whether each layer's activations are computed again in backward",
        Affects.ACTIVATIONS,
        {TRAINER: "gradient_checkpointing"},
        labels=("checkpointing off", "checkpointing"),
    ),
    Setting(
        "offload_optimizer",
        _OFFLOAD_DEVICE,
        False,
        "Where the master weights and the optimizer's state lie. Under FSDP this or the next offloads both",
        Affects.PLACEMENT,
        {DEEPSPEED: "zero_optimization.offload_optimizer.device"},
        needs_stage=1,
        labels=("offload off", "optimizer offloaded", "optimizer on NVMe"),
    ),
    Setting(
        "offload_param",
        _OFFLOAD_DEVICE,
        False,
        "Where the shards of the weights lie",
        Affects.PLACEMENT,
        {DEEPSPEED: "zero_optimization.offload_param.device"},
        needs_stage=3,
        labels=("weights on the GPU", "weights offloaded", "weights on NVMe"),
    ),
    Setting(
        "pin_memory",
        _SWITCH,
        None,
        "Whether both offloads use pinned memory. Offload that you turn on is pinned",
        Affects.BUFFERS,
        {DEEPSPEED: "zero_optimization.offload_optimizer.pin_memory"},  # offload_param has the same key.
        needs_stage=1,
        labels=("pageable", "pinned"),
    ),
    Setting(
        "sub_group_size",
        _count("Elements", 1, 10**14),
        1_000_000_000,
        "The weights that are stepped at once",
        Affects.BUFFERS,
        {DEEPSPEED: "zero_optimization.sub_group_size"},
        needs_stage=3,
        breaks_resuming=True,
        labels=("sub-groups of ",),
    ),
    Setting(
        "reduce_bucket_size",
        _count("Elements", 1, 10**12),
        500_000_000,
        "The gradients that are reduced at once",
        Affects.BUFFERS,
        {DEEPSPEED: "zero_optimization.reduce_bucket_size"},
        needs_stage=1,
        labels=("bucket ",),
    ),
    Setting(
        "overlap_comm",
        _SWITCH,
        None,
        "Whether gradients are reduced while backward goes on. By default they are at stage 3 alone",
        Affects.BUFFERS,
        {DEEPSPEED: "zero_optimization.overlap_comm"},
        needs_stage=1,
        labels=("no overlap", "overlap"),
    ),
    Setting(
        "stage3_max_reuse_distance",
        _count("Elements", 0, 10**14),
        1_000_000_000,
        "The gathered weights that stay for backward. `stage3_max_live_parameters` is taken to be no lower",
        Affects.BUFFERS,
        {DEEPSPEED: "zero_optimization.stage3_max_reuse_distance"},
        needs_stage=3,
        labels=("reuse distance ",),
    ),
    Setting(
        "expandable_segments",
        _SWITCH,
        False,
        "Whether torch's allocator grows its segments in place. It is set in `PYTORCH_CUDA_ALLOC_CONF`",
        Affects.ALLOCATOR,
        labels=("plain segments", "expandable segments"),
    ),
    Setting(
        "max_split_size_mb",
        _SPLIT_SIZE,
        None,
        "The largest cached block that torch's allocator splits. It is set in `PYTORCH_CUDA_ALLOC_CONF`",
        Affects.ALLOCATOR,
    ),
)
SETTINGS = {setting.key: setting for setting in _TABLE}


def keys_that_affect(*kinds: Affects) -> frozenset[str]:
    return frozenset(key for key, setting in SETTINGS.items() if setting.affects in kinds)


def zero_sizes() -> list[Setting]:
    """Returns the settings that size ZeRO's buffers, each a number of elements in DeepSpeed's config."""
    return [setting for setting in SETTINGS.values() if setting.needs_stage and setting.value_type.least is not None]


def parse_changes(given: Mapping[str, Written]) -> Changes:
    changes: Changes = {}
    for key, value in given.items():
        if key not in SETTINGS:
            near = "".join(f"Did you mean {match}? " for match in difflib.get_close_matches(key, SETTINGS, 1))
            raise TracekitError(key, "not a setting that can be predicted", f"{near}The keys are {', '.join(SETTINGS)}")
        try:
            changes[key] = SETTINGS[key].value_type.parse(str(value).strip().lower())
        except ValueError as error:
            raise TracekitError(f"{key}={value}", "the value makes no sense", f"Give {error}") from None
    return changes


def written(changes: Mapping[str, Value]) -> dict[str, Written]:
    """Returns the values as a user would write them."""
    return {key: SETTINGS[key].written(value) for key, value in changes.items()}


def assignments(changes: Mapping[str, Value]) -> str:
    """Lists the changes as `--set` takes them."""
    return ", ".join(f"{key}={SETTINGS[key].text(value)}" for key, value in changes.items())
