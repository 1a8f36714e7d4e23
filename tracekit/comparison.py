"""Two runs set side by side, with the causes of what got worse."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracekit import categories as cat
from tracekit.changes import Change, MemoryChange, TimeChange
from tracekit.changes.setup import SettingChange, compare_settings, other_gpu, other_model, what_changed
from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.rules.findings import explain_change
from tracekit.rules.findings.finding import Raised
from tracekit.run import Run
from tracekit.units import format_bytes, format_ms, plural


@dataclass(frozen=True, eq=False)
class Comparison:
    runs: tuple[Run, Run]
    change: Change
    settings: list[SettingChange]
    findings: list[Raised]
    notes: list[str]

    @property
    def newly_fails(self) -> bool:
        return self.change.b.failed and not self.change.a.failed

    @property
    def regression(self) -> bool:
        return self.newly_fails or any(side.worse for side in (self.change.memory, self.change.time) if side)

    @property
    def trade(self) -> str:
        """What was gained and what it cost, in one sentence."""
        change = self.change
        subject, memory = what_changed(change.a, change.b), change.memory
        effects = sorted(_effects(change, saving_expected=subject != "the change"), key=lambda text: text[:4] == "cost")
        if change.a.failed != change.b.failed:
            effects = [f"{'caused an' if change.b.failed else 'ended the'} out-of-memory error"]
        sentence = f"{subject} {' and '.join(effects or ['made no difference beyond noise'])}"
        sentence = re.sub(r"\b(cost|saved)( \S+ \S+ and) \1", r"\1\2", sentence)
        if memory and not (change.a.failed or change.b.failed):
            freed, taken = -memory.rise(*cat.MODEL_STATE), memory.rise(cat.COMM_BUFFER)
            if freed > memory.noise and taken > freed / 3:
                sentence += (
                    f": it freed {format_bytes(freed)} of model state, "
                    f"and communication buffers took {format_bytes(taken)}"
                )
        return sentence


def _effects(change: Change, saving_expected: bool) -> Iterator[str]:
    memory, time = change.memory, change.time
    if memory and abs(memory.delta) > memory.noise:
        yield f"{'cost' if memory.delta > 0 else 'saved'} {format_bytes(abs(memory.delta))}"
    elif memory and saving_expected:
        yield "saved no memory"
    if time and time.significant:
        yield f"{'cost' if time.delta > 0 else 'saved'} {format_ms(abs(time.delta))} a step"


def compare(a: Run, b: Run, name_of_b: str) -> Comparison:
    notes = [f"{side}: {note}" for side, run in (("A", a), ("B", b)) for note in run.notes if _bears_on_a_diff(note)]
    change = Change(a.devices[0], b.devices[0], _memory(a, b, notes), _time(a, b, notes))
    if not (change.memory or change.time or change.a.oom or change.b.oom):
        raise TracekitError(
            name_of_b,
            f"the runs have no evidence in common: A gives {_evidence(a)}, and B gives {_evidence(b)}",
            "Record both the same way: two snapshots for memory, or two traces with a schedule for time",
        )
    explicable, obstacle = change, None
    if evidence := other_model(change.a, change.b):
        obstacle, explicable = f"the runs are of different models: {evidence}", replace(change, memory=None, time=None)
    elif change.time and (gpus := other_gpu(change.time.a, change.time.b)):
        obstacle, explicable = f"the runs are on different GPUs, {gpus}", replace(change, time=None)
    if obstacle:
        notes.insert(0, f"The figures are compared, but no cause is given where {obstacle}.")
    findings = explain_change(change, explicable, obstacle)
    return Comparison((a, b), change, compare_settings(change.a, change.b), findings, notes)


def _bears_on_a_diff(note: str) -> bool:
    return not note.startswith(("Passed over", "Allocations were not recorded", "before_capture"))


def _evidence(run: Run) -> str:
    device = run.devices[0]
    kinds = [f"{'GPU' if device.is_gpu else 'host'} memory"] * bool(device.peak)
    if device.time:
        kinds.append(
            "a log's timers" if device.time.from_log else "step time" if device.time.marked else "unmarked time"
        )
    return " and ".join(kinds) or "neither memory nor time"


def _memory(a: Run, b: Run, notes: list[str]) -> MemoryChange | None:
    x, y = (max(run.devices, key=lambda d: (bool(d.peak), d.is_gpu, d.peak.size if d.peak else 0)) for run in (a, b))
    if not x.peak or not y.peak or x.is_gpu != y.is_gpu:
        if x.peak or y.peak:
            notes.append("Memory is not compared: only one of the runs recorded it for this kind of device.")
        return None
    if x.footprint and y.footprint and x.footprint.rounded_sizes != y.footprint.rounded_sizes:
        notes.append("One peak is a trace's, in whole blocks, and the other a snapshot's, in requested bytes.")
    if bool(x.footprint) != bool(y.footprint):
        notes.append("Only one of the peaks is from a capture, so the categories cannot be compared.")
    notes += [
        f"{side} ran out of memory, so its peak is less than it needs." for side, d in (("A", x), ("B", y)) if d.failed
    ]
    notes += _which_ranks("Memory is that of the fullest", (a, x), (b, y))
    return MemoryChange(x, y, x.peak, y.peak)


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
            notes.append("Step time is not compared: the runs do not both have steps that were measured alike.")
        return None
    for side, time in (("A", before), ("B", after)):
        for reason in dict.fromkeys(step.reason for step in time.left_out):
            count = sum(step.reason == reason for step in time.left_out)
            notes.append(f"{side}: left out {plural(count, 'step')} ({reason}).")
    if max(len(before.steps), len(after.steps)) == 1:
        notes.append("Each run has one step, so their spread is unknown, and a change under 10% is taken for noise.")
    if before.with_stacks != after.with_stacks:
        notes.append("Only one trace was recorded with stacks, which slows its host side.")
    notes += _which_ranks("Step time is that of the slowest", (a, x), (b, y))
    return TimeChange(x, y, before, after)


def _which_ranks(opening: str, *sides: tuple[Run, Device]) -> list[str]:
    if all(sum(device.is_gpu for device in run.devices) <= 1 for run, _ in sides):
        return []
    return [f"{opening} device of each run: {sides[0][1].label()} in A, and {sides[1][1].label()} in B."]
