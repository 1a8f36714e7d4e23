"""What a fix is: an entry of the catalogue, the conditions under which it applies, and its details for one job."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tracekit.evidence.job import JobFacts
from tracekit.settings import Changes


@dataclass(frozen=True)
class Precondition:
    """What must be true of a job for a fix to apply. The fix is dropped only where it is known to be false."""

    description: str  # The debug log gives this as the reason why a fix was dropped.
    is_met: Callable[[JobFacts], bool | None]  # It returns None where the facts do not tell.
    if_unknown: str = "{}"  # Where the facts do not tell, the fix's text goes into this, as in "under DeepSpeed, {}".
    extra_edits: Callable[[JobFacts], list[str]] | None = None  # It lists what else the user must change with the fix.


@dataclass(frozen=True)
class FixKind:
    """One entry of the catalogue. Calling it with the details that its text names makes a fix."""

    identity: str  # A framework's `spellings` replace the text under this key.
    text: str = field(compare=False)  # This is a template for `prose.fill`.
    preconditions: tuple[Precondition, ...] = field(default=(), compare=False)
    cost: str | None = field(default=None, compare=False)  # This says what the user gives up, if anything.
    sets_environment_variable: bool = field(default=False, compare=False)  # It must then be set on every machine.
    breaks_resuming: bool = field(default=False, compare=False)  # DeepSpeed then cannot load earlier checkpoints.

    def __call__(self, changes: Changes | None = None, /, **details: object) -> Fix:
        return Fix(self, details, changes or {})


@dataclass(frozen=True)
class Fix:
    """An entry of the catalogue, with the details that fill in its text for one job."""

    kind: FixKind
    details: Mapping[str, object]
    changes: Changes  # These let the predictor try it. They are empty for a fix that it has no model of.

    def applies_to(self, facts: JobFacts) -> bool:
        return all(condition.is_met(facts) is not False for condition in self.kind.preconditions)
