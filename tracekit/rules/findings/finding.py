"""What a finding is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tracekit.device import Device

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Claim:
    """What a check found on one device."""

    severity: Severity
    title: str
    evidence: tuple[str, ...]
    fixes: tuple[str, ...]
    wont_help: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    code: str
    summary: str
    explanation: str
    run: Callable[[Device], Claim | None]


@dataclass(frozen=True)
class Raised:
    code: str
    device: Device
    claim: Claim
