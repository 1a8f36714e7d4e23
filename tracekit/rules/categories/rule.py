"""What a category rule is, and the evidence that it may consult."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from tracekit import steps
from tracekit.categories import WORKSPACE
from tracekit.lifetimes import BEFORE, NEVER
from tracekit.stacks import NO_STACK, Frame, Kind, Stacks, frame_test
from tracekit.units import MIB

_NAMED_KINDS = (Kind.OPERATOR, Kind.ANNOTATION, Kind.NATIVE)

SIZE = pl.col("size")
UNLABELLED = pl.col("category").is_null()
RECORDED = pl.col("born") != BEFORE
HAS_STACK = pl.col("stack") != NO_STACK

IN_SETUP = pl.col("phase") == steps.SETUP
IN_FORWARD = pl.col("phase") == steps.FORWARD
IN_BACKWARD = pl.col("phase") == steps.BACKWARD
IN_OPTIMIZER = pl.col("phase") == steps.OPTIMIZER
BETWEEN_STEPS = pl.col("phase") == steps.BETWEEN
AFTER_BACKWARD = IN_OPTIMIZER | BETWEEN_STEPS
RECOMPUTED = pl.col("recomputed")

NEVER_FREED = pl.col("freed") == NEVER
OUTLIVES_PHASE = pl.col("freed") >= pl.col("phase_end")
# Forward passes that began while it was alive.
PASSES_SEEN = pl.col("passes_seen")
# Born in the phase that a fatal OOM cut short, so that never being freed says nothing about it.
INTERRUPTED = pl.col("interrupted")
# It stays from one micro-step to the next, or to the end of a capture that was not cut short.
LASTS = (PASSES_SEEN > 0) | (NEVER_FREED & ~INTERRUPTED)
# Lightning moves the model off the device as it ends, so what training kept is freed after all.
KEPT_TO_THE_END = NEVER_FREED | ((PASSES_SEEN > 1) & (pl.col("micro_step") + PASSES_SEEN == pl.max("micro_step")))
FREED_IN_BACKWARD = pl.col("freed_phase") == steps.BACKWARD
FREED_AFTER_BACKWARD = pl.col("freed_phase").is_in([steps.OPTIMIZER, steps.BETWEEN])
# Alive as the optimizer's own step() begins.
ENTERS_STEP = pl.col("enters_step")
# cuBLAS makes its workspace once, so a capture that saw it made saw the job's first pass.
SAW_FIRST_PASS = ((pl.col("category").cast(pl.String) == WORKSPACE) & RECORDED & IN_FORWARD & OUTLIVES_PHASE).any()

OPERATOR = pl.col("operator")
PREVIOUS_OPERATOR = pl.col("previous_operator")
NEXT_OPERATOR = pl.col("next_operator")
NEXT_WORK = pl.col("next_work")
FOLLOWS_IN_CALL = pl.col("call") == pl.col("call").shift()


@dataclass(frozen=True, eq=False)
class Evidence:
    """One device's allocations, with the labels that earlier rules gave."""

    table: pl.DataFrame
    stacks: Stacks
    rounded_sizes: bool

    def within(self, file: str, function: str = ".*") -> pl.Expr:
        """Allocated anywhere below a Python function."""
        return _one_of("stack", self.stacks.containing(frame_test(Kind.PYTHON, function, file)))

    def at(self, file: str, function: str = ".*") -> pl.Expr:
        """Allocated by a Python function itself."""
        return self.at_frame(frame_test(Kind.PYTHON, function, file))

    def at_frame(self, test: Callable[[Frame], bool]) -> pl.Expr:
        return _one_of("stack", self.stacks.ending_in(test))

    def freed_within(self, file: str, function: str = ".*") -> pl.Expr:
        return _one_of("free_stack", self.stacks.containing(frame_test(Kind.PYTHON, function, file)))

    def under(self, name: str) -> pl.Expr:
        """Allocated inside an operator, an annotation or a C++ function."""
        return self.where(_named(name))

    def freed_under(self, name: str) -> pl.Expr:
        return _one_of("free_stack", self.stacks.containing(_named(name)))

    def where(self, test: Callable[[Frame], bool]) -> pl.Expr:
        return _one_of("stack", self.stacks.containing(test))

    def sized_like(self, others: pl.Expr, *factors: float) -> pl.Expr:
        """As large as an allocation that meets `others`, or as one of the given multiples of it."""
        known = self.table.filter(others)["size"].unique()
        sizes = pl.concat([(known * factor).cast(pl.Int64) for factor in factors or (1,)])
        if not self.rounded_sizes or sizes.is_empty():
            return SIZE.is_in(sizes.implode())
        wanted = sorted(sizes)
        near = (
            size
            for size in self.table["size"].unique()
            if bisect_left(wanted, size - self.slack(size)) < bisect_right(wanted, size + self.slack(size))
        )
        return SIZE.is_in(list(near))

    def first(self, condition: pl.Expr, *per: str | pl.Expr) -> pl.Expr:
        """The earliest allocation that meets `condition`, in each group of `per`."""
        rows = self.table.filter(condition).group_by(*per or [pl.lit(0)]).agg(pl.col("row").min())["row"]
        return pl.col("row").is_in(rows.implode())

    def slack(self, size: int) -> int:
        """How far a recorded size can be from the request: large blocks keep remainders of up to 1 MiB."""
        return 0 if not self.rounded_sizes else MIB if size > MIB else 511


@dataclass(frozen=True)
class CategoryRule:
    name: str
    category: str
    why: str
    applies: Callable[[Evidence], pl.Expr]


def labelled(*categories: str) -> pl.Expr:
    return pl.col("category").cast(pl.String).is_in(categories).fill_null(False)


@lru_cache(maxsize=1024)
def _named(name: str) -> Callable[[Frame], bool]:
    names = re.compile(name, re.DOTALL)
    return lambda frame: frame.kind in _NAMED_KINDS and bool(names.fullmatch(frame.name))


def _one_of(column: str, stacks: list[int]) -> pl.Expr:
    return pl.col(column).is_in(stacks)
