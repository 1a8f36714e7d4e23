"""What the checks claimed of a run when it was stored. The evidence that they looked at is gone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tracekit.device import Device
from tracekit.findings.finding import Claim


@dataclass(frozen=True, eq=False)
class StoredDevice(Device):
    """A device from a stored analysis. It has only the fields that a diff and its gates read."""

    claims: Mapping[str, Claim] = field(default_factory=dict)  # These are by their checks' codes.


def claim_on(device: Device, code: str, on_device: Callable[[Device], Claim | None]) -> Claim | None:
    """Returns what a check claims of one side of a diff by itself, whether that side is stored or not."""
    return device.claims.get(code) if isinstance(device, StoredDevice) else on_device(device)
