"""Two runs set side by side, with the causes of what got worse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracekit.changes.deltas import DevicePair, MemoryChange, TimeChange, without_details
from tracekit.changes.lateness import pace_setter, timed_ranks
from tracekit.changes.settings import SettingChange, compare_settings, other_gpu, other_model
from tracekit.changes.throughput import RateChange, logged_rates
from tracekit.changes.trade import describe_trade
from tracekit.device import Detail, Device, fullest_device
from tracekit.errors import TracekitError
from tracekit.findings import explain_change, not_proven
from tracekit.findings.finding import Finding
from tracekit.runs.run import ENDINGS, Run
from tracekit.vocabulary.note import Importance, Note, NoteKind

_OF_SIDE = NoteKind("{side}: {note}")
_FAILURE = NoteKind("{side}: {title}<; {evidence}>.")
_NO_CAUSE_GIVEN = NoteKind(
    "The figures are compared, but no cause is given for {what}, since {obstacle}.", Importance.DECISIVE
)
_RANKS_LEFT_OUT = NoteKind("Rank {ranks:list} is left out of both runs, since one lacks it.", Importance.DECISIVE)
_MEMORY_OF_ONE = NoteKind("Memory is not compared: only one of the runs recorded it for this kind of device.")
_PEAK_OF_ONE = NoteKind("Memory is not compared: {side} has no history, and so no peak.")
_AT_THE_DUMPS = NoteKind(
    "Neither snapshot has a history, so memory is compared at the dumps, and not at the peaks.", Importance.DECISIVE
)
_MEASURED_UNALIKE = NoteKind(
    "One peak is a trace's, in whole blocks, and the other a snapshot's: under 5% is taken for noise.",
    Importance.DECISIVE,
)
_CATEGORIES_OF_ONE = NoteKind("Only one of the peaks is from a capture, so the categories cannot be compared.")
_PEAK_CUT_SHORT = NoteKind("{side} ran out of memory, so its peak is less than it needs.", Importance.DECISIVE)
_FULLEST_DEVICES = NoteKind(
    "Memory is that of the fullest device of each run: {a} in A, and {b} in B.", Importance.ROUTINE
)
_TIMED_UNALIKE = NoteKind("Step time is not compared: the runs measured it in different ways.")
_TIME_OF_ONE = NoteKind("Step time is not compared: only {side} has it.")
_TRACE_OF_ONE = NoteKind("Only {side} has a trace, so the parts of a step are not compared.")
_ONLY_IN_TRACES = NoteKind("The traced steps differ and the untraced ones do not, so that is the profiler or chance.")
_STEPS_LEFT_OUT = NoteKind("{side}: left out {count:plural step} ({reason}).", Importance.ROUTINE)
_SINGLE_STEPS = NoteKind(
    "Each run has one step, so their spread is unknown, and a change under 10% is taken for noise."
)
_STACKS_IN_ONE = NoteKind("Only one trace was recorded with stacks, which slows its host side.", Importance.DECISIVE)
_STACKS_IN_BOTH = NoteKind(
    "Both traces were recorded with stacks, which inflates time in Python. Time the runs without stacks."
)
_ONLY_FIRST_STEP = NoteKind("{side}'s only step is the profiler's first, and may hold warm-up.", Importance.DECISIVE)
_PACE_SETTERS = NoteKind(
    "Step time is that of the device that sets the pace of each run: {a} in A, and {b} in B.", Importance.ROUTINE
)
_PEAK_OF_SETUP = NoteKind("{side} has readings from set-up only, so the peaks are not compared.")


@dataclass(frozen=True, eq=False)
class ComparedRuns:
    runs: tuple[Run, Run]
    change: DevicePair  # all that was measured in both
    explicable: DevicePair  # the part of it for which the runs are alike enough to name a cause
    settings: list[SettingChange]
    findings: list[Finding]
    notes: list[Note]
    comparable: bool = True  # false for another model or GPU
    rate: RateChange | None = None  # only where there is no step time

    @property
    def newly_fails(self) -> bool:
        return bool(self.runs[1].ending and not self.runs[0].ending)

    @property
    def regression(self) -> bool:
        time = self.change.time.overall if self.change.time else None
        return self.newly_fails or any(side.worse for side in (self.change.memory, time, self.rate) if side)

    @property
    def trade(self) -> str:
        """Says in one sentence what was gained and what it cost."""
        return describe_trade(self.change, self.rate, self.comparable, [run.ending for run in self.runs])


def compare(a: Run, b: Run) -> ComparedRuns:
    """Compares run B with the baseline A. It raises if they have nothing in common to compare."""
    notes = [
        _OF_SIDE(side=side, note=note)
        for side, run in (("A", a), ("B", b))
        for note in run.notes
        if note.kind.shown_in_diff
    ]
    a, b = _without_lost_ranks(a, b, notes)
    change = DevicePair(a.devices[0], b.devices[0], _compare_memory(a, b, notes), _compare_time(a, b, notes))
    rate = None if change.time else logged_rates(change.a, change.b)
    # A run that recorded no memory cannot show that a failure is gone.
    failure_shows = b.ending or change.b.oom or ((a.ending or change.a.oom) and (change.b.peak or change.b.log))
    has_figures = change.memory or change.time or rate or failure_shows
    only_configs = all(
        run.devices[0].facts.config and not (run.devices[0].peak or run.devices[0].time) for run in (a, b)
    )
    if not (has_figures or only_configs):
        raise TracekitError(
            b.name,
            f"the runs have no evidence in common: A gives {_kinds_of_figure(a)}, and B gives {_kinds_of_figure(b)}",
            "Record both the same way: two snapshots for memory, or two traces with a schedule for time",
        )
    if a.ending and b.ending:
        for side, claim in (("A", a.findings[0].claim), ("B", b.findings[0].claim)):
            notes.append(_FAILURE(side=side, title=claim.title, evidence=next(iter(claim.evidence), None)))
    explicable, obstacle = _explicable_part(change)
    comparable = obstacle is None
    if missing := _missing_details(explicable):
        explicable, obstacle = replace(change, memory=None, time=None), missing
    if obstacle and (change.memory or change.time):
        what = "step time" if explicable.memory else "them"
        notes.insert(0, _NO_CAUSE_GIVEN(what=what, obstacle=obstacle))
    endings = [finding for finding in b.findings if finding.code in ENDINGS and not a.ending]
    findings = [*endings, *explain_change(change, explicable, obstacle)]
    if missing:
        findings = list(map(_without_advice_on_unlike_runs, findings))
    settings = compare_settings(change.a, change.b)
    return ComparedRuns((a, b), change, explicable, settings, findings, notes, comparable, rate)


def _without_lost_ranks(a: Run, b: Run, notes: list[Note]) -> tuple[Run, Run]:
    """Drops from both runs the ranks that either could not read. One may be the fullest, and that is no saving."""
    lost = a.lost.keys() | b.lost.keys()
    left = [[device for device in run.devices if device.rank not in lost or device.failed] for run in (a, b)]
    if not lost or not all(left):
        return a, b
    notes.insert(0, _RANKS_LEFT_OUT(ranks=tuple(map(str, sorted(lost)))))
    return replace(a, devices=left[0]), replace(b, devices=left[1])


def _explicable_part(change: DevicePair) -> tuple[DevicePair, str | None]:
    """Returns the part of the change that a cause may be named for, and the obstacle that rules out the rest."""
    time = change.time
    if evidence := other_model(change.a, change.b):
        return replace(change, memory=None, time=None), f"the runs are of different models: {evidence}"
    if change.a.failed and change.b.failed:
        return replace(change, memory=None, time=None), "each run shows only how far it got"
    if time and (gpus := other_gpu(time.a, time.b)):
        return replace(change, time=None), f"the runs are on different GPUs, {gpus}"
    if time and time.before.stepped != time.after.stepped:
        idle = "B" if time.before.stepped else "A"
        return replace(change, time=None), f"{idle} shows no optimizer step, as when fp16 overflow skips them all"
    return change, None


def _missing_details(change: DevicePair) -> str | None:
    """Says which side has too little to name a cause, if a stored analysis has only the figures of a device."""
    for part in (change.memory, change.time):
        for side, device in (("A", part.a), ("B", part.b)) if part else ():
            if device.detail is not Detail.FULL:
                return f"{side} was stored without the details of {device.label()}"
    return None


def _without_advice_on_unlike_runs(finding: Finding) -> Finding:
    is_not_proven = finding.code == not_proven.CHECK.code
    return replace(finding, claim=replace(finding.claim, fixes=())) if is_not_proven else finding


def _kinds_of_figure(run: Run) -> str:
    """Says what kinds of figure a run gives."""
    device, kinds = run.devices[0], []
    if device.peak:
        memory = "GPU memory" if device.is_gpu else "host memory"
        kinds.append(f"{memory} at one instant" if _at_dump(device) else memory)
    if device.time and device.time.from_log:
        kinds.append("a log's timers")
    elif device.time:
        kinds.append("step time" if device.time.marked else "unmarked time")
    return " and ".join(kinds) or "neither memory nor time"


def _at_dump(device: Device) -> bool:
    return device.lacks_history and device.footprint is not None


def _compare_memory(a: Run, b: Run, notes: list[Note]) -> MemoryChange | None:
    """Compares the fullest device of each run, and adds to `notes` what limits that."""
    first, second = fullest_device(a.devices), fullest_device(b.devices)
    if not first.peak or not second.peak or first.is_gpu != second.is_gpu:
        if first.peak or second.peak:
            notes.append(_MEMORY_OF_ONE())
        return None
    if _at_dump(first) != _at_dump(second):
        notes.append(_PEAK_OF_ONE(side="A" if _at_dump(first) else "B"))
        return None
    if first.has_only_setup_readings != second.has_only_setup_readings:
        notes.append(_PEAK_OF_SETUP(side="A" if first.has_only_setup_readings else "B"))
        return None
    change = MemoryChange(first, second, first.peak, second.peak)
    if change.at_dump:
        notes.append(_AT_THE_DUMPS())
    if not change.measured_alike:
        notes.append(_MEASURED_UNALIKE())
    if bool(first.footprint) != bool(second.footprint):
        notes.append(_CATEGORIES_OF_ONE())
    notes += [_PEAK_CUT_SHORT(side=side) for side, device in (("A", first), ("B", second)) if device.failed]
    if _has_several_gpus(a) or _has_several_gpus(b):
        notes.append(_FULLEST_DEVICES(a=first.label(), b=second.label()))
    return change


def _compare_time(a: Run, b: Run, notes: list[Note]) -> TimeChange | None:
    """Compares the device that sets the pace of each run, and adds to `notes` what limits that."""
    in_a, in_b = pace_setter(a.devices), pace_setter(b.devices)
    if not in_a or not in_b:
        if in_a or in_b:
            notes.append(_TIME_OF_ONE(side="A" if in_a else "B"))
        return None
    (first, before), (second, after) = in_a, in_b
    if {first.detail, second.detail} != {Detail.FULL}:  # What only one side lists would seem to be new.
        before, after = without_details(before), without_details(after)
    change = _on_like_steps(TimeChange(first, second, before, after, timed_ranks(a.devices), timed_ranks(b.devices)))
    if change is None:
        notes.append(_TIMED_UNALIKE())
        return None
    if before.is_traced != after.is_traced:
        notes.append(_TRACE_OF_ONE(side="A" if before.is_traced else "B"))
    notes += _notes_on_steps(change)
    if _has_several_gpus(a) or _has_several_gpus(b):
        notes.append(_PACE_SETTERS(a=first.label(), b=second.label()))
    return change


def _on_like_steps(change: TimeChange) -> TimeChange | None:
    """Returns the change in the most detailed measure of a step that both runs have, if they have one in common."""
    before, after = change.before, change.after
    if change.a.is_gpu != change.b.is_gpu:
        return None
    if (before.marked, before.from_log) == (after.marked, after.from_log) and not (
        before.only_untraced or after.only_untraced
    ):
        return change
    if change.untraced:
        return change.untraced
    # The recorder's times take the place of a log's, which an earlier recording or a bare log may have alone.
    if (before.only_untraced or after.only_untraced) and change.a.logged_time and change.b.logged_time:
        return replace(change, before=change.a.logged_time, after=change.b.logged_time, ranks_before=(), ranks_after=())
    return None


def _notes_on_steps(change: TimeChange) -> Iterator[Note]:
    before, after = change.before, change.after
    if change.is_only_in_traces:
        yield _ONLY_IN_TRACES()
    sides = {"A": before, "B": after}
    for side, time in sides.items():
        for reason, count in Counter(step.reason for step in time.left_out).items():
            yield _STEPS_LEFT_OUT(side=side, count=count, reason=reason)
    if max(before.count, after.count) == 1:
        yield _SINGLE_STEPS()
    if before.with_stacks != after.with_stacks and Detail.TOTALS not in (change.a.detail, change.b.detail):
        yield _STACKS_IN_ONE()
    elif before.with_stacks and after.with_stacks:
        yield _STACKS_IN_BOTH()
    yield from (_ONLY_FIRST_STEP(side=side) for side, time in sides.items() if time.includes_first)


def _has_several_gpus(run: Run) -> bool:
    return sum(device.is_gpu for device in run.devices) > 1
