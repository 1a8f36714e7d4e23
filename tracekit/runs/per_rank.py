"""The work on one rank: its captures are read, analysed and reduced to a small summary. Workers run this."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.evidence.capture import Capture
from tracekit.evidence.job import FactSource, JobFacts
from tracekit.evidence.log import OomMessage
from tracekit.evidence.recorded_steps import RecordedSteps
from tracekit.evidence.sidecar import Sidecar, capture_with_sidecar, facts_with_sidecar
from tracekit.memory.device_tables import DeviceTables, build_tables
from tracekit.memory.footprint import take_footprint
from tracekit.memory.job_facts import facts_from_failure, facts_from_trace, stated_facts
from tracekit.memory.labelled import Memory
from tracekit.memory.leaks import find_lasting_growth
from tracekit.memory.size_facts import with_size_facts
from tracekit.oom.verdict import verdict_from_capture, verdict_from_dump
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.recognition import read
from tracekit.parsers.source import Progress
from tracekit.rules.custom import Rule, compile_rule
from tracekit.runs.caveats import ONLY_STEPS, notes_on
from tracekit.runs.rank_captures import choose_captures, with_other_snapshot, with_sidecar
from tracekit.timing.measure import measure_steps, timed_devices
from tracekit.timing.step_time import Timing
from tracekit.timing.untraced import with_untraced_steps
from tracekit.units import format_bytes
from tracekit.vocabulary.note import Importance, Note, NoteKind

logger = logging.getLogger(__name__)

CAPTURE_NOT_USED = NoteKind("Another capture shows more of the same rank than {names:list}.", Importance.ROUTINE)
_PREDICTOR_FAILED = NoteKind(
    "The fixes have no figures, because tracekit's predictor failed on this capture ({error}). Please report "
    "that, with the output of -v."
)


@dataclass(frozen=True, eq=False)
class RankTask:
    """All that a worker needs. It may be on another machine, in another working folder."""

    files: tuple[Path, ...]
    rank: int | None
    folder: Path
    facts: JobFacts
    messages: tuple[OomMessage, ...]
    rules: tuple[Rule, ...]
    bounds: Bounds


class LogLine(NamedTuple):
    logger: str
    level: int
    text: str


@dataclass
class RankSummary:
    """What a worker sends back. It is small, however large the captures were."""

    devices: list[Device] = field(default_factory=list)
    notes: list[tuple[Path | None, Note]] = field(default_factory=list)  # Each may be about one file.
    errors: list[TracekitError] = field(default_factory=list)
    rules_used: set[str] = field(default_factory=set)  # It is filled in only where the user gave rules.
    log: list[LogLine] = field(default_factory=list)  # What a worker logged, under -v.


def analyze_rank(task: RankTask, progress: Progress | None = None) -> tuple[RankSummary, list[DeviceTables]]:
    """Returns the rank's summary, and the large tables of each of its devices.

    A file that cannot be read becomes one of the summary's errors.
    """
    summary = RankSummary()
    captures, other_snapshot, sidecar, steps, unused = choose_captures(_read_files(task, summary, progress))
    summary.notes += [(capture.path, note) for capture in captures for note in capture.notes]
    if unused:
        summary.notes.append((None, CAPTURE_NOT_USED(names=unused)))
    captures = [capture_with_sidecar(capture, sidecar) for capture in captures]
    messages = (*task.messages, sidecar.failure) if sidecar and sidecar.failure and not task.messages else task.messages
    task = replace(task, facts=facts_with_sidecar(task.facts, sidecar), messages=messages)
    names = _device_names(captures) if captures else []
    if steps and steps.device not in names:
        device = _device_of_steps(steps, task.facts)
        summary.devices.append(with_sidecar(device, sidecar) if sidecar else device)
    if not captures:
        return summary, []
    rank = next((one.rank for one in captures if one.rank is not None), task.rank)
    if rank is None:
        rank = next((_busiest_gpu(one) for one in captures if one.contents.older_blocks), None)
    world_size = next((one.world_size for one in captures if one.world_size), None)
    facts = task.facts.with_overrides(FactSource.CAPTURE, world_size=world_size)
    rules, all_tables = [compile_rule(rule) for rule in task.rules], []
    for name in names:
        # Time and memory need nothing of each other, and polars lets both run at once.
        with ThreadPoolExecutor(1) as background:
            time = background.submit(_step_time, captures, name, facts)
            tables = build_tables(rank, name, captures, facts, rules)
        all_tables.append(tables)
        own_steps = steps if steps and steps.device == name else None
        device = _summarise_device(tables, time.result(), own_steps, captures, facts, task.messages)
        if other_snapshot and name in other_snapshot.devices():
            other = build_tables(rank, name, [capture_with_sidecar(other_snapshot, sidecar)], facts, rules)
            device = with_other_snapshot(device, other)
        summary.devices.append(with_sidecar(device, sidecar) if sidecar else device)
        if tables.memory and rules:
            summary.rules_used.update(tables.memory.table["rule"].unique())
    return summary, all_tables


def _read_files(
    task: RankTask, summary: RankSummary, progress: Progress | None
) -> Iterator[Capture | Sidecar | RecordedSteps]:
    for path in task.files:
        try:
            content = read(task.folder / path, task.bounds, progress)
        except TracekitError as error:
            summary.errors.append(type(error)(path, error.cause, error.remedy))
            continue
        assert isinstance(content, Capture | Sidecar | RecordedSteps)
        yield content


def _busiest_gpu(capture: Capture) -> int | None:
    """Returns the index of the GPU with the most memory, which stands in for a rank that nothing states."""
    sizes = capture.segments if capture.segments.height else capture.events
    busiest = sizes.group_by("device").agg(pl.col("size").cast(pl.Float64).sum()).cast({"device": pl.String})
    return int(busiest.sort("size", "device")["device"][-1].partition(":")[2]) if busiest.height else None


def _device_names(captures: Sequence[Capture]) -> list[str]:
    names = {name for capture in captures for name in (*capture.devices(), *timed_devices(capture))}
    if len(captures) > 1 and len(names) > 1 and captures[0].devices():
        names.discard("cpu")  # the trace's few host tensors
    return sorted(names or {captures[0].main_device}, key=lambda name: (name == "cpu", name))


def _step_time(captures: Sequence[Capture], name: str, facts: JobFacts) -> Timing | None:
    trace = next((capture for capture in captures if capture.contents.operators), None)
    return measure_steps(trace, name, facts) if trace and name in timed_devices(trace) else None


def _device_of_steps(steps: RecordedSteps, facts: JobFacts) -> Device:
    """Returns all that is known of a device that no capture shows, as when its job was killed before its trace."""
    time = with_untraced_steps(None, steps)
    return Device(
        steps.rank,
        steps.device,
        stated_facts(facts),
        time=time,
        series=(steps.series(),),
        notes=(ONLY_STEPS(device=steps.device),),
    )


def _summarise_device(
    tables: DeviceTables,
    traced: Timing | None,
    steps: RecordedSteps | None,
    captures: Sequence[Capture],
    facts: JobFacts,
    messages: Sequence[OomMessage],
) -> Device:
    """Reduces one device's tables to a `Device`, with its verdict, its notes and, after a failure, its fixes."""
    name, memory, trace = tables.name, tables.memory, tables.trace
    capture = memory.capture if memory else captures[0]
    device = Device(
        rank=tables.rank,
        name=name,
        facts=memory.facts if memory else facts_from_trace(facts, trace, name),
        time=with_untraced_steps(traced, steps) if steps else traced,
        series=(steps.series(),) if steps else (),
        capacity=next((one.capacities[name] for one in captures if name in one.capacities), None),
        gpu_model=(trace or capture).gpu_model,
        allocator_settings=captures[0].allocator_settings,
        contents=capture.contents,
        lacks_history=capture.lacks_history,
    )
    if memory:
        lifetimes = memory.lifetimes
        # The figures decide which message is about this failure; the rank only breaks a tie.
        own = sorted(_messages_about(messages, name), key=lambda message: message.rank == tables.rank)
        oom = verdict_from_capture(memory, own) or (verdict_from_dump(memory, own[-1]) if own else None)
        footprint = take_footprint(memory)
        facts = facts_from_failure(memory.facts, oom.message) if oom and oom.message else memory.facts
        device = replace(
            device,
            facts=with_size_facts(facts, footprint) if device.is_gpu else facts,
            peak=memory.moment(lifetimes.peak()),
            peak_reserved=lifetimes.peak_reserved(),
            footprint=footprint,
            oom=oom,
            growth=oom.growth if oom and not oom.survived else find_lasting_growth(memory),
        )
    _log_decisions(device, memory)
    device = replace(device, notes=tuple(notes_on(device, tables)))
    if memory and memory.steps.fatal_oom is not None and device.failed and device.is_gpu:
        return _with_ranked_fixes(device, memory)
    if memory and device.facts.simulation and device.capacity:
        from tracekit.fixes.cheapest import verdict_on_plan

        return replace(device, ranked_fixes=verdict_on_plan(device, memory.built_in))
    return device


def _log_decisions(device: Device, memory: Memory | None) -> None:
    """Logs what was decided about a device. Some of it is costly to find, so this does nothing without -v."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    device.facts.log(device.label())
    if memory:
        for stretch in memory.activities.stretches:
            logger.debug("%s: from event %d, %s", device.label(), stretch.start, stretch.activity.name.lower())
        for rule, size in memory.table.group_by("rule").agg(pl.sum("size")).sort("rule").iter_rows():
            logger.debug("%s: the rule %s labels %s over the history", device.label(), rule, format_bytes(size))
    if device.oom:
        logger.debug("%s: the cause is %s, by %s", device.label(), device.oom.cause, device.oom.account)


def _with_ranked_fixes(device: Device, memory: Memory) -> Device:
    from tracekit.fixes.pricing import ranked_fixes

    try:
        return replace(device, ranked_fixes=ranked_fixes(device, memory.built_in))
    except (ArithmeticError, LookupError, pl.exceptions.PolarsError) as error:
        # A history of a shape that the model did not foresee must not cost the verdict.
        logger.debug("%s: the predictor failed", device.label(), exc_info=True)
        return replace(device, notes=(*device.notes, _PREDICTOR_FAILED(error=type(error).__name__)))


def _messages_about(messages: Sequence[OomMessage], name: str) -> Iterator[OomMessage]:
    for message in messages:
        if message.device == name or (message.device is None and name != "cpu"):
            yield message
