"""The edits that make a change of settings, where no other fix has them. `fixes/setting_edits.py` picks them."""

from tracekit.fix_catalogue.fix import FixKind
from tracekit.frameworks.deepspeed.config_keys import under_zero
from tracekit.vocabulary.edits import config, script, variable, worded

SET_BATCH = FixKind(
    "set-batch",
    worded(
        "change the micro-batch",
        script("batch_size={size}", "in the DataLoader"),
        caveat="run {factor}x as many passes before each step of the optimizer, and divide each loss by {factor}",
    ),
)
SET_BATCH_IN_THE_CONFIG = FixKind(
    "set-batch-in-the-config",
    worded(
        "have DeepSpeed's config agree with the batch",
        config('"train_micro_batch_size_per_gpu": {size}', "<unless it is {auto}>"),
        config('"gradient_accumulation_steps": {steps}', "<unless it is {auto}>"),
    ),
)
SET_GLOBAL_BATCH = FixKind("set-global-batch", worded("change the global batch", config('"train_batch_size": {total}')))
SCALE_GLOBAL_BATCH = FixKind(
    "scale-global-batch",
    worded(
        "change the global batch", caveat="if the config has a number for train_batch_size, multiply it by {factor}"
    ),
)
USE_DEEPSPEED = FixKind(
    "use-deepspeed",
    worded("run the job under DeepSpeed", caveat="give the config and the model to deepspeed.initialize"),
)
SET_UNDER_ZERO = FixKind("set-under-zero", worded("change {key}", under_zero('"{key}": {value}')))
SET_UNDER_OFFLOAD = FixKind("set-under-offload", worded("change {block}", under_zero('"{key}": {value}', "{block}")))
SET_ALLOCATOR = FixKind(
    "set-allocator",
    worded("set the allocator up", variable("{assignment}"), caveat="add any options that {other_variable} has now"),
)
SET_IN_THE_JOB = FixKind("set-in-the-job", "set {key} to {value} in the job itself")
