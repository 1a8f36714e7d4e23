"""A device's live blocks and failed request at one instant, grouped by the cause that each would be blamed as."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from tracekit.evidence.stacks import call_test
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import (
    AFTER_BACKWARD,
    BETWEEN_STEPS,
    IN_BACKWARD,
    IN_FORWARD,
    IN_SETUP,
    OWN_OPERATOR,
    RECORDED,
    SIZE,
    has_role,
    labelled,
    scales_with,
)
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.labelled import Memory
from tracekit.vocabulary import categories, causes, holder_kinds, optimizers, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.labels import Role, Scaling

# All of these thresholds are chosen, not measured.
# A huge tensor takes this share of memory, and is this many times the next one. Only so many can be huge.
_HUGE_SHARE = 0.08
_HUGE_RATIO = 3
MAX_HUGE = 6
# A request above this share of all that is held and wanted is too large to be an optimizer's.
_MOST_OPTIMIZER_SHARE = 0.9
# A forward pass that holds more activations than this is saving them for backward.
_MAX_BLOCKS_OF_INFERENCE = 20
_LOSS_OPERATORS = "^aten::(_?log_softmax|nll_loss|cross_entropy)"

# Bytes count for more the cheaper they are to give up: a bucket is one setting, weights need more GPUs.
# The factors are chosen, not measured.
CAUSE_FACTORS = {
    causes.COMM_BUFFERS: 2.5,
    causes.GATHERED_PARAMETERS: 2,
    causes.LARGE_ALLOCATION: 2,
    causes.ACTIVATIONS: 2,
    causes.KV_CACHE: 2,
    causes.MODEL_STATE: 1,
    causes.UNDETERMINED: 1,
}


@dataclass(frozen=True)
class Composition:
    """The live bytes and the failed request, by cause: activations, model state, buckets and so on."""

    groups: dict[str, int]
    huge: tuple[int, ...]  # the sizes that make up `groups[causes.LARGE_ALLOCATION]`
    state_to_come: int  # model state that the first step has yet to allocate, at the least
    # It is the job's first forward pass, which saves for backward, and nothing shows how much of it is left.
    is_first_forward: bool = False
    huge_are_logits: bool = False  # The loss makes tensors of the size of the largest.

    @property
    def total(self) -> int:
        return sum(self.groups.values())

    def heaviest(self) -> str:
        """Returns the cause with the most bytes, once each is weighted by how cheap it is to give up."""
        return max(self.groups, key=lambda group: self.groups[group] * CAUSE_FACTORS[group])


def compose(memory: Memory, instant: int) -> Composition:
    """Groups the blocks alive at an instant by cause, with the request that failed there, if one did."""
    memory = memory.built_in
    rows = pl.concat([memory.live(instant), memory.request_at(instant).filter("failed")])
    # What an optimizer asks for is at most a few times what it holds already.
    outsized = pl.col("failed") & AFTER_BACKWARD & (_MOST_OPTIMIZER_SHARE * SIZE.sum() < SIZE)
    is_state = labelled(*categories.MODEL_STATE, categories.CHECKPOINT) | has_role(Role.AVERAGED_WEIGHT)
    is_state |= labelled(categories.TEMPORARY) & ~BETWEEN_STEPS
    in_pass = (IN_FORWARD | IN_BACKWARD) & scales_with(Scaling.BATCH)
    group = (
        pl.when(scales_with(Scaling.GATHERING))
        .then(pl.lit(causes.GATHERED_PARAMETERS))
        .when(labelled(categories.KV_CACHE))
        .then(pl.lit(causes.KV_CACHE))
        .when(labelled(categories.COMM_BUFFER))
        .then(pl.lit(causes.COMM_BUFFERS))
        .when(
            labelled(categories.ACTIVATION, categories.ACTIVATION_GRADIENT, categories.INPUT)
            | (labelled(categories.TEMPORARY) & in_pass)
        )
        .then(pl.lit(causes.ACTIVATIONS))
        .when(is_state & ~outsized)
        .then(pl.lit(causes.MODEL_STATE))
        .otherwise(pl.lit(causes.UNDETERMINED))
    )
    rows = rows.with_columns(group=group).sort("size", descending=True, maintain_order=True)
    huge = _huge(rows)
    rows = rows.with_columns(
        group=pl.when(pl.col("row").is_in(huge["row"].implode()) & RECORDED)
        .then(pl.lit(causes.LARGE_ALLOCATION))
        .otherwise("group")
    )
    groups = dict.fromkeys(CAUSE_FACTORS, 0) | dict(rows.group_by("group").agg(SIZE.sum()).iter_rows())
    if memory.steps.at(instant)[0] == phases.OPTIMIZER:
        # Activations are gone by now, so what predates the capture and is still here is the model.
        older = bytes_of(rows.filter(labelled(categories.BEFORE_CAPTURE)))
        groups[causes.MODEL_STATE] += older
        groups[causes.UNDETERMINED] -= older
    is_training = memory.activities.at(instant) is Activity.TRAINING
    is_first_forward = is_training and memory.steps.at(instant)[:2] == (phases.FORWARD, 0)
    is_first_forward = is_first_forward and bool(memory.steps.starts(phases.SETUP))
    to_come = _state_to_come(memory, instant, rows)
    return Composition(groups, tuple(huge["size"]), to_come, is_first_forward, _are_logits(memory, huge))


def _are_logits(memory: Memory, huge: pl.DataFrame) -> bool:
    if huge.is_empty():
        return False
    in_loss = pl.col("stack").is_in(memory.capture.stacks.containing(call_test(registry.patterns().loss_calls)))
    in_loss |= OWN_OPERATOR.cast(pl.String).str.contains(_LOSS_OPERATORS)
    return not memory.table.filter(huge["size"][0] == SIZE, in_loss).is_empty()


def _huge(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the few tensors that are far larger than the rest. Many such would be the layers' activations."""
    total = bytes_of(rows)
    candidates = rows.filter(
        pl.col("group").is_in([causes.ACTIVATIONS, causes.UNDETERMINED]) & RECORDED & ~labelled(categories.WORKSPACE),
        # What the user's code has kept since set-up is no part of a step, and does not shrink with the batch.
        pl.col("failed") | ~(IN_SETUP & labelled(categories.USER)),
    )
    sizes = [*candidates["size"].head(MAX_HUGE + 1), 0]
    counts = [
        count
        for count in range(1, min(MAX_HUGE, candidates.height) + 1)
        if sizes[count - 1] >= max(_HUGE_SHARE * total, _HUGE_RATIO * sizes[count])
    ]
    return candidates.head(max(counts, default=0))


def _state_to_come(memory: Memory, instant: int, rows: pl.DataFrame) -> int:
    """Returns the bytes of model state that the first step has yet to make.

    An optimizer makes its state in its first step, and plain autograd a gradient before it.
    """
    phase, _, step = memory.steps.at(instant)
    if memory.activities.at(instant) in OUTSIDE_TRAINING:
        return 0
    if step > 0 or not memory.steps.starts(phases.SETUP) or memory.facts.offload_optimizer:
        return 0

    kind = optimizers.kind_of(memory.facts.optimizer)
    moments = kind.state.least if memory.facts.optimizer else kind.state.usual

    def held(category: str) -> int:
        return bytes_of(rows.filter(labelled(category)))

    if memory.facts.state_model.has_masters and held(categories.MASTER_WEIGHT):
        return max(0, round(moments * held(categories.MASTER_WEIGHT)) - held(categories.OPTIMIZER_STATE))
    if phase == phases.OPTIMIZER:
        if not held(categories.OPTIMIZER_STATE):
            return 0
        return max(0, round(moments * held(categories.GRADIENT)) - held(categories.OPTIMIZER_STATE))
    activations = rows.filter(labelled(categories.ACTIVATION))
    saves_for_backward = phase == phases.BACKWARD or activations.height > _MAX_BLOCKS_OF_INFERENCE
    if memory.facts.adapters or not saves_for_backward:
        return 0
    to_come = max(0, held(categories.PARAMETER) - held(categories.GRADIENT))
    if memory.walked.walks and memory.facts.strategy is None:
        # The recorder saw which weights get gradients, and which of them an optimizer will keep state for.
        weights = memory.walked.named(rows).filter(holds=holder_kinds.WEIGHTS, reach=holder_kinds.NAMED)
        stepped = bytes_of(weights.filter(weight_role=holder_kinds.TRAINED))
        gradients = stepped + bytes_of(weights.filter(weight_role=holder_kinds.UNSTEPPED))
        to_come = max(0, gradients - held(categories.GRADIENT))
        to_come += max(0, round(kind.state.least * stepped) - held(categories.OPTIMIZER_STATE))
    return to_come
