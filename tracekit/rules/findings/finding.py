"""What a finding is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tracekit.changes import Change, MemoryChange, TimeChange
from tracekit.device import Device

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Claim:
    """What a check found."""

    severity: Severity
    title: str
    evidence: tuple[str, ...]
    fixes: tuple[str, ...]
    wont_help: tuple[str, ...] = ()
    # The milliseconds or bytes that it accounts for. Findings are ordered by their share of the step or the peak.
    ms: float = 0
    size: int = 0
    rank: int | None = None  # where it is another than the device's


@dataclass(frozen=True)
class Check:
    """A finding's page for `tracekit explain`, and the ways in which it can be raised."""

    code: str
    summary: str
    explanation: str
    on_device: Callable[[Device], Claim | None] | None = None
    across_devices: Callable[[Sequence[Device]], Iterable[tuple[Device, Claim]]] | None = None
    on_change: Callable[[Change], Claim | None] | None = None
    on_time_change: Callable[[TimeChange], Claim | None] | None = None
    on_memory_change: Callable[[MemoryChange], Claim | None] | None = None
    symptom: str | None = None  # the code of a finding that is dropped where this one accounts for its time


@dataclass(frozen=True)
class Raised:
    code: str
    device: Device
    claim: Claim

    @property
    def rank(self) -> int | None:
        return self.device.rank if self.claim.rank is None else self.claim.rank
