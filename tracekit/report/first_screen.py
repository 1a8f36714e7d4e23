"""What a terminal shows of a screen unless `--all` is given: the answer, in few enough lines to read at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tracekit.prose import plural
from tracekit.report import terminal
from tracekit.report.blocks import Advice, Block, Headline, Notes, Screen, Table, is_empty

MOST_LINES = 40
MOST_NOTES = 3  # The doubts beside the answer count among them, and are never left out for that.


@dataclass(frozen=True)
class _Allowance:
    """How many there may be of each thing that a screen can do with fewer of."""

    fixes: int = 3
    notes: int = MOST_NOTES
    also: int = 3
    rows: int = MOST_LINES
    evidence: int = MOST_LINES
    doubts: int = MOST_LINES


# A screen that is too long gives these up, in this order. It keeps the verdict and the best fix to the end.
_CUTS = (
    {"fixes": 2},
    {"notes": 1, "also": 1},
    {"fixes": 1},
    {"rows": 8},
    {"notes": 0, "rows": 0},
    {"evidence": 3, "doubts": MOST_NOTES},
    {"evidence": 0, "doubts": 1, "also": 0},
)


def first_screen(screen: Screen, ending: Sequence[Block] = ()) -> list[Block]:
    """Returns the blocks to show, down to the `ending`, which is never cut."""
    allowance = _Allowance()
    shown = [*_blocks(screen, allowance), *ending]
    for cut in _CUTS:
        if len(terminal.render(shown).splitlines()) <= MOST_LINES:
            break
        allowance = replace(allowance, **cut)
        shown = [*_blocks(screen, allowance), *ending]
    return shown


def _blocks(screen: Screen, allowance: _Allowance) -> Iterator[Block]:
    answer = [_shortened(block, allowance) for block in screen.answer]
    yield from answer
    yield Notes(screen.also[: allowance.also], "Also")
    doubts = sum(len(block.doubts) for block in answer if isinstance(block, Headline))
    notes = screen.notes[: len(screen.notes) - screen.routine_notes][: max(0, allowance.notes - doubts)]
    yield Notes(notes)
    yield Notes(list(_where_the_rest_is(screen, answer, len(notes))), "More")


def _shortened(block: Block, allowance: _Allowance) -> Block:
    if isinstance(block, Headline):
        return replace(block, lines=block.lines[: allowance.evidence], doubts=block.doubts[: allowance.doubts])
    if isinstance(block, Advice):
        return replace(block, fixes=block.fixes[: allowance.fixes])
    # Only a whole table adds up.
    if isinstance(block, Table) and len(block.rows) > allowance.rows:
        return replace(block, rows=())
    return block


def _where_the_rest_is(screen: Screen, shown: Sequence[Block], notes_shown: int) -> Iterator[str]:
    fixes, notes, has_details = 0, len(screen.notes) - notes_shown, not all(map(is_empty, screen.details))
    for whole, part in zip(screen.answer, shown, strict=True):
        if isinstance(whole, Advice) and isinstance(part, Advice):
            fixes += len(whole.fixes) - len(part.fixes)
        elif whole != part:
            has_details = True
    hidden = [
        *([f"{fixes} more {'fix' if fixes == 1 else 'fixes'}"] if fixes else ()),
        *(["the details"] if has_details else ()),
        *([plural(notes, "more note" if notes_shown else "note")] if notes else ()),
    ]
    pointers = [f"--all shows {' and '.join(filter(None, [', '.join(hidden[:-1]), hidden[-1]]))}."] if hidden else []
    if screen.topic:
        pointers.append(f"`tracekit explain {screen.topic}` says how this is judged.")
    if pointers:
        yield " ".join(pointers)
