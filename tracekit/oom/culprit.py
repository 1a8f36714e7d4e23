"""The one thing that a verdict blames."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

import polars as pl

from tracekit.fix_catalogue.fix import Fix
from tracekit.lifetimes.replay import bytes_of
from tracekit.vocabulary.note import Note


class FixEffect(Enum):
    """What a culprit's first fix does to its blocks. `fixes/pricing.py` predicts the peak after the fix from this."""

    REMOVED = auto()
    FREED_AFTER_USE = auto()  # Each is freed as soon as it has been used.
    HALVED = auto()
    FREED_WITH_NEXT_MODEL = auto()  # Each is freed when the next model is built.


@dataclass(frozen=True, eq=False)
class Culprit:
    """One thing that the user should remove or shrink, with what to say of it."""

    name: str | None  # The JSON's `culprit`: one of `vocabulary.culprits`, a closed list, or None for anything else.
    reason: Note  # It completes the verdict's title.
    fixes: tuple[Fix, ...]  # The best comes first, and there is at least one.
    evidence: tuple[Note, ...] = ()
    wont_help: tuple[Note, ...] = ()
    cause: str | None = None  # If given, it replaces the verdict's cause, even where something else holds more.
    # Whether the job can do without it. Otherwise a change of settings may be the cheaper fix, and comes first.
    is_waste: bool = True
    is_inferred: bool = False  # It is a guess from a traceback or a pattern, so no fix is promised to fit.

    # `with_blocks` fills in the rest. A traceback gives none of them.
    size: int = 0  # This counts the failed request too, if that was for more of the same.
    explained: int = 0  # The bytes that it accounts for, where those are more than it holds.
    rows: tuple[int, ...] = ()  # The `row` of each of its blocks in the device's table.
    fix_effect: FixEffect | None = None  # Without one, the first fix gets no predicted peak.

    def with_blocks(
        self,
        held: pl.DataFrame,
        fix_effect: FixEffect | None = None,
        made: pl.DataFrame | None = None,
        explained: int = 0,
    ) -> Culprit:
        """Returns the culprit with its blocks, which are rows of the device's table.

        `held` are those alive or requested at the failure, and give its size. `made` are others that the fix would
        change too, such as the same temporaries in earlier steps.
        """
        blocks = held if made is None else pl.concat([held, made])
        rows = tuple(blocks["row"].unique())
        return replace(self, size=bytes_of(held), explained=explained, rows=rows, fix_effect=fix_effect)
