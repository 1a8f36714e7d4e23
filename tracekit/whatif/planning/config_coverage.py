"""Which keys of a DeepSpeed config a plan accounts for. DeepSpeed gains keys all the time, so any other is in doubt."""

from __future__ import annotations

import re

from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig

# The predictor has a model of these, or they take no memory to speak of on the GPU, or they only save some.
_ACCOUNTED_FOR = re.compile(
    r"""(?x)
    train_\w*batch_size\w* | gradient_\w+ | prescale_gradients | data_types\.grad_accum_dtype
    | (b?f(p|loat)?16)\.(enabled|auto_cast|\w*scale\w*|\w*hysteresis|check_grad_overflow)
    | optimizer\.params\.(lr|betas|eps|weight_decay|adam_w_mode|bias_correction)
    | zero_allow_untested_optimizer | zero_force_ds_cpu_optimizer
    | steps_per_print | wall_clock_breakdown | memory_breakdown | dump_state | log_level | dataloader_drop_last
    | (scheduler|activation_checkpointing|flops_profiler|comms_logger|aio|checkpoint|timers)\..*
    | (tensorboard|wandb|comet|csv_monitor)\..*
    | _.* | .*\._.* | comments?
    | zero_optimization\.(
        stage | overlap_comm | sub_group_size | reduce_bucket_size | reduce_scatter | round_robin_gradients
        | allgather_(partitions|bucket_size) | ignore_unused_parameters | memory_efficient_linear
        | stage3_(prefetch_bucket_size|max_live_parameters|max_reuse_distance|(param|model)_persistence_threshold)
        | (stage3_)?gather_(16bit|fp16)_weights_on_model_save | load_from_fp32_weights | elastic_checkpoint
        | cpu_offload_use_pin_memory
        | offload_(optimizer|param)\.(device|pin_memory|nvme_path|buffer_\w+|max_in_cpu|pipeline\w*|fast_init)
    )
    """
)
# These values leave a feature off, or are those that the predictor models. Any other key is off when it is false or 0.
_PLAIN_VALUES = {
    "optimizer.type": ("adam", "adamw", "fusedadam"),
    "zero_optimization.contiguous_gradients": ("true",),
    "zero_optimization.zero_hpz_partition_size": ("0", "1"),
    "zero_optimization.mics_shard_size": ("-1",),
    "zero_optimization.offload_optimizer.ratio": ("1",),
    "communication_data_type": ("bf16", "fp16"),
    "tensor_parallel.autotp_size": ("0", "1"),
    "sequence_parallel_size": ("1",),
    "pipeline.stages": ("1",),
}
_OFF = ("false", "0")


def unmodelled_keys(config: DeepSpeedConfig) -> tuple[str, ...]:
    """Returns the keys that turn on something whose memory the predictor has no model of."""
    keys = []
    for key, value in config.given.items():
        is_plain = str(value).lower() in (*_PLAIN_VALUES.get(key, _OFF), config_keys.AUTO)
        is_in_unused_block = config.given.get(f"{key.rpartition('.')[0]}.enabled") is False
        if not (is_plain or is_in_unused_block or _ACCOUNTED_FOR.fullmatch(key)):
            keys.append(key)
    return tuple(keys)
