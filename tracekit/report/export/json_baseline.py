"""Fills in the key `baseline` of a run's JSON: what a diff reads of the run, beyond the keys for people.

`parsers/stored/shape.py` gives its shape, and `runs/stored_devices.py` is the way back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import msgspec

from tracekit.changes.deltas import without_details
from tracekit.changes.lateness import late_steps, pace_setter, timed_ranks
from tracekit.changes.settings import shown_value
from tracekit.device import Device, fullest_device
from tracekit.evidence.job import JobFacts
from tracekit.findings import catalogue
from tracekit.findings.finding import Finding
from tracekit.formats import BASELINE_VERSION
from tracekit.frameworks.deepspeed.config_keys import AUTO, BATCH_KEYS
from tracekit.gates.gate import needs_of_gates
from tracekit.memory.footprint import Footprint
from tracekit.parsers.stored import shape
from tracekit.runs.missing_ranks import REMARKS
from tracekit.runs.run import Run
from tracekit.timing.step_time import Timing
from tracekit.vocabulary.step_parts import OTHER, PARTS

_Shape = TypeVar("_Shape", bound=msgspec.Struct)


class _Shared(Generic[_Shape]):
    """A list that holds each of its entries once."""

    def __init__(self) -> None:
        self.entries: list[_Shape] = []
        self._positions: dict[str, int] = {}

    def position_of(self, entry: _Shape) -> int:
        position = self._positions.setdefault(repr(entry), len(self.entries))
        if position == len(self.entries):
            self.entries.append(entry)
        return position


def baseline_of(run: Run, finding_entry: Callable[[Finding], msgspec.Struct]) -> shape.Baseline:
    """Returns the run as it is stored. `finding_entry` gives a finding as the key `findings` has it."""
    detailed, jobs, timings = _compared_devices(run.devices), _Shared[shape.Job](), _Shared[shape.Timing]()
    whole = [time for device in detailed for time in (device.time, device.logged_time)]
    # A late rank's operators are set against the median rank's, so only those two need them in each step.
    late = late_steps(timed_ranks(run.devices), least_share=0)
    contrasted = {(device, step.name) for step in late for device in (step.device, step.usual_device)}

    def position_of(device: Device, time: Timing | None) -> int | None:
        if time is None:
            return None
        kept = [(device, name) in contrasted for name in time.step_names]
        return timings.position_of(_timing(time if time in whole else _in_brief(time), kept))

    devices = [
        _measurements(
            device,
            device in detailed,
            job=jobs.position_of(_job(device.facts)),
            time=position_of(device, device.time),
            logged_time=position_of(device, device.logged_time),
        )
        for device in run.devices
    ]
    notes = [note for note in run.notes if note.kind.shown_in_diff]
    return shape.Baseline(
        version=BASELINE_VERSION,
        coverage=_coverage(run),
        devices=devices,
        jobs=jobs.entries,
        timings=timings.entries,
        raised=list(_raised(run, detailed, finding_entry)),
        notes=list(map(str, notes)),
        note_importance=[msgspec.convert(note.importance.name.lower(), shape.Importance) for note in notes],
    )


def _compared_devices(devices: Sequence[Device]) -> set[Device]:
    """Returns the devices that a diff looks into. It needs only the figures of the others."""
    compared = {devices[0], fullest_device(devices), *[device for device in devices if device.logged_time][:1]}
    if setting_the_pace := pace_setter(devices):
        compared.add(setting_the_pace[0])
    return compared


def _copied(kind: type[_Shape], original: object, **others: Any) -> _Shape:
    """Returns a struct with the `others`, and with the original's attribute of the same name in each other field."""
    return kind(**{name: getattr(original, name) for name in kind.__struct_fields__ if name not in others}, **others)


def _coverage(run: Run) -> shape.Coverage:
    coverage = run.coverage
    return shape.Coverage(
        checks=list(catalogue()),
        lost=[_copied(shape.Damage, error, rank=rank) for rank, error in run.lost.items()],
        damaged=[_copied(shape.Damage, error, rank=None) for error in coverage.damaged],
        partial=[run.workspace.shown(str(note)) for note in coverage.partial],
        logged_ranks=sorted(coverage.logged_ranks, key=lambda rank: -1 if rank is None else rank),
        remarks=[name for name, kind in REMARKS.items() if kind in coverage.remarks],
    )


def _raised(
    run: Run, detailed: set[Device], finding_entry: Callable[[Finding], msgspec.Struct]
) -> Iterator[shape.Raised]:
    """Yields the findings that are reported, and then those that a gate or a diff can find behind them."""
    positions = {device: position for position, device in enumerate(run.devices)}

    def entry(found: Finding, stored: int | shape.Finding) -> shape.Raised:
        claim = found.claim
        return shape.Raised(
            found.code, positions[found.device], claim.ms, round(claim.size), stored, list(claim.doubts)
        )

    yield from (entry(finding, position) for position, finding in enumerate(run.findings))
    reported = {(finding.code, finding.device) for finding in run.findings}
    for check in catalogue().values():
        for number, finding in enumerate(run.raised_by(check)):
            is_needed = not check.is_last_resort and (number == 0 or finding.device in detailed)
            if is_needed and (finding.code, finding.device) not in reported:
                yield entry(finding, msgspec.convert(finding_entry(finding), shape.Finding, from_attributes=True))


def _measurements(device: Device, is_detailed: bool, **positions: int | None) -> shape.Measurements:
    facts, log = device.facts, device.log
    holders = [(one.found.path if one.found else None, one.size) for one in device.holders]
    return _copied(
        shape.Measurements,
        device,
        **positions,
        device=device.name,
        is_detailed=is_detailed,
        shows=[name for name, need in needs_of_gates().items() if need.is_shown_by(device)],
        footprint=_footprint(device.footprint, is_detailed) if device.footprint else None,
        log=shape.Log(log.has_gap, log.samples_per_second if is_detailed else []) if log else None,
        nodes=[_copied(shape.Node, node) for node in device.nodes] if is_detailed else [],
        holders=holders if is_detailed else [],
        inferred_without_stack=dict(device.peak.inferred_without_stack) if device.peak and is_detailed else {},
        leaked=device.growth.kept if device.growth else None,
        outside_torch=facts.outside_torch,
        beyond_torch=facts.beyond_torch,
        host_resident=facts.host_resident,
        allocator_settings=dict(device.allocator_settings),
    )


def _footprint(footprint: Footprint, is_detailed: bool) -> shape.Footprint:
    return shape.Footprint(
        category_peaks=dict(footprint.category_peaks),
        step_peaks=list(footprint.step_peaks),
        requested_sizes=footprint.contents.requested_sizes,
        older_blocks=footprint.contents.older_blocks,
        inferred=footprint.inferred,
        trained_bytes=footprint.weights.trained_bytes,
        trained_elements=footprint.weights.trained_elements,
        buckets=(footprint.buckets.each, footprint.buckets.count) if footprint.buckets else None,
        model_files=sorted(footprint.model_files),
        sites=[_copied(shape.Site, site) for site in footprint.sites] if is_detailed else [],
    )


def _job(facts: JobFacts) -> shape.Job:
    config, plan = None, None
    if facts.config:
        settings = {key: shown_value(key, value) for key, value in facts.config.given.items()}
        config = shape.Config(settings, facts.config.version, _written_batch(facts.config.document))
    if facts.simulation:  # Its configs may hold anything, and its assumptions are among the notes.
        plan = msgspec.structs.replace(facts.simulation, model_config=None, deepspeed_config=None, assumptions=())
    return _copied(
        shape.Job,
        facts,
        frameworks=list(facts.frameworks),
        estimated=sorted(filter(facts.is_estimated, shape.Job.__struct_fields__)),
        config=config,
        simulation=plan,
        dimensions=_copied(shape.Dimensions, facts.dimensions) if facts.dimensions else None,
        lengths=list(facts.given.lengths),
    )


def _written_batch(document: Mapping[str, Any] | None) -> dict[str, shape.Value] | None:
    if document is None:
        return None
    return {key: value for key in BATCH_KEYS if (value := document.get(key)) == AUTO or isinstance(value, int | float)}


def _in_brief(time: Timing) -> Timing:
    """Returns enough of a rank's timing to tell which rank sets the pace, and which is late."""
    if time.from_log:  # A log may time thousands of steps, and the slowest rank sets the pace.
        return replace(time, steps=(time.by_part,), repeats=(time.count,))
    return replace(without_details(time), operator_names=frozenset())


def _timing(time: Timing, keeps_operators: Sequence[bool]) -> shape.Timing:
    """Returns a timing as it is stored. `keeps_operators` says for each named step whether its operators are needed."""
    operators = [_nested(one) if keeps else {} for one, keeps in zip(time.step_operators, keeps_operators, strict=True)]
    untraced = time.untraced
    return _copied(
        shape.Timing,
        time,
        steps={part: time.samples(part) for part in PARTS if part == OTHER or time.by_part[part]},
        step_names=list(time.step_names),
        repeats=list(time.repeats),
        left_out=dict(Counter(step.reason for step in time.left_out)),
        untraced=shape.Untraced(untraced.count, list(untraced.medians), list(untraced.means)) if untraced else None,
        operator_names=sorted(time.operator_names),
        step_operators=operators if any(operators) else [],
        by_operator=_nested(time.by_operator),
        gaps=_nested(time.gaps),
        by_kernel={name: (kernel.calls, kernel.ms) for name, kernel in time.by_kernel.items()},
        traffic=[_copied(shape.Traffic, one) for one in time.traffic],
        sync_points=[_copied(shape.SyncPoint, one) for one in time.sync_points],
    )


def _nested(lengths: Mapping[tuple[str, str], float]) -> shape.ByOperator:
    nested: shape.ByOperator = {}
    for (owner, operator), length in lengths.items():
        nested.setdefault(owner, {})[operator] = length
    return nested
