"""A history in the form that predictions change: blocks on a continuous clock, and the passes that made them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf

import polars as pl

from tracekit import capture as c
from tracekit import categories as cat
from tracekit import steps as s
from tracekit.layers import find_layers
from tracekit.lifetimes import NEVER
from tracekit.memory import Memory
from tracekit.rules.categories import rule as r
from tracekit.stacks import Kind, frame_test
from tracekit.weights import one_pass_of_gradients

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
START, END, SIZE, PART = pl.col("start"), pl.col("end"), pl.col("size"), pl.col("part")

# Steps repeat, so a long history is predicted from its first passes, its last, and those at its peak.
_MAX_PASSES = 24
_EDGE_PASSES = 8
# The allocator's cache is flushed to serve a request only when the device is this full.
_FULL = 0.9
_SEED = 8  # the scalar that backward starts from outlives it, as gradients do


@dataclass(frozen=True)
class Pass:
    """One micro-step. Times that it never reached are None."""

    start: float
    backward: float | None
    end: float | None  # of backward
    step_end: float | None  # of the optimizer step that follows it
    layers: tuple[float, ...]  # where each begins, and where the last ends if it did
    layers_ended: bool
    gradients: tuple[tuple[float, int], ...]  # when each weight's is made, and its bytes

    def within_step(self, share: float) -> float:
        """An instant that far through the optimizer step."""
        return (self.end or 0) + share * max((self.step_end or 0) - (self.end or 0), 0.5)

    @property
    def largest_gradient(self) -> int:
        return max((size for _, size in self.gradients), default=0)


@dataclass(frozen=True, eq=False)
class BlockHistory:
    blocks: pl.DataFrame
    passes: tuple[Pass, ...]
    flushes: tuple[float, ...] = ()

    def changed(self, drop: pl.Expr, new: Iterable[pl.DataFrame] = ()) -> BlockHistory:
        return replace(self, blocks=pl.concat([self.blocks.filter(~drop), *new]))

    def in_backward(self) -> pl.Expr:
        spans = [START.is_between(one.backward, one.end or inf, "left") for one in self.passes if one.backward]
        return pl.any_horizontal(False, *spans)

    def peak(self) -> tuple[float, dict[str, int]]:
        """Its first instant, and its bytes by category."""
        blocks = self.blocks.filter(END > START)
        ends = blocks.filter(END.is_finite()).select(at=END, change=-SIZE)
        changes = pl.concat([ends, blocks.select(at=START, change=SIZE)]).sort("at", maintain_order=True)
        at = changes["at"][changes["change"].cum_sum().arg_max() or 0] if changes.height else 0
        sums = blocks.filter(at >= START, at < END).group_by("category").agg(SIZE.sum()).filter(SIZE > 0)
        return at, dict(sums.sort(-SIZE, "category").iter_rows())

    def phase_at(self, instant: float) -> str:
        for one in reversed(self.passes):
            edges = {s.OPTIMIZER: one.end, s.BACKWARD: one.backward, s.FORWARD: one.start}
            for phase, start in edges.items():
                if start is not None and instant >= start:
                    return s.BETWEEN if phase == s.OPTIMIZER and instant >= (one.step_end or start) else phase
        return s.SETUP


def made(part: str, rows: Sequence[Row]) -> pl.DataFrame:
    """Blocks from their start, end, size and category."""
    kept = [
        (start, end, round(size), category, part, 0, False, False, False)
        for start, end, size, category in rows
        if size >= 1
    ]
    return pl.DataFrame(kept, SCHEMA, orient="row")


def block_history(memory: Memory, peak: int, limit: int | None) -> BlockHistory:
    table, steps = memory.table, memory.steps
    # A history that wrapped may open with the end of a pass, whose start it lacks.
    whole = steps.intervals.filter(phase=s.FORWARD)["micro_step"].unique(maintain_order=True).to_list()
    count, at_peak = len(whole), steps.at(peak)[1]
    chosen = [
        n
        for n in whole
        if count <= _MAX_PASSES or min(n - whole[0], whole[-1] - n, abs(n - at_peak) * 2) < _EDGE_PASSES
    ]
    if len(chosen) < count:
        table = table.filter(pl.col("micro_step").is_in([-1, *chosen]) | (r.PASSES_SEEN > 1))
    gradients = {n: one_pass_of_gradients(table.filter(r.SIZE > _SEED, micro_step=n)).sort("born") for n in chosen}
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
    passes = tuple(_pass(memory, n, gradients[n], fatal) for n in chosen)
    return BlockHistory(blocks.cast(SCHEMA), passes, _flushes(memory, limit))


def _unfused_attention(table: pl.DataFrame) -> pl.Expr:
    """Where no fused kernel fits, one call drops its scores and keeps their softmax, both wider than its output."""
    saved = table.filter(r.IN_FORWARD, r.labelled(cat.ACTIVATION), r.SIZE > 1 << 16)["size"]
    alike = ("stack", "size", "micro_step")
    both = r.labelled(cat.ACTIVATION).any().over(alike) & r.labelled(cat.TEMPORARY).any().over(alike)
    return r.IN_FORWARD & r.HAS_STACK & both & (2 * min(saved.mode(), default=0) < r.SIZE)


def _part(gradient_rows: list[int], memory: Memory) -> pl.Expr:
    rule = pl.col("rule")
    in_pass = (r.IN_FORWARD | r.IN_BACKWARD).fill_null(False)
    by_framework = rule.str.contains(r"^(deepspeed|zero|fsdp|ddp|distributed|optimizer)|hook-scratch")
    # Autocast's copies of the weights, and their gradients, do not follow the batch.
    copies = memory.table.filter(rule == "autograd.autocast-weight")["size"].unique().implode()
    saved = memory.table.filter(rule == "autograd.saved")["size"].unique().implode()
    of_weights = (rule == "autograd.autocast-weight") | (r.IN_BACKWARD & r.SIZE.is_in(copies) & ~r.SIZE.is_in(saved))
    stays = (r.PASSES_SEEN > 0) & ~r.IN_BACKWARD.fill_null(False) | (r.NEVER_FREED & ~r.IN_BACKWARD.fill_null(False))
    is_bucket = r.labelled(cat.COMM_BUFFER) & (in_pass | rule.str.contains("bucket|^older|reduction"))
    parts = {
        GRADIENT: pl.col("row").is_in(gradient_rows) | (r.INTERRUPTED & rule.str.starts_with("autograd.gradient")),
        GATHERED: r.labelled(cat.PARAMETER_GATHERED) | (rule == "zero3.gather-buffer"),
        REDUCTION: is_bucket & rule.str.contains("reduction"),
        BUCKET: is_bucket,
        SETUP: r.IN_SETUP & (rule == "deepspeed.scratch"),
        DATA: (
            r.labelled(cat.ACTIVATION, cat.ACTIVATION_GRADIENT, cat.INPUT)
            | (r.labelled(cat.TEMPORARY) & in_pass & ~by_framework)
        )
        & ~of_weights.fill_null(False),
        RESIDENT: r.labelled(cat.PARAMETER, cat.MASTER_WEIGHT, cat.OPTIMIZER_STATE) & stays
        | r.labelled(cat.GRADIENT, cat.COMM_BUFFER) & stays & ~r.IN_OPTIMIZER.fill_null(False),
        STEP: r.labelled(cat.GRADIENT, cat.TEMPORARY) & (r.IN_OPTIMIZER | by_framework) & ~r.IN_SETUP,
    }
    return pl.coalesce(*(pl.when(condition).then(pl.lit(part)) for part, condition in parts.items()), pl.lit(FIXED))


def _pass(memory: Memory, micro_step: int, gradients: pl.DataFrame, fatal: float) -> Pass:
    intervals = memory.steps.intervals.with_columns(end=pl.col("start").shift(-1)).filter(micro_step=micro_step)
    edges = {phase: (start, end) for phase, start, end in intervals.select("phase", "start", "end").iter_rows()}

    def reached(phase: str, edge: int) -> float | None:
        return edges[phase][edge] if phase in edges and edges[phase][edge] <= fatal else None

    layers = find_layers(memory.table, memory.capture.stacks, micro_step)
    ended = layers is not None and layers.end is not None
    return Pass(
        start=edges[s.FORWARD][0],
        backward=reached(s.BACKWARD, 0),
        end=reached(s.BACKWARD, 1),
        step_end=reached(s.OPTIMIZER, 1),
        layers=(*layers.starts, *[layers.end or 0] * ended) if layers else (),
        layers_ended=ended,
        gradients=tuple(gradients.select("born", "size").iter_rows()),
    )


def _flushes(memory: Memory, limit: int | None) -> tuple[float, ...]:
    """The program's own calls of empty_cache(). Those that the allocator made for want of room are its to make."""
    events, lifetimes = memory.lifetimes.events, memory.lifetimes
    gave_back = pl.col("action") == c.UNRESERVE
    bursts = events.with_columns(burst=gave_back.rle_id()).filter(gave_back).group_by("burst", maintain_order=True)
    flushes = []
    for _, first, last in bursts.agg(first=pl.min("position"), last=pl.max("position")).iter_rows():
        wanted = (
            events["size"][last + 1]
            if last + 1 < events.height and events["action"][last + 1] in (c.RESERVE, c.OOM)
            else 0
        )
        if not (wanted and limit and (lifetimes.reserved_at(first - 1) or 0) + wanted > _FULL * limit):
            flushes.append(float(first))
    return tuple(flushes)
