"""A job's allocations in the form that a prediction edits: a table of blocks, and the passes that made them.

Time is counted in events. A recorded event happens at a whole instant. A block that a prediction adds gets a fraction,
which only sets its order among the recorded events.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import polars as pl

from tracekit.frameworks.predicates import (
    SIZE,
)
from tracekit.vocabulary import phases

# This is the time between added requests that must come in order. It is chosen so that many fit between two events.
TICK = 0.01
# A block that lives this long is gone before the next recorded event.
BRIEFLY = 0.5

# Each block belongs to one of these parts, which decides how a change of settings affects its size and lifetime.
DATA = "data"  # what grows with the batch: inputs, activations and their gradients
RESIDENT = "resident"  # model state that stays
GRADIENT = "gradient"  # a weight's own gradient, as autograd makes it
SETUP = "setup"  # what DeepSpeed makes and frees while it builds that state
BUCKET = "bucket"  # a buffer in which gradients are reduced
REDUCTION = "reduction"  # the copy made of a bucket for its collective
GATHERED = "gathered"  # whole weights that ZeRO-3 or FSDP gathers from the shards
STEP = "step"  # gradient partitions, and the optimizer step's scratch
FIXED = "fixed"  # the rest, which keeps its size

# The allocator keeps each stream's blocks apart. Real streams are 0 or addresses.
MAIN_STREAM, REDUCING_STREAM, GATHERING_STREAM = range(3)

SCHEMA = pl.Schema(
    {
        "start": pl.Float64(),
        "end": pl.Float64(),  # infinite for a block that is never freed
        "size": pl.Int64(),
        "category": pl.String(),
        "part": pl.String(),
        "stream": pl.UInt64(),
        "recomputed": pl.Boolean(),  # made again in backward, under checkpointing
        "attention": pl.Boolean(),  # made inside an attention function
        "softmax": pl.Boolean(),
        "loss": pl.Boolean(),  # made by a cross-entropy over the logits
        "row": pl.UInt32(),  # of the allocation that it stands for, if it was recorded
    }
)
BlockRow = tuple[float, float, float, str]  # start, end, size and category
# Blocks up to this size are passed over as biases, statistics and scalars. The size is chosen.
SMALL_BLOCK = 1 << 16
START, END, PART = pl.col("start"), pl.col("end"), pl.col("part")
# An optimizer step that made no events is given half of one, so that instants within it still have an order.
_SHORTEST_STEP = 0.5


@dataclass(frozen=True)
class MicroStep:
    """The instants of one micro-batch's forward and backward pass. Those that the job never reached are None."""

    start: float
    backward: float | None  # where it starts
    end: float | None  # of backward
    step_end: float | None  # of the optimizer step that follows it
    layers: tuple[float, ...]  # where each begins, and where the last ends if it did
    layers_ended: bool  # Whether the last of `layers` is the end of the last layer.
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
    flushes: tuple[float, ...] = ()  # The instants at which the program empties the allocator's cache.

    def replacing(self, drop: pl.Expr, new: Iterable[pl.DataFrame] = ()) -> BlockHistory:
        """Returns the history without the blocks that match `drop`, and with the `new` ones."""
        return replace(self, blocks=pl.concat([self.blocks.filter(~drop), *new]))

    @cached_property
    def last_free_of_setup(self) -> float:
        """The last instant before the first pass at which a block is freed, small ones aside."""
        freed = self.blocks.filter(self.passes[0].start > END, SIZE > SMALL_BLOCK)["end"]
        return max(freed, default=-1.0)

    def in_backward(self) -> pl.Expr:
        """Matches the blocks that are made during a backward pass."""
        spans = [
            START.is_between(micro_step.backward, micro_step.end or inf, "left")
            for micro_step in self.passes
            if micro_step.backward
        ]
        return pl.any_horizontal(False, *spans)

    def with_last_pass_again(self) -> BlockHistory:
        """Repeats the last micro-step, to show what a second pass reserves once the first has fragmented the cache."""
        start = self.passes[-1].start
        freed = self.blocks.filter(start <= START, END.is_finite())
        length = max(freed["end"], default=start) + 1 - start
        return replace(self, blocks=pl.concat([self.blocks, freed.with_columns(START + length, END + length)]))

    def peak(self) -> tuple[float, dict[str, int]]:
        """Returns the peak's first instant, and its bytes by category."""
        at, _ = self._highest
        sums = self.blocks.filter(at >= START, at < END).group_by("category").agg(SIZE.sum()).filter(SIZE > 0)
        return at, dict(sums.sort(-SIZE, "category").iter_rows())

    def peak_bytes(self) -> int:
        return self._highest[1]

    @cached_property
    def _highest(self) -> tuple[float, int]:
        """The first instant of the peak, and its bytes."""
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


def new_blocks(part: str, rows: Sequence[BlockRow], stream: int = MAIN_STREAM) -> pl.DataFrame:
    """Returns a table of blocks of one part. Rows of less than a byte are left out."""
    kept = [
        (start, end, round(size), category, part, stream, False, False, False, False, None)
        for start, end, size, category in rows
        if size >= 1
    ]
    return pl.DataFrame(kept, SCHEMA, orient="row")
