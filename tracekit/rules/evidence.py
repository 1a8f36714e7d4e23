"""The evidence that rules consult, answered from a capture's stacks."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from tracekit.evidence.stacks import Stacks, call_test, frame_test
from tracekit.frameworks.predicates import SIZE
from tracekit.units import MIB
from tracekit.vocabulary.frames import Frame, Kind

_NAMED_KINDS = (Kind.OPERATOR, Kind.ANNOTATION, Kind.NATIVE)
# torch's allocator rounds requests up to 512 bytes, and does not split a large block to save 1 MiB or less.
_SMALL_BLOCK_SLACK = 511
_LARGE_BLOCK_SLACK = MIB


@dataclass(frozen=True, eq=False)
class TableEvidence:
    """`Evidence` says what each of these methods means."""

    table: pl.DataFrame
    stacks: Stacks
    exact_sizes: bool

    def uses(self, file: str) -> bool:
        return self.stacks.has(frame_test(Kind.PYTHON, file=file))

    def within(self, file: str, function: str = ".*") -> pl.Expr:
        return _one_of("stack", self.stacks.containing(frame_test(Kind.PYTHON, function, file)))

    def at(self, file: str, function: str = ".*") -> pl.Expr:
        return self.at_frame(frame_test(Kind.PYTHON, function, file))

    def at_frame(self, test: Callable[[Frame], bool]) -> pl.Expr:
        return _one_of("stack", self.stacks.ending_in(test))

    def in_call(self, calls: str) -> pl.Expr:
        return self.where(call_test(calls))

    def freed_within(self, file: str, function: str = ".*") -> pl.Expr:
        return _one_of("free_stack", self.stacks.containing(frame_test(Kind.PYTHON, function, file)))

    def under(self, name: str) -> pl.Expr:
        return self.where(_named(name))

    def freed_under(self, name: str) -> pl.Expr:
        return _one_of("free_stack", self.stacks.containing(_named(name)))

    def where(self, test: Callable[[Frame], bool]) -> pl.Expr:
        return _one_of("stack", self.stacks.containing(test))

    def sized_like(self, others: pl.Expr, *factors: float) -> pl.Expr:
        known = self.table.filter(others)["size"].unique()
        sizes = pl.concat([(known * factor).cast(pl.Int64) for factor in factors or (1,)])
        if self.exact_sizes or sizes.is_empty():
            return SIZE.is_in(sizes.implode())
        wanted = sorted(sizes)
        near = (
            size
            for size in self.table["size"].unique()
            if bisect_left(wanted, size - self.slack(size)) < bisect_right(wanted, size + self.slack(size))
        )
        return SIZE.is_in(list(near))

    def first(self, condition: pl.Expr, *per: str | pl.Expr) -> pl.Expr:
        rows = self.table.filter(condition).group_by(*per or [pl.lit(0)]).agg(pl.col("row").min())["row"]
        return pl.col("row").is_in(rows.implode())

    def slack(self, size: int) -> int:
        if self.exact_sizes:
            return 0
        return _LARGE_BLOCK_SLACK if size > MIB else _SMALL_BLOCK_SLACK


@lru_cache(maxsize=1024)
def _named(name: str) -> Callable[[Frame], bool]:
    names = re.compile(name, re.DOTALL)
    return lambda frame: frame.kind in _NAMED_KINDS and bool(names.fullmatch(frame.name))


def _one_of(column: str, stacks: list[int]) -> pl.Expr:
    return pl.col(column).is_in(stacks)
