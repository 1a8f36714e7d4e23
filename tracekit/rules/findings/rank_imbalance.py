"""One rank holds more than the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit import categories as cat
from tracekit.changes import MemoryChange
from tracekit.device import Device
from tracekit.ranks import main_devices
from tracekit.rules.findings.finding import Check, Claim
from tracekit.units import MIB, format_bytes, plural

_EXPLANATION = """\
A job runs out of memory on its fullest rank. This is raised when that rank's peak is above the median
of the others by 8%, by 32 MiB and by more than the spread between steps, and names what it alone holds.

The usual causes are work that only rank 0 does (an averaged copy of the weights, evaluation,
generation), longer batches on one rank, and the first stage of a pipeline. A trace cannot name memory
that is older than itself; snapshots can."""

_SHARE = 0.08
_SMALLEST = 32 * MIB
_FIXES = {
    cat.USER: "move it to the host, or share it among the ranks",
    cat.BEFORE_CAPTURE: "look for what only this rank makes in set-up; snapshots of the ranks would name the line",
    cat.ACTIVATION: "even out the batches: group samples by length, or give each rank the same number of tokens",
    cat.GRADIENT: "set round_robin_gradients to true, which spreads large parameters' gradients over the ranks",
}


def _across(devices: Sequence[Device]) -> Iterator[tuple[Device, Claim]]:
    measured = [(device, device.peak) for device in main_devices(devices) if device.peak and device.footprint]
    measured.sort(key=lambda entry: (entry[1].size, -(entry[0].rank or 0)))
    if len(measured) < 2:
        return
    heavy, peak = measured[-1]
    # Ranks recorded in another way, or stopped early by their own failure, say nothing of balance.
    peers = [(d, p) for d, p in measured[:-1] if _kind(d) == _kind(heavy) and (heavy.failed or not d.failed)]
    if not peers:
        return
    usual, usual_peak = peers[(len(peers) - 1) // 2]
    change = MemoryChange(usual, heavy, usual_peak, peak)
    if change.delta < max(_SHARE * usual_peak.size, _SMALLEST, change.noise):
        return
    category, size = max(change.by_category.items(), key=lambda part: part[1])
    sites = [site for site in change.sites if site.delta > change.delta / 5 and site.site]
    evidence = [
        (
            f"{format_bytes(peak.size)}, against a median of "
            f"{format_bytes(usual_peak.size)} on {plural(len(peers), 'other rank')}"
        )
    ]
    evidence += [
        f"{'only it holds' if not site.before else 'it holds another'} {format_bytes(site.delta)} of {site.category} "
        f"from {site.site}"
        for site in sites[:3]
    ] or [f"it holds {format_bytes(size)} more of {category}"]
    group = cat.ACTIVATION if category in (cat.ACTIVATION_GRADIENT, cat.INPUT) else category
    fix = _FIXES.get(group, "look for work that only this rank does, such as evaluation, logging or saving")
    title = f"Rank {heavy.rank} holds {format_bytes(change.delta)} more than the others"
    yield heavy, Claim("warning", title, tuple(evidence), (fix,), size=change.delta)


def _kind(device: Device) -> tuple[bool, bool]:
    return bool(device.footprint and device.footprint.rounded_sizes), device.missing_history is None


CHECK = Check("rank-imbalance", "One rank holds more memory than the others", _EXPLANATION, across_devices=_across)
