"""DeepSpeed's category rules that go by the function that allocates."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.deepspeed.signatures import (
    PARTITIONING,
    RUNTIME_FILES,
    STAGE_1_2,
    STAGE_3,
    WRAPPERS,
    ZERO_FILES,
)
from tracekit.frameworks.predicates import (
    IN_FORWARD,
    IN_SETUP,
    INTERRUPTED,
    LARGER_THAN_A_SCALAR,
    OUTLIVES_PHASE,
    RECOMPUTED,
    labelled,
)
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Role, Scaling


def _zero3_resident(evidence: Evidence) -> pl.Expr:
    return evidence.at(STAGE_3, "_setup_for_real_optimizer") & OUTLIVES_PHASE & LARGER_THAN_A_SCALAR


def _zero3_gradient_partition(evidence: Evidence) -> pl.Expr:
    """Matches ZeRO-3's gradient partition. One function makes the bucket and then this, sized like the shards."""
    resident = _zero3_resident(evidence)
    shards = labelled(categories.PARAMETER) & evidence.within(ZERO_FILES, "defragment")
    after_bucket = pl.col("stack") != pl.col("stack").filter(resident).first()
    alone = pl.col("stack").filter(resident).n_unique() == 1
    return resident & (after_bucket | (alone & evidence.sized_like(shards, 1, 2)))


def _steps_on_device() -> pl.Expr:
    return labelled(categories.MASTER_WEIGHT, categories.OPTIMIZER_STATE).any()


RULES = (
    CategoryRule(
        "zero3.shard",
        categories.PARAMETER,
        "A weight's shard, or the flat buffer of all shards.",
        lambda evidence: (
            evidence.within(PARTITIONING, "_partition_param(_sec)?") | evidence.within(ZERO_FILES, "defragment")
        ),
        role=Role.WEIGHT_SHARD,
    ),
    CategoryRule(
        "zero3.gather-buffer",
        categories.COMM_BUFFER,
        "The flat buffer that receives several weights in one all-gather.",
        lambda evidence: evidence.at(PARTITIONING, "_all_gather_dtype"),
        role=Role.GATHER_BUFFER,
        scaling=Scaling.GATHERING,
    ),
    CategoryRule(
        "zero3.gathered",
        categories.PARAMETER_GATHERED,
        "Made by ZeRO-3's code for gathering or fetching weights.",
        lambda evidence: evidence.within(PARTITIONING, r"\w*gather\w*|wait") | (evidence.at(PARTITIONING) & ~IN_SETUP),
    ),
    CategoryRule(
        "zero3.master-weights",
        categories.MASTER_WEIGHT,
        "Kept by _create_fp32_partitions.",
        lambda evidence: evidence.within(STAGE_3, "_create_fp32_partitions") & OUTLIVES_PHASE,
    ),
    CategoryRule(
        "zero3.gradient-partition",
        categories.GRADIENT,
        "Kept by _setup_for_real_optimizer, after the bucket or as large as the shards.",
        _zero3_gradient_partition,
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "zero3.bucket",
        categories.COMM_BUFFER,
        "The reduction bucket that _setup_for_real_optimizer keeps for the whole run.",
        _zero3_resident,
        role=Role.BUCKET,
        scaling=Scaling.BUCKETS,
    ),
    CategoryRule(
        "zero.bucket",
        categories.COMM_BUFFER,
        "A reduction bucket of ZeRO-1/2, made anew for each backward pass.",
        lambda evidence: evidence.at(STAGE_1_2, "setup_buckets|backward|reduce_gradients") & LARGER_THAN_A_SCALAR,
        role=Role.BUCKET_OF_A_PASS,
        scaling=Scaling.BUCKETS,
    ),
    CategoryRule(
        "deepspeed.norm",
        categories.TEMPORARY,
        "A wider copy of a gradient, made to take its norm or look for overflow.",
        lambda evidence: (
            evidence.within(RUNTIME_FILES, r"\w*(_norm|norm_|overflow|inf_or_nan)\w*") & ~IN_FORWARD & ~RECOMPUTED
        ),
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "deepspeed.gradient-partition",
        categories.GRADIENT,
        "This rank's share of the gradients, or their accumulator.",
        lambda evidence: (
            evidence.within(
                WRAPPERS,
                "copy_grads_in_partition|_?fill_(param_)?grad_accum_attribute|_build_compact_grad_partition_buffer"
                "|get_flat_partition|get_all_grad_tensors",
            )
            | (evidence.at(WRAPPERS, "initialize_optimizer_states") & OUTLIVES_PHASE & ~INTERRUPTED)
        ),
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "deepspeed.reduction",
        categories.COMM_BUFFER,
        "Gradients flattened, cast or padded for one collective.",
        lambda evidence: evidence.within(
            RUNTIME_FILES,
            r"allreduce_bucket|reduce_scatter_coalesced|_*avg_scatter\w*|average_tensor|all_to_all_\w+",
        ),
        role=Role.REDUCTION_COPY,
        scaling=Scaling.BUCKETS,
    ),
    CategoryRule(
        "deepspeed.step-gradient",
        categories.GRADIENT,
        "The flat, full-precision gradients that the optimizer's step reads.",
        lambda evidence: (
            evidence.at(WRAPPERS, "step|step_fused_adam|_prepare_fp32_grad_for_sub_group") & _steps_on_device()
        ),
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "deepspeed.pipeline-input",
        categories.INPUT,
        "A micro-batch loaded by the pipeline engine.",
        lambda evidence: evidence.within(RUNTIME_FILES + "pipe/", "_exec_load_micro_batch"),
    ),
    CategoryRule(
        "deepspeed.pipeline-buffer",
        categories.COMM_BUFFER,
        "A buffer that receives from another pipeline stage.",
        lambda evidence: evidence.at(RUNTIME_FILES + "pipe/", "_allocate_zeros"),
    ),
    CategoryRule(
        "deepspeed.moved-activation",
        categories.ACTIVATION,
        "A pipeline stage's input, or a checkpointed input that was partitioned or fetched back.",
        lambda evidence: (
            evidence.at(RUNTIME_FILES + "pipe/", "_exec_recv_activations|_exec_forward_pass")
            | evidence.at(RUNTIME_FILES, "(gather_)?partition(ed)?_activations|(copy|move)_to_device|_restore_tensor")
        ),
    ),
    CategoryRule(
        "deepspeed.swap-buffer",
        categories.COMM_BUFFER,
        "A staging buffer for NVMe offload.",
        lambda evidence: evidence.at(RUNTIME_FILES + "swap_tensor/"),
    ),
    CategoryRule(
        "deepspeed.reloaded-state",
        categories.OPTIMIZER_STATE,
        "Optimizer state brought back by reload_states().",
        lambda evidence: evidence.within(RUNTIME_FILES, "reload_(optimizer|adam)_states"),
    ),
)
