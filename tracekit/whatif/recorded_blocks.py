"""Turns a capture into a `BlockHistory`: picks the passes to keep, and tells which part each block belongs to."""

from __future__ import annotations

from math import inf

import polars as pl

from tracekit.evidence.capture import OOM, RESERVE, UNRESERVE
from tracekit.evidence.stacks import frame_test
from tracekit.frameworks.predicates import (
    HAS_STACK,
    IN_BACKWARD,
    IN_FORWARD,
    IN_OPTIMIZER,
    IN_SETUP,
    INTERRUPTED,
    NEVER_FREED,
    PASSES_SEEN,
    SIZE,
    has_role,
    labelled,
    scales_with,
)
from tracekit.memory.labelled import Memory
from tracekit.memory.layers import find_layers
from tracekit.memory.model_size import one_pass_of_gradients
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.frames import Kind
from tracekit.vocabulary.instants import NEVER
from tracekit.vocabulary.labels import Role, Scaling
from tracekit.whatif.blocks import (
    BUCKET,
    DATA,
    FIXED,
    GATHERED,
    GRADIENT,
    REDUCTION,
    RESIDENT,
    SCHEMA,
    SETUP,
    SMALL_BLOCK,
    STEP,
    BlockHistory,
    MicroStep,
)

# Steps repeat, so a long history is predicted from its first passes, its last, and those at its peak.
# The counts are chosen to bound the time that a prediction takes.
_MAX_PASSES = 24
_EDGE_PASSES = 8
# Once steps repeat, the allocator's cache settles within so many more of them.
_REPEATED_STEPS = 2
# The allocator's cache is flushed to serve a request only when the device is this full. The share is chosen.
_FULL = 0.9
# Backward starts from the loss's gradient, a scalar. That outlives backward, and so would pass for a weight's gradient.
_LOSS_GRADIENT_BYTES = 8
# Attention's scores exceed this many times the commonest activation, with small blocks left out. It is chosen.
_SCORES_RATIO = 2


def block_history(memory: Memory, peak: int, limit: int | None) -> BlockHistory:
    """Returns the capture's blocks and passes, up to and including the request that failed if one did.

    `peak` is the instant of the recorded peak, and `limit` the bytes that the job could reserve, if that is known.
    """
    table, steps = memory.table, memory.steps
    # A history that overflowed its buffer may open with the end of a pass, whose start it lacks.
    whole = steps.intervals.filter(phase=phases.FORWARD)["micro_step"].unique(maintain_order=True).to_list()
    at_peak = steps.at(peak)[1]
    chosen = _sample_of_passes(_without_repeated_steps(memory, whole, at_peak), at_peak)
    if len(chosen) < len(whole):
        table = table.filter(pl.col("micro_step").is_in([-1, *chosen]) | (PASSES_SEEN > 1))
    gradients = {
        number: one_pass_of_gradients(table.filter(SIZE > _LOSS_GRADIENT_BYTES, micro_step=number)).sort("born")
        for number in chosen
    }
    rows = [row for found in gradients.values() for row in found["row"]]
    stacks, fatal = memory.capture.stacks, inf if steps.fatal_oom is None else steps.fatal_oom

    def within(function: str, operator: str) -> pl.Expr:
        tests = frame_test(Kind.PYTHON, function, ""), frame_test(Kind.OPERATOR, operator)
        return pl.col("stack").is_in(stacks.containing(lambda frame: any(test(frame) for test in tests)))

    blocks = table.filter(~pl.col("failed") | (pl.col("born") == fatal), pl.col("born") <= fatal).select(
        start="born",
        end=pl.when((pl.col("released") == NEVER) | (pl.col("released") >= fatal)).then(inf).otherwise("released"),
        size="size",
        category="category",
        part=_part_of_each_block(rows, memory),
        stream=pl.col("stream").fill_null(0),
        recomputed="recomputed",
        attention=within(r"(?i).*(attention|attn).*", r"aten::(bmm|matmul|softmax|dropout)"),
        softmax=within("softmax", "aten::_?softmax") | _unfused_attention(table),
        loss=within("cross_entropy", "aten::cross_entropy_loss"),
        row="row",
    )
    passes = tuple(_micro_step(memory, number, gradients[number], fatal) for number in chosen)
    return BlockHistory(blocks.cast(SCHEMA), passes, _flushes(memory, limit))


def _without_repeated_steps(memory: Memory, micro_steps: list[int], at_peak: int) -> list[int]:
    """Returns the micro-steps without those at the end that only repeat the requests of earlier ones."""
    requests = memory.table.filter(IN_FORWARD | IN_BACKWARD).group_by("micro_step").agg(pl.len(), SIZE.sum())
    last_new = max([at_peak, *requests.group_by("len", "size").agg(pl.min("micro_step"))["micro_step"]])
    stepped = memory.steps.intervals.filter(pl.col("micro_step") >= last_new, phase=phases.OPTIMIZER)["micro_step"]
    if memory.steps.fatal_oom is not None or len(stepped) <= _REPEATED_STEPS:
        return micro_steps
    return [number for number in micro_steps if number <= stepped[_REPEATED_STEPS]]


def _sample_of_passes(micro_steps: list[int], at_peak: int) -> list[int]:
    """Returns all micro-steps of a short history, and of a long one the first, the last and those at the peak."""
    if len(micro_steps) <= _MAX_PASSES:
        return micro_steps
    first, last = micro_steps[0], micro_steps[-1]
    return [
        number for number in micro_steps if min(number - first, last - number, abs(number - at_peak) * 2) < _EDGE_PASSES
    ]


def _part_of_each_block(gradient_rows: list[int], memory: Memory) -> pl.Expr:
    """Returns each block's part: the first that fits what its size scales with, its role and its lifetime."""
    in_backward, in_optimizer = IN_BACKWARD.fill_null(False), IN_OPTIMIZER.fill_null(False)
    in_pass = IN_FORWARD.fill_null(False) | in_backward
    stays = ((PASSES_SEEN > 0) | NEVER_FREED) & ~in_backward
    # The gradients of autocast's copies of the weights follow the batch no more than those copies do.
    casts = memory.table.filter(has_role(Role.WEIGHT_CAST))["size"].unique().implode()
    saved = memory.table.filter(has_role(Role.SAVED))["size"].unique().implode()
    is_gradient_of_cast = in_backward & SIZE.is_in(casts) & ~SIZE.is_in(saved)
    is_state = labelled(categories.PARAMETER, categories.MASTER_WEIGHT, categories.OPTIMIZER_STATE)
    is_buffer = labelled(categories.GRADIENT, categories.COMM_BUFFER) & ~in_optimizer
    is_for_the_step = in_optimizer | scales_with(Scaling.SHARD)
    parts = {
        GRADIENT: pl.col("row").is_in(gradient_rows)
        | (INTERRUPTED & has_role(Role.WEIGHT_GRADIENT, Role.WEIGHT_SIZED)),
        GATHERED: scales_with(Scaling.GATHERING),
        REDUCTION: has_role(Role.REDUCTION_COPY),
        BUCKET: scales_with(Scaling.BUCKETS) | (labelled(categories.COMM_BUFFER) & in_pass),
        SETUP: IN_SETUP & has_role(Role.WRAPPER_SCRATCH),
        DATA: scales_with(Scaling.BATCH) & (in_pass | ~labelled(categories.TEMPORARY)) & ~is_gradient_of_cast,
        RESIDENT: (is_state | is_buffer) & stays,
        STEP: labelled(categories.GRADIENT, categories.TEMPORARY) & is_for_the_step & ~IN_SETUP,
    }
    return pl.coalesce(*(pl.when(condition).then(pl.lit(part)) for part, condition in parts.items()), pl.lit(FIXED))


def _unfused_attention(table: pl.DataFrame) -> pl.Expr:
    """Matches the attention scores of a call that no fused kernel served.

    Such a call frees its scores and saves their softmax. The two have one size, which is larger than the output's.
    """
    saved = table.filter(IN_FORWARD, labelled(categories.ACTIVATION), SIZE > SMALL_BLOCK)["size"]
    alike = ("stack", "size", "micro_step")
    both = labelled(categories.ACTIVATION).any().over(alike) & labelled(categories.TEMPORARY).any().over(alike)
    return IN_FORWARD & HAS_STACK & both & (_SCORES_RATIO * min(saved.mode(), default=0) < SIZE)


def _micro_step(memory: Memory, micro_step: int, gradients: pl.DataFrame, fatal: float) -> MicroStep:
    intervals = memory.steps.intervals.with_columns(end=pl.col("start").shift(-1)).filter(micro_step=micro_step)
    edges = {phase: (start, end) for phase, start, end in intervals.select("phase", "start", "end").iter_rows()}

    def reached(phase: str, edge: int) -> float | None:
        """Returns when a phase started (edge 0) or ended (edge 1), or None if the job never got there."""
        return edges[phase][edge] if phase in edges and edges[phase][edge] <= fatal else None

    layers = find_layers(memory.table, memory.capture.stacks, micro_step)
    ended = layers is not None and layers.end is not None
    layer_edges = list(layers.starts) if layers else []
    if layers and layers.end is not None:
        layer_edges.append(layers.end)
    return MicroStep(
        start=edges[phases.FORWARD][0],
        backward=reached(phases.BACKWARD, 0),
        end=reached(phases.BACKWARD, 1),
        step_end=reached(phases.OPTIMIZER, 1),
        layers=tuple(layer_edges),
        layers_ended=ended,
        gradients=tuple(gradients.select("born", "size").iter_rows()),
    )


def _flushes(memory: Memory, limit: int | None) -> tuple[float, ...]:
    """Returns the instants at which the program called empty_cache().

    Flushes that the allocator made for want of room are left out, since its replay makes those again if they are due.
    """
    events, lifetimes = memory.lifetimes.events, memory.lifetimes
    gave_back = pl.col("action") == UNRESERVE
    bursts = events.with_columns(burst=gave_back.rle_id()).filter(gave_back).group_by("burst", maintain_order=True)
    flushes = []
    for _, first, last in bursts.agg(first=pl.min("position"), last=pl.max("position")).iter_rows():
        wanted = (
            events["size"][last + 1] if last + 1 < events.height and events["action"][last + 1] in (RESERVE, OOM) else 0
        )
        if not (wanted and limit and (lifetimes.reserved_at(first - 1) or 0) + wanted > _FULL * limit):
            flushes.append(float(first))
    return tuple(flushes)
