"""Notes: the caveats that a report prints. Each kind of note is defined in the module that gives it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from tracekit.prose import fill


@dataclass(frozen=True)
class NoteKind:
    """The template of a note. Calling it with the details that its template names makes a note."""

    template: str  # `prose.fill` gives the syntax.
    shown_in_diff: bool = True  # A comparison of two runs shows it too.
    hides_evidence: bool = False  # Part of the input is lost, so no gate can pass.

    def __call__(self, **details: Hashable) -> Note:
        return Note(self, tuple(details.items()))


@dataclass(frozen=True)
class Note:
    """A kind of note with its details. `str()` gives its sentence."""

    kind: NoteKind
    details: tuple[tuple[str, Hashable], ...]

    def __str__(self) -> str:
        return fill(self.kind.template, dict(self.details))
