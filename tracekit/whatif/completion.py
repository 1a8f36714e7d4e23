"""The rest of a step that ran out of memory: the remaining layers, the loss, and backward."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf
from statistics import median

import polars as pl

from tracekit.frameworks.predicates import SIZE
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.forward_passes import batch_ratio
from tracekit.memory.labelled import Memory
from tracekit.scenario import Scenario
from tracekit.units import FP32_BYTES, HALF_BYTES, MIB
from tracekit.vocabulary import categories
from tracekit.whatif.blocks import (
    DATA,
    END,
    FIXED,
    PART,
    SMALL_BLOCK,
    START,
    BlockHistory,
    BlockRow,
    MicroStep,
    new_blocks,
)
from tracekit.whatif.shape import ModelShape

# Each invented phase is given this length. Only the order of its instants matters.
_PHASE = 1e6
# Backward opens with these instants, counted from its start. The layers' work is spread over `_LAYERS_LENGTH`, and
# their scratch is freed a little before the end.
_LOSS_DONE, _SECOND_WORKSPACE, _FIRST_GRADIENT, _LAYERS_BEGIN = 4, 5, 6, 10
_LAYERS_LENGTH = _PHASE - 2 * _LAYERS_BEGIN
_SCRATCH_LEAD = 5
# The loss's backward holds its saved log-softmax and two gradients of that size.
_LOGITS_IN_BACKWARD = 3
# torch 2.11 makes workspaces of this size too, beside cuBLAS's main one.
_MINOR_WORKSPACE = MIB

# These estimates are chosen. `benchmarks.whatif` sets their result beside failed jobs that were run to the end.
# Backward's scratch is this share of what one layer saves.
_BACKWARD_SCRATCH = 0.4
# Two passes are compared by this many of their first blocks.
_BLOCKS_COMPARED = 40
# A block below the largest saved one divided by this is a statistic, such as a norm's, and no hidden state.
_STATISTIC_DIVISOR = 300
# A recorded block is the 32-bit logits from this share of their estimated size, and a 16-bit copy from the next.
_LOGITS_SHARE = 0.9
_HALF_LOGITS_SHARE = 0.45
# The weights that set-up built give the gradients' sizes if their total is within these ratios of the trained bytes.
# Otherwise so many equal pieces stand in.
_LEAST_BUILT_RATIO, _MOST_BUILT_RATIO = 0.8, 1.25
_EQUAL_PIECES = 64
# Norms and biases, which `ModelShape` leaves out, bring the weights to at most this many times its total.
_WITH_VECTORS = 1.01

_SAVED = (PART == DATA) & (pl.col("category") == categories.ACTIVATION)
_ALIVE = END.is_infinite()


class CannotCompleteError(Exception):
    """Too little of the failed step is known to complete it."""


@dataclass(frozen=True, eq=False)
class CompletedStep:
    """A history in which the failed step runs to its end, and what had to be assumed for that."""

    history: BlockHistory
    added: str  # what was added, for the notes
    assumed_logits: int = 0  # bytes of one 32-bit copy of the logits, if the loss was never reached
    loss_is_unknown: bool = False  # A language model's loss was never reached, and nothing shows its size.
    whole_step_seen: bool = False  # An earlier step shows all of the model's state, so none needs to be made up.
    scale: float = 1  # The failed pass's batch, as a multiple of that of the last whole pass.


def complete_step(
    history: BlockHistory, memory: Memory, failure: float, job: Scenario, shape: ModelShape
) -> CompletedStep:
    """Completes the step that failed at instant `failure`, from an earlier pass or else from the model's shape."""
    if not history.passes:
        raise CannotCompleteError("the job failed before its first forward pass")
    *earlier, last = history.passes
    if trained := [micro_step for micro_step in earlier if micro_step.end is not None]:
        repeated = _repeat_earlier(history, memory, trained[-1], last)
        # ZeRO-3 keeps and prefetches weights only once it has seen a whole pass.
        return replace(repeated, whole_step_seen=False) if job.zero_stage == 3 and len(trained) == 1 else repeated
    if last.end is not None:
        stepped = replace(last, step_end=failure + _PHASE)
        return CompletedStep(replace(history, passes=(*earlier, stepped)), "the rest of the optimizer step")
    if not job.parameters:
        raise CannotCompleteError("the capture does not show the model's size")
    added, logits, loss_is_unknown = "backward and the optimizer step", 0, False
    if last.backward is None:
        if not last.layers_ended:
            history, last, added = _add_remaining_layers(history, last, failure, shape)
        history, logits = _add_loss(history, last, failure + _PHASE, job, shape)
        loss_is_unknown = not logits and shape.opens_with_a_vocabulary
    history = _add_backward(history, last, failure + 2 * _PHASE, job, shape)
    return CompletedStep(history, added, logits, loss_is_unknown)


def _repeat_earlier(history: BlockHistory, memory: Memory, earlier_pass: MicroStep, failed: MicroStep) -> CompletedStep:
    """Replaces the pass that failed with an earlier one, made as much larger as the failed one's first blocks were."""
    end = earlier_pass.step_end or earlier_pass.end or 0
    template = history.blocks.filter(START.is_between(earlier_pass.start, end, "left"))
    before, now = (memory.steps.at(int(one.start))[1] for one in (earlier_pass, failed))
    ratio = batch_ratio(memory.table, now, pl.col("micro_step") == before)
    if ratio is None:  # Without stacks, only their order matches the blocks of two passes.
        both = template, history.blocks.filter(failed.start <= START)
        sizes = [rows.filter(PART == DATA, SIZE > SMALL_BLOCK)["size"].head(_BLOCKS_COMPARED) for rows in both]
        ratio = median([later / earlier for earlier, later in zip(*sizes, strict=False)] or [1])
    shift = failed.start - earlier_pass.start
    # What the earlier pass made once, or left behind for good, is there already.
    repeated = template.filter(END.is_finite() | (PART == DATA)).with_columns(
        START + shift,
        pl.when(END.is_finite()).then(END + shift).otherwise(inf).alias("end"),
        pl.when(PART == DATA).then((SIZE * ratio).round().cast(pl.Int64)).otherwise(SIZE).alias("size"),
    )
    repeat = MicroStep(
        failed.start,
        (earlier_pass.backward or 0) + shift,
        (earlier_pass.end or 0) + shift,
        end + shift + (_PHASE if earlier_pass.step_end is None else 0),
        tuple(edge + shift for edge in earlier_pass.layers),
        earlier_pass.layers_ended,
        tuple((made + shift, size) for made, size in earlier_pass.gradients),
    )
    extended = replace(history.replacing(failed.start <= START, [repeated]), passes=(*history.passes[:-1], repeat))
    seen = any(micro_step.step_end is not None for micro_step in history.passes)
    return CompletedStep(extended, "the rest of its last pass, from the one before", whole_step_seen=seen, scale=ratio)


def _add_remaining_layers(
    history: BlockHistory, last: MicroStep, failure: float, shape: ModelShape
) -> tuple[BlockHistory, MicroStep, str]:
    """Repeats the last whole layer up to the model's count. Returns the history, its pass, and words for the notes."""
    starts = last.layers
    if len(starts) < 2 or shape.layers is None or shape.layers < len(starts) - 1:
        raise CannotCompleteError("it failed before its layers could be counted")
    first, stop = starts[-2:]
    template = history.blocks.filter(START.is_between(first, stop, "left"), (PART == DATA) | (PART == FIXED))
    template = template.filter(pl.col("category") != categories.WORKSPACE)
    missing = shape.layers - len(starts) + 1
    # The new layers must all end within half a phase of the failure, before the loss.
    squeeze = min(1, (failure + _PHASE / 2 - stop) / (stop - first) / max(missing + 1, 1))
    period = (stop - first) * squeeze
    layers = [
        template.with_columns((pl.col("start", "end") - first) * squeeze + stop + index * period)
        for index in range(missing)
    ]
    edges = (*starts[:-1], *(stop + index * period for index in range(missing + 1)))
    partial = (stop <= START) & ((PART == DATA) | (PART == FIXED))
    added = f"{missing} more layers of {shape.layers}, the loss, backward and the optimizer step"
    return history.replacing(partial, layers), replace(last, layers=edges, layers_ended=True), added


def hidden_state_bytes(blocks: pl.DataFrame) -> int:
    """Returns the size of a layer's input, which is the size that layers save most often."""
    sizes = blocks.filter(_SAVED, SIZE.filter(_SAVED).max() / _STATISTIC_DIVISOR < SIZE).group_by("size").len()
    return sizes.sort("len", -SIZE)["size"][-1] if sizes.height else 0


def _add_loss(
    history: BlockHistory, last: MicroStep, start: float, job: Scenario, shape: ModelShape
) -> tuple[BlockHistory, int]:
    """Adds a language model's loss, and returns the history with the bytes of its 32-bit logits.

    The loss takes its logits to 32 bits, keeps their log-softmax, and drops the others.
    """
    logits = _estimate_logits(history, last, job, shape)
    rows: list[BlockRow] = []
    if HALF_BYTES in (_activation_bytes(history), job.weight_bytes):
        rows.append((start, start + 4, logits / 2, categories.ACTIVATION))  # the 16-bit logits
    rows.append((start + 1, start + 3, logits, categories.TEMPORARY))  # their 32-bit copy
    rows.append((start + 2, inf, logits, categories.ACTIVATION))  # its log-softmax
    # These replace any copies of the logits that the job made before it failed.
    stale = pl.lit(False)
    if last.layers and logits:
        stale = (last.layers[-1] <= START) & (PART == DATA) & (logits * _HALF_LOGITS_SHARE < SIZE)
    return history.replacing(stale, [new_blocks(DATA, rows).with_columns(loss=True)]), logits


def _estimate_logits(history: BlockHistory, last: MicroStep, job: Scenario, shape: ModelShape) -> int:
    """Returns the bytes of the 32-bit logits, or 0 if they are unknown.

    A hidden state's bytes give the hidden size, and the embedding's bytes divided by that give the vocabulary.
    """
    if not job.tokens:
        return 0
    in_layers, after_layers = history.blocks, history.blocks.clear()
    if last.layers:
        in_layers = history.blocks.filter(START.is_between(last.layers[0], last.layers[-1]))
        after_layers = history.blocks.filter(last.layers[-1] <= START, PART == DATA)
    hidden_size = hidden_state_bytes(in_layers) // job.tokens // min(job.weight_bytes, _activation_bytes(history))
    vocabulary = shape.vocabulary_bytes // job.weight_bytes // hidden_size if hidden_size else 0
    logits = FP32_BYTES * job.tokens * vocabulary
    if logits and (seen := after_layers.filter(logits * _LOGITS_SHARE < SIZE)["size"]).len():
        return int(seen[-1])
    return logits


def _activation_bytes(history: BlockHistory) -> int:
    """Returns the bytes of an activation's element if the weights are 32-bit: 2 under autocast, and else 4."""
    autocast = history.blocks.filter(PART == FIXED, category=categories.ACTIVATION).height
    return HALF_BYTES if autocast else FP32_BYTES


def _add_backward(
    history: BlockHistory, last: MicroStep, start: float, job: Scenario, shape: ModelShape
) -> BlockHistory:
    """Adds a backward pass. Saved blocks go newest first, and the gradients are made evenly in between."""
    alive = _ALIVE & (PART == DATA) & (last.start <= START)
    blocks, end = history.blocks, start + _PHASE
    loss_done, layers_begin = start + _LOSS_DONE, start + _LAYERS_BEGIN
    saved = blocks.filter(alive).sort("start", descending=True)
    logits = _logits_bytes(saved, last)
    rows: list[BlockRow] = []
    if logits:
        missing = _LOGITS_IN_BACKWARD - saved.filter(logits == SIZE).height
        rows += [(start + 1 + index, loss_done, logits, categories.ACTIVATION_GRADIENT) for index in range(missing)]
    order = pl.int_range(pl.len()) / pl.len()
    saved = saved.with_columns(
        end=pl.when(logits == SIZE).then(loss_done).otherwise(layers_begin + order * _LAYERS_LENGTH)
    )
    if last.layers:
        per_layer = bytes_of(saved.filter(_SAVED, logits != SIZE)) / max(1, len(last.layers) - 1)
        rows.append((layers_begin, end - _SCRATCH_LEAD, per_layer * _BACKWARD_SCRATCH, categories.ACTIVATION_GRADIENT))
    sizes = _gradient_sizes(job, shape)
    gradients = tuple(
        (start + _FIRST_GRADIENT + index / len(sizes) * _LAYERS_LENGTH, size) for index, size in enumerate(sizes)
    )
    added = [saved, _backward_workspace(blocks, start + _SECOND_WORKSPACE), new_blocks(DATA, rows)]
    finished = replace(last, backward=start, end=end, step_end=end + _PHASE, gradients=gradients)
    return replace(history.replacing(alive, added), passes=(*history.passes[:-1], finished))


def _gradient_sizes(job: Scenario, shape: ModelShape) -> list[int]:
    """Returns the bytes of each weight's gradient, in the order that backward makes them."""
    trained = job.parameters * job.weight_bytes
    if _LEAST_BUILT_RATIO < shape.total_bytes / trained < _MOST_BUILT_RATIO:
        weights = list(shape.weights)
    else:
        weights = [trained // _EQUAL_PIECES] * _EQUAL_PIECES
    scale = trained / sum(weights)
    # A gradient that was scaled up to make up for norms and biases would not fit a cached block of its weight's size.
    if 1 <= scale < _WITH_VECTORS:
        return weights[::-1]
    return [round(size * scale) for size in reversed(weights)]


def _backward_workspace(blocks: pl.DataFrame, start: float) -> pl.DataFrame:
    """Returns the cuBLAS workspace that backward's thread makes for itself, if only forward's has been seen."""
    workspaces = blocks.filter(SIZE > _MINOR_WORKSPACE, category=categories.WORKSPACE)
    return workspaces.with_columns(start=pl.lit(start)) if workspaces.height == 1 else workspaces.clear()


def _logits_bytes(saved: pl.DataFrame, last: MicroStep) -> int:
    """Returns the size of the largest activation after the last layer, or 0 if an earlier block is as large."""
    if not last.layers_ended:
        return 0
    head = saved.filter(last.layers[-1] <= START, pl.col("category") == categories.ACTIVATION)["size"]
    inside = saved.filter(last.layers[-1] > START)["size"]
    largest = max(head, default=0)
    return largest if largest > max(inside, default=0) else 0
