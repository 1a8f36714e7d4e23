"""A gate of `--fail-on`: the figures that it can limit, how its text is parsed, and its outcome."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache

from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.findings import catalogue, needs
from tracekit.findings.finding import Check, needs_of
from tracekit.findings.needs import Need
from tracekit.units import format_bytes, format_ms, parse_bytes

REGRESSION = "regression"
_EXAMPLES_FOR_RUN = "peak=70GiB, reserved=75GiB, host-peak=100GiB, step-time=800ms"
_EXAMPLES_FOR_DIFF = "regression, peak=5%, peak=500MiB, reserved=5%, host-peak=5%, step-time=10%, step-time=20ms"
_LIMIT = re.compile(r"([a-z-]+)\s*=\s*(\d{1,15}(?:\.\d+)?)\s*(%|[A-Za-z]+)")
_MS_PER_UNIT = {"ms": 1, "s": 1000}


@dataclass(frozen=True)
class Measure:
    """A figure that a limit can be put on."""

    name: str
    need: Need  # This is what the input must show for the figure to be exact. Without it, the figure is a lower bound.
    figure_of: Callable[[Device], float | None]
    is_time: bool = False

    def format(self, amount: float) -> str:
        return format_ms(amount) if self.is_time else format_bytes(amount)


def _highest_allocated(device: Device) -> int | None:
    moments = (device.peak, device.oom.moment if device.oom else None)
    return max([device.counted_peak, *(moment.size for moment in moments if moment)]) or None


def _highest_reserved(device: Device) -> int | None:
    return max(device.counted_reserved, device.peak_reserved or 0) or None


def _longest_step(device: Device) -> float | None:
    return max((time.usual_step for time in (device.steady_time, device.logged_time) if time), default=None)


PEAK = Measure("peak", needs.PEAK, _highest_allocated)
RESERVED = Measure("reserved", needs.RESERVED, _highest_reserved)
HOST_PEAK = Measure("host-peak", needs.HOST_PEAK, lambda device: device.facts.host_resident)
STEP_TIME = Measure("step-time", needs.STEP_TIME, _longest_step, is_time=True)
MEASURES = {measure.name: measure for measure in (PEAK, RESERVED, HOST_PEAK, STEP_TIME)}


@cache
def needs_of_gates() -> dict[str, Need]:
    """Returns every kind of evidence that some gate needs, by its name."""
    of_checks = (need for check in catalogue().values() for need in needs_of(check))
    return {need.name: need for need in (*(measure.need for measure in MEASURES.values()), *of_checks)}


@dataclass(frozen=True)
class Limit:
    """The most that a measure may be, or in a diff the most that it may rise by.

    The amount is in bytes or milliseconds, or is a fraction of A's figure if `relative`.
    """

    measure: Measure
    amount: float
    relative: bool = False


@dataclass(frozen=True)
class Gate:
    """One `--fail-on` value: a limit, or the check of a finding. A gate with neither is `regression`."""

    text: str
    limit: Limit | None = None
    check: Check | None = None

    def refusal(self, cause: str, remedy: str) -> TracekitError:
        return TracekitError(f"--fail-on {self.text}", cause, remedy)


def gate_for_diff(text: str) -> Gate:
    """Parses a gate on the change between two runs."""
    return _parse(text, _EXAMPLES_FOR_DIFF)


def gate_for_run(text: str) -> Gate:
    """Parses a gate on one run, and refuses those that have a meaning only between two."""
    gate = _parse(text, _EXAMPLES_FOR_RUN)
    is_absolute = gate.limit and not gate.limit.relative
    if not (is_absolute or (gate.check and is_about_one_run(gate.check))):
        raise gate.refusal("this gate compares two runs", f"Use it with `tracekit diff`, or give {_EXAMPLES_FOR_RUN}")
    return gate


def is_about_one_run(check: Check) -> bool:
    """Tells whether `tracekit analyze` can raise the finding, and not only `tracekit diff`."""
    return bool(check.on_device or check.across_devices)


def _parse(text: str, examples: str) -> Gate:
    text = text.strip()
    if text == REGRESSION:
        return Gate(text)
    if text in catalogue():
        return Gate(text, check=catalogue()[text])
    if limit := _parse_limit(text):
        return Gate(text, limit)
    near = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(text, [*catalogue(), REGRESSION], 1))
    remedy = f"{near}Give one such as {examples}, or a code that `tracekit explain` lists"
    raise Gate(text).refusal("there is no such gate", remedy)


def _parse_limit(text: str) -> Limit | None:
    """Parses text such as peak=70GiB, and returns None if it is no limit."""
    match = _LIMIT.fullmatch(text)
    if not match or match[1] not in MEASURES:
        return None
    measure, number, unit = MEASURES[match[1]], match[2], match[3]
    if unit == "%":
        return Limit(measure, float(number) / 100, relative=True)
    if measure.is_time:
        return Limit(measure, float(number) * _MS_PER_UNIT[unit]) if unit in _MS_PER_UNIT else None
    with suppress(ValueError):
        return Limit(measure, parse_bytes(number + unit))
    return None


class Result(Enum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_JUDGED = "not_judged"


@dataclass(frozen=True)
class Outcome:
    """How a gate was judged, and why."""

    gate: Gate
    result: Result
    reason: str
    refusal: TracekitError | None = None  # The error to exit with. Only a gate that was not judged has one.

    def __str__(self) -> str:
        return f"{self.gate.text}: {self.reason}"
