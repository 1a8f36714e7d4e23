"""A report as a list of blocks, which the terminal, Markdown and HTML each draw, and the units of its figures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tracekit.findings.finding import Finding
from tracekit.fixes.instructions import Instruction
from tracekit.units import GIB, KIB, MIB

# These are step times in milliseconds, chosen so that the parts of a step keep about three digits.
_WHOLE_MS_FROM = 200
_TENTHS_OF_MS_FROM = 10
# Sizes have two decimals, so less than this much of their unit would be shown as zero.
LEAST_SHOWN = 0.005


@dataclass(frozen=True)
class Headline:
    """A verdict or a finding: a title in the colour of its severity, and lines of evidence under it."""

    title: str
    severity: str
    lines: Sequence[str] = ()
    code: str | None = None
    doubts: Sequence[str] = ()  # These are the assumptions that could overturn it.


@dataclass(frozen=True)
class Row:
    """One row of a table. A `strong` row is a total, and is drawn in bold."""

    label: str
    cells: Sequence[str]
    remark: str = ""
    strong: bool = False
    category: str | None = None  # A page gives the row this category's colour.


@dataclass(frozen=True)
class Table:
    """A table with labels on the left, figures aligned on the right, and remarks after them."""

    rows: Sequence[Row]
    header: Sequence[str] = ()  # It names the cells, and neither the label nor the remark.
    title: str = ""

    @property
    def columns(self) -> int:
        """Returns the number of cells in the longest row, or in the header if that is longer."""
        return max([len(self.header), *(len(row.cells) for row in self.rows)])

    def padded(self, cells: Sequence[str]) -> list[str]:
        """Returns the cells of a row, with an empty one for each column that it does not reach."""
        return [*cells, *[""] * (self.columns - len(cells))]


@dataclass(frozen=True)
class Advice:
    """What to do, best first, and what users try in vain."""

    fixes: Sequence[Instruction]
    wont_help: Sequence[str] = ()
    first_label: str = "Do"

    @property
    def labelled(self) -> list[tuple[str, Instruction]]:
        return [("Or" if index else self.first_label, fix) for index, fix in enumerate(self.fixes)]


@dataclass(frozen=True)
class Notes:
    """Remarks on what limits the answer."""

    lines: Sequence[str]


Block = Headline | Table | Advice | Notes


@dataclass(frozen=True)
class Screen:
    """All that a command has to say, with what matters most first."""

    answer: Sequence[Block]  # It opens with a `Headline`, and holds the evidence for that and the advice.
    details: Sequence[Block] = ()
    notes: Sequence[str] = ()  # The most important comes first.

    def everything(self) -> list[Block]:
        return [*self.answer, *self.details, Notes(self.notes)]


def advice_of(finding: Finding, first_label: str = "Do") -> Advice:
    return Advice([Instruction(text) for text in finding.fixes], finding.claim.wont_help, first_label)


def title_of(blocks: Iterable[Block]) -> str:
    """Returns the first title among the blocks, which heads a page or a picture."""
    return next((block.title for block in blocks if isinstance(block, Headline | Table) and block.title), "")


def unit_for(size: float) -> tuple[int, str]:
    """Returns the bytes in the largest unit that `size` reaches, and that unit's name."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            return unit, name
    return 1, "B"


def ms_places(step: float) -> int:
    """Returns the number of decimals for the parts of a step that takes `step` milliseconds."""
    if step >= _WHOLE_MS_FROM:
        return 0
    if step >= _TENTHS_OF_MS_FROM:
        return 1
    return 2
