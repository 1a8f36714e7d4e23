"""Two runs set side by side, with the causes of what got worse."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracekit import categories as cat
from tracekit.changes import Change, MemoryChange, TimeChange
from tracekit.changes.setup import UNNAMED, SettingChange, compare_settings, other_gpu, other_model, what_changed
from tracekit.changes.throughput import RateChange, logged_rates, samples_ratio
from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.rules.findings import explain_change, host_oom_kill
from tracekit.rules.findings.finding import Raised
from tracekit.run import Run
from tracekit.units import format_bytes, format_ms, listed, plural

_SAVES_MEMORY = ("offload", "parameter offload", "checkpointing", "ZeRO-3")
_RESERVED_NOISE = 0.05


@dataclass(frozen=True, eq=False)
class Comparison:
    runs: tuple[Run, Run]
    change: Change
    settings: list[SettingChange]
    findings: list[Raised]
    notes: list[str]
    comparable: bool = True  # false for another model or GPU
    rate: RateChange | None = None  # only where there is no step time

    @property
    def newly_fails(self) -> bool:
        return bool(_failure(self.runs[1]) and not _failure(self.runs[0]))

    @property
    def regression(self) -> bool:
        return self.newly_fails or any(side.worse for side in (self.change.memory, self.change.time, self.rate) if side)

    @property
    def trade(self) -> str:
        """What was gained and what it cost, in one sentence."""
        change, memory, time = self.change, self.change.memory, self.change.time
        subject = what_changed(change.a, change.b) if self.comparable else "B"
        before, after = map(_failure, self.runs)
        if before and after:
            return f"both runs end in {before}" if before == after else f"A ends in {before}, and B in {after}"
        if before or after:
            cause = f"after {subject}, " * (self.comparable and subject != UNNAMED)
            return f"{cause}B {'ends' if after else 'no longer ends'} in {before or after}"
        effects = list(_effects(change, saving_expected=subject.startswith(_SAVES_MEMORY)))
        verbs = {verb: [amount for v, amount in effects if v == verb] for verb in ("saved", "cost")}
        said = " and ".join(f"{verb} {' and '.join(amounts)}" for verb, amounts in verbs.items() if amounts)
        if self.rate and self.rate.significant:
            return f"{subject} {said}{' and ' * bool(said)}took throughput {self.rate}"
        if not (memory or time or self.rate):
            return "the runs give neither memory nor step time, so only their settings are compared"
        if not said and memory and abs(reserved := memory.reserved_delta or 0) > _RESERVED_NOISE * memory.before.size:
            return f"{subject} {'cost' if reserved > 0 else 'saved'} {format_bytes(abs(reserved))} of reserved memory"
        if not said:
            return "the runs do not differ beyond noise"
        sentence = f"{subject} {said}"
        if time and time.before.step and time.after.step and (ratio := samples_ratio(time) or 1) != 1:
            sentence += (
                f", for {ratio:.3g}x the samples: {ratio * time.before.step / time.after.step:.2f}x the throughput"
            )
        if memory and self.comparable and memory.delta >= -memory.noise:
            freed, taken = -memory.at_peak(*cat.MODEL_STATE), memory.growth(cat.COMM_BUFFER)
            if freed > memory.noise and taken > freed / 3:
                sentence += (
                    f": it freed {format_bytes(freed)} of model state, "
                    f"and communication buffers took {format_bytes(taken)}"
                )
        unproven = time and not time.significant and abs(time.delta) > time.floor
        return sentence + "; its effect on step time is not proven" * bool(unproven)


def _failure(run: Run) -> str | None:
    if run.devices[0].failed:
        return "an out-of-memory error"
    return "a kill by signal 9" if any(finding.code == host_oom_kill.CHECK.code for finding in run.findings) else None


def _effects(change: Change, saving_expected: bool) -> Iterator[tuple[str, str]]:
    memory, time = change.memory, change.time
    if memory and abs(memory.delta) > memory.noise:
        yield "cost" if memory.delta > 0 else "saved", format_bytes(abs(memory.delta)) + " at the dump" * memory.at_dump
    elif memory and saving_expected and not memory.at_dump:
        yield "saved", "no memory"
    if time and time.significant:
        yield "cost" if time.delta > 0 else "saved", f"{format_ms(abs(time.delta))} a step"


def compare(a: Run, b: Run) -> Comparison:
    notes = [f"{side}: {note}" for side, run in (("A", a), ("B", b)) for note in run.notes if _bears_on_a_diff(note)]
    a, b = _without_lost_ranks(a, b, notes)
    change = Change(a.devices[0], b.devices[0], _memory(a, b, notes), _time(a, b, notes))
    rate = None if change.time else logged_rates(change.a, change.b)
    # A run that recorded no memory cannot show that a failure is gone.
    failure_shows = _failure(b) or change.b.oom or ((_failure(a) or change.a.oom) and (change.b.peak or change.b.log))
    has_figures = change.memory or change.time or rate or failure_shows
    only_configs = all(
        run.devices[0].settings.config and not (run.devices[0].peak or run.devices[0].time) for run in (a, b)
    )
    if not (has_figures or only_configs):
        raise TracekitError(
            b.name,
            f"the runs have no evidence in common: A gives {_evidence(a)}, and B gives {_evidence(b)}",
            "Record both the same way: two snapshots for memory, or two traces with a schedule for time",
        )
    if _failure(a) and _failure(b):
        claims = {"A": a.findings[0].claim, "B": b.findings[0].claim}
        notes += [f"{side}: {'; '.join([claim.title, *claim.evidence[:1]])}." for side, claim in claims.items()]
    explicable, obstacle = _explicable(change)
    if obstacle and (change.memory or change.time):
        what = "step time" if explicable.memory else "them"
        notes.insert(0, f"The figures are compared, but no cause is given for {what}, since {obstacle}.")
    killed = [finding for finding in b.findings if finding.code == host_oom_kill.CHECK.code and not _failure(a)]
    findings = [*killed, *explain_change(change, explicable, obstacle)]
    return Comparison((a, b), change, compare_settings(change.a, change.b), findings, notes, obstacle is None, rate)


def _without_lost_ranks(a: Run, b: Run, notes: list[str]) -> tuple[Run, Run]:
    """The fullest rank may be the one that could not be read, and its absence is no saving."""
    lost = a.lost.keys() | b.lost.keys()
    left = [[device for device in run.devices if device.rank not in lost or device.failed] for run in (a, b)]
    if not lost or not all(left):
        return a, b
    notes.insert(
        0, f"Rank {listed([str(rank) for rank in sorted(lost)])} is left out of both runs, since one lacks it."
    )
    return replace(a, devices=left[0]), replace(b, devices=left[1])


def _explicable(change: Change) -> tuple[Change, str | None]:
    """The part of the change that a cause may be named for, and what rules out the rest."""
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


def _bears_on_a_diff(note: str) -> bool:
    return not note.startswith(("Passed over", "Allocations were not recorded", "before_capture"))


def _evidence(run: Run) -> str:
    device = run.devices[0]
    kinds = [f"{'GPU' if device.is_gpu else 'host'} memory" + " at one instant" * _at_dump(device)] * bool(device.peak)
    if device.time:
        kinds.append(
            "a log's timers" if device.time.from_log else "step time" if device.time.marked else "unmarked time"
        )
    return " and ".join(kinds) or "neither memory nor time"


def _at_dump(device: Device) -> bool:
    return device.missing_history is not None and device.footprint is not None


def _memory(a: Run, b: Run, notes: list[str]) -> MemoryChange | None:
    x, y = (max(run.devices, key=lambda d: (bool(d.peak), d.is_gpu, d.peak.size if d.peak else 0)) for run in (a, b))
    if not x.peak or not y.peak or x.is_gpu != y.is_gpu:
        if x.peak or y.peak:
            notes.append("Memory is not compared: only one of the runs recorded it for this kind of device.")
        return None
    if _at_dump(x) != _at_dump(y):
        notes.append(f"Memory is not compared: {'A' if _at_dump(x) else 'B'} has no history, and so no peak.")
        return None
    change = MemoryChange(x, y, x.peak, y.peak)
    if change.at_dump:
        notes.append("Neither snapshot has a history, so memory is compared at the dumps, and not at the peaks.")
    if not change.measured_alike:
        notes.append("One peak is a trace's, in whole blocks, and the other a snapshot's: under 5% is taken for noise.")
    if bool(x.footprint) != bool(y.footprint):
        notes.append("Only one of the peaks is from a capture, so the categories cannot be compared.")
    notes += [
        f"{side} ran out of memory, so its peak is less than it needs." for side, d in (("A", x), ("B", y)) if d.failed
    ]
    notes += _which_ranks("Memory is that of the fullest", (a, x), (b, y))
    return change


def _time(a: Run, b: Run, notes: list[str]) -> TimeChange | None:
    def slowness(device: Device) -> tuple[bool, bool, float]:
        return bool(device.steady_time), device.is_gpu, device.steady_time.step if device.steady_time else 0

    x, y = (max(run.devices, key=slowness) for run in (a, b))
    before, after = x.steady_time, y.steady_time
    if (
        not before
        or not after
        or (before.marked, before.from_log, x.is_gpu) != (after.marked, after.from_log, y.is_gpu)
    ):
        if before or after:
            why = (
                "the runs measured it in different ways"
                if before and after
                else f"only {'A' if before else 'B'} has it"
            )
            notes.append(f"Step time is not compared: {why}.")
        return None
    for side, time in (("A", before), ("B", after)):
        for reason in dict.fromkeys(step.reason for step in time.left_out):
            count = sum(step.reason == reason for step in time.left_out)
            notes.append(f"{side}: left out {plural(count, 'step')} ({reason}).")
    if max(len(before.steps), len(after.steps)) == 1:
        notes.append("Each run has one step, so their spread is unknown, and a change under 10% is taken for noise.")
    if before.with_stacks != after.with_stacks:
        notes.append("Only one trace was recorded with stacks, which slows its host side.")
    elif before.with_stacks:
        notes.append("Both traces were recorded with stacks, which inflates time in Python. Time runs without them.")
    notes += [
        f"{side}'s only step is the profiler's first, and may hold warm-up."
        for side, time in (("A", before), ("B", after))
        if time.includes_first
    ]
    notes += _which_ranks("Step time is that of the slowest", (a, x), (b, y))
    return TimeChange(x, y, before, after)


def _which_ranks(opening: str, *sides: tuple[Run, Device]) -> list[str]:
    if all(sum(device.is_gpu for device in run.devices) <= 1 for run, _ in sides):
        return []
    return [f"{opening} device of each run: {sides[0][1].label()} in A, and {sides[1][1].label()} in B."]
