"""How a fix is worded: a short claim, and the edits that make it, each with the place where it goes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import partial


class Place(Enum):
    """Where an edit goes. The values are public, in the JSON."""

    SCRIPT = "script"
    CONFIG = "config"
    COMMAND_LINE = "command line"
    ENVIRONMENT = "environment"


@dataclass(frozen=True)
class Edit:
    """A piece of code to paste. In the catalogue, `code` and `detail` are templates for `prose.fill`."""

    place: Place
    code: str
    detail: str = ""  # This narrows the place down, as in "under zero_optimization" or "after model.train()".

    @property
    def is_ending(self) -> bool:
        """Whether the code goes after an expression of the user's, as `.detach()` does."""
        return self.place is Place.SCRIPT and self.code.startswith(".")

    @property
    def heading(self) -> str:
        """The words that stand above the code."""
        place = f"{'on' if self.place is Place.COMMAND_LINE else 'in'} the {self.place.value}"
        return f"{place}, {self.detail}" if self.detail else place


script = partial(Edit, Place.SCRIPT)
config = partial(Edit, Place.CONFIG)
command = partial(Edit, Place.COMMAND_LINE)


def variable(assignment: str) -> Edit:
    return Edit(Place.ENVIRONMENT, f"export {assignment}")


@dataclass(frozen=True)
class Wording:
    """The words of a fix, each a template for `prose.fill`. An edit or a caveat that lacks a detail is left out."""

    claim: str
    edits: tuple[Edit, ...] = ()
    caveat: str = ""


def worded(claim: str, *edits: Edit, caveat: str = "") -> Wording:
    return Wording(claim, edits, caveat)


def made_by(*edits: Edit, caveat: str = "") -> Wording:
    """Returns a framework's own edits for a fix whose claim stays as the catalogue has it."""
    return Wording("", edits, caveat)


Words = str | Wording  # A fix that has no code to paste is only its claim.
