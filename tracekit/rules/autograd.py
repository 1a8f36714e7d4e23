"""Rules for what the forward and backward passes of any model make: activations, gradients and scratch."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks import registry
from tracekit.frameworks.predicates import (
    FREED_IN_BACKWARD,
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    INTERRUPTED,
    LARGER_THAN_A_SCALAR,
    NEVER_FREED,
    OUTLIVES_PHASE,
    RECOMPUTED,
    RECORDED,
    SIZE,
    has_role,
    labelled,
)
from tracekit.frameworks.pytorch import ACCUMULATE_GRAD
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.lifetimes.replay import bytes_of
from tracekit.units import MIB
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Basis, Role, Scaling

_BORN_IN_BACKWARD = IN_BACKWARD & ~RECOMPUTED
_WEIGHTS = labelled(categories.PARAMETER, categories.PARAMETER_GATHERED)
# These thresholds are chosen. docs/measurements.md ("Categories") scores the rules as a whole.
# No embedding is smaller than this.
_SMALLEST_EMBEDDING = 2 * MIB
# A line that makes no more distinct sizes than this may match weights by chance.
_FEW_SIZES = 2
# A tied weight's first gradient lives through this share of backward, from the output layer to the embedding.
_MOST_OF_BACKWARD = 0.8
# One backward node makes fewer events than this, so a block that outlives them has outlived its node.
_EVENTS_OF_LATER_NODES = 100

# A 16-bit copy has this share of a 32-bit tensor's bytes.
_HALF_WIDTH = 0.5
# Weights of 8 bits are widened to 16 or 32, and those of 4 bits to 16.
_WIDENINGS = (2, 4)
# Both are chosen. A widened weight is this many times a layer's usual output, and a transformer's layer saves at least
# this many other blocks.
_OUTSIZE_RATIO = 8
_MIN_BLOCKS_PER_LAYER = 6


def _freed_as_gradient(evidence: Evidence) -> pl.Expr:
    """Matches what was freed where gradients are: in zero_grad(), or by a framework's reduction."""
    patterns = registry.patterns()
    by_name = evidence.freed_within(patterns.gradient_reducer_files) | evidence.freed_within("", "zero_grad")
    # ZeRO-3 reduces a leaf module's gradients, such as a block of experts', from a hook on the module.
    by_module_hook = evidence.freed_under(".*BackwardHookFunctionBackward") & evidence.sized_like(_WEIGHTS)
    return by_name | by_module_hook | evidence.freed_under(patterns.gradient_reducer_operators)


def _autocast_copy(evidence: Evidence) -> pl.Expr:
    """Matches the 16-bit copies of weights that a linear or convolution layer makes just before its output."""
    cast = (evidence.at(r"torch/nn/modules/(linear|conv)\.py") & (pl.col("call") == pl.col("call").shift(-1))) | (
        evidence.under("aten::(linear|addmm|conv.*)") & evidence.under("aten::_to_copy")
    )
    return IN_FORWARD & OUTLIVES_PHASE & cast & evidence.sized_like(labelled(categories.PARAMETER), _HALF_WIDTH)


def _widened_weight(evidence: Evidence) -> pl.Expr:
    """Matches quantised weights that were converted to a wider type and saved for backward.

    They come from lines whose saved blocks all have a weight's size times one factor. Attention's scores are also far
    larger than other blocks, and may have such a size by chance. But they come in one size, and only once in a whole
    layer's worth of other blocks.
    """
    saved = IN_FORWARD & OUTLIVES_PHASE & HAS_STACK & LARGER_THAN_A_SCALAR
    outside_torch_nn = saved & ~evidence.at(r"torch/nn/")
    outsize = _OUTSIZE_RATIO * SIZE.filter(saved & evidence.at(r"torch/nn/")).median() <= SIZE
    widest = SIZE.filter(labelled(categories.PARAMETER)).max() * max(_WIDENINGS)
    if not evidence.table.select((outside_torch_nn & outsize & (widest >= SIZE)).any()).item():
        return pl.lit(False)
    blocks = evidence.table.select("stack", "size", outside_torch_nn=outside_torch_nn, outsize=outsize).filter(
        "outside_torch_nn"
    )
    blocks = blocks.with_columns(
        (evidence.sized_like(labelled(categories.PARAMETER), factor) & pl.col("outsize")).alias(f"times {factor}")
        for factor in _WIDENINGS
    )
    others = evidence.table.select((saved & ~outsize).sum()).item()
    is_widened = pl.any_horizontal(pl.col(f"times {factor}").all() for factor in _WIDENINGS)
    is_no_attention = (SIZE.n_unique() > 1) | (pl.len() * _MIN_BLOCKS_PER_LAYER > others)
    lines = blocks.group_by("stack").agg(matches=is_widened & is_no_attention).filter("matches")
    widened = saved & pl.col("stack").is_in(lines["stack"].implode())
    # Nobody quantises only a few small weights.
    weights = evidence.table.filter(labelled(categories.PARAMETER))
    sizes = evidence.table.filter(widened)["size"].unique()
    narrow = weights.filter(pl.any_horizontal((factor * SIZE).is_in(sizes.implode()) for factor in _WIDENINGS))
    return widened & pl.lit(2 * bytes_of(narrow) > bytes_of(weights))


def _weight_sized(evidence: Evidence) -> pl.Expr:
    """Matches gradients by a weight's size.

    That alone misleads when an activation has it too, or when sizes are rounded.
    """
    weights = _WEIGHTS | (labelled(categories.GRADIENT) & _BORN_IN_BACKWARD)
    ambiguous = evidence.sized_like(
        IN_FORWARD & labelled(categories.ACTIVATION, categories.TEMPORARY) & ~has_role(Role.WEIGHT_CAST)
    )
    sized = _BORN_IN_BACKWARD & evidence.sized_like(weights)
    # A line of a custom backward that makes nothing but weights' sizes, and several of them, makes their gradients.
    lines = (
        evidence.table.filter(HAS_STACK & _BORN_IN_BACKWARD)
        .group_by("stack")
        .agg(all=sized.all(), sizes=SIZE.n_unique())
    )
    by_line = pl.col("stack").is_in(lines.filter("all", pl.col("sizes") > _FEW_SIZES)["stack"].implode())
    return sized & (~ambiguous | by_line) & evidence.exact_sizes


def _tied_gradient(evidence: Evidence) -> pl.Expr:
    """Matches the output layer's gradient, which waits through backward for that of the tied embedding."""
    gradients = labelled(categories.GRADIENT) & _BORN_IN_BACKWARD
    largest = gradients & (SIZE.filter(gradients).max() == SIZE)
    long_lived = pl.col("freed") - pl.col("born") > (pl.col("phase_end") - pl.col("phase_start")) * _MOST_OF_BACKWARD
    # A residual stream's gradient lasts as long, and under LoRA can match an adapter in size. No embedding is so small.
    large = SIZE > _SMALLEST_EMBEDDING
    return _BORN_IN_BACKWARD & long_lived & large & ~INTERRUPTED & evidence.sized_like(largest, 1, _HALF_WIDTH)


def _kept_before_failure() -> pl.Expr:
    """Matches the gradients of a pass that was cut short, known by not being freed while later nodes ran."""
    later = pl.col("phase_end") - pl.col("born") > _EVENTS_OF_LATER_NODES
    return _BORN_IN_BACKWARD & INTERRUPTED & NEVER_FREED & later


RULES = (
    CategoryRule(
        "autograd.autocast-weight",
        categories.ACTIVATION,
        "A 16-bit copy of a weight that autocast saves for backward. It does not shrink with the batch.",
        _autocast_copy,
        role=Role.WEIGHT_CAST,
        scaling=Scaling.WEIGHTS,
    ),
    CategoryRule(
        "autograd.widened-weight",
        categories.ACTIVATION,
        "A quantised weight, widened for a product and saved for backward. It does not shrink with the batch.",
        _widened_weight,
        role=Role.WEIGHT_CAST,
        scaling=Scaling.WEIGHTS,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "autograd.saved",
        categories.ACTIVATION,
        "Made in a forward pass and alive when it ends.",
        lambda _: IN_FORWARD & OUTLIVES_PHASE,
        role=Role.SAVED,
    ),
    CategoryRule(
        "autograd.forward-scratch",
        categories.TEMPORARY,
        "Made and freed in one forward pass.",
        lambda _: IN_FORWARD,
    ),
    CategoryRule(
        "autograd.recomputed",
        categories.ACTIVATION,
        "Made when checkpointing runs a layer again inside backward.",
        lambda _: RECOMPUTED,
    ),
    CategoryRule(
        "autograd.gradient-freed",
        categories.GRADIENT,
        "Made in backward, and freed by accumulation, a reduction hook or zero_grad().",
        lambda evidence: (
            _BORN_IN_BACKWARD & _freed_as_gradient(evidence) & (OUTLIVES_PHASE | ~evidence.under(ACCUMULATE_GRAD))
        ),
        role=Role.WEIGHT_GRADIENT,
    ),
    CategoryRule(
        "autograd.gradient-kept",
        categories.GRADIENT,
        "Made in backward and alive when it ends.",
        lambda _: (_BORN_IN_BACKWARD & OUTLIVES_PHASE & ~INTERRUPTED) | _kept_before_failure(),
        role=Role.WEIGHT_GRADIENT,
    ),
    CategoryRule(
        "autograd.gradient-sized",
        categories.GRADIENT,
        "Made in backward, with the size of a weight and of no activation.",
        _weight_sized,
        role=Role.WEIGHT_SIZED,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "autograd.tied-gradient",
        categories.GRADIENT,
        "As large as the largest weight's gradient, and alive through nearly all of backward.",
        _tied_gradient,
        role=Role.WEIGHT_SIZED,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "autograd.hook-scratch",
        categories.TEMPORARY,
        "Made and freed by a hook on a weight's gradient.",
        lambda evidence: _BORN_IN_BACKWARD & evidence.under(ACCUMULATE_GRAD),
        scaling=Scaling.SHARD,
    ),
    CategoryRule(
        "autograd.flowing",
        categories.ACTIVATION_GRADIENT,
        "Made and freed in backward, with no sign of belonging to a weight.",
        lambda _: _BORN_IN_BACKWARD,
    ),
    CategoryRule(
        "older.gradient",
        categories.GRADIENT,
        "Older than the capture, and freed by accumulation or zero_grad().",
        lambda evidence: (
            ~RECORDED
            & (
                evidence.freed_within("", "zero_grad")
                | evidence.freed_under(rf"{ACCUMULATE_GRAD}|Optimizer\.zero_grad#.*")
            )
        ),
    ),
    CategoryRule(
        "older.activation",
        categories.ACTIVATION,
        "Older than a capture that begins in mid-step, and freed by that step's backward pass.",
        lambda evidence: (
            ~RECORDED & FREED_IN_BACKWARD & pl.col("freed_in_opening_step") & ~_freed_as_gradient(evidence)
        ),
    ),
)
