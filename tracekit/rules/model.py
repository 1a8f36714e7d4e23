"""Rules for the model's weights as it is built, loaded or moved, and for copies of it."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks import registry
from tracekit.frameworks.deepspeed.signatures import PARTITIONING
from tracekit.frameworks.predicates import (
    BETWEEN_STEPS,
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    IN_SETUP,
    INTERRUPTED,
    KEPT_TO_THE_END,
    LARGER_THAN_A_SCALAR,
    LASTS,
    OUTLIVES_PHASE,
    RUNS_WITHOUT_A_GRAPH,
    SIZE,
)
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.lifetimes.replay import bytes_of
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Basis, Role

# A copy's weights are within this share of the original's. It is chosen to allow for the buffers, which are no weights.
_SAME_SIZE = 0.1
_QUANTISED_LAYERS = "bitsandbytes/nn/"


def _copied(evidence: Evidence) -> pl.Expr:
    return evidence.within(r"torch/nn/parameter\.py", "__deepcopy__")


def _idle_copy(evidence: Evidence) -> pl.Expr:
    """Matches a deep copy of the whole model that gets no gradients, such as a running average.

    A model may also be built from copies of one layer, but then there is a gradient for each of its weights.
    """
    copies = _copied(evidence) & LASTS
    if not evidence.table.select(copies.any() & (IN_BACKWARD & ~INTERRUPTED).any() & ~RUNS_WITHOUT_A_GRAPH).item():
        return pl.lit(False)
    weights = evidence.table.filter(_built(evidence), LASTS, LARGER_THAN_A_SCALAR)
    gradients = evidence.table.filter(IN_BACKWARD, OUTLIVES_PHASE).group_by("micro_step").agg(SIZE.sum())["size"]
    originals = bytes_of(weights.filter(~copies))
    is_whole_copy = abs(bytes_of(weights.filter(copies)) - originals) <= _SAME_SIZE * originals
    return copies & pl.lit(is_whole_copy and max(gradients, default=0) <= (1 + _SAME_SIZE) * originals)


def _built(evidence: Evidence) -> pl.Expr:
    constructor = evidence.within(r"torch/nn/|/models?/|model\w*\.py", "__init__") | evidence.at("", "__init__")
    moved = evidence.within(r"torch/nn/modules/module\.py", "_apply|to_empty")
    loaded = evidence.within(f"{registry.patterns().weight_loader_files}|{_QUANTISED_LAYERS}")
    return constructor | moved | loaded | _copied(evidence) | evidence.within(PARTITIONING)


RULES = (
    CategoryRule(
        "model.averaged-copy",
        categories.USER,
        "A deep copy or a running average of the model.",
        lambda evidence: (
            (evidence.within(r"(^|/)copy\.py", "deepcopy") | evidence.within(r"torch/optim/swa_utils\.py"))
            & evidence.within(r"(?i)swa_utils|(^|/|_)ema(_|\.|/)")
            & LASTS
        ),
        role=Role.AVERAGED_WEIGHT,
    ),
    CategoryRule(
        "model.idle-copy",
        categories.USER,
        "A deep copy of the model that no training step runs, as a running average or the best so far is.",
        _idle_copy,
        role=Role.AVERAGED_WEIGHT,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "model.weights",
        categories.PARAMETER,
        "Made while a module was built, loaded or moved to the device.",
        lambda evidence: (
            _built(evidence)
            & (IN_SETUP | (BETWEEN_STEPS & LASTS))
            & ~evidence.at("deepspeed/runtime/(?!zero/partition)")
        ),
        role=Role.BUILT_WEIGHT,
    ),
    CategoryRule(
        "model.weights-by-lifetime",
        categories.PARAMETER,
        "With no stacks: made before the first forward pass and kept throughout, or moved away during set-up.",
        lambda _: IN_SETUP & ~HAS_STACK & (KEPT_TO_THE_END | ~OUTLIVES_PHASE) & IN_FORWARD.any(),
        role=Role.BUILT_WEIGHT,
    ),
)
