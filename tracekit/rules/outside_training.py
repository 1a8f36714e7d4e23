"""Rules for what generation, evaluation, saving and loading make."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks import registry
from tracekit.frameworks.predicates import (
    IN_BACKWARD,
    IN_FORWARD,
    IN_SETUP,
    LARGER_THAN_A_SCALAR,
    LASTS,
    OUTLIVES_PHASE,
    UNLABELLED,
    during,
    labelled,
)
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.vocabulary import categories
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.labels import Basis, Role
from tracekit.vocabulary.optimizers import ADAM_MOMENTS

_IN_PASS = IN_FORWARD | IN_BACKWARD
_WEIGHT = labelled(categories.PARAMETER) & LASTS


def _kv_cache(evidence: Evidence) -> pl.Expr:
    """Matches a key-value cache. In training, the same code makes activations that are saved for backward."""
    return evidence.in_call(registry.patterns().cache_calls) & ~during(Activity.TRAINING)


def _gathered_on_request(evidence: Evidence) -> pl.Expr:
    is_for_no_pass = ~(_IN_PASS | IN_SETUP) | during(Activity.SAVING)
    return evidence.in_call(registry.patterns().gathering_calls) & is_for_no_pass


def _loaded(evidence: Evidence) -> pl.Expr:
    return evidence.in_call(registry.patterns().checkpoint_reading_calls)


def _loaded_weights(evidence: Evidence) -> pl.Expr:
    """Matches loaded tensors that serve as the model's weights, since it has no others.

    That happens with torch.load() of a whole module, and with load_state_dict(assign=True).
    """
    kept = _loaded(evidence) & LASTS & UNLABELLED
    if not evidence.table.select(kept.any() & IN_FORWARD.any() & ~_WEIGHT.any()).item():
        return pl.lit(False)
    gradients = evidence.table.filter(IN_BACKWARD, OUTLIVES_PHASE)
    counts = gradients.group_by("size", "micro_step").len().group_by("size").agg(pl.max("len"))
    # Where there are gradients, what is left over once each has its weight is the optimizer's or nobody's.
    rows = evidence.table.filter(kept).join(counts, on="size", how="left", maintain_order="left")
    is_weight = (pl.int_range(pl.len()).over("size") < pl.col("len")).fill_null(True)
    return pl.col("row").is_in(rows.filter(is_weight)["row"].implode())


def _loaded_optimizer_state(evidence: Evidence) -> pl.Expr:
    """Matches loaded tensors that serve as the optimizer's state, since it makes none.

    An optimizer keeps the tensors that it is given, if they are already on its device.
    """
    kept = _loaded(evidence) & LASTS & UNLABELLED
    made = labelled(categories.OPTIMIZER_STATE) & LARGER_THAN_A_SCALAR
    if not evidence.table.select(kept.any() & IN_FORWARD.any() & ~made.any()).item():
        return pl.lit(False)
    moments = evidence.table.filter(_WEIGHT).group_by("size").agg(moments=ADAM_MOMENTS * pl.len())
    rows = evidence.table.filter(kept).join(moments, on="size", maintain_order="left")
    # Files hold the model first, so the optimizer's tensors are the last of each size.
    from_the_end = (pl.len() - pl.int_range(pl.len())).over("size")
    is_state = (pl.len().over("size") >= pl.col("moments")) & (from_the_end <= pl.col("moments"))
    return pl.col("row").is_in(rows.filter(is_state)["row"].implode())


# These are tried before the frameworks' own rules.
EARLY_RULES = (
    CategoryRule(
        "generation.cache", categories.KV_CACHE, "Made by a key-value cache's code, outside training.", _kv_cache
    ),
    CategoryRule(
        "generation.regrown-cache",
        categories.KV_CACHE,
        "Made in each layer, and replaced in every pass by a copy that is one token larger.",
        lambda _: pl.col("regrown_cache"),
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "saving.gathered",
        categories.PARAMETER_GATHERED,
        "A sharded weight made whole on request, outside any pass.",
        _gathered_on_request,
    ),
)

# These are tried once the model's weights have their labels.
RULES = (
    CategoryRule(
        "checkpoint.adopted-weights",
        categories.PARAMETER,
        "Read from a file and kept, in a job whose model has no other weights.",
        _loaded_weights,
        role=Role.BUILT_WEIGHT,
        basis=Basis.PATTERN,
    ),
    CategoryRule(
        "checkpoint.adopted-state",
        categories.OPTIMIZER_STATE,
        "Read from a file, twice for each weight, in a job whose optimizer makes no state of its own.",
        _loaded_optimizer_state,
        basis=Basis.PATTERN,
    ),
    CategoryRule("checkpoint.read", categories.CHECKPOINT, "Read from a file onto the device.", _loaded),
    CategoryRule(
        "evaluation.collected",
        categories.USER,
        "Results joined outside the model, into a tensor that is larger with each batch.",
        lambda evidence: pl.col("regrown_collection") | evidence.in_call(registry.patterns().collecting_calls),
        role=Role.COLLECTED,
    ),
)
