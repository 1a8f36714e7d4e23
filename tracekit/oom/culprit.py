"""The one thing that a verdict blames."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from tracekit.fix_catalogue.fix import Fix
from tracekit.vocabulary.note import Note


class FixEffect(Enum):
    """What a culprit's first fix does to its blocks."""

    REMOVED = auto()
    FREED_AFTER_USE = auto()  # Each is freed as soon as it has been used.
    HALVED = auto()
    FREED_WITH_NEXT_MODEL = auto()  # Each is freed when the next model is built.


@dataclass(frozen=True, eq=False)
class Culprit:
    name: str | None  # This is one of `vocabulary.culprits`, which is a closed list, or None for anything else.
    reason: Note  # It completes the verdict's title.
    fixes: tuple[Fix, ...]  # The best comes first.
    evidence: tuple[Note, ...] = ()
    wont_help: tuple[Note, ...] = ()
    # The cause that it amounts to, whatever else holds more. It is given for what keeps growing, since getting the
    # cache back would only put such a failure off.
    cause: str | None = None
    # Whether the job can do without it. Otherwise a change of settings may be the cheaper fix, and comes first.
    is_waste: bool = True
    is_inferred: bool = False  # It rests on a traceback or on a pattern, and a fit is never promised for it.

    # A traceback gives none of these.
    size: int = 0  # This counts the failed request too, if that was for more of the same.
    weight: int = 0  # The bytes that it explains, where those are more than it holds. Culprits are chosen by this.
    rows: tuple[int, ...] = ()  # These number its blocks in the device's table.
    fix_effect: FixEffect | None = None
