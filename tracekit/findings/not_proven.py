"""A change that the evidence does not account for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracekit.changes.deltas import (
    DOMINANT_SHARE,
    NEW_PARTS_SHARE,
    PART_NOISE_MARGIN,
    STEP_WITH_PAUSES,
    DevicePair,
    MemoryChange,
    TimeChange,
)
from tracekit.changes.noise import MEMORY_FLOOR, MEMORY_FLOOR_ACROSS_KINDS, TIME_FLOOR, TIME_FLOOR_WITHOUT_SPREAD
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_evidence
from tracekit.prose import signed
from tracekit.timing.untraced import MOST_STRETCHES
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary import categories

_EXPLANATION = f"""\
Raised by `tracekit diff` in place of a guess: when a change is within the spread of the runs' own
steps, when the causes found account for less than half of it, or when the runs are of different
models, are on different GPUs, or do not both show an optimizer step.

Step time counts as changed if the difference of the means is outside Welch's 95% interval, or if one
part makes up {DOMINANT_SHARE:.0%} of it and is outside {PART_NOISE_MARGIN} times its own, or if
{NEW_PARTS_SHARE:.0%} of it is in a part that only the slower run has and all its steps are longer. It must also
exceed {TIME_FLOOR:.0%}, or {TIME_FLOOR_WITHOUT_SPREAD:.0%} if each run has a single step. Where `tracekit record`
timed both runs, their untraced steps decide, by the same interval over up to {MOST_STRETCHES} stretches of each.
Peak memory counts as changed beyond {MEMORY_FLOOR:.0%} ({MEMORY_FLOOR_ACROSS_KINDS:.0%} from a trace to a snapshot),
and beyond half of the usual difference between neighbouring steps."""

# A better recording is advised if this share of the unexplained bytes has no name. It is chosen.
_UNNAMED_SHARE = 0.25


def claims(
    change: DevicePair, causes: Sequence[Claim], obstacle: str | None, memory_obstacle: str | None
) -> list[Claim]:
    """Returns claims on what the `causes` leave unexplained. An obstacle says why no cause was sought.

    This needs the other checks' claims, so `explain_change` calls it, and `CHECK` has no function.
    """
    time, memory = change.time, change.memory
    found = []
    if time and (claim := _time(time, sum(cause.ms for cause in causes), obstacle)):
        found.append(claim)
    if memory and memory.worse and sum(cause.size for cause in causes) < memory.delta / 2:
        found.append(_memory(memory, memory.delta - sum(cause.size for cause in causes), memory_obstacle))
    # One obstacle to both is reported once.
    if len(found) == 2 and time and time.overall.worse and obstacle and obstacle == memory_obstacle:
        return [replace(found[0], evidence=(*found[0].evidence, *found[1].evidence), size=found[1].size)]
    return found


def _time(time: TimeChange, explained: float, obstacle: str | None) -> Claim | None:
    overall = time.overall
    if overall.delta <= overall.floor:
        return None
    largest = f"largest differences: {wording.parts(time.breakdown, 3, change=True)}"
    if time.after.only_untraced:
        largest = f"the recorder timed {time.before.count:,} and {time.after.count:,} steps, and no traces divide them"
    if not overall.worse:
        title = f"Not proven: the change is within the runs' own spread of {format_ms(overall.noise)}"
        longer = for_evidence.RECORD_MORE_STEPS if overall is time else for_evidence.RUN_LONGER
        return Claim("info", title, (largest,), (longer(),), ms=overall.delta)
    if not time.worse or time.delta < overall.delta / 2:
        return _beyond_the_traces(time, obstacle)
    if explained >= time.delta / 2:
        return None
    rest = time.delta - explained
    title = f"Not proven: {obstacle or f'no known cause accounts for {format_ms(rest)} of the change'}"
    more = for_evidence.RECORD_MORE_STEPS() if time.after.is_traced else for_evidence.RECORD_TRACES()
    if time.after.with_stacks:
        more = for_evidence.RECORD_WITHOUT_STACKS()
    return Claim("warning", title, (largest,), (for_evidence.CHANGE_ONE_THING() if obstacle else more,), ms=rest)


def _beyond_the_traces(time: TimeChange, obstacle: str | None) -> Claim:
    """Words a slowdown of the untraced steps that the few traced ones mostly missed."""
    overall = time.overall
    rest = overall.delta - (time.delta if time.worse else 0)
    evidence = [f"the {overall.measured_on} changed by {signed(format_ms(overall.delta))}"]
    if overall.measured_on == STEP_WITH_PAUSES:
        evidence.append("the usual step is no slower, so some steps stall, as for logging, evaluation or saving")
    evidence.append("`tracekit record --start-step N` traces the steps that are slow")
    title = f"Not proven: {obstacle or f'no trace shows {format_ms(rest)} of the change'}"
    fix = for_evidence.CHANGE_ONE_THING() if obstacle else for_evidence.RECORD_TRACES()
    return Claim("warning", title, evidence, (fix,), ms=rest)


def _memory(memory: MemoryChange, rest: int, obstacle: str | None) -> Claim:
    largest = [
        f"{categories.in_words(name)} {signed(format_bytes(delta))}"
        for name, delta in list(memory.by_category.items())[:3]
    ]
    evidence = [f"largest differences: {', '.join(largest)}"]
    evidence += [f"{signed(format_bytes(site.delta))} from {site.site}" for site in memory.sites[:2] if site.site]
    unnamed = (
        abs(memory.rise_at_peak(categories.BEFORE_CAPTURE, categories.UNKNOWN)) > _UNNAMED_SHARE * rest
        or not memory.sites
    )
    record = for_evidence.RECORD_SNAPSHOTS() if unnamed else for_evidence.CHANGE_ONE_THING()
    title = f"Not proven: {obstacle or f'no known cause accounts for {format_bytes(rest)} of the change'}"
    return Claim("warning", title, evidence, (for_evidence.CHANGE_ONE_THING() if obstacle else record,), size=rest)


CHECK = Check("not-proven", "The evidence does not account for a change", _EXPLANATION, needs=needs.MEMORY_OR_TIME)
