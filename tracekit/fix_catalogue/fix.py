"""What a fix is. The catalogue in fixes/ has the entries, and words them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tracekit.evidence.job import JobFacts
from tracekit.settings import Changes


@dataclass(frozen=True)
class Precondition:
    """A precondition of a fix. The fix is never offered where `holds` is False."""

    says: str
    holds: Callable[[JobFacts], bool | None]  # It returns None where the facts do not tell.
    hedge: str = "{}"  # The fix's words go into this where the facts do not tell.
    edits: Callable[[JobFacts], list[str]] | None = None  # It names what else must change for the need to hold.


@dataclass(frozen=True)
class FixKind:
    """One entry of the catalogue. Calling it with the details that its text names makes a fix."""

    identity: str  # A framework gives its own spelling under this name.
    text: str = field(compare=False)  # `prose.fill` gives the syntax.
    needs: tuple[Precondition, ...] = field(default=(), compare=False)
    cost: str | None = field(default=None, compare=False)  # What the user gives up, if anything.
    sets_a_variable: bool = field(default=False, compare=False)  # It must then reach every machine of the job.
    reshards: bool = field(default=False, compare=False)  # DeepSpeed then cannot load the job's earlier checkpoints.

    def __call__(self, changes: Changes | None = None, /, **details: object) -> Fix:
        return Fix(self, details, changes or {})


@dataclass(frozen=True)
class Fix:
    kind: FixKind
    details: Mapping[str, object]
    changes: Changes  # These let the predictor try it. They are empty for a fix that it has no model of.

    def applies_to(self, facts: JobFacts) -> bool:
        return all(need.holds(facts) is not False for need in self.kind.needs)
