"""Findings: the conclusions that are drawn from a run's devices, or from the change between two runs.

Each is a module of this package that defines `CHECK`. This module runs them all, and orders what they find.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from tracekit.changes.deltas import DevicePair
from tracekit.device import Device
from tracekit.findings import memory_growth, no_memory_events, not_proven, out_of_memory, peak_memory
from tracekit.findings.finding import Check, Claim, Finding
from tracekit.units import format_bytes, format_ms

logger = logging.getLogger(__name__)

_SEVERITIES = ("error", "warning", "info")
# From the first share a cause is called "all" of a change, since that would round to 100%. The second is chosen.
_NEARLY_ALL, _MORE_THAN_ALL = 0.995, 1.1


@cache
def catalogue() -> dict[str, Check]:
    """Returns every check by its code, in the order of the modules' names."""
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return {module.CHECK.code: module.CHECK for module in modules if hasattr(module, "CHECK")}


def raised_by(check: Check, devices: Sequence[Device]) -> list[Finding]:
    """Returns all that one check finds in a run, even what a report would drop beside another finding."""
    raised = []
    if check.on_device:
        raised += [Finding(check.code, device, claim) for device in devices if (claim := check.on_device(device))]
    if check.across_devices:
        raised += [Finding(check.code, device, claim) for device, claim in check.across_devices(devices)]
    return raised


def raise_findings(devices: Sequence[Device]) -> list[Finding]:
    """Returns the findings on a run: most severe first, then in the devices' order, then the largest."""
    raised = [finding for check in catalogue().values() for finding in raised_by(check, devices)]
    raised = [finding for finding in raised if not finding.claim.is_only_for_gates]
    raised = [finding for finding in raised if not catalogue()[finding.code].is_last_resort] or raised
    order = {id(device): index for index, device in enumerate(devices)}

    def importance(finding: Finding) -> tuple[tuple[int, bool], int, float]:
        return _precedence(finding), order[id(finding.device)], -_share(finding)

    return sorted((finding for finding in raised if not _is_a_symptom(finding, raised)), key=importance)


def leading(findings: Sequence[Finding]) -> Finding | None:
    """Returns what matters most in a run: the failure, else the largest loss of time, else a leak, else the peak.

    The `findings` are in the order of `raise_findings`. A run with none of those leads with its worst other finding,
    unless its step time says more.
    """
    problems = [finding for finding in findings if finding.claim.severity != "info"]
    failures = [one for one in problems if one.claim.severity == "error" or one.code == out_of_memory.CHECK.code]
    losses = sorted((one for one in problems if one.claim.ms), key=lambda one: (_precedence(one), -_share(one)))
    leaks = [one for one in problems if one.code == memory_growth.CHECK.code]
    peaks = [one for one in findings if one.code == peak_memory.CHECK.code and one.device.footprint]
    others = [one for one in problems if one.code != no_memory_events.CHECK.code]
    readings = [one for one in findings if one.code == peak_memory.CHECK.code]
    rest = [one for one in findings if one.claim.ms or not one.device.steady_time]
    return next(iter([*failures, *losses, *leaks, *peaks, *others, *readings, *rest]), None)


def _precedence(finding: Finding) -> tuple[int, bool]:
    return _SEVERITIES.index(finding.claim.severity), not catalogue()[finding.code].comes_first


def _is_a_symptom(finding: Finding, raised: Sequence[Finding]) -> bool:
    """Tells whether another finding names the cause of at least half of this one's time, and of its bytes."""
    for other in raised:
        covers = other.claim.ms >= finding.claim.ms / 2 and other.claim.size >= finding.claim.size / 2
        if covers and finding.code in (*catalogue()[other.code].symptoms, *other.claim.symptoms):
            logger.debug("%s on %s is dropped: %s explains it", finding.code, finding.device.label(), other.code)
            return True
    return False


def explain_change(change: DevicePair, explicable: DevicePair, obstacle: str | None) -> list[Finding]:
    """Returns the causes of a change, largest first, and then a finding on what they leave unexplained.

    Causes are sought only in `explicable`, the part of `change` in which the runs are alike enough. `obstacle` says why
    the rest is not.
    """
    found = list(_causes(explicable))
    longest = max((cause.claim.ms for cause in found), default=0)

    def importance(cause: Finding) -> tuple[int, bool, float]:
        """`comes_first` holds only for a cause that is at least half as long as the longest, or is not of time."""
        severity, follows = _precedence(cause)
        return severity, follows or 0 < cause.claim.ms < longest / 2, -_share(cause)

    found.sort(key=importance)
    causes = [cause for cause in found if not _is_a_symptom(cause, found)]
    unproven = not_proven.claims(
        change, [cause.claim for cause in causes], obstacle, None if explicable.memory else obstacle
    )
    return [*causes, *(Finding(not_proven.CHECK.code, change.b, claim) for claim in unproven)]


def _causes(change: DevicePair) -> Iterator[Finding]:
    time, memory = change.time, change.memory
    for code, check in catalogue().items():
        if check.on_change and (claim := check.on_change(change)):
            yield Finding(code, change.b, claim)
        if time and check.on_time_change and (claim := check.on_time_change(time)):
            yield Finding(code, time.b, _with_share(claim, claim.ms / time.delta))
        if memory and check.on_memory_change and (claim := check.on_memory_change(memory)):
            yield Finding(code, memory.b, _with_share(claim, claim.size / memory.delta) if memory.worse else claim)


def _with_share(claim: Claim, share: float) -> Claim:
    """Adds a cause's share of the change to its title. Where something else fell, the evidence says so."""
    how_much = "all" if share >= _NEARLY_ALL else f"{share:.0%}"
    evidence = claim.evidence
    if share >= _MORE_THAN_ALL:
        amount = format_ms(claim.ms) if claim.ms else format_bytes(claim.size)
        evidence = (*evidence, f"that adds {amount}, and savings elsewhere make up for part of it")
    return replace(claim, title=f"{claim.title} ({how_much} of the change)", evidence=evidence)


def _share(finding: Finding) -> float:
    """Returns the share of the step or of the peak that a finding accounts for, whichever is larger."""
    claim, device = finding.claim, finding.device
    step, peak = device.time.step if device.time else 0, device.peak.size if device.peak else 0
    return max(claim.ms / step if step else 0, claim.size / peak if peak else 0)
