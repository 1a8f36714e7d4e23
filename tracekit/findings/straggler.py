"""A late rank keeps the others waiting: always the same one, or another in each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracekit.changes.deltas import TimeChange
from tracekit.changes.lateness import JITTER_MS, LateStep, added_lateness, count_shared_steps, late_steps, timed_ranks
from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_evidence, for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.prose import listed, plural
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

# The finding is raised from these shares of a step. They are chosen.
_SHARE_OF_STEP = 0.1
_SHARE_WITHOUT_A_CAUSE = 0.25

_EXPLANATION = f"""\
Collectives keep ranks in step, so a slow rank's step is no longer than the others'. It shows as the
rank that waits least in them. Each step is judged by itself: a rank is late if its own work, all but
communication, exceeds the median of the others by {_SHARE_OF_STEP:.0%} of the step, and they wait for most of that
difference. Where it lies in `other`, it must also exceed {JITTER_MS} ms, since gaps differ by chance. Steps
are matched by their numbers and only lengths are compared, so the ranks' clocks need not agree.

This is raised when the lateness comes to {_SHARE_OF_STEP:.0%} of the mean step, whether one rank is always late or
the ranks take turns. Lateness that comes and goes with no one cause must reach {_SHARE_WITHOUT_A_CAUSE:.0%}. The
others' waiting is then not reported as exposed communication.

A diff raises it when the lateness grew by enough to be a cause of the regression, however small a
share of the step that is."""

# An operator is named from this share of the lateness. It is chosen.
_NAMED_SHARE = 0.05
_FIXES = {
    step_parts.COMPUTE: for_speed.EVEN_WORK(),
    step_parts.DATA_LOADING: for_speed.CHECK_ITS_DATA(),
    step_parts.CPU_OPTIMIZER: for_speed.EQUAL_CORES(),
    step_parts.ALLOCATOR: for_speed.LOWER_ITS_PEAK(),
}
_FIXES_FOR_TURNS = {
    step_parts.COMPUTE: for_speed.EVEN_STEPS(),
    step_parts.DATA_LOADING: for_speed.MORE_WORKERS(),
    step_parts.ALLOCATOR: for_speed.LOWER_THE_PEAK(),
}


def _largest_part(late: Sequence[LateStep], steps: int) -> tuple[str, float, dict[str, float]]:
    """Returns the part in which the late ranks lose most, how much a step, and its operators, longest first."""
    parts: defaultdict[str, float] = defaultdict(float)
    for step in late:
        for part, more in step.by_part.items():
            parts[part] += more / steps
    part = max(parts, key=parts.__getitem__)
    operators: defaultdict[str, float] = defaultdict(float)
    for step in late:
        for (owner, name), more in step.by_operator.items():
            if owner == part:
                operators[name] += more / steps
    longest = sorted(operators.items(), key=lambda item: -item[1])
    return part, parts[part], {name: more for name, more in longest if more > _NAMED_SHARE * parts[part]}


def _fix(part: str, takes_turns: bool) -> Fix:
    if takes_turns:
        return _FIXES_FOR_TURNS.get(part, for_speed.PAUSE_TOGETHER())
    return _FIXES.get(part, for_evidence.LOOK_FOR_OWN_WORK())


def _has_a_cause(late: Sequence[LateStep], steps: int) -> bool:
    """Tells whether one part, or in `other` one operator, makes up most of the lateness."""
    part, more, operators = _largest_part(late, steps)
    largest = max(operators.values(), default=0) if part == step_parts.OTHER else more
    return largest > sum(step.lateness for step in late) / steps / 2


def _latest(late: Sequence[LateStep]) -> Device:
    """Returns the device with the most lateness over all these steps."""
    lateness: defaultdict[Device, float] = defaultdict(float)
    for step in late:
        lateness[step.device] += step.lateness
    return max(lateness, key=lateness.__getitem__)


def _where(part: str) -> str:
    return "with its GPU idle" if part == step_parts.OTHER else f"on {step_parts.in_words(part)}"


def _claim(late: Sequence[LateStep], steps: int, length: float, gain: float, how_long: str) -> Claim:
    """Names who is late and what it does meanwhile. `how_long` ends the title."""
    rank, takes_turns = _latest(late).rank, len({step.device for step in late}) > 1
    part, more, operators = _largest_part(late, steps)
    who, subject = f"Rank {rank} keeps", "it"
    when = f"it is late in {len(late)} of {plural(steps, 'step')}"
    if takes_turns:
        who, subject = "The ranks take turns to keep", "the late rank"
        when = "late: " + listed([f"rank {step.device.rank} in {step.name}" for step in late])
    doing = f": {wording.lengths(operators, 3, change=True)}" if operators else ""
    evidence = (
        f"{subject} spends {format_ms(more)} a step more {_where(part)}{doing}",
        when,
        f"the others wait {format_ms(sum(step.waiting for step in late) / steps)} a step longer in collectives",
    )
    fix = with_gain(_fix(part, takes_turns), gain)
    return Claim("warning", f"{who} the others waiting{how_long}", evidence, (fix,), ms=length, rank=rank)


def _across_devices(devices: Sequence[Device]) -> Iterator[tuple[Device, Claim]]:
    ranks = timed_ranks(devices)
    if not (late := late_steps(ranks, _SHARE_OF_STEP)):
        return
    steps, latest = count_shared_steps(ranks), _latest(late)
    time, lateness = dict(ranks)[latest], sum(step.lateness for step in late) / steps
    always = sum(step.device is latest for step in late) == steps
    if lateness < (_SHARE_OF_STEP if always or _has_a_cause(late, steps) else _SHARE_WITHOUT_A_CAUSE) * time.step:
        return
    claim = _claim(late, steps, lateness, lateness, f": {wording.of_step(lateness, time)}")
    if len({step.device for step in late}) > 1:
        claim = replace(claim, rank=None)  # No one rank is to blame.
    # A diff leaves the waiting out of these findings, so there they are no symptoms.
    yield latest, replace(claim, symptoms=("exposed-communication", "exposed-parameter-fetch"))


def _on_time_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := added_lateness(time)):
        return None
    # Some rank is last in every step. Only a step with half of the mean rise tells which ranks are to blame.
    if not (late := late_steps(time.ranks_after, rise / 2 / time.after.step)):
        return None
    # The step may have got faster elsewhere, and no fix wins back more than was lost.
    gain = min(rise, time.delta)
    return _claim(late, count_shared_steps(time.ranks_after), rise, gain, f" {format_ms(rise)} longer")


CHECK = Check(
    "straggler",
    "A late rank keeps the others waiting",
    _EXPLANATION,
    across_devices=_across_devices,
    on_time_change=_on_time_change,
    symptoms=("host-slowdown",),
    comes_first=True,
    needs=needs.STEPS_OF_RANKS,
)
