"""Phrases that several findings use."""

from __future__ import annotations

from collections.abc import Mapping

from tracekit.changes.deltas import MemoryChange, TimeChange
from tracekit.prose import signed
from tracekit.timing.ownership import BETWEEN_OPERATORS
from tracekit.timing.step_time import Timing, Traffic
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.categories import in_words

# From this many bytes a volume is given in GB. It is chosen.
_GB_FROM = 1e8
# The host synchronises more often in B if its count exceeds A's times the first, plus the second. Both are chosen.
_MORE_SYNCS_RATIO, _MORE_SYNCS = 1.5, 5
_OPERATORS_IN_WORDS = {BETWEEN_OPERATORS: "Python between operators"}


def site(place: str) -> str:
    """Returns an allocation site as it reads in a sentence."""
    return place.replace(" <- ", ", called from ")


def of_step(length: float, time: Timing) -> str:
    return f"{format_ms(length)} of a {format_ms(time.step)} step"


def lengths(operators: Mapping[str, float], most: int = 4, change: bool = False) -> str:
    """Lists the first few names with their times, as "aten::mm 12 ms". With `change` each time has its sign."""
    shown = {_OPERATORS_IN_WORDS.get(name, name): format_ms(length) for name, length in list(operators.items())[:most]}
    return ", ".join(f"{name} {signed(text) if change else text}" for name, text in shown.items())


def parts(by_part: Mapping[str, float], most: int = 4, change: bool = False) -> str:
    """Lists parts of a step, or causes of idle time, as `lengths` does, and in words."""
    return lengths({step_parts.in_words(part): length for part, length in by_part.items()}, most, change)


def rate(traffic: Traffic) -> str:
    return f"{traffic.gb_per_second:.1f} GB/s" if traffic.gb_per_second else "an unknown rate"


def volume(traffic: Traffic) -> str:
    return f"{traffic.size / 1e9:.2f} GB" if traffic.size >= _GB_FROM else f"{traffic.size / 1e6:.1f} MB"


def grown_sites(memory: MemoryChange, *categories: str, most: int = 2) -> list[str]:
    """Returns a line for each of the allocation sites that grew most in these categories."""
    grown = [site for site in memory.sites if site.category in categories and site.delta > memory.noise and site.site]
    return [
        f"{signed(format_bytes(one.delta))} of {in_words(one.category)} from {site(one.site)}" for one in grown[:most]
    ]


def more_syncs(time: TimeChange) -> str | None:
    """Says how often the host waits for the GPU in B and in A, if that is clearly more often in B."""
    before, after = time.before.synchronisations, time.after.synchronisations
    if after <= _MORE_SYNCS_RATIO * before + _MORE_SYNCS:
        return None
    return f"the host stops for the GPU {after:.0f} times a step, against {before:.0f}"
