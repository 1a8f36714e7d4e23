"""Conditions on one allocation, as polars expressions over the table that `lifetimes/features.py` makes."""

from __future__ import annotations

import polars as pl

from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import NO_STACK
from tracekit.vocabulary.instants import BEFORE, NEVER
from tracekit.vocabulary.labels import Basis, Label, Role, Scaling


def labelled(*names: str) -> pl.Expr:
    return pl.col("category").cast(pl.String).is_in(names).fill_null(False)


def has_role(*roles: Role) -> pl.Expr:
    return pl.col("role").is_in([role.value for role in roles]).fill_null(False)


def scales_with(law: Scaling) -> pl.Expr:
    return pl.col("scaling") == law.value


def during(*activities: Activity) -> pl.Expr:
    return pl.col("activity").is_in([activity.name for activity in activities]).fill_null(False)


def label_columns(label: Label) -> dict[str, pl.Expr]:
    """Returns the value of each column that a label fills."""
    return {
        "category": pl.lit(label.category),
        "rule": pl.lit(label.rule),
        "role": pl.lit(label.role.value, pl.UInt8),
        "scaling": pl.lit(label.scaling.value, pl.UInt8),
        "basis": pl.lit(label.basis.value, pl.UInt8),
    }


SIZE = pl.col("size")
UNLABELLED = pl.col("category").is_null()
RECORDED = pl.col("born") != BEFORE  # It was allocated while the capture was running.
HAS_STACK = pl.col("stack") != NO_STACK

# These say when a block was allocated.
IN_SETUP = pl.col("phase") == phases.SETUP
IN_FORWARD = pl.col("phase") == phases.FORWARD
IN_BACKWARD = pl.col("phase") == phases.BACKWARD
IN_OPTIMIZER = pl.col("phase") == phases.OPTIMIZER
BETWEEN_STEPS = pl.col("phase") == phases.BETWEEN
AFTER_BACKWARD = IN_OPTIMIZER | BETWEEN_STEPS
RECOMPUTED = pl.col("recomputed")

# These say how long it lived.
NEVER_FREED = pl.col("freed") == NEVER
OUTLIVES_PHASE = pl.col("freed") >= pl.col("phase_end")
# This counts the forward passes that began while it was alive.
PASSES_SEEN = pl.col("passes_seen")
# It was allocated in the phase that a fatal OOM cut short, so never being freed says nothing about it.
INTERRUPTED = pl.col("interrupted")
# It stays from one micro-step to the next, or to the end of a capture that was not cut short.
LASTS = (PASSES_SEEN > 0) | (NEVER_FREED & ~INTERRUPTED)
# Lightning moves the model off the device as it ends, so what training kept is freed after all.
KEPT_TO_THE_END = NEVER_FREED | ((PASSES_SEEN > 1) & (pl.col("micro_step") + PASSES_SEEN == pl.max("micro_step")))
FREED_IN_BACKWARD = pl.col("freed_phase") == phases.BACKWARD
# It is alive as the optimizer's own step() begins.
ENTERS_STEP = pl.col("enters_step")
# cuBLAS makes its workspace once, so a capture that saw it made saw the job's first pass.
SAW_FIRST_PASS = (
    (pl.col("category").cast(pl.String) == categories.WORKSPACE) & RECORDED & IN_FORWARD & OUTLIVES_PHASE
).any()

# These name the operator that allocated it, and those before and after that one on its thread.
OWN_OPERATOR = pl.col("operator")
PREVIOUS_OPERATOR = pl.col("previous_operator")
NEXT_OPERATOR = pl.col("next_operator")
NEXT_WORK = pl.col("next_work")  # This is the next operator that is more than a view.
# The same call allocated the block in the row before.
FOLLOWS_IN_CALL = pl.col("call") == pl.col("call").shift()

# The allocator's smallest block has 512 bytes, so a trace shows a scalar, such as a norm or a flag, at that size.
LARGER_THAN_A_SCALAR = SIZE > 512

# A block that has no stack and is older than the capture can be labelled only by its size.
ANONYMOUS_AND_OLDER = ~RECORDED & ~HAS_STACK
IS_NAMED = ~labelled(categories.BEFORE_CAPTURE, categories.UNKNOWN)
# Its label is a guess from sizes, order or lifetimes.
INFERRED = (pl.col("basis") == Basis.PATTERN.value) & IS_NAMED

# A model runs with autograd off where this many blocks in a row hold at most one that is kept. It is chosen to be
# longer than the scratch of any one layer that does save.
_BLOCKS_WITHOUT_A_GRAPH = 24
_KEPT_IN_TRAINING = OUTLIVES_PHASE.filter(IN_FORWARD & RECORDED & during(Activity.TRAINING)).cast(pl.Int32)
# This tells whether the training step runs some model that saves nothing for backward, such as a teacher.
RUNS_WITHOUT_A_GRAPH = (_KEPT_IN_TRAINING.rolling_sum(_BLOCKS_WITHOUT_A_GRAPH).min() <= 1).fill_null(False)
