"""What is left, by lifetime."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.rule import CategoryRule, Evidence
from tracekit.stacks import is_user_code

# Where no model was seen at all, being outside it says nothing.
_OUTSIDE_PASSES = (r.IN_SETUP | r.AFTER_BACKWARD) & (r.IN_FORWARD | r.IN_BACKWARD | r.labelled(cat.PARAMETER)).any()
_BATCH_MOVERS = "_prepare_input|send_to_device|move_data_to_device|batch_to|_recursive_to"


def _input(e: Evidence) -> pl.Expr:
    # A trainer may upload all micro-batches of a step at once, so a batch can see several passes.
    one_step = pl.col("steps_seen") <= 1
    feeds_a_pass = (r.PASSES_SEEN > 0) & one_step & ~(r.NEVER_FREED & (r.PASSES_SEEN > 2) & r.BETWEEN_STEPS.not_())
    return _OUTSIDE_PASSES & (e.within("", _BATCH_MOVERS) | (feeds_a_pass & ~r.IN_OPTIMIZER))


def _state_by_lifetime(e: Evidence) -> pl.Expr:
    first_update = pl.col("step") == 0
    unnamed = ~r.HAS_STACK | ~e.at("").any()
    return (
        r.AFTER_BACKWARD
        & r.KEPT_TO_THE_END
        & first_update
        & unnamed
        & (e.sized_like(_STEPPED) | (r.IN_OPTIMIZER & r.LASTS))
    )


_STEPPED = r.labelled(cat.PARAMETER, cat.MASTER_WEIGHT)

RULES = (
    CategoryRule(
        "lifetime.optimizer-state",
        cat.OPTIMIZER_STATE,
        "With no stacks: made after the first backward pass, as large as a weight, and never freed.",
        _state_by_lifetime,
    ),
    CategoryRule(
        "lifetime.input",
        cat.INPUT,
        "Made outside the model, alive when a forward pass begins, and gone within a step.",
        _input,
    ),
    CategoryRule(
        "lifetime.user",
        cat.USER,
        "Made by your own code outside the model, and kept.",
        lambda e: _OUTSIDE_PASSES & r.LASTS & e.at_frame(is_user_code),
    ),
    CategoryRule(
        "lifetime.scratch",
        cat.TEMPORARY,
        "Made outside the passes and freed before the next one.",
        lambda _: _OUTSIDE_PASSES & ~r.LASTS & (~r.NEVER_FREED | r.IN_OPTIMIZER),
    ),
    CategoryRule(
        "older.unexplained",
        cat.BEFORE_CAPTURE,
        "Older than the capture, and no rule applies.",
        lambda _: ~r.RECORDED,
    ),
    CategoryRule("unexplained", cat.UNKNOWN, "No rule applies.", lambda _: pl.lit(True)),
)
