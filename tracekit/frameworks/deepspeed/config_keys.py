"""The dotted keys of DeepSpeed's config that bear on memory and speed, and their defaults."""

from __future__ import annotations

import re

ConfigValue = bool | int | float | str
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
BATCH_KEYS = (MICRO_BATCH, ACCUMULATION, GLOBAL_BATCH)
ACCUMULATION_TYPE = "data_types.grad_accum_dtype"
AUTO = "auto"
# These are the keys at the top of a config that shape the training. The monitors' blocks are not among them.
TRAINING_SECTIONS = re.compile(
    r"train_\w*batch_size\w*|gradient_\w+|b?f(p|loat)?16|amp|optimizer|scheduler|steps_per_print|wall_clock_breakdown"
    r"|zero_\w+|prescale_gradients|activation_checkpointing|flops_profiler|data_types|pipeline|aio|checkpoint|compile"
    r"|communication_data_type|tensor_parallel|torch_autocast|log_level"
)
DEFAULTS: dict[str, ConfigValue] = {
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
