"""One rank holds more than the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.changes.deltas import MemoryChange
from tracekit.device import Device, main_devices
from tracekit.evidence.capture import Contents
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_evidence, for_room
from tracekit.frameworks import registry
from tracekit.prose import plural
from tracekit.units import MIB, format_bytes
from tracekit.vocabulary import categories

# These are chosen. A site is named from the last share of the excess.
_SHARE_OF_PEAK = 0.08
_SMALLEST = 32 * MIB
_SITE_SHARE = 0.2

_EXPLANATION = f"""\
A job runs out of memory on its fullest rank. This is raised when that rank's peak is above the median
of the others by {_SHARE_OF_PEAK:.0%}, by {format_bytes(_SMALLEST)} and by more than the spread between steps, and
names what it alone holds.

The usual causes are work that only rank 0 does (an averaged copy of the weights, evaluation,
generation), and longer batches on one rank. A pipeline's stages differ by design, and never raise it.
A trace cannot name memory that is older than itself; snapshots can."""

_FIXES = {
    categories.USER: for_room.SHARE_AMONG_RANKS(),
    categories.BEFORE_CAPTURE: for_evidence.LOOK_AT_SETUP(),
    categories.ACTIVATION: for_room.EVEN_BATCHES(),
}


def _across_devices(devices: Sequence[Device]) -> Iterator[tuple[Device, Claim]]:
    measured = [(device, device.peak) for device in main_devices(devices) if device.peak and device.footprint]
    measured.sort(key=lambda entry: (entry[1].size, -(entry[0].rank or 0)))
    frameworks = registry.frameworks_named({name for device in devices for name in device.facts.frameworks})
    if len(measured) < 2 or any(framework.has_uneven_ranks for framework in frameworks):
        return
    heavy, peak = measured[-1]
    # Ranks recorded in another way, or stopped early by their own failure, say nothing of balance.
    peers = [
        (peer, its_peak)
        for peer, its_peak in measured[:-1]
        if _how_recorded(peer) == _how_recorded(heavy) and (heavy.failed or not peer.failed)
    ]
    if not peers:
        return
    usual, usual_peak = peers[(len(peers) - 1) // 2]
    change = MemoryChange(usual, heavy, usual_peak, peak)
    if change.delta < max(_SHARE_OF_PEAK * usual_peak.size, _SMALLEST, change.noise):
        return
    category, size = max(change.by_category.items(), key=lambda part: part[1])
    sites = [site for site in change.sites if site.delta > _SITE_SHARE * change.delta and site.site]
    evidence = [
        (
            f"{format_bytes(peak.size)}, against a median of "
            f"{format_bytes(usual_peak.size)} on {plural(len(peers), 'other rank')}"
        )
    ]
    evidence += [
        f"{'only it holds' if not site.before else 'it holds another'} {format_bytes(site.delta)} of "
        f"{categories.in_words(site.category)} from {site.site}"
        for site in sites[:3]
    ] or [f"it holds {format_bytes(size)} more of {categories.in_words(category)}"]
    group = categories.ACTIVATION if category in (categories.ACTIVATION_GRADIENT, categories.INPUT) else category
    fix = _FIXES.get(group)
    if fix is None or not fix.applies_to(heavy.facts):
        fix = for_evidence.LOOK_FOR_OWN_MEMORY()
    title = f"Rank {heavy.rank} holds {format_bytes(change.delta)} more than the others"
    yield heavy, Claim("warning", title, evidence, (fix,), size=change.delta, rank=heavy.rank)


def _how_recorded(device: Device) -> tuple[Contents | None, bool]:
    return device.footprint.contents if device.footprint else None, not device.lacks_history


CHECK = Check(
    "rank-imbalance",
    "One rank holds more memory than the others",
    _EXPLANATION,
    across_devices=_across_devices,
    needs=needs.HISTORY_OF_RANKS,
)
