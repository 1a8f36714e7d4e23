"""The last rules, which label by lifetime what no other rule has: inputs, the user's tensors and scratch."""

from __future__ import annotations

import polars as pl

from tracekit.evidence.stacks import is_user_code
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import (
    AFTER_BACKWARD,
    BETWEEN_STEPS,
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    IN_OPTIMIZER,
    IN_SETUP,
    KEPT_TO_THE_END,
    LASTS,
    NEVER_FREED,
    PASSES_SEEN,
    RECORDED,
    SIZE,
    during,
    labelled,
)
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary import categories
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.labels import Scaling

# Where no model was seen at all, being outside it says nothing.
_OUTSIDE_PASSES = (IN_SETUP | AFTER_BACKWARD) & (IN_FORWARD | IN_BACKWARD | labelled(categories.PARAMETER)).any()

_WEIGHTS = labelled(categories.PARAMETER, categories.MASTER_WEIGHT)

# The last batch is never freed, but a block that also sees more passes than this is no batch. The count is chosen.
_MAX_PASSES_OF_LAST_BATCH = 2
# What is this many times the largest block of any forward pass is no batch. The ratio is chosen too.
_DATA_SET_RATIO = 16


def _input(evidence: Evidence) -> pl.Expr:
    """Matches batches: made outside the model, alive when a forward pass begins, and gone within a step."""
    # A trainer may upload all micro-batches of a step at once, so a batch can see several passes.
    one_step = pl.col("steps_seen") <= 1
    # Evaluation has no steps, and what stays through many of its passes is a result.
    one_step &= ~during(Activity.EVALUATION, Activity.GENERATION) | (PASSES_SEEN <= _MAX_PASSES_OF_LAST_BATCH)
    feeds_a_pass = (
        (PASSES_SEEN > 0) & one_step & ~(NEVER_FREED & (PASSES_SEEN > _MAX_PASSES_OF_LAST_BATCH) & BETWEEN_STEPS.not_())
    )
    # A job that fails in its first step shows no difference between a batch and the whole data set but the size.
    is_data_set = IN_SETUP & NEVER_FREED & (_DATA_SET_RATIO * SIZE.filter(IN_FORWARD).max() <= SIZE)
    feeds_a_pass &= ~is_data_set.fill_null(False)
    return _OUTSIDE_PASSES & (evidence.within("", registry.patterns().batch_movers) | (feeds_a_pass & ~IN_OPTIMIZER))


def _optimizer_state_by_lifetime(evidence: Evidence) -> pl.Expr:
    first_update = pl.col("step") == 0
    unnamed = ~HAS_STACK | ~evidence.at("").any()
    return (
        AFTER_BACKWARD
        & KEPT_TO_THE_END
        & first_update
        & unnamed
        & (evidence.sized_like(_WEIGHTS) | (IN_OPTIMIZER & LASTS))
    )


RULES = (
    CategoryRule(
        "lifetime.optimizer-state",
        categories.OPTIMIZER_STATE,
        "With no stacks: made after the first backward pass, as large as a weight, and never freed.",
        _optimizer_state_by_lifetime,
    ),
    CategoryRule(
        "lifetime.input",
        categories.INPUT,
        "Made outside the model, alive when a forward pass begins, and gone within a step.",
        _input,
    ),
    CategoryRule(
        "lifetime.user",
        categories.USER,
        "Made by your own code outside the model, and kept.",
        lambda evidence: _OUTSIDE_PASSES & LASTS & evidence.at_frame(is_user_code),
    ),
    CategoryRule(
        "lifetime.scratch",
        categories.TEMPORARY,
        "Made outside the passes and freed before the next one.",
        lambda _: _OUTSIDE_PASSES & ~LASTS & (~NEVER_FREED | IN_OPTIMIZER),
        scaling=Scaling.FIXED,
    ),
    CategoryRule(
        "older.unexplained",
        categories.BEFORE_CAPTURE,
        "Older than the capture, and no rule applies.",
        lambda _: ~RECORDED,
    ),
    CategoryRule("unexplained", categories.UNKNOWN, "No rule applies.", lambda _: pl.lit(True)),
)
