"""The types of a finding: a `Check` looks at devices, and returns a `Claim`, which is reported as `Finding`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tracekit.changes.deltas import DevicePair, MemoryChange, TimeChange
from tracekit.changes.settings import other_gpu
from tracekit.changes.throughput import samples_ratio
from tracekit.device import Device
from tracekit.findings.needs import HISTORY, TRACE, Need
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes.instructions import Instruction, instructions
from tracekit.fixes.priced import PredictedFix

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Claim:
    """What a check found, in the words that the user reads."""

    severity: Severity
    title: str
    evidence: Sequence[str]
    fixes: Sequence[Fix | PredictedFix]  # The best comes first. Those whose preconditions fail are not shown.
    wont_help: tuple[str, ...] = ()  # These are changes that a user might try in vain.
    # The milliseconds or bytes that it accounts for. Findings are ordered by their share of the step or the peak.
    ms: float = 0
    size: int = 0
    rank: int | None = None  # This is the rank to name, where that is not the device's own.
    symptoms: tuple[str, ...] = ()  # These add to `Check.symptoms`, for this claim alone.
    doubts: tuple[str, ...] = ()  # These lines of the evidence are assumptions that could overturn it.
    is_over_the_run: bool = False  # Its `ms` are of some of the run's steps, which no one trace shows.
    is_only_for_gates: bool = False  # Another finding says it already, so reports leave this one out.


@dataclass(frozen=True)
class Check:
    """One kind of finding: its page for `tracekit explain`, and the functions that look for it.

    Each function is optional, and gives no claim where there is nothing to report.
    """

    code: str
    summary: str
    explanation: str
    # `analyze` calls these: the first for each device, and the second once with them all.
    on_device: Callable[[Device], Claim | None] | None = None
    across_devices: Callable[[Sequence[Device]], Iterable[tuple[Device, Claim]]] | None = None
    # `diff` calls these: the first always, and the others where time or memory was compared. Those two get their
    # share of the change added to their titles. So `on_time_change` gives a claim only if `TimeChange.matters`.
    on_change: Callable[[DevicePair], Claim | None] | None = None
    on_time_change: Callable[[TimeChange], Claim | None] | None = None
    on_memory_change: Callable[[MemoryChange], Claim | None] | None = None
    symptoms: tuple[str, ...] = ()  # Findings with these codes are dropped where this one accounts for them.
    comes_first: bool = False  # It goes before findings of the same severity, since it may be what causes them.
    is_last_resort: bool = False  # It is dropped beside any other finding.
    needs: Need | None = None  # A gate passes only on input that shows this. `needs_of` gives the default.


def needs_of(check: Check) -> tuple[Need, ...]:
    """Returns what an input must show before a gate on this check can pass.

    That is the check's own `needs`. Without them, a check of a change in memory needs allocations, one of a change in
    time needs a trace, and any other needs both.
    """
    if check.needs:
        return (check.needs,)
    implied = ((HISTORY, check.on_memory_change), (TRACE, check.on_time_change))
    return tuple(need for need, looks in implied if looks) or (HISTORY, TRACE)


@dataclass(frozen=True)
class Finding:
    """A finding as it is reported: a check's code, its claim, and the device that it is about."""

    code: str
    device: Device
    claim: Claim

    @property
    def fixes(self) -> list[str]:
        """Each of the `instructions` in one line."""
        return [str(instruction) for instruction in self.instructions]

    @cached_property
    def instructions(self) -> list[Instruction]:
        """The claim's fixes that hold for this job, in its frameworks' words."""
        return instructions(self.claim.fixes, self.device.facts)

    @property
    def rank(self) -> int | None:
        return self.device.rank if self.claim.rank is None else self.claim.rank


def with_gain(fix: Fix, length: float) -> Fix:
    """Returns the fix with the most milliseconds a step that it can win back, if that is above zero."""
    return replace(fix, saves_ms=length) if length > 0 else fix


def undoing(fix: Fix, time: TimeChange) -> Fix:
    """Returns a fix that takes B back to what A does. A shows that this fits, unless B's job or GPU is another."""
    a, b = time.a, time.b
    needs_more = a.peak is not None and b.peak is not None and b.peak.size > a.peak.size
    is_alike = not other_gpu(a, b) and (samples_ratio(time) or 1) <= 1 and a.facts.world_size == b.facts.world_size
    return replace(fix, is_known_to_fit=is_alike and not needs_more and not a.failed)
