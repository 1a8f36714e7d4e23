"""A history in the form that predictions change: blocks on a continuous clock, and the passes that made them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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

# This is the step between invented requests that must come in order. It is chosen so that many fit between events.
# A recorded event happens at a whole instant. An invented block gets a fraction, which only sets its place among them.
TICK = 0.01
# A block that lives this long is gone before the next recorded event.
BRIEFLY = 0.5

# These are the bytes of one element.
HALF_BYTES, FP32_BYTES, FP64_BYTES = 2, 4, 8


# What a block's size and lifetime follow.
DATA = "data"  # the batch
RESIDENT = "resident"  # model state that stays
GRADIENT = "gradient"  # a weight's own gradient, as autograd makes it
SETUP = "setup"  # what DeepSpeed makes and frees while it builds that state
BUCKET = "bucket"
REDUCTION = "reduction"  # the copy made of a bucket for its collective
GATHERED = "gathered"
STEP = "step"  # gradient partitions, and the optimizer step's scratch
FIXED = "fixed"

SCHEMA = pl.Schema(
    {
        "start": pl.Float64(),
        "end": pl.Float64(),
        "size": pl.Int64(),
        "category": pl.String(),
        "part": pl.String(),
        "stream": pl.UInt64(),
        "recomputed": pl.Boolean(),
        "attention": pl.Boolean(),  # made inside an attention function
        "softmax": pl.Boolean(),
    }
)
Row = tuple[float, float, float, str]
# Blocks up to this size are passed over as biases, statistics and scalars. The size is chosen.
SMALL_BLOCK = 1 << 16
START, END, SIZE, PART = pl.col("start"), pl.col("end"), pl.col("size"), pl.col("part")

# Steps repeat, so a long history is predicted from its first passes, its last, and those at its peak.
# The counts are chosen to bound the time that a prediction takes.
_MAX_PASSES = 24
_EDGE_PASSES = 8
# Once steps repeat, the allocator's cache settles within so many more of them.
_REPEATED_STEPS = 2
# The allocator's cache is flushed to serve a request only when the device is this full. The share is chosen.
_FULL = 0.9
_SEED = 8  # the scalar that backward starts from outlives it, as gradients do
# An optimizer step that made no events is given half of one, so that instants within it still have an order.
_SHORTEST_STEP = 0.5
# Attention's scores exceed this many times the commonest activation, with the minor ones left out. Both are chosen.
_SCORES_RATIO = 2
_LARGEST_MINOR_ACTIVATION = 1 << 16


@dataclass(frozen=True)
class MicroStep:
    """One micro-step. Times that it never reached are None."""

    start: float
    backward: float | None
    end: float | None  # of backward
    step_end: float | None  # of the optimizer step that follows it
    layers: tuple[float, ...]  # where each begins, and where the last ends if it did
    layers_ended: bool
    gradients: tuple[tuple[float, int], ...]  # when each weight's is made, and its bytes

    def within_step(self, share: float) -> float:
        """Returns the instant that lies `share` of the way through the optimizer step."""
        return (self.end or 0) + share * max((self.step_end or 0) - (self.end or 0), _SHORTEST_STEP)

    @property
    def largest_gradient(self) -> int:
        return max((size for _, size in self.gradients), default=0)


@dataclass(frozen=True, eq=False)
class BlockHistory:
    blocks: pl.DataFrame
    passes: tuple[MicroStep, ...]
    flushes: tuple[float, ...] = ()

    def changed(self, drop: pl.Expr, new: Iterable[pl.DataFrame] = ()) -> BlockHistory:
        return replace(self, blocks=pl.concat([self.blocks.filter(~drop), *new]))

    @cached_property
    def last_free_of_setup(self) -> float:
        """The instant at which set-up lets go of the last block that it does not keep, small ones aside."""
        passing = self.blocks.filter(self.passes[0].start > END, SIZE > SMALL_BLOCK)["end"]
        return max(passing, default=-1.0)

    def in_backward(self) -> pl.Expr:
        spans = [
            START.is_between(micro_step.backward, micro_step.end or inf, "left")
            for micro_step in self.passes
            if micro_step.backward
        ]
        return pl.any_horizontal(False, *spans)

    def with_last_pass_again(self) -> BlockHistory:
        """Runs the last micro-step once more. A job's second is served from the cache that its first has cut up."""
        start = self.passes[-1].start
        passing = self.blocks.filter(start <= START, END.is_finite())
        length = max(passing["end"], default=start) + 1 - start
        return replace(self, blocks=pl.concat([self.blocks, passing.with_columns(START + length, END + length)]))

    def peak(self) -> tuple[float, dict[str, int]]:
        """Returns the peak's first instant, and its bytes by category."""
        at, _ = self._highest
        sums = self.blocks.filter(at >= START, at < END).group_by("category").agg(SIZE.sum()).filter(SIZE > 0)
        return at, dict(sums.sort(-SIZE, "category").iter_rows())

    def peak_bytes(self) -> int:
        return self._highest[1]

    @cached_property
    def _highest(self) -> tuple[float, int]:
        blocks = self.blocks.select("start", "end", "size").filter(END > START)
        if blocks.is_empty():
            return 0, 0
        ends = blocks.filter(END.is_finite()).select(at=END, change=-SIZE)
        changes = pl.concat([ends, blocks.select(at=START, change=SIZE)]).sort("at", maintain_order=True)
        totals = changes["change"].cum_sum()
        position = totals.arg_max() or 0
        return changes["at"][position], totals[position]

    def phase_at(self, instant: float) -> str:
        for micro_step in reversed(self.passes):
            edges = {
                phases.OPTIMIZER: micro_step.end,
                phases.BACKWARD: micro_step.backward,
                phases.FORWARD: micro_step.start,
            }
            for phase, start in edges.items():
                if start is None or instant < start:
                    continue
                if phase == phases.OPTIMIZER and instant >= (micro_step.step_end or start):
                    return phases.BETWEEN
                return phase
        return phases.SETUP


def made_blocks(part: str, rows: Sequence[Row]) -> pl.DataFrame:
    """Makes blocks from their start, end, size and category."""
    kept = [
        (start, end, round(size), category, part, 0, False, False, False)
        for start, end, size, category in rows
        if size >= 1
    ]
    return pl.DataFrame(kept, SCHEMA, orient="row")


def block_history(memory: Memory, peak: int, limit: int | None) -> BlockHistory:
    table, steps = memory.table, memory.steps
    # A history that wrapped may open with the end of a pass, whose start it lacks.
    whole = steps.intervals.filter(phase=phases.FORWARD)["micro_step"].unique(maintain_order=True).to_list()
    at_peak = steps.at(peak)[1]
    chosen = _telling_passes(_until_they_repeat(memory, whole, at_peak), at_peak)
    if len(chosen) < len(whole):
        table = table.filter(pl.col("micro_step").is_in([-1, *chosen]) | (PASSES_SEEN > 1))
    gradients = {
        number: one_pass_of_gradients(table.filter(SIZE > _SEED, micro_step=number)).sort("born") for number in chosen
    }
    rows = [row for found in gradients.values() for row in found["row"]]
    stacks, fatal = memory.capture.stacks, inf if steps.fatal_oom is None else steps.fatal_oom

    def within(function: str, file: str, operator: str) -> pl.Expr:
        tests = frame_test(Kind.PYTHON, function, file), frame_test(Kind.OPERATOR, operator)
        return pl.col("stack").is_in(stacks.containing(lambda frame: any(test(frame) for test in tests)))

    blocks = table.filter(~pl.col("failed") | (pl.col("born") == fatal), pl.col("born") <= fatal).select(
        start="born",
        end=pl.when((pl.col("released") == NEVER) | (pl.col("released") >= fatal)).then(inf).otherwise("released"),
        size="size",
        category="category",
        part=_part(rows, memory),
        stream=pl.col("stream").fill_null(0),
        recomputed="recomputed",
        attention=within(r"(?i).*(attention|attn).*", "", r"aten::(bmm|matmul|softmax|dropout)"),
        softmax=within("softmax", "", "aten::_?softmax") | _unfused_attention(table),
    )
    passes = tuple(_pass(memory, number, gradients[number], fatal) for number in chosen)
    return BlockHistory(blocks.cast(SCHEMA), passes, _flushes(memory, limit))


def _until_they_repeat(memory: Memory, micro_steps: list[int], at_peak: int) -> list[int]:
    """Leaves out the steps at the end that only ask again for what earlier ones asked for."""
    requests = memory.table.filter(IN_FORWARD | IN_BACKWARD).group_by("micro_step").agg(pl.len(), SIZE.sum())
    last_new = max([at_peak, *requests.group_by("len", "size").agg(pl.min("micro_step"))["micro_step"]])
    stepped = memory.steps.intervals.filter(pl.col("micro_step") >= last_new, phase=phases.OPTIMIZER)["micro_step"]
    if memory.steps.fatal_oom is not None or len(stepped) <= _REPEATED_STEPS:
        return micro_steps
    return [number for number in micro_steps if number <= stepped[_REPEATED_STEPS]]


def _telling_passes(micro_steps: list[int], at_peak: int) -> list[int]:
    """Returns all micro-steps of a short history, and of a long one the first, the last and those at the peak."""
    if len(micro_steps) <= _MAX_PASSES:
        return micro_steps
    first, last = micro_steps[0], micro_steps[-1]
    return [
        number for number in micro_steps if min(number - first, last - number, abs(number - at_peak) * 2) < _EDGE_PASSES
    ]


def _unfused_attention(table: pl.DataFrame) -> pl.Expr:
    """Matches the scores of attention that no fused kernel fits.

    One call then drops its scores and keeps their softmax, both wider than its output.
    """
    saved = table.filter(IN_FORWARD, labelled(categories.ACTIVATION), SIZE > _LARGEST_MINOR_ACTIVATION)["size"]
    alike = ("stack", "size", "micro_step")
    both = labelled(categories.ACTIVATION).any().over(alike) & labelled(categories.TEMPORARY).any().over(alike)
    return IN_FORWARD & HAS_STACK & both & (_SCORES_RATIO * min(saved.mode(), default=0) < SIZE)


def _part(gradient_rows: list[int], memory: Memory) -> pl.Expr:
    """Sorts each block into the first part that its scaling law, its role and its lifetime fit."""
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


def _pass(memory: Memory, micro_step: int, gradients: pl.DataFrame, fatal: float) -> MicroStep:
    intervals = memory.steps.intervals.with_columns(end=pl.col("start").shift(-1)).filter(micro_step=micro_step)
    edges = {phase: (start, end) for phase, start, end in intervals.select("phase", "start", "end").iter_rows()}

    def reached(phase: str, edge: int) -> float | None:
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
    """Returns when the program called empty_cache().

    Flushes that the allocator made for want of room are its to make.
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
