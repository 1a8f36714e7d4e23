"""Rules for the state and the scratch of optimizers, whether torch's, DeepSpeed's or anyone else's."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks import registry
from tracekit.frameworks.predicates import IN_OPTIMIZER, IN_SETUP, INTERRUPTED, LASTS, NEVER_FREED
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary.categories import OPTIMIZER_STATE, TEMPORARY
from tracekit.vocabulary.labels import Role, Scaling

# These libraries bring an optimizer and nothing else that tracekit must know.
_OTHER_OPTIMIZERS = r"apex/optimizers/|bitsandbytes/optim/|torchao/.*optim"


def _optimizer_files() -> str:
    return f"{registry.patterns().optimizer_files}|{_OTHER_OPTIMIZERS}"


def _in_optimizer(evidence: Evidence) -> pl.Expr:
    # Lightning runs forward and backward inside optimizer.step(), so the stack alone is not enough.
    in_step = evidence.within(_optimizer_files()) | evidence.under(r"Optimizer\.step#.*")
    return in_step & (IN_OPTIMIZER | IN_SETUP | evidence.at(_optimizer_files()))


def _being_initialised(evidence: Evidence) -> pl.Expr:
    by_name = evidence.within(_optimizer_files(), "_init_group|init_state|_new_buffer") | evidence.at(
        "deepspeed/ops/|apex/"
    )
    return _in_optimizer(evidence) & INTERRUPTED & NEVER_FREED & (by_name | evidence.under("aten::zeros(_like)?"))


RULES = (
    CategoryRule(
        "optimizer.state",
        OPTIMIZER_STATE,
        "Made by an optimizer and kept after its step.",
        lambda evidence: _in_optimizer(evidence) & LASTS,
    ),
    CategoryRule(
        "optimizer.state-in-the-making",
        OPTIMIZER_STATE,
        "Made where an optimizer initialises its state, in a step that ran out of memory.",
        _being_initialised,
    ),
    CategoryRule(
        "optimizer.scratch",
        TEMPORARY,
        "Made by an optimizer and gone when its step ends.",
        _in_optimizer,
        role=Role.OPTIMIZER_SCRATCH,
        scaling=Scaling.SHARD,
    ),
)
