"""The model's own weights, as it is built, loaded or moved."""

from __future__ import annotations

import polars as pl

from tracekit import categories as cat
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.deepspeed_sites import PARTITIONING
from tracekit.rules.categories.rule import CategoryRule, Evidence

_LOADERS = (
    r"transformers/(modeling_utils|core_model_loading)|accelerate/(big_modeling|utils/modeling)|peft/|bitsandbytes/nn/"
)


def _built(e: Evidence) -> pl.Expr:
    constructor = e.within(r"torch/nn/|/models?/|model\w*\.py", "__init__") | e.at("", "__init__")
    moved = e.within(r"torch/nn/modules/module\.py", "_apply|to_empty")
    return constructor | moved | e.within(_LOADERS) | e.within(PARTITIONING)


RULES = (
    CategoryRule(
        "model.averaged-copy",
        cat.USER,
        "A deep copy or a running average of the model.",
        lambda e: (
            (e.within(r"(^|/)copy\.py", "deepcopy") | e.within(r"torch/optim/swa_utils\.py"))
            & e.within(r"(?i)swa_utils|(^|/|_)ema(_|\.|/)")
            & r.LASTS
        ),
    ),
    CategoryRule(
        "model.weights",
        cat.PARAMETER,
        "Made while a module was built, loaded or moved to the device.",
        lambda e: (
            _built(e) & (r.IN_SETUP | (r.BETWEEN_STEPS & r.LASTS)) & ~e.at("deepspeed/runtime/(?!zero/partition)")
        ),
    ),
    CategoryRule(
        "model.weights-by-lifetime",
        cat.PARAMETER,
        "With no stacks: made before the first forward pass and kept throughout, or moved away during set-up.",
        lambda _: r.IN_SETUP & ~r.HAS_STACK & (r.KEPT_TO_THE_END | ~r.OUTLIVES_PHASE) & r.IN_FORWARD.any(),
    ),
)
