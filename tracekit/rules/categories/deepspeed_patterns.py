"""DeepSpeed's per-step buffers where no known function names them: by operators, lifetime and size."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.deepspeed_resident import is_bucket_sized
from tracekit.rules.categories.deepspeed_sites import STAGE_1_2, WRAPPERS
from tracekit.rules.categories.rule import CategoryRule, Evidence

ACCUMULATE_GRAD = r".*torch::autograd::AccumulateGrad"
ZERO3_HOOK = r".*(PreBackwardFunction|PostBackwardFunction|LinearFunctionForZeroStage3)\w*"
_ALL_GATHER = r"^c10d::_?allgather"


def _no_python(e: Evidence) -> pl.Expr:
    return ~e.within("")


def _zero3_own_call(e: Evidence) -> pl.Expr:
    """A call outside autograd and outside the model's operators, in a run that shows ZeRO-3's hooks."""
    in_node = e.under(
        r"(?!.*(Pre|Post)BackwardFunction)(\w+Backward\d*|torch::autograd::AccumulateGrad|LinearFunction\w+)"
    )
    tracked = e.where(lambda frame: frame.tracked and frame.name.startswith("aten::"))
    # The hooks may only free, where the weights are still there from the forward pass.
    hooked = e.under(ZERO3_HOOK) | e.freed_under(r"(Pre|Post)BackwardFunction\w*")
    return _no_python(e) & hooked.any() & ~in_node & ~tracked


def _gather_output(e: Evidence) -> pl.Expr:
    # With offload_param the shards are uploaded, and perhaps joined, before the collective.
    ahead = r.NEXT_WORK.str.contains(_ALL_GATHER + "|^aten::(to|cat)$")
    return _zero3_own_call(e) & (r.OPERATOR == "aten::empty") & ahead


def _gathered(e: Evidence) -> pl.Expr:
    rebuilt = (r.OPERATOR == "aten::cat") & (r.PREVIOUS_OPERATOR == "aten::narrow")
    fetch_site = (r.OPERATOR == "aten::to") & (r.NEXT_OPERATOR == "aten::view") & ~r.IN_OPTIMIZER
    return _zero3_own_call(e) & (rebuilt | fetch_site)


def _wrapper_buffer(e: Evidence) -> pl.Expr:
    """Made by an optimizer wrapper's hooks: seen in its files, or a bare `empty` outside the model."""
    in_model = e.under(r"\w+Backward\d*") | (r.IN_FORWARD & ~pl.col("after_model"))
    return (e.at(WRAPPERS) | (_no_python(e) & (r.OPERATOR == "aten::empty") & ~in_model)) & ~r.IN_SETUP & (r.SIZE > 512)


def _bucket(e: Evidence) -> pl.Expr:
    """ZeRO-1/2 makes its one or two buckets as backward begins, before any gradient partition."""
    candidate = _wrapper_buffer(e) & (r.IN_FORWARD | r.IN_BACKWARD) & ~r.NEVER_FREED.and_(~r.INTERRUPTED)
    candidate &= (r.OUTLIVES_PHASE | e.at(WRAPPERS)) & r.UNLABELLED
    earliest = e.first(candidate, "micro_step")
    twin = candidate & earliest.shift() & ((r.SIZE - r.SIZE.shift()).abs() <= e.slack(1 << 30))
    known = r.labelled(cat.COMM_BUFFER) & (r.OUTLIVES_PHASE | (pl.col("rule").cast(pl.String) == "zero.bucket"))
    return (earliest | twin) & ~known.any()


def _round_bucket(e: Evidence) -> pl.Expr:
    sizes = [size for size in e.table["size"].unique() if is_bucket_sized(size, e.slack(size))]
    spans_backward = r.IN_BACKWARD & (
        pl.col("freed") - pl.col("born") > (pl.col("phase_end") - pl.col("phase_start")) / 2
    )
    # Batch x length x vocabulary can be round too, but then its other factors show.
    setting_like = r.SIZE.is_in([size for size in sizes if len(str(size).rstrip("0")) == 1])
    return r.SIZE.is_in(sizes) & (e.at(WRAPPERS) | (~r.HAS_STACK.any() & (spans_backward | setting_like)))


def _oversized_gradient(e: Evidence) -> pl.Expr:
    is_bucket = r.labelled(cat.COMM_BUFFER) & pl.col("rule").cast(pl.String).str.starts_with("zero.bucket")
    cloned = e.at(STAGE_1_2, r"\w*buckets_and_remove_grads") | (
        e.under(ACCUMULATE_GRAD) & (r.OPERATOR == "aten::clone")
    )
    return cloned & r.IN_BACKWARD & (r.SIZE.filter(is_bucket).max() < r.SIZE).fill_null(False)


def _weights_again(e: Evidence) -> pl.Expr:
    """A sharded model's weights leave the device in set-up, and come back as many in each pass."""
    if e.table.select(r.HAS_STACK.any()).item():
        return pl.lit(False)
    moved = e.table.filter(r.IN_SETUP & ~r.OUTLIVES_PHASE & (r.SIZE > 1 << 16)).group_by("size").len("weights")
    first_pass = r.IN_FORWARD & (pl.col("micro_step") == 0)
    both = moved.join(e.table.filter(first_pass).group_by("size").len("again"), on="size", how="left").fill_null(0)
    returned = both.filter((pl.col("again") / pl.col("weights")).is_between(0.2, 1.2))
    is_sharded = returned.height > 1 and 2 * returned["weights"].sum() > both["weights"].sum()
    return r.SIZE.is_in(returned["size"].implode()) & ~r.IN_BACKWARD & r.OUTLIVES_PHASE & ~r.NEVER_FREED & is_sharded


RULES = (
    CategoryRule(
        "zero3.gathered-by-operator",
        cat.PARAMETER_GATHERED,
        "Outside autograd in a ZeRO-3 run: shards joined, a shard uploaded, or an all-gather's output used in place.",
        _gathered,
    ),
    CategoryRule(
        "zero3.gather-output",
        cat.PARAMETER_GATHERED,
        "An empty tensor made just before an all-gather in a ZeRO-3 run.",
        _gather_output,
    ),
    CategoryRule(
        "zero3.gathered-by-size",
        cat.PARAMETER_GATHERED,
        "With no stacks: made in a forward pass, in the sizes and numbers of the weights that set-up freed.",
        _weights_again,
    ),
    CategoryRule(
        "zero.bucket-by-order",
        cat.COMM_BUFFER,
        "The first buffer, and its twin, that the optimizer makes for a backward pass.",
        _bucket,
    ),
    CategoryRule(
        "zero.bucket-by-size",
        cat.COMM_BUFFER,
        "A round number of elements, as in a bucket setting.",
        _round_bucket,
    ),
    CategoryRule(
        "zero.oversized-gradient",
        cat.GRADIENT,
        "ZeRO-1/2's copy of a gradient that exceeds the bucket, kept until it has been reduced.",
        _oversized_gradient,
    ),
    CategoryRule(
        "zero.partition-by-lifetime",
        cat.GRADIENT,
        "Made by the optimizer during or after backward, and kept for its step.",
        lambda e: _wrapper_buffer(e) & ((r.IN_BACKWARD & r.OUTLIVES_PHASE) | (r.AFTER_BACKWARD & _no_python(e))),
    ),
    CategoryRule(
        "zero.step-gradient-by-lifetime",
        cat.GRADIENT,
        "Made after backward, alive as the inner optimizer's step begins, and freed after it.",
        lambda e: r.IN_OPTIMIZER & r.ENTERS_STEP & ~r.LASTS & (r.SIZE > 512),
    ),
    CategoryRule(
        "zero.reduction-by-operator",
        cat.COMM_BUFFER,
        "Made outside the model just before a reduction.",
        lambda e: (
            _no_python(e)
            & r.NEXT_WORK.str.contains(r"^c10d::_?(allreduce|reduce)")
            & (e.under(ACCUMULATE_GRAD) | r.AFTER_BACKWARD)
        ),
    ),
    CategoryRule(
        "deepspeed.scratch",
        cat.TEMPORARY,
        "Made by an optimizer wrapper and soon freed.",
        lambda e: e.at(WRAPPERS) & ~r.LASTS,
    ),
)
