"""What a fix is: an entry of the catalogue, the conditions under which it applies, and its details for one job."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tracekit.evidence.job import JobFacts
from tracekit.settings import Changes
from tracekit.vocabulary.edits import Edit, Words


@dataclass(frozen=True)
class Precondition:
    """What must be true of a job for a fix to apply. The fix is dropped only where it is known to be false."""

    description: str  # The debug log gives this as the reason why a fix was dropped.
    is_met: Callable[[JobFacts], bool | None]  # It returns None where the facts do not tell.
    if_unknown: str = "{}"  # Where the facts do not tell, the claim goes into this, as in "under DeepSpeed, {}".
    # It lists what else the user must change with the fix, as edits or else in words.
    also_needs: Callable[[JobFacts], list[Edit | str]] | None = None


@dataclass(frozen=True)
class FixKind:
    """One entry of the catalogue. Calling it with the details that its words name makes a fix."""

    identity: str  # A framework's `spellings` replace the words under this key.
    words: Words = field(compare=False)
    preconditions: tuple[Precondition, ...] = field(default=(), compare=False)
    # These templates say what the user gives up, and what they gain where no predictor says so.
    cost: str = field(default="", compare=False)
    gain: str = field(default="", compare=False)
    # The claim begins with this doubt on room, unless a run settles it.
    only_if: str = field(default="", compare=False)
    breaks_resuming: bool = field(default=False, compare=False)  # DeepSpeed then cannot load earlier checkpoints.
    # Its edits are those that multiply the accumulation by this, which depend on the job's present settings.
    accumulation_factor: int | None = field(default=None, compare=False)

    def __call__(self, changes: Changes | None = None, /, **details: object) -> Fix:
        return Fix(self, details, changes or {})


@dataclass(frozen=True)
class Fix:
    """An entry of the catalogue, with the details that fill in its words for one job."""

    kind: FixKind
    details: Mapping[str, object]
    changes: Changes  # These let the predictor try it. They are empty for a fix that it has no model of.
    saves_ms: float | None = None  # It wins back at most so much of a step.
    is_known_to_fit: bool = False  # Another run of the job had room without what this undoes.
    # This is the user's statement, split where an edit such as `.detach()` goes.
    split_line: tuple[str, str] | None = None

    def applies_to(self, facts: JobFacts) -> bool:
        return all(condition.is_met(facts) is not False for condition in self.kind.preconditions)
