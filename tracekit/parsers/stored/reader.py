"""Reads a stored analysis, and refuses one that is damaged or contradicts itself."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from math import fsum, isclose, isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from tracekit.errors import TracekitError
from tracekit.formats import BASELINE_VERSION, JSON_SCHEMA
from tracekit.frameworks.registry import FRAMEWORKS
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.signatures import STORE_AGAIN
from tracekit.parsers.source import open_source
from tracekit.parsers.stored import shape
from tracekit.parsers.text import clean, decode_text
from tracekit.vocabulary.step_parts import CAUSES, PARTS

_QUOTED_CHARACTERS = 200
# The figures for people are rounded to the nanosecond, and a tool that saves the file again may round further.
_ROUNDING_MS = 1e-3


class _BaselineVersion(msgspec.Struct):
    version: shape.Positive


class _Versions(msgspec.Struct):
    schema: shape.Positive
    baseline: _BaselineVersion | None = None


def read_analysis(path: Path, bounds: Bounds) -> shape.Analysis:
    """Returns what a diff reads of the JSON that `tracekit analyze` printed. Unknown keys are ignored."""
    with open_source(path, bounds) as file:
        text = decode_text(file.read())
    try:
        # Unlike msgspec, `json` takes the escapes of a file name that is not UTF-8.
        document = _cleaned(json.loads(text, parse_float=_number, parse_constant=_number))
        versions = msgspec.convert(document, _Versions)
        if versions.schema > JSON_SCHEMA or (versions.baseline and versions.baseline.version > BASELINE_VERSION):
            raise TracekitError(path, "the stored analysis is from a later tracekit", "Upgrade tracekit")
        analysis = msgspec.convert(document, shape.Analysis)
    except json.JSONDecodeError as error:
        raise damaged(path, f"it is cut short, or is not JSON from line {error.lineno} on") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from error
    if fault := next(_faults(analysis), None):
        raise damaged(path, fault)
    return analysis


def damaged(path: Path, fault: str) -> TracekitError:
    cause = f"the stored analysis is damaged or was edited ({fault[:_QUOTED_CHARACTERS]})"
    return TracekitError(path, cause, f"{STORE_AGAIN}, and keep standard error out of the file")


def _number(text: str) -> float:
    """Returns a finite number. Some tools write every whole number with a point."""
    if not isfinite(number := float(text)):
        raise ValueError(f"{text} is no figure")
    return int(number) if number.is_integer() else number


def _cleaned(value: Any) -> Any:
    """Returns a JSON value with `clean` applied to each text and key."""
    if isinstance(value, dict):
        return {clean(key): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return clean(value) if isinstance(value, str) else value


def _faults(analysis: shape.Analysis) -> Iterator[str]:
    """Yields what is wrong beyond types and ranges. A check may rely on those before it, so take only the first."""
    for number, device in enumerate(analysis.devices):
        yield from (f"in devices[{number}], {fault}" for fault in _faults_of_sums(device))
    if not (baseline := analysis.baseline):
        return
    if [(one.rank, one.device) for one in analysis.devices] != [(one.rank, one.device) for one in baseline.devices]:
        yield "its devices are not those under `baseline`"
    for number, timing in enumerate(baseline.timings):
        yield from (f"in baseline.timings[{number}], {fault}" for fault in _faults_of_steps(timing))
    known = {framework.name for framework in FRAMEWORKS}
    for job in baseline.jobs:
        yield from (f"this tracekit knows no framework {name!r}" for name in job.frameworks if name not in known)
    for number, (device, stored) in enumerate(zip(analysis.devices, baseline.devices, strict=True)):
        yield from (f"in devices[{number}], {fault}" for fault in _faults_of_device(device, stored, baseline))
    reported = {one.finding: one.code for one in baseline.raised if isinstance(one.finding, int)}
    if reported != {number: finding.code for number, finding in enumerate(analysis.findings)}:
        yield "its findings are not those under `baseline`"
    if any(one.device >= len(baseline.devices) for one in baseline.raised):
        yield "a finding is of a device that it lacks"


def _faults_of_sums(device: shape.Device) -> Iterator[str]:
    peak, oom, time = device.peak, device.oom, device.time
    if peak and sum(peak.by_category.values()) != peak.bytes:
        yield "the categories do not sum to the peak"
    if oom and sum(oom.by_category.values()) != oom.live_bytes:
        yield "the categories do not sum to the live bytes"
    if time and not (time.by_part.keys() <= set(PARTS) and _agree(fsum(time.by_part.values()), time.step_ms)):
        yield "the parts do not sum to the step"


def _faults_of_steps(timing: shape.Timing) -> Iterator[str]:
    optional = len(timing.repeats), len(timing.step_names), len(timing.step_operators)
    counts = {*map(len, timing.steps.values()), *filter(None, optional)}
    if len(counts) != 1 or not any(map(any, timing.steps.values())):
        yield "the lists do not all have an item for each step"
    if not (timing.steps.keys() <= set(PARTS) and timing.idle_by_cause.keys() <= set(CAUSES)):
        yield "a part of the step is unknown"
    if any(one.exposed > one.busy + _ROUNDING_MS for one in timing.traffic):
        yield "the GPU waits for a copy or a collective for longer than it runs"


def _faults_of_device(device: shape.Device, stored: shape.Measurements, baseline: shape.Baseline) -> Iterator[str]:
    timings = [position for position in (stored.time, stored.logged_time) if position is not None]
    if stored.job >= len(baseline.jobs) or any(position >= len(baseline.timings) for position in timings):
        yield "a job or a timing is missing from `baseline`"
    if (stored.footprint or stored.nodes) and not device.peak:
        yield "the peak is missing"
    if (device.time is None) != (stored.time is None):
        yield "the time is not that under `baseline`"
    if device.time and stored.time is not None and not _is_mean_of(device.time, baseline.timings[stored.time]):
        yield "the time is not the mean of the steps under `baseline`"


def _is_mean_of(time: shape.Time, timing: shape.Timing) -> bool:
    means = {part: _mean(lengths, timing.repeats) for part, lengths in timing.steps.items()}
    if time.untraced and timing.untraced:
        stated = {"usual": time.untraced.step_ms, "mean": time.untraced.mean_ms}
        if not _all_agree(stated, {"usual": fmean(timing.untraced.medians), "mean": fmean(timing.untraced.means)}):
            return False
    return _all_agree(time.by_part, means) and bool(time.untraced) == bool(timing.untraced)


def _mean(lengths: list[float], repeats: list[int]) -> float:
    if not repeats:
        return fmean(lengths)
    return fsum(length * count for length, count in zip(lengths, repeats, strict=True)) / sum(repeats)


def _all_agree(a: Mapping[str, float], b: Mapping[str, float]) -> bool:
    return all(_agree(a.get(key, 0), b.get(key, 0)) for key in {*a, *b})


def _agree(a: float, b: float) -> bool:
    return isclose(a, b, abs_tol=_ROUNDING_MS)
