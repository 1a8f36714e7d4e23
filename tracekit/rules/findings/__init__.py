"""The findings: each module of this package that defines `CHECK`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from tracekit.device import Device
from tracekit.rules.findings.finding import Check, Raised

_SEVERITIES = ("error", "warning", "info")


@cache
def catalogue() -> dict[str, Check]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return {module.CHECK.code: module.CHECK for module in modules if hasattr(module, "CHECK")}


def raise_findings(devices: Sequence[Device]) -> list[Raised]:
    """Most severe first, and then in the devices' order."""
    raised = [
        Raised(code, device, claim)
        for device in devices
        for code, check in catalogue().items()
        if (claim := check.run(device))
    ]
    return sorted(raised, key=lambda finding: _SEVERITIES.index(finding.claim.severity))
