"""DeepSpeed's category rules for per-step buffers that no known function names: by operator, lifetime and size."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.deepspeed.by_setup_order import is_bucket_sized
from tracekit.frameworks.deepspeed.signatures import STAGE_1_2, WRAPPERS, ZERO3_HOOK
from tracekit.frameworks.predicates import (
    AFTER_BACKWARD,
    ENTERS_STEP,
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    IN_OPTIMIZER,
    IN_SETUP,
    INTERRUPTED,
    LARGER_THAN_A_SCALAR,
    LASTS,
    NEVER_FREED,
    NEXT_OPERATOR,
    NEXT_WORK,
    OUTLIVES_PHASE,
    OWN_OPERATOR,
    PREVIOUS_OPERATOR,
    SIZE,
    UNLABELLED,
    has_role,
    labelled,
)
from tracekit.frameworks.pytorch import ACCUMULATE_GRAD
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Basis, Role, Scaling

_ALL_GATHER = r"^c10d::_?allgather"

# These thresholds are chosen. docs/measurements.md ("Categories") scores the rules as a whole.
# This size only serves to ask how far a large block may be rounded up, so any large one will do.
_LARGE_BLOCK = 1 << 30
# Blocks up to this size, such as biases and norms, are too common to be recognised by their size.
_LARGEST_VECTOR = 1 << 16
# A pass gathers each weight about once, but may get through only a part of the model.
_GATHERS_PER_WEIGHT = (0.2, 1.2)


def _no_python(evidence: Evidence) -> pl.Expr:
    return ~evidence.within("")


def _zero3_own_call(evidence: Evidence) -> pl.Expr:
    """Matches calls outside autograd and outside the model's operators, in a run that shows ZeRO-3's hooks."""
    in_node = evidence.under(
        r"(?!.*(Pre|Post)BackwardFunction)(\w+Backward\d*|torch::autograd::AccumulateGrad|LinearFunction\w+)"
    )
    tracked = evidence.where(lambda frame: frame.tracked and frame.name.startswith("aten::"))
    # The hooks may only free, where the weights are still there from the forward pass.
    hooked = evidence.under(ZERO3_HOOK) | evidence.freed_under(r"(Pre|Post)BackwardFunction\w*")
    return _no_python(evidence) & hooked.any() & ~in_node & ~tracked


def _gather_output(evidence: Evidence) -> pl.Expr:
    # With offload_param the shards are uploaded, and perhaps joined, before the collective.
    ahead = NEXT_WORK.str.contains(_ALL_GATHER + "|^aten::(to|cat)$")
    return _zero3_own_call(evidence) & (OWN_OPERATOR == "aten::empty") & ahead


def _gathered(evidence: Evidence) -> pl.Expr:
    rebuilt = (OWN_OPERATOR == "aten::cat") & (PREVIOUS_OPERATOR == "aten::narrow")
    fetch_site = (OWN_OPERATOR == "aten::to") & (NEXT_OPERATOR == "aten::view") & ~IN_OPTIMIZER
    return _zero3_own_call(evidence) & (rebuilt | fetch_site)


def _wrapper_buffer(evidence: Evidence) -> pl.Expr:
    """Matches what an optimizer wrapper's hooks allocate: in its files, or by a bare `empty` outside the model."""
    in_model = evidence.under(r"\w+Backward\d*") | (IN_FORWARD & ~pl.col("after_model"))
    return (
        (evidence.at(WRAPPERS) | (_no_python(evidence) & (OWN_OPERATOR == "aten::empty") & ~in_model))
        & ~IN_SETUP
        & LARGER_THAN_A_SCALAR
    )


def _bucket(evidence: Evidence) -> pl.Expr:
    """Matches the one or two buckets that ZeRO-1/2 makes as backward begins, before any gradient partition."""
    candidate = _wrapper_buffer(evidence) & (IN_FORWARD | IN_BACKWARD) & ~NEVER_FREED.and_(~INTERRUPTED)
    candidate &= (OUTLIVES_PHASE | evidence.at(WRAPPERS)) & UNLABELLED
    earliest = evidence.first(candidate, "micro_step")
    twin = candidate & earliest.shift() & ((SIZE - SIZE.shift()).abs() <= evidence.slack(_LARGE_BLOCK))
    known = labelled(categories.COMM_BUFFER) & (OUTLIVES_PHASE | has_role(Role.BUCKET_OF_A_PASS))
    return (earliest | twin) & ~known.any()


def _round_bucket(evidence: Evidence) -> pl.Expr:
    sizes = [size for size in evidence.table["size"].unique() if is_bucket_sized(size, evidence.slack(size))]
    spans_backward = IN_BACKWARD & (
        pl.col("freed") - pl.col("born") > (pl.col("phase_end") - pl.col("phase_start")) / 2
    )
    # Batch x length x vocabulary can be round too, but then its other factors show.
    setting_like = SIZE.is_in([size for size in sizes if len(str(size).rstrip("0")) == 1])
    return SIZE.is_in(sizes) & (evidence.at(WRAPPERS) | (~HAS_STACK.any() & (spans_backward | setting_like)))


def _oversized_gradient(evidence: Evidence) -> pl.Expr:
    is_bucket = has_role(Role.BUCKET_OF_A_PASS, Role.BUCKET) & ~IN_SETUP
    cloned = evidence.at(STAGE_1_2, r"\w*buckets_and_remove_grads") | (
        evidence.under(ACCUMULATE_GRAD) & (OWN_OPERATOR == "aten::clone")
    )
    return cloned & IN_BACKWARD & (SIZE.filter(is_bucket).max() < SIZE).fill_null(False)


def _gathered_by_size(evidence: Evidence) -> pl.Expr:
    """Matches gathered weights by their sizes.

    A sharded model's weights leave the device in set-up, and come back as many in each pass.
    """
    if evidence.table.select(HAS_STACK.any()).item():
        return pl.lit(False)
    moved = evidence.table.filter(IN_SETUP & ~OUTLIVES_PHASE & (SIZE > _LARGEST_VECTOR)).group_by("size").len("weights")
    first_pass = IN_FORWARD & (pl.col("micro_step") == 0)
    again = evidence.table.filter(first_pass).group_by("size").len("again")
    both = moved.join(again, on="size", how="left").fill_null(0)
    returned = both.filter((pl.col("again") / pl.col("weights")).is_between(*_GATHERS_PER_WEIGHT))
    is_sharded = returned.height > 1 and 2 * returned["weights"].sum() > both["weights"].sum()
    return SIZE.is_in(returned["size"].implode()) & ~IN_BACKWARD & OUTLIVES_PHASE & ~NEVER_FREED & is_sharded


RULES = (
    CategoryRule(
        "zero3.gathered-by-operator",
        categories.PARAMETER_GATHERED,
        "Outside autograd in a ZeRO-3 run: shards joined, a shard uploaded, or an all-gather's output used in place.",
        _gathered,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "zero3.gather-output",
        categories.PARAMETER_GATHERED,
        "An empty tensor made just before an all-gather in a ZeRO-3 run.",
        _gather_output,
        role=Role.GATHER_BUFFER,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "zero3.gathered-by-size",
        categories.PARAMETER_GATHERED,
        "With no stacks: made in a forward pass, in the sizes and numbers of the weights that set-up freed.",
        _gathered_by_size,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "zero.bucket-by-order",
        categories.COMM_BUFFER,
        "The first buffer, and its twin, that the optimizer makes for a backward pass.",
        _bucket,
        role=Role.BUCKET_OF_A_PASS,
        scaling=Scaling.BUCKETS,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "zero.bucket-by-size",
        categories.COMM_BUFFER,
        "A round number of elements, as in a bucket setting.",
        _round_bucket,
        role=Role.BUCKET,
        scaling=Scaling.BUCKETS,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "zero.oversized-gradient",
        categories.GRADIENT,
        "ZeRO-1/2's copy of a gradient that exceeds the bucket, kept until it has been reduced.",
        _oversized_gradient,
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "zero.partition-by-lifetime",
        categories.GRADIENT,
        "Made by the optimizer during or after backward, and kept for its step.",
        lambda evidence: (
            _wrapper_buffer(evidence) & ((IN_BACKWARD & OUTLIVES_PHASE) | (AFTER_BACKWARD & _no_python(evidence)))
        ),
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "zero.step-gradient-by-lifetime",
        categories.GRADIENT,
        "Made after backward, alive as the inner optimizer's step begins, and freed after it.",
        lambda evidence: IN_OPTIMIZER & ENTERS_STEP & ~LASTS & LARGER_THAN_A_SCALAR,
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "zero.reduction-by-operator",
        categories.COMM_BUFFER,
        "Made outside the model just before a reduction.",
        lambda evidence: (
            _no_python(evidence)
            & NEXT_WORK.str.contains(r"^c10d::_?(allreduce|reduce)")
            & (evidence.under(ACCUMULATE_GRAD) | AFTER_BACKWARD)
        ),
        role=Role.REDUCTION_COPY,
        scaling=Scaling.BUCKETS,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "deepspeed.scratch",
        categories.TEMPORARY,
        "Made by an optimizer wrapper and soon freed.",
        lambda evidence: evidence.at(WRAPPERS) & ~LASTS,
        role=Role.WRAPPER_SCRATCH,
        scaling=Scaling.SHARD,
    ),
)
