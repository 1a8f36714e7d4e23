"""Findings. Each is a module of this package that defines `CHECK`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from tracekit.changes import Change
from tracekit.device import Device
from tracekit.rules.findings import not_proven
from tracekit.rules.findings.finding import Check, Claim, Raised

_SEVERITIES = ("error", "warning", "info")


@cache
def catalogue() -> dict[str, Check]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return {module.CHECK.code: module.CHECK for module in modules if hasattr(module, "CHECK")}


def raise_findings(devices: Sequence[Device]) -> list[Raised]:
    """Most severe first, then in the devices' order, then the largest."""
    raised = []
    for code, check in catalogue().items():
        if check.on_device:
            raised += [Raised(code, device, claim) for device in devices if (claim := check.on_device(device))]
        if check.across_devices:
            raised += [Raised(code, device, claim) for device, claim in check.across_devices(devices)]
    causes = [(catalogue()[finding.code].symptom, finding.claim.ms) for finding in raised]
    raised = [f for f in raised if not any(code == f.code and ms >= f.claim.ms / 2 for code, ms in causes)]
    order = {id(device): index for index, device in enumerate(devices)}
    return sorted(raised, key=lambda f: (_SEVERITIES.index(f.claim.severity), order[id(f.device)], -_share(f)))


def explain_change(change: Change, explicable: Change, obstacle: str | None) -> list[Raised]:
    """The largest cause first. What the causes leave unexplained is said to be so."""
    causes = sorted(_causes(explicable), key=lambda cause: (_SEVERITIES.index(cause.claim.severity), -_share(cause)))
    unproven = not_proven.claims(
        change, [cause.claim for cause in causes], obstacle, None if explicable.memory else obstacle
    )
    return [*causes, *(Raised(not_proven.CHECK.code, change.b, claim) for claim in unproven)]


def _causes(change: Change) -> Iterator[Raised]:
    time, memory = change.time, change.memory
    for code, check in catalogue().items():
        if check.on_change and (claim := check.on_change(change)):
            yield Raised(code, change.b, claim)
        if time and check.on_time_change and (claim := check.on_time_change(time)):
            yield Raised(code, time.b, _with_share(claim, claim.ms / time.delta))
        if memory and check.on_memory_change and (claim := check.on_memory_change(memory)):
            yield Raised(code, memory.b, _with_share(claim, claim.size / memory.delta) if memory.worse else claim)


def _with_share(claim: Claim, share: float) -> Claim:
    """Where something else fell, a cause can be larger than the change."""
    how_much = f"{share:.0%} of" if share < 0.995 else "all of" if share < 1.1 else "more than all of"
    return replace(claim, title=f"{claim.title} ({how_much} the change)")


def _share(finding: Raised) -> float:
    claim, device = finding.claim, finding.device
    step, peak = device.time.step if device.time else 0, device.peak.size if device.peak else 0
    return max(claim.ms / step if step else 0, claim.size / peak if peak else 0)
