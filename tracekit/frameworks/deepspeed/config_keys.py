"""The dotted keys of DeepSpeed's config that bear on memory and speed, and their defaults."""

from __future__ import annotations

import re

from tracekit.settings import SETTINGS
from tracekit.vocabulary.edits import Edit, config
from tracekit.vocabulary.frameworks import DEEPSPEED

ConfigValue = bool | int | float | str

# These are in the table of settings.
STAGE = SETTINGS["zero_stage"].spellings[DEEPSPEED]
BUCKET = SETTINGS["reduce_bucket_size"].spellings[DEEPSPEED]
OVERLAP = SETTINGS["overlap_comm"].spellings[DEEPSPEED]
MAX_REUSE = SETTINGS["stage3_max_reuse_distance"].spellings[DEEPSPEED]
MICRO_BATCH = SETTINGS["micro_batch"].spellings[DEEPSPEED]
ACCUMULATION = SETTINGS["gradient_accumulation_steps"].spellings[DEEPSPEED]

ZERO = "zero_optimization."
CONTIGUOUS = ZERO + "contiguous_gradients"
PREFETCH = ZERO + "stage3_prefetch_bucket_size"
MAX_LIVE = ZERO + "stage3_max_live_parameters"
PERSISTENCE = ZERO + "stage3_param_persistence_threshold"
OFFLOAD_OPTIMIZER = ZERO + "offload_optimizer"
OFFLOAD_PARAM = ZERO + "offload_param"
GLOBAL_BATCH = "train_batch_size"
BATCH_KEYS = (MICRO_BATCH, ACCUMULATION, GLOBAL_BATCH)
ACCUMULATION_TYPE = "data_types.grad_accum_dtype"
AUTO = "auto"
# A plan is for this release, against which the model of DeepSpeed's buffers was last checked.
MODELLED_RELEASE = "0.20.3"
# These are the keys at the top of a config that shape the training. The monitors' blocks are not among them.
TRAINING_SECTIONS = re.compile(
    r"train_\w*batch_size\w*|gradient_\w+|b?f(p|loat)?16|amp|optimizer|scheduler|steps_per_print|wall_clock_breakdown"
    r"|zero_\w+|prescale_gradients|activation_checkpointing|flops_profiler|data_types|pipeline|aio|checkpoint|compile"
    r"|communication_data_type|tensor_parallel|torch_autocast|log_level"
)


def _defaults_in_the_table() -> dict[str, ConfigValue]:
    defaults = {}
    for setting in SETTINGS.values():
        key, default = setting.spellings.get(DEEPSPEED, ""), setting.written(setting.default)
        if key.startswith(ZERO) and default is not None:
            defaults[key] = default
    return defaults


DEFAULTS: dict[str, ConfigValue] = {
    **_defaults_in_the_table(),
    CONTIGUOUS: True,
    PREFETCH: 50_000_000,
    MAX_LIVE: 1_000_000_000,
    PERSISTENCE: 100_000,
    ZERO + "allgather_bucket_size": 500_000_000,
    ZERO + "reduce_scatter": True,
    "fp16.enabled": False,
    "bf16.enabled": False,
}
# A difference in any other key, such as a learning rate, changes no answer.
KEYS_THAT_MATTER = (
    MICRO_BATCH,
    ACCUMULATION,
    GLOBAL_BATCH,
    *DEFAULTS,
    OVERLAP,
    ACCUMULATION_TYPE,
    OFFLOAD_OPTIMIZER + ".pin_memory",
    OFFLOAD_OPTIMIZER + ".ratio",
    OFFLOAD_PARAM + ".pin_memory",
    "optimizer.type",
)


def under_zero(code: str, block: str = "") -> Edit:
    """Returns an edit of the config's ZeRO block, or of a block inside it."""
    return config(code, f"under {ZERO}{block}".rstrip("."))
