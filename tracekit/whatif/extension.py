"""The rest of a step that ran out of memory: the remaining layers, the loss, and backward."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf
from statistics import median

import polars as pl

from tracekit import categories as cat
from tracekit.lifetimes import bytes_of
from tracekit.units import MIB
from tracekit.whatif.blocks import DATA, END, FIXED, PART, SIZE, START, BlockHistory, Pass, made
from tracekit.whatif.setup import Setup
from tracekit.whatif.shape import ModelShape

_PHASE = 1e6  # the length given to each invented phase
_BACKWARD_SCRATCH = 0.4  # of what one layer saves
_SAVED = (PART == DATA) & (pl.col("category") == cat.ACTIVATION)
_ALIVE = END.is_infinite()


class CannotExtendError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Extension:
    history: BlockHistory
    added: str  # what was added, for the notes
    unseen_loss: int = 0  # bytes of one 32-bit copy of the logits, if the loss was never reached
    whole_step_seen: bool = False
    scale: float = 1  # of the failed pass's blocks, against the last pass that was trained on


def extend(history: BlockHistory, failure: float, setup: Setup, shape: ModelShape) -> Extension:
    if not history.passes:
        raise CannotExtendError("the job failed before its first forward pass")
    *earlier, last = history.passes
    if trained := [one for one in earlier if one.end is not None]:
        repeated = _repeat_earlier(history, trained[-1], last)
        # ZeRO-3 keeps and prefetches weights only once it has seen a whole pass.
        return replace(repeated, whole_step_seen=False) if setup.zero_stage == 3 and len(trained) == 1 else repeated
    if last.end is not None:
        stepped = replace(last, step_end=failure + _PHASE)
        return Extension(replace(history, passes=(*earlier, stepped)), "the rest of the optimizer step")
    if not setup.parameters:
        raise CannotExtendError("the capture does not show the model's size")
    added, logits = "backward and the optimizer step", 0
    if last.backward is None:
        if not last.layers_ended:
            history, last, added = _remaining_layers(history, last, failure, shape)
        history, logits = _loss(history, last, failure + _PHASE, setup, shape)
    return Extension(_backward(history, last, failure + 2 * _PHASE, setup, shape), added, logits)


def _repeat_earlier(history: BlockHistory, model: Pass, failed: Pass) -> Extension:
    """The pass that failed is an earlier one again, as much larger as its first blocks were."""
    end = model.step_end or model.end or 0
    template = history.blocks.filter(START.is_between(model.start, end, "left"))
    again = history.blocks.filter(failed.start <= START)
    sizes = [rows.filter(PART == DATA, SIZE > 1 << 16)["size"].head(40) for rows in (template, again)]
    ratio = median([b / a for a, b in zip(*sizes, strict=False)] or [1])
    shift = failed.start - model.start
    # What the earlier pass made once, or left behind for good, is there already.
    repeated = template.filter(END.is_finite() | (PART == DATA)).with_columns(
        START + shift,
        pl.when(END.is_finite()).then(END + shift).otherwise(inf).alias("end"),
        pl.when(PART == DATA).then((SIZE * ratio).round().cast(pl.Int64)).otherwise(SIZE).alias("size"),
    )
    repeat = Pass(
        failed.start,
        (model.backward or 0) + shift,
        (model.end or 0) + shift,
        end + shift + (_PHASE if model.step_end is None else 0),
        tuple(edge + shift for edge in model.layers),
        model.layers_ended,
        tuple((at + shift, size) for at, size in model.gradients),
    )
    extended = replace(history.changed(failed.start <= START, [repeated]), passes=(*history.passes[:-1], repeat))
    seen = any(one.step_end is not None for one in history.passes)
    return Extension(extended, "the rest of its last pass, from the one before", whole_step_seen=seen, scale=ratio)


def _remaining_layers(
    history: BlockHistory, last: Pass, failure: float, shape: ModelShape
) -> tuple[BlockHistory, Pass, str]:
    starts = last.layers
    if len(starts) < 2 or shape.layers is None or shape.layers < len(starts) - 1:
        raise CannotExtendError("it failed before its layers could be counted")
    first, stop = starts[-2:]
    template = history.blocks.filter(START.is_between(first, stop, "left"), (PART == DATA) | (PART == FIXED))
    template = template.filter(pl.col("category") != cat.WORKSPACE)
    missing = shape.layers - len(starts) + 1
    squeeze = min(1, (failure + _PHASE / 2 - stop) / (stop - first) / max(missing + 1, 1))
    period = (stop - first) * squeeze
    layers = [
        template.with_columns((pl.col("start", "end") - first) * squeeze + stop + n * period) for n in range(missing)
    ]
    edges = (*starts[:-1], *(stop + n * period for n in range(missing + 1)))
    partial = (stop <= START) & ((PART == DATA) | (PART == FIXED))
    added = f"{missing} more layers of {shape.layers}, the loss, backward and the optimizer step"
    return history.changed(partial, layers), replace(last, layers=edges, layers_ended=True), added


def hidden_bytes(blocks: pl.DataFrame) -> int:
    """The size that a layer keeps most often is that of its input."""
    sizes = blocks.filter(_SAVED, SIZE.filter(_SAVED).max() / 300 < SIZE).group_by("size").len()
    return sizes.sort("len", -SIZE)["size"][-1] if sizes.height else 0


def _loss(history: BlockHistory, last: Pass, at: float, setup: Setup, shape: ModelShape) -> tuple[BlockHistory, int]:
    """A language model's loss takes its logits to 32 bits, keeps their log-softmax, and drops the others."""
    in_layers = (
        history.blocks.filter(START.is_between(last.layers[0], last.layers[-1])) if last.layers else history.blocks
    )
    head = history.blocks.filter(last.layers[-1] <= START, PART == DATA) if last.layers else history.blocks.clear()
    width = hidden_bytes(in_layers) // (setup.tokens or 1 << 62) // min(setup.weight_bytes, _activation_bytes(history))
    vocabulary = max(shape.weights[:2], default=0) // setup.weight_bytes // width if width else 0
    logits = 4 * (setup.tokens or 0) * vocabulary
    if logits and (seen := head.filter(logits * 0.9 < SIZE)["size"]).len():
        logits = seen[-1]
    rows = [
        (at, at + 4, logits / 2 * (_activation_bytes(history) == 2 or setup.weight_bytes == 2), cat.ACTIVATION),
        (at + 1, at + 3, logits, cat.TEMPORARY),
        (at + 2, inf, logits, cat.ACTIVATION),
    ]
    stale = (
        (last.layers[-1] <= START) & (PART == DATA) & (logits * 0.45 < SIZE)
        if last.layers and logits
        else pl.lit(False)
    )
    return history.changed(stale, [made(DATA, rows)]), logits


def _activation_bytes(history: BlockHistory) -> int:
    autocast = history.blocks.filter(PART == FIXED, category=cat.ACTIVATION).height
    return 2 if autocast else 4


def _backward(history: BlockHistory, last: Pass, start: float, setup: Setup, shape: ModelShape) -> BlockHistory:
    """Saved blocks go newest first, and the gradients that are still to come are made evenly in between."""
    alive = _ALIVE & (PART == DATA) & (last.start <= START)
    blocks, end = history.blocks, start + _PHASE
    saved = blocks.filter(alive).sort("start", descending=True)
    logits = _logits(saved, last)
    # The loss's backward holds its saved log-softmax and two gradients of that size.
    held = saved.filter(logits == SIZE).height
    rows: list[tuple[float, float, float, str]]
    rows = [(start + 1 + n, start + 4, logits, cat.ACTIVATION_GRADIENT) for n in range(max(0, 3 - held)) if logits]
    order = pl.int_range(pl.len()) / pl.len()
    saved = saved.with_columns(
        end=pl.when(logits == SIZE).then(start + 4).otherwise(start + 10 + order * (_PHASE - 20))
    )
    per_layer = bytes_of(saved.filter(_SAVED, logits != SIZE)) / max(1, len(last.layers) - 1)
    rows.append((start + 10, end - 5, per_layer * _BACKWARD_SCRATCH * bool(last.layers), cat.ACTIVATION_GRADIENT))
    trained = setup.parameters * setup.weight_bytes
    weights = list(shape.weights) if 0.8 < shape.total_bytes / trained < 1.25 else [trained // 64] * 64
    scale = trained / sum(weights)
    sizes = [round(size * scale) for size in reversed(weights)]
    gradients = tuple((start + 6 + n / len(sizes) * (_PHASE - 20), size) for n, size in enumerate(sizes))
    # Backward's thread makes a cuBLAS workspace of its own.
    workspaces = blocks.filter(SIZE > MIB, category=cat.WORKSPACE)
    second = workspaces.with_columns(start=pl.lit(start + 5)) if workspaces.height == 1 else workspaces.clear()
    changed = history.changed(alive, [saved, second, made(DATA, rows)])
    finished = replace(last, backward=start, end=end, step_end=end + _PHASE, gradients=gradients)
    return replace(changed, passes=(*history.passes[:-1], finished))


def _logits(saved: pl.DataFrame, last: Pass) -> int:
    """The size of the blocks after the last layer that tower over a layer's own, if any."""
    if not last.layers_ended:
        return 0
    head = saved.filter(last.layers[-1] <= START, pl.col("category") == cat.ACTIVATION)["size"]
    inside = saved.filter(last.layers[-1] > START)["size"]
    largest = max(head, default=0)
    return largest if largest > max(inside, default=0) else 0
