"""Devices made from a stored analysis. They have what a diff and its gates read, and all else is empty.

`report/export/json_baseline.py` is the way there.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import asdict

from tracekit.device import Detail
from tracekit.evidence.arguments import Arguments, Dimensions
from tracekit.evidence.capture import Contents
from tracekit.evidence.graph_profile import Node
from tracekit.evidence.job import FactSource, JobFacts
from tracekit.evidence.log import Log
from tracekit.evidence.walk import WalkedHolder
from tracekit.findings.stored import StoredDevice
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.memory.composition import Composition
from tracekit.memory.footprint import BytesByLine, Footprint, MeasuredBuckets
from tracekit.memory.holders import Holder
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.memory.model_size import Weights
from tracekit.oom.accounting import Account
from tracekit.oom.verdict import Verdict
from tracekit.parsers.stored import shape
from tracekit.timing.step_time import KernelTime, LeftOut, SyncPoint, Timing, Traffic, UntracedSteps
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.step_parts import COMPUTE

_Key = TypeVar("_Key")
_Number = TypeVar("_Number", int, float)

_UNKNOWN_FOOTPRINT = shape.Footprint(
    {}, [], requested_sizes=False, older_blocks=False, inferred=True, trained_bytes=0, trained_elements=0
)


def devices_of(path: Path, analysis: shape.Analysis) -> list[StoredDevice]:
    """Returns the devices in their stored order, as yet without their claims."""
    baseline = analysis.baseline
    if baseline is None:
        return [_from_totals(device) for device in analysis.devices]
    jobs, timings = [_facts(path, job) for job in baseline.jobs], [_timing(one) for one in baseline.timings]
    return [
        _device(path, device, stored, jobs[stored.job], timings)
        for device, stored in zip(analysis.devices, baseline.devices, strict=True)
    ]


def _from_totals(device: shape.Device) -> StoredDevice:
    """Returns what the keys for people say of a device. They do not say how a step without kernels was timed."""
    peak, time, timing = device.peak, device.time, None
    if time and time.by_part.get(COMPUTE):
        timing = Timing((time.by_part,), repeats=(time.steps,), idle_by_cause=time.other_by_cause)
    return StoredDevice(
        device.rank,
        device.device,
        JobFacts(),
        peak=_peak(peak) if peak else None,
        peak_reserved=peak.reserved_bytes if peak else None,
        footprint=None if device.micro_steps is None else _footprint(_UNKNOWN_FOOTPRINT, device.micro_steps),
        oom=_verdict(device.oom) if device.oom else None,
        time=timing,
        detail=Detail.TOTALS,
        shows=frozenset(),
    )


def _device(
    path: Path, device: shape.Device, stored: shape.Measurements, job: JobFacts, timings: list[Timing]
) -> StoredDevice:
    totals, log = _from_totals(device), stored.log
    holders = tuple(
        Holder(name, size, 0, found=None if name is None else WalkedHolder(name, name)) for name, size in stored.holders
    )
    older = stored.inferred_without_stack
    return replace(
        totals,
        facts=replace(
            job,
            outside_torch=stored.outside_torch,
            beyond_torch=stored.beyond_torch,
            host_resident=stored.host_resident,
        ),
        peak=replace(totals.peak, inferred_without_stack=older) if totals.peak else None,
        footprint=_footprint(stored.footprint, device.micro_steps or 0, holders) if stored.footprint else None,
        growth=None if stored.leaked is None else Growth(stored.leaked, 0, 0, (), whole_graphs=False),
        time=None if stored.time is None else timings[stored.time],
        logged_time=None if stored.logged_time is None else timings[stored.logged_time],
        counted_peak=stored.counted_peak,
        counted_reserved=stored.counted_reserved,
        log=Log(path, has_gap=log.has_gap, samples_per_second=log.samples_per_second) if log else None,
        nodes=tuple(Node(**asdict(node)) for node in stored.nodes),
        capacity=stored.capacity,
        gpu_model=stored.gpu_model,
        allocator_settings=stored.allocator_settings,
        shows=frozenset(stored.shows),
        lacks_history=stored.lacks_history,
        detail=Detail.FULL if stored.is_detailed else Detail.BRIEF,
    )


def _peak(peak: shape.Peak) -> Moment:
    activity = Activity.SETUP if peak.setup_only else Activity.UNKNOWN
    return Moment(peak.bytes, _largest_first(peak.by_category), {}, peak.phase, activity)


def _verdict(oom: shape.Oom) -> Verdict:
    moment = Moment(oom.live_bytes, _largest_first(oom.by_category), {})
    return Verdict(oom.cause, Account(oom.request_bytes or 0), moment, survived=oom.survived)


def _footprint(stored: shape.Footprint, micro_steps: int, holders: tuple[Holder, ...] = ()) -> Footprint:
    return Footprint(
        composition=Composition({}, (), 0),
        sites=tuple(BytesByLine(**asdict(site)) for site in stored.sites),
        category_peaks=stored.category_peaks,
        after_backward={},
        kept_gradients=0,
        most_gradients=0,
        step_peaks=tuple(stored.step_peaks),
        micro_steps=micro_steps,
        optimizer_steps=0,
        buckets=MeasuredBuckets(*stored.buckets) if stored.buckets else None,
        weights=Weights(trained_bytes=stored.trained_bytes, trained_elements=stored.trained_elements),
        model_files=frozenset(stored.model_files),
        activity_peaks={},
        models=(),
        contents=Contents(requested_sizes=stored.requested_sizes, older_blocks=stored.older_blocks),
        inferred=stored.inferred,
        holders=holders,
    )


def _facts(path: Path, job: shape.Job) -> JobFacts:
    facts: dict[str, Any] = asdict(job)
    del facts["estimated"], facts["lengths"]
    config = job.config
    return replace(
        JobFacts(**facts),
        frameworks=tuple(job.frameworks),
        config=DeepSpeedConfig(path, config.settings, config.version, config.written_batch) if config else None,
        dimensions=Dimensions(**asdict(job.dimensions)) if job.dimensions else None,
        arguments=Arguments(lengths=tuple(job.lengths)),
        sources={name: FactSource.SIZES for name in job.estimated if name in facts},
    )


def _timing(stored: shape.Timing) -> Timing:
    """Returns a timing with its tables in their own order, since a tool may have sorted the file's keys."""
    parts, untraced = sorted(stored.steps), stored.untraced
    steps = zip(*(stored.steps[part] for part in parts), strict=True)
    return replace(
        Timing(**asdict(stored)),
        steps=tuple(dict(zip(parts, lengths, strict=True)) for lengths in steps),
        step_names=tuple(stored.step_names),
        repeats=tuple(stored.repeats),
        left_out=tuple(step for reason, count in stored.left_out.items() for step in [LeftOut("", reason, 0)] * count),
        untraced=UntracedSteps(untraced.count, tuple(untraced.medians), tuple(untraced.means)) if untraced else None,
        operator_names=frozenset(stored.operator_names),
        step_operators=tuple(map(_flattened, stored.step_operators)) or tuple({} for _ in stored.step_names),
        by_operator=_flattened(stored.by_operator),
        gaps=_largest_first(_flattened(stored.gaps)),
        by_kernel={name: KernelTime(*kernel) for name, kernel in stored.by_kernel.items()},
        traffic=tuple(Traffic(**asdict(one)) for one in stored.traffic),
        sync_points=tuple(SyncPoint(**asdict(one)) for one in stored.sync_points),
    )


def _flattened(nested: shape.ByOperator) -> dict[tuple[str, str], float]:
    return dict(sorted(((owner, name), length) for owner in nested for name, length in nested[owner].items()))


def _largest_first(figures: Mapping[_Key, _Number]) -> dict[_Key, _Number]:
    return dict(sorted(figures.items(), key=lambda item: -item[1]))
