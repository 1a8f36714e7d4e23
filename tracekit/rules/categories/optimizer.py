"""Optimizers, whether torch's, DeepSpeed's or anyone else's."""

from __future__ import annotations

import polars as pl

from tracekit.categories import OPTIMIZER_STATE, TEMPORARY
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.rule import CategoryRule, Evidence

_OPTIMIZER_FILES = (
    r"torch/optim/|deepspeed/ops/|apex/optimizers/|bitsandbytes/optim/|torchao/.*optim|transformers/optimization"
)


def _in_optimizer(e: Evidence) -> pl.Expr:
    # Lightning runs forward and backward inside optimizer.step(), so the stack alone is not enough.
    in_step = e.within(_OPTIMIZER_FILES) | e.under(r"Optimizer\.step#.*")
    return in_step & (r.IN_OPTIMIZER | r.IN_SETUP | e.at(_OPTIMIZER_FILES))


def _being_initialised(e: Evidence) -> pl.Expr:
    by_name = e.within(_OPTIMIZER_FILES, "_init_group|init_state|_new_buffer") | e.at("deepspeed/ops/|apex/")
    return _in_optimizer(e) & r.INTERRUPTED & r.NEVER_FREED & (by_name | e.under("aten::zeros(_like)?"))


RULES = (
    CategoryRule(
        "optimizer.state",
        OPTIMIZER_STATE,
        "Made by an optimizer and kept after its step.",
        lambda e: _in_optimizer(e) & r.LASTS,
    ),
    CategoryRule(
        "optimizer.state-in-the-making",
        OPTIMIZER_STATE,
        "Made where an optimizer initialises its state, in a step that ran out of memory.",
        _being_initialised,
    ),
    CategoryRule("optimizer.scratch", TEMPORARY, "Made by an optimizer and gone when its step ends.", _in_optimizer),
)
