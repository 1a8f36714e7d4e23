"""A report as a list of blocks, which the terminal, Markdown and HTML each draw, and the units of its figures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tracekit.findings.finding import Finding
from tracekit.fixes.instructions import Instruction
from tracekit.units import GIB, KIB, MIB
from tracekit.vocabulary import categories
from tracekit.vocabulary.note import Importance, Note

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
    """Lines in small print, such as the remarks on what limits the answer."""

    lines: Sequence[str]
    label: str = "Note"


Block = Headline | Table | Advice | Notes


@dataclass(frozen=True)
class Screen:
    """All that a command has to say, with what matters most first."""

    answer: Sequence[Block]  # It opens with a `Headline`, and holds the evidence for that and the advice.
    details: Sequence[Block] = ()
    notes: Sequence[str] = ()  # The most important comes first.
    routine_notes: int = 0  # So many of the last notes are not worth a place on the first screen.
    also: Sequence[str] = ()  # These sum up the details that a reader of the answer alone should hear of.
    topic: str | None = None  # `tracekit explain` says more of the answer under this name.

    def everything(self) -> list[Block]:
        return [*self.answer, *self.details, Notes(self.notes)]

    def with_notes(self, notes: Iterable[Note]) -> Screen:
        """Returns the screen with each note in its place: beside the answer, under the first fix, or at the end."""
        by_importance: dict[Importance, list[str]] = {importance: [] for importance in Importance}
        for note in dict.fromkeys(notes):
            by_importance[note.importance].append(str(note))
        headline, *answer = self.answer
        assert isinstance(headline, Headline)
        headline = replace(headline, doubts=[*headline.doubts, *by_importance.pop(Importance.DECISIVE)])
        for position, block in enumerate(answer):
            if isinstance(block, Advice) and block.fixes:
                first, *others = block.fixes
                first = replace(first, caveats=(*first.caveats, *by_importance.pop(Importance.TO_DO)))
                answer[position] = replace(block, fixes=[first, *others])
                break
        rest = [note for notes in by_importance.values() for note in notes]
        return replace(
            self, answer=[headline, *answer], notes=rest, routine_notes=len(by_importance[Importance.ROUTINE])
        )


def headline_of(finding: Finding, opening: Sequence[str] = (), with_code: bool = True) -> Headline:
    """Returns a finding's title and evidence, after the `opening` lines."""
    claim = finding.claim
    lines = [*opening, *(line for line in claim.evidence if line not in claim.doubts)]
    return Headline(claim.title, claim.severity, lines, finding.code if with_code else None, claim.doubts)


def advice_of(finding: Finding, first_label: str = "Do") -> Advice:
    return Advice(finding.instructions, finding.claim.wont_help, first_label)


def is_empty(block: Block) -> bool:
    """Tells whether a block has nothing to show, and is left out."""
    if isinstance(block, Table):
        return not block.rows
    if isinstance(block, Advice):
        return not (block.fixes or block.wont_help)
    return isinstance(block, Notes) and not block.lines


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


def category_row(category: str, cells: Sequence[str], remark: str = "") -> Row:
    return Row(categories.in_words(category), cells, remark, category=category)
