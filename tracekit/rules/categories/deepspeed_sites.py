"""DeepSpeed 0.9 to 0.20, by the function that allocates."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.rule import CategoryRule, Evidence

RUNTIME = r"deepspeed/runtime/"
ZERO = RUNTIME + r"zero/"
STAGE_1_2 = ZERO + r"(stage_1_and_2|stage2)\.py"
STAGE_3 = ZERO + r"stage3\.py"
PARTITIONING = ZERO + r"(partition_parameters|partitioned_param_coordinator|mics)\.py"
WRAPPERS = RUNTIME + r"(zero/(stage\w+|utils)|bf16_optimizer|fp16/\w+|base_optimizer)\.py"


def _zero3_resident(e: Evidence) -> pl.Expr:
    return e.at(STAGE_3, "_setup_for_real_optimizer") & r.OUTLIVES_PHASE & (r.SIZE > 512)


def _zero3_gradient_partition(e: Evidence) -> pl.Expr:
    """It shares its function with the bucket, comes after it, and matches the shards' buffer."""
    resident = _zero3_resident(e)
    shards = r.labelled(cat.PARAMETER) & e.within(ZERO, "defragment")
    after_bucket = pl.col("stack") != pl.col("stack").filter(resident).first()
    alone = pl.col("stack").filter(resident).n_unique() == 1
    return resident & (after_bucket | (alone & e.sized_like(shards, 1, 2)))


def _steps_on_device() -> pl.Expr:
    return r.labelled(cat.MASTER_WEIGHT, cat.OPTIMIZER_STATE).any()


RULES = (
    CategoryRule(
        "zero3.shard",
        cat.PARAMETER,
        "A weight's shard, or the flat buffer of all shards.",
        lambda e: e.within(PARTITIONING, "_partition_param(_sec)?") | e.within(ZERO, "defragment"),
    ),
    CategoryRule(
        "zero3.gather-buffer",
        cat.COMM_BUFFER,
        "The flat buffer that receives several weights in one all-gather.",
        lambda e: e.at(PARTITIONING, "_all_gather_dtype"),
    ),
    CategoryRule(
        "zero3.gathered",
        cat.PARAMETER_GATHERED,
        "Made by ZeRO-3's code for gathering or fetching weights.",
        lambda e: e.within(PARTITIONING, r"\w*gather\w*|wait") | (e.at(PARTITIONING) & ~r.IN_SETUP),
    ),
    CategoryRule(
        "zero3.master-weights",
        cat.MASTER_WEIGHT,
        "Kept by _create_fp32_partitions.",
        lambda e: e.within(STAGE_3, "_create_fp32_partitions") & r.OUTLIVES_PHASE,
    ),
    CategoryRule(
        "zero3.gradient-partition",
        cat.GRADIENT,
        "Kept by _setup_for_real_optimizer, after the bucket or as large as the shards.",
        _zero3_gradient_partition,
    ),
    CategoryRule(
        "zero3.bucket",
        cat.COMM_BUFFER,
        "The reduction bucket that _setup_for_real_optimizer keeps for the whole run.",
        _zero3_resident,
    ),
    CategoryRule(
        "zero.bucket",
        cat.COMM_BUFFER,
        "A reduction bucket of ZeRO-1/2, made anew for each backward pass.",
        lambda e: e.at(STAGE_1_2, "setup_buckets|backward|reduce_gradients") & (r.SIZE > 512),
    ),
    CategoryRule(
        "deepspeed.norm",
        cat.TEMPORARY,
        "A wider copy of a gradient, made to take its norm or look for overflow.",
        lambda e: e.within(RUNTIME, r"\w*(_norm|norm_|overflow|inf_or_nan)\w*") & ~r.IN_FORWARD & ~r.RECOMPUTED,
    ),
    CategoryRule(
        "deepspeed.gradient-partition",
        cat.GRADIENT,
        "This rank's share of the gradients, or their accumulator.",
        lambda e: (
            e.within(
                WRAPPERS,
                "copy_grads_in_partition|_?fill_(param_)?grad_accum_attribute|_build_compact_grad_partition_buffer"
                "|get_flat_partition|get_all_grad_tensors",
            )
            | (e.at(WRAPPERS, "initialize_optimizer_states") & r.OUTLIVES_PHASE & ~r.INTERRUPTED)
        ),
    ),
    CategoryRule(
        "deepspeed.reduction",
        cat.COMM_BUFFER,
        "Gradients flattened, cast or padded for one collective.",
        lambda e: e.within(
            RUNTIME,
            r"allreduce_bucket|reduce_scatter_coalesced|_*avg_scatter\w*|average_tensor|all_to_all_\w+",
        ),
    ),
    CategoryRule(
        "deepspeed.step-gradient",
        cat.GRADIENT,
        "The flat, full-precision gradients that the optimizer's step reads.",
        lambda e: e.at(WRAPPERS, "step|step_fused_adam|_prepare_fp32_grad_for_sub_group") & _steps_on_device(),
    ),
    CategoryRule(
        "deepspeed.pipeline-input",
        cat.INPUT,
        "A micro-batch loaded by the pipeline engine.",
        lambda e: e.within(RUNTIME + "pipe/", "_exec_load_micro_batch"),
    ),
    CategoryRule(
        "deepspeed.pipeline-buffer",
        cat.COMM_BUFFER,
        "A buffer that receives from another pipeline stage.",
        lambda e: e.at(RUNTIME + "pipe/", "_allocate_zeros"),
    ),
    CategoryRule(
        "deepspeed.moved-activation",
        cat.ACTIVATION,
        "A pipeline stage's input, or a checkpointed input that was partitioned or fetched back.",
        lambda e: (
            e.at(RUNTIME + "pipe/", "_exec_recv_activations|_exec_forward_pass")
            | e.at(RUNTIME, "(gather_)?partition(ed)?_activations|(copy|move)_to_device|_restore_tensor")
        ),
    ),
    CategoryRule(
        "deepspeed.swap-buffer",
        cat.COMM_BUFFER,
        "A staging buffer for NVMe offload.",
        lambda e: e.at(RUNTIME + "swap_tensor/"),
    ),
    CategoryRule(
        "deepspeed.reloaded-state",
        cat.OPTIMIZER_STATE,
        "Optimizer state brought back by reload_states().",
        lambda e: e.within(RUNTIME, "reload_(optimizer|adam)_states"),
    ),
    CategoryRule(
        "deepcompile.gathered",
        cat.PARAMETER_GATHERED,
        "Made by DeepCompile's operators for gathering weights.",
        lambda e: e.under("dc::(allgather_param|prefetch_params_fused)"),
    ),
    CategoryRule(
        "deepcompile.bucket",
        cat.COMM_BUFFER,
        "Made by DeepCompile's operator for reducing gradients.",
        lambda e: e.under("dc::reduce_grad"),
    ),
)
