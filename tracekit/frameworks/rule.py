"""What a category rule is, and the evidence that it may consult."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.labels import Basis, Label, Role, Scaling


class Evidence(Protocol):
    """One device's allocations, with the labels that earlier rules gave. Files and names are regular expressions."""

    @property
    def table(self) -> pl.DataFrame: ...

    @property
    def exact_sizes(self) -> bool:
        """Whether the sizes are those that were requested, before the allocator rounded them up."""

    def uses(self, file: str) -> bool:
        """Says whether any stack of the capture passes through a Python file."""

    def within(self, file: str, function: str = ".*") -> pl.Expr:
        """Matches what was allocated anywhere below a Python function."""

    def at(self, file: str, function: str = ".*") -> pl.Expr:
        """Matches what a Python function allocated itself."""

    def in_call(self, calls: str) -> pl.Expr:
        """Matches what was allocated anywhere below a frame whose "path:function" holds a match."""

    def under(self, name: str) -> pl.Expr:
        """Matches what was allocated inside an operator, an annotation or a C++ function."""

    def where(self, test: Callable[[Frame], bool]) -> pl.Expr:
        """Matches the allocations that have any frame which passes `test`."""

    def at_frame(self, test: Callable[[Frame], bool]) -> pl.Expr:
        """Matches the allocations whose innermost Python frame passes `test`."""

    def freed_within(self, file: str, function: str = ".*") -> pl.Expr:
        """Matches what was freed anywhere below a Python function."""

    def freed_under(self, name: str) -> pl.Expr:
        """Matches what was freed inside an operator, an annotation or a C++ function."""

    def sized_like(self, others: pl.Expr, *factors: float) -> pl.Expr:
        """Matches what is as large as an allocation that meets `others`, or as one of the given multiples of it."""

    def first(self, condition: pl.Expr, *per: str | pl.Expr) -> pl.Expr:
        """Matches the earliest allocation that meets `condition`, in each group of `per`."""

    def slack(self, size: int) -> int:
        """Returns how far a recorded size can be from the request."""


@dataclass(frozen=True)
class CategoryRule:
    """Labels the allocations that `applies` matches and no earlier rule has. `name` is public, and never changes."""

    name: str
    category: str
    why: str  # `tracekit explain` shows this.
    applies: Callable[[Evidence], pl.Expr]
    role: Role = Role.PLAIN
    scaling: Scaling | None = None  # This is what the size follows. None means what is usual for the category.
    basis: Basis = Basis.STACK

    @property
    def label(self) -> Label:
        return Label(self.name, self.category, self.role, self.scaling, self.basis)
