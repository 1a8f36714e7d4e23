"""One rank's captures, read and reduced to a summary. This is the function that workers run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from tracekit import capture as c
from tracekit.caveats import notes_on
from tracekit.detail import Detail, build_detail
from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.footprint import take_footprint
from tracekit.growth import find_lasting_growth
from tracekit.lifetimes import replay
from tracekit.logged import Job, OomMessage
from tracekit.memory import Memory
from tracekit.oom import verdict_from_capture, verdict_from_dump
from tracekit.parsers import Progress, read
from tracekit.parsers.bounds import Bounds
from tracekit.rules.categories.custom import Rule, compile_rule
from tracekit.settings import settings_from_job
from tracekit.sidecar import Sidecar, capture_with, job_with
from tracekit.timing import measure_steps, timed_devices
from tracekit.units import listed
from tracekit.whatif.estimate import Remedies


@dataclass(frozen=True, eq=False)
class Task:
    """All that a worker needs. It may be on another machine, in another working folder."""

    files: tuple[Path, ...]
    rank: int | None
    folder: Path
    job: Job
    messages: tuple[OomMessage, ...]
    rules: tuple[Rule, ...]
    bounds: Bounds


@dataclass
class Summary:
    devices: list[Device] = field(default_factory=list)
    notes: list[tuple[Path, str]] = field(default_factory=list)
    errors: list[TracekitError] = field(default_factory=list)
    rules_used: set[str] = field(default_factory=set)


def summarise(task: Task) -> Summary:
    return examine(task)[0]


def examine(task: Task, progress: Progress | None = None) -> tuple[Summary, list[Detail]]:
    summary = Summary()
    captures, sidecar = _best_of_each_kind(task, summary, progress)
    captures = [capture_with(capture, sidecar) for capture in captures]
    messages = (*task.messages, sidecar.failure) if sidecar and sidecar.failure and not task.messages else task.messages
    task = replace(task, job=job_with(task.job, sidecar), messages=messages)
    if not captures:
        return summary, []
    rank = next((one.rank for one in captures if one.rank is not None), task.rank)
    if rank is None:
        rank = next((_busiest_gpu(one) for one in captures if not one.rounded_sizes), None)
    job = replace(
        task.job, world_size=next((one.world_size for one in captures if one.world_size), task.job.world_size)
    )
    rules, details = [compile_rule(rule) for rule in task.rules], []
    for name in _device_names(captures):
        detail = build_detail(rank, name, captures, job, rules)
        details.append(detail)
        device = _device(detail, captures, job, task.messages)
        summary.devices.append(replace(device, gpu_model=device.gpu_model or (sidecar.gpu_model if sidecar else None)))
        if detail.memory and rules:
            summary.rules_used.update(detail.memory.table["rule"].unique())
    return summary, details


def _best_of_each_kind(
    task: Task, summary: Summary, progress: Progress | None
) -> tuple[list[c.Capture], Sidecar | None]:
    """At most a snapshot and a trace, in that order. The others are dropped as they are outdone."""
    best: dict[bool, c.Capture] = {}
    unused, sidecar = [], None
    for path in task.files:
        try:
            capture = read(task.folder / path, task.bounds, progress)
        except TracekitError as error:
            summary.errors.append(type(error)(path, error.cause, error.remedy))
            continue
        if isinstance(capture, Sidecar):
            sidecar = capture
            continue
        assert isinstance(capture, c.Capture)
        rival = best.get(capture.rounded_sizes)
        if rival:
            loser, capture = sorted((rival, capture), key=_worth)
            unused.append(
                str(Path(*loser.path.parts[-2:])) if loser.path.name == capture.path.name else loser.path.name
            )
        best[capture.rounded_sizes] = capture
    captures = [best[kind] for kind in sorted(best)]
    summary.notes += [(capture.path, note) for capture in captures for note in capture.notes]
    if unused:
        summary.notes.append((Path(), f"Another capture shows more of the same rank than {listed(unused)}."))
    return captures, sidecar


def _worth(capture: c.Capture) -> tuple[bool, bool, int, int]:
    actions = capture.events["action"]
    histories = [replay(capture, device) for device in capture.devices()]
    peak = max((history.allocated_at(history.peak()) for history in histories), default=0)
    return (actions == c.OOM).any(), (actions == c.ALLOC).any(), peak, len(actions) + capture.spans.height


def _busiest_gpu(capture: c.Capture) -> int | None:
    sizes = capture.segments if capture.segments.height else capture.events
    busiest = sizes.group_by("device").agg(pl.col("size").cast(pl.Float64).sum()).cast({"device": pl.String})
    return int(busiest.sort("size", "device")["device"][-1].partition(":")[2]) if busiest.height else None


def _device_names(captures: Sequence[c.Capture]) -> list[str]:
    names = {name for capture in captures for name in (*capture.devices(), *timed_devices(capture))}
    if len(captures) > 1 and len(names) > 1 and captures[0].devices():
        names.discard("cpu")  # the trace's few host tensors
    return sorted(names or {captures[0].main_device}, key=lambda name: (name == "cpu", name))


def _device(detail: Detail, captures: Sequence[c.Capture], job: Job, messages: Sequence[OomMessage]) -> Device:
    name, memory, trace = detail.name, detail.memory, detail.trace
    device = Device(
        rank=detail.rank,
        name=name,
        settings=memory.settings if memory else settings_from_job(job, trace),
        job=job,
        time=measure_steps(trace, name) if trace and name in timed_devices(trace) else None,
        capacity=next((one.capacities[name] for one in captures if name in one.capacities), None),
        gpu_model=trace.gpu_model if trace else None,
        allocator_settings=captures[0].allocator_settings,
        missing_history=(memory.capture if memory else captures[0]).missing_history,
    )
    if memory:
        lifetimes = memory.lifetimes
        # The figures decide which message is about this failure; the rank only breaks a tie.
        own = sorted(_about(messages, name), key=lambda message: message.rank == detail.rank)
        oom = verdict_from_capture(memory, own) or (verdict_from_dump(memory, own[-1]) if own else None)
        device = replace(
            device,
            peak=memory.moment(lifetimes.peak()),
            peak_reserved=None if lifetimes.reserved is None else int(lifetimes.reserved.top_k(1)[0]),
            footprint=take_footprint(memory),
            oom=oom,
            growth=oom.growth if oom and not oom.survived else find_lasting_growth(memory),
        )
    if memory and device.failed and device.is_gpu:
        device = replace(device, remedies=_remedies(device, memory))
    return replace(device, notes=tuple(notes_on(device, detail)))


def _remedies(device: Device, memory: Memory) -> Remedies | None:
    """None where the capture cannot support a prediction. The verdict then gives its advice without figures."""
    from tracekit.whatif.predictor import Predictor
    from tracekit.whatif.remedies import find_remedies

    try:
        return find_remedies(Predictor(device, memory.built_in), device) if memory.steps.fatal_oom is not None else None
    except (TracekitError, ArithmeticError, LookupError, pl.exceptions.PolarsError):
        return None  # a history of a shape that the model did not foresee must not cost the verdict


def _about(messages: Sequence[OomMessage], name: str) -> Iterator[OomMessage]:
    for message in messages:
        if message.device == name or (message.device is None and name != "cpu"):
            yield message
