"""How a fix is worded: a short claim, and the edits that make it, each with the place where it goes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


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
    def heading(self) -> str:
        """The words that stand above the code."""
        place = f"{'on' if self.place is Place.COMMAND_LINE else 'in'} the {self.place.value}"
        return f"{place}, {self.detail}" if self.detail else place
