"""What a finding is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tracekit.changes.deltas import DevicePair, MemoryChange, TimeChange
from tracekit.device import Device
from tracekit.findings.needs import HISTORY, TRACE, Need
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes.priced import PredictedFix, offered
from tracekit.units import format_ms

Severity = Literal["error", "warning", "info"]

_GAIN = "gain_ms"


def winning(fix: Fix, length: float) -> Fix:
    """Returns the fix with the most milliseconds a step that it can win back, where there are any."""
    return replace(fix, details={**fix.details, _GAIN: length}) if length > 0 else fix


@dataclass(frozen=True)
class Claim:
    """What a check found."""

    severity: Severity
    title: str
    evidence: Sequence[str]
    fixes: Sequence[Fix | PredictedFix]  # The best comes first. Those whose preconditions fail are not shown.
    wont_help: tuple[str, ...] = ()
    # The milliseconds or bytes that it accounts for. Findings are ordered by their share of the step or the peak.
    ms: float = 0
    size: int = 0
    rank: int | None = None  # where it is another than the device's
    symptoms: tuple[str, ...] = ()  # those that only this claim has, beside its check's
    is_told_elsewhere: bool = False  # Another finding says it already, so only a gate sees this one.


@dataclass(frozen=True)
class Check:
    """A finding's page for `tracekit explain`, and the ways in which it can be raised."""

    code: str
    summary: str
    explanation: str
    on_device: Callable[[Device], Claim | None] | None = None
    across_devices: Callable[[Sequence[Device]], Iterable[tuple[Device, Claim]]] | None = None
    on_change: Callable[[DevicePair], Claim | None] | None = None
    on_time_change: Callable[[TimeChange], Claim | None] | None = None
    on_memory_change: Callable[[MemoryChange], Claim | None] | None = None
    symptoms: tuple[str, ...] = ()  # the codes of findings that are dropped where this one accounts for them
    leads: bool = False  # It comes first among findings as severe, since it may be what causes them.
    is_last_resort: bool = False  # It is dropped beside any other finding.
    needs: Need | None = None  # What must be shown for its silence to pass a gate. `needs_of` gives the default.


def needs_of(check: Check) -> tuple[Need, ...]:
    """Returns what a check declares, or else what the changes that it looks at imply, or else both kinds."""
    if check.needs:
        return (check.needs,)
    implied = ((HISTORY, check.on_memory_change), (TRACE, check.on_time_change))
    return tuple(need for need, looks in implied if looks) or (HISTORY, TRACE)


@dataclass(frozen=True)
class Raised:
    code: str
    device: Device
    claim: Claim

    @cached_property
    def fixes(self) -> list[str]:
        """The claim's fixes that hold for this job, in its frameworks' words."""
        lines = []
        for fix in self.claim.fixes:
            gain = fix.details.get(_GAIN) if isinstance(fix, Fix) else None
            outcome = f" (wins back up to {format_ms(gain)} a step)" if isinstance(gain, int | float) else ""
            lines += [line + outcome for line in offered([fix], self.device.facts)]
        return lines

    @property
    def rank(self) -> int | None:
        return self.device.rank if self.claim.rank is None else self.claim.rank
