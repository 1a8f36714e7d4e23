"""Notes: the caveats that a report prints. Each kind of note is defined in the module that gives it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum, auto

from tracekit.prose import fill


class Importance(IntEnum):
    """How much a note bears on the answer, most first. It decides where a screen shows the note."""

    DECISIVE = auto()  # It could overturn the answer, and stands beside it.
    TO_DO = auto()  # The user has to act on it, so it stands under the fix.
    USUAL = auto()
    ROUTINE = auto()  # It says how tracekit went about it, and is left off the first screen.


@dataclass(frozen=True)
class NoteKind:
    """The template of a note. Calling it with the details that its template names makes a note."""

    template: str  # `prose.fill` gives the syntax.
    importance: Importance = Importance.USUAL
    shown_in_diff: bool = True  # A comparison of two runs shows it too.
    hides_evidence: bool = False  # Part of the input is lost, so no gate can pass.

    def __call__(self, **details: Hashable) -> Note:
        return Note(self, tuple(details.items()))


@dataclass(frozen=True)
class Note:
    """A kind of note with its details. `str()` gives its sentence."""

    kind: NoteKind
    details: tuple[tuple[str, Hashable], ...]

    @property
    def importance(self) -> Importance:
        """That of its kind, or of the note that it quotes. Lost evidence is always decisive."""
        if self.kind.hides_evidence:
            return Importance.DECISIVE
        quoted = (value.importance for _, value in self.details if isinstance(value, Note))
        return next(quoted, self.kind.importance)

    def __str__(self) -> str:
        return fill(self.kind.template, dict(self.details))
