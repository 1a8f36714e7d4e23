"""FSDP 1 (FullyShardedDataParallel) and 2 (fully_shard), by their files or their annotations."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.frameworks.predicates import ENTERS_STEP, IN_SETUP, INTERRUPTED, OUTLIVES_PHASE, OWN_OPERATOR
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.scenario import HostBuffer, Scenario, StateModel, many_blocks
from tracekit.units import FP32_BYTES
from tracekit.vocabulary import categories
from tracekit.vocabulary.edits import made_by, script, worded
from tracekit.vocabulary.frameworks import FSDP
from tracekit.vocabulary.labels import Role, Scaling

_FILES = r"torch/distributed/(fsdp|_composable/fsdp)/"
ANNOTATIONS = r"FSDP::.*|FullyShardedDataParallel\._.*"
_REDUCTION = r"FSDP::post_backward_reduce.*|FullyShardedDataParallel\._post_backward_hook"


def _gathered(evidence: Evidence) -> pl.Expr:
    named = evidence.within(_FILES, "alloc_storage|(init|alloc)_all_gather_outputs|_alloc_padded_unsharded_flat_param")
    # Growing a storage in place is no operator, so FSDP 1's gathers show as allocations outside any.
    regrown = evidence.under(ANNOTATIONS) & OWN_OPERATOR.is_null() & ~evidence.within("")
    return named | evidence.under("FSDP::all_gather_copy_out.*") | regrown


def _in_reduction(evidence: Evidence) -> pl.Expr:
    return evidence.within(_FILES, "foreach_reduce|_post_backward_hook") | evidence.under(_REDUCTION)


def _gradient_shard(evidence: Evidence) -> pl.Expr:
    """Matches what a reduction makes and keeps for the optimizer's step.

    Outliving backward is a weaker test: the outermost unit is reduced after autograd's last node, and only then are
    the buffers of the unit before it freed.
    """
    kept = pl.when(ENTERS_STEP.any().over("step")).then(ENTERS_STEP).otherwise(OUTLIVES_PHASE)
    return _in_reduction(evidence) & kept & ~INTERRUPTED


_RULES = (
    CategoryRule("fsdp.gathered", categories.PARAMETER_GATHERED, "Storage for a unit's unsharded weights.", _gathered),
    CategoryRule(
        "fsdp.shard",
        categories.PARAMETER,
        "Made while FSDP flattens and shards the model.",
        lambda evidence: evidence.at(_FILES) & IN_SETUP,
    ),
    CategoryRule(
        "fsdp.gradient-shard",
        categories.GRADIENT,
        "Made by a gradient reduction and kept after backward.",
        _gradient_shard,
        role=Role.GRADIENT_SHARD,
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "fsdp.collective",
        categories.COMM_BUFFER,
        "Input or output of one of FSDP's all-gathers or reductions.",
        lambda evidence: (
            _in_reduction(evidence)
            | evidence.within(_FILES, "foreach_all_gather|_use_low_precision_shard")
            | evidence.under("FSDP::all_gather.*")
        ),
    ),
)


def shard_bytes(job: Scenario) -> int:
    """Returns the bytes of one rank's shard of the trained weights, which are also those of its gradients."""
    return job.parameters * (FP32_BYTES if job.fp32_shards else job.weight_bytes) // job.world_size


def _host_buffers(job: Scenario) -> list[HostBuffer]:
    """Returns what CPU offload keeps: pinned shards of the weights and gradients, and the optimizer's state."""
    if not job.optimizer_on_host:
        return []
    shard = shard_bytes(job)
    return [
        many_blocks(categories.PARAMETER, shard + job.frozen_bytes // job.world_size, pinned=True),
        many_blocks(categories.GRADIENT, shard, pinned=True),
        HostBuffer(categories.OPTIMIZER_STATE, round(job.optimizer_moments * shard)),
    ]


# A job's own units, and so its gathers and buffers, follow from how its script wraps the model, which no setting shows.
STATE_MODEL = StateModel(
    FSDP, "FSDP", can_be_rebuilt=False, shards_everything=True, may_replicate_shards=True, host_buffers=_host_buffers
)

FRAMEWORK = Framework(
    name=FSDP,
    signature=Signature(file=_FILES, operator=ANNOTATIONS),
    is_strategy=True,
    state_model=STATE_MODEL,
    patterns=Patterns(
        gradient_reducer_files=_FILES,
        state_calls=_FILES + r".*:(__init__|fully_shard)$",
        weight_handling_calls=_FILES + r".*:\w*(unshard|all_gather)\w*$",
        gathering_calls=_FILES + r".*:(summon_full_params|_full_pre_state_dict_hook)$",
        forward_annotations=r"FSDP::(root_)?pre_forward|FullyShardedDataParallel\.forward",
        gradient_reducer_operators=_REDUCTION,
        weight_fetch_operators=r"^FSDP::|^FullyShardedDataParallel\.",
    ),
    rules=_RULES,
    spellings={
        "optimizer-on-gpu": made_by(caveat="drop CPUOffloadPolicy (cpu_offload, in FSDP 1)"),
        "pin-tensors": made_by(
            script("CPUOffloadPolicy(pin_memory=True)", "for offload"),
            script("DataLoader(pin_memory=True)", "for batches"),
        ),
    },
)


# FSDP 1 and 2 share their rules, but differ in every name that a user writes.
FSDP_1 = Framework(
    name="FSDP 1",
    signature=Signature(
        file=_FILES + r"(fully_sharded_data_parallel|_flat_param)\.py", operator=r"FullyShardedDataParallel\..*"
    ),
    spellings={
        "unit-for-each-layer": worded(
            "wrap each layer as its own unit",
            script("auto_wrap_policy=ModuleWrapPolicy({{YourLayer}})", "in FSDP's arguments< at {line}>"),
        ),
        "gather-to-the-host": made_by(
            script("FullStateDictConfig(offload_to_cpu=True, rank0_only=True)", "in state_dict_type< at {line}>")
        ),
    },
)
FSDP_2 = Framework(
    name="FSDP 2",
    signature=Signature(file=_FILES + r"_fully_shard/|_composable/fsdp/", operator="FSDP::.*"),
    spellings={
        "unit-for-each-layer": worded(
            "wrap each layer as its own unit",
            script("fully_shard(layer)", "on each layer, before the whole model< at {line}>"),
        ),
    },
)
