"""Forward and backward passes of any model."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import fsdp
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.deepspeed_patterns import ACCUMULATE_GRAD
from tracekit.rules.categories.deepspeed_sites import WRAPPERS
from tracekit.rules.categories.rule import CategoryRule, Evidence
from tracekit.units import MIB

_BORN_IN_BACKWARD = r.IN_BACKWARD & ~r.RECOMPUTED
_WEIGHTS = r.labelled(cat.PARAMETER, cat.PARAMETER_GATHERED)
_SMALLEST_EMBEDDING = 2 * MIB
_AUTOCAST_COPY = pl.col("rule") == "autograd.autocast-weight"


def _freed_as_gradient(e: Evidence) -> pl.Expr:
    by_name = e.freed_within(WRAPPERS) | e.freed_within(fsdp.FILES) | e.freed_within("", "zero_grad")
    # ZeRO-3 reduces a leaf module's gradients, such as a block of experts', from a hook on the module.
    by_module_hook = e.freed_under(".*BackwardHookFunctionBackward") & e.sized_like(_WEIGHTS)
    return by_name | by_module_hook | e.freed_under(rf"{ACCUMULATE_GRAD}|{fsdp.REDUCTION}|Optimizer\.zero_grad#.*")


def _autocast_copy(e: Evidence) -> pl.Expr:
    cast = (e.at(r"torch/nn/modules/(linear|conv)\.py") & (pl.col("call") == pl.col("call").shift(-1))) | (
        e.under("aten::(linear|addmm|conv.*)") & e.under("aten::_to_copy")
    )
    return r.IN_FORWARD & r.OUTLIVES_PHASE & cast & e.sized_like(r.labelled(cat.PARAMETER), 0.5)


def _weight_sized(e: Evidence) -> pl.Expr:
    """Size alone misleads when an activation has a weight's size, or when sizes are rounded."""
    weights = _WEIGHTS | (r.labelled(cat.GRADIENT) & _BORN_IN_BACKWARD)
    ambiguous = e.sized_like(r.IN_FORWARD & r.labelled(cat.ACTIVATION, cat.TEMPORARY) & ~_AUTOCAST_COPY)
    sized = _BORN_IN_BACKWARD & e.sized_like(weights)
    # A line of a custom backward that makes nothing but weights' sizes, and several of them, makes their gradients.
    lines = (
        e.table.filter(r.HAS_STACK & _BORN_IN_BACKWARD).group_by("stack").agg(all=sized.all(), sizes=r.SIZE.n_unique())
    )
    by_line = pl.col("stack").is_in(lines.filter("all", pl.col("sizes") > 2)["stack"].implode())
    return sized & (~ambiguous | by_line) & (not e.rounded_sizes)


def _tied_gradient(e: Evidence) -> pl.Expr:
    """The output layer's gradient waits through backward for that of the embedding that shares its weight."""
    gradients = r.labelled(cat.GRADIENT) & _BORN_IN_BACKWARD
    largest = gradients & (r.SIZE.filter(gradients).max() == r.SIZE)
    long_lived = pl.col("freed") - pl.col("born") > (pl.col("phase_end") - pl.col("phase_start")) * 0.8
    # A residual stream's gradient lasts as long, and under LoRA can match an adapter in size. No embedding is so small.
    large = r.SIZE > _SMALLEST_EMBEDDING
    return _BORN_IN_BACKWARD & long_lived & large & ~r.INTERRUPTED & e.sized_like(largest, 1, 0.5)


def _kept_before_failure() -> pl.Expr:
    """In a pass that was cut short, gradients are known by not being freed while later nodes ran."""
    later = pl.col("phase_end") - pl.col("born") > 100
    return _BORN_IN_BACKWARD & r.INTERRUPTED & r.NEVER_FREED & later


RULES = (
    CategoryRule(
        "autograd.autocast-weight",
        cat.ACTIVATION,
        "A 16-bit copy of a weight that autocast saves for backward. It does not shrink with the batch.",
        _autocast_copy,
    ),
    CategoryRule(
        "autograd.saved",
        cat.ACTIVATION,
        "Made in a forward pass and alive when it ends.",
        lambda _: r.IN_FORWARD & r.OUTLIVES_PHASE,
    ),
    CategoryRule(
        "autograd.forward-scratch",
        cat.TEMPORARY,
        "Made and freed in one forward pass.",
        lambda _: r.IN_FORWARD,
    ),
    CategoryRule(
        "autograd.recomputed",
        cat.ACTIVATION,
        "Made when checkpointing runs a layer again inside backward.",
        lambda _: r.RECOMPUTED,
    ),
    CategoryRule(
        "autograd.gradient-freed",
        cat.GRADIENT,
        "Made in backward, and freed by accumulation, a reduction hook or zero_grad().",
        lambda e: _BORN_IN_BACKWARD & _freed_as_gradient(e) & (r.OUTLIVES_PHASE | ~e.under(ACCUMULATE_GRAD)),
    ),
    CategoryRule(
        "autograd.gradient-kept",
        cat.GRADIENT,
        "Made in backward and alive when it ends.",
        lambda _: (_BORN_IN_BACKWARD & r.OUTLIVES_PHASE & ~r.INTERRUPTED) | _kept_before_failure(),
    ),
    CategoryRule(
        "autograd.gradient-sized",
        cat.GRADIENT,
        "Made in backward, with the size of a weight and of no activation.",
        _weight_sized,
    ),
    CategoryRule(
        "autograd.tied-gradient",
        cat.GRADIENT,
        "As large as the largest weight's gradient, and alive through nearly all of backward.",
        _tied_gradient,
    ),
    CategoryRule(
        "autograd.hook-scratch",
        cat.TEMPORARY,
        "Made and freed by a hook on a weight's gradient.",
        lambda e: _BORN_IN_BACKWARD & e.under(ACCUMULATE_GRAD),
    ),
    CategoryRule(
        "autograd.flowing",
        cat.ACTIVATION_GRADIENT,
        "Made and freed in backward, with no sign of belonging to a weight.",
        lambda _: _BORN_IN_BACKWARD,
    ),
    CategoryRule(
        "older.gradient",
        cat.GRADIENT,
        "Older than the capture, and freed by accumulation or zero_grad().",
        lambda e: (
            ~r.RECORDED
            & (e.freed_within("", "zero_grad") | e.freed_under(rf"{ACCUMULATE_GRAD}|Optimizer\.zero_grad#.*"))
        ),
    ),
    CategoryRule(
        "older.activation",
        cat.ACTIVATION,
        "Older than a capture that begins in mid-step, and freed by that step's backward pass.",
        lambda e: ~r.RECORDED & r.FREED_IN_BACKWARD & pl.col("freed_in_opening_step") & ~_freed_as_gradient(e),
    ),
)
