"""The labels that a plan states for its blocks. They are listed as rules so that `tracekit explain` has them."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.rule import CategoryRule
from tracekit.vocabulary import simulated

RULES = tuple(
    CategoryRule(
        label.rule,
        label.category,
        "A plan made it for this purpose.",
        lambda _: pl.lit(False),
        label.role,
        label.own_scaling,
    )
    for label in simulated.LABELS
)
