"""Thresholds that fail a CI job."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracekit.errors import TracekitError
from tracekit.units import format_bytes, format_ms, parse_bytes

if TYPE_CHECKING:
    from tracekit.comparison import Comparison

REGRESSION = "regression"
FORMS = "regression, peak=5%, peak=500MiB, reserved=5%, step-time=10% or step-time=20ms"
_NEEDS = {REGRESSION: "memory or step time", "peak": "a peak", "reserved": "reserved memory", "step-time": "step time"}
_GATE = re.compile(r"(peak|reserved|step-time)\s*=\s*(\d{1,15}(?:\.\d+)?)\s*(%|[A-Za-z]+)")


@dataclass(frozen=True)
class Gate:
    text: str
    measure: str
    limit: float = 0
    relative: bool = False

    @classmethod
    def parse(cls, text: str) -> Gate:
        """Raises ValueError."""
        if text == REGRESSION:
            return cls(text, text)
        if match := _GATE.fullmatch(text.strip()):
            measure, number, unit = match.groups()
            if unit == "%":
                return cls(text, measure, float(number) / 100, relative=True)
            if measure != "step-time":
                with suppress(ValueError):
                    return cls(text, measure, parse_bytes(number + unit))
            elif unit in ("ms", "s"):
                return cls(text, measure, float(number) * (1000 if unit == "s" else 1))
        raise ValueError(f"{text!r} is not one of {FORMS}")

    def tripped_by(self, comparison: Comparison) -> str | None:
        """Why it trips, if it does. A change within the spread of the runs' steps never trips one."""
        memory, time = comparison.change.memory, comparison.change.time
        if comparison.newly_fails:
            return f"{self.text}: {comparison.trade}"
        if error := next((error for run in comparison.runs for error in run.lost.values()), None):
            raise TracekitError(error.path, f"a gate needs every rank, and {error.cause}", error.remedy)
        if self.measure == REGRESSION and (memory or time or comparison.rate):
            return f"{self.text}: {comparison.trade}" if comparison.regression else None
        rise: float
        base: float
        if self.measure == "step-time" and time:
            rise, base, real, shown = time.delta, time.before.step, time.worse, format_ms(time.delta)
        elif self.measure == "peak" and memory and not memory.at_dump:
            # Memory repeats exactly, so a limit below the floor for noise means what it says.
            rise, base, shown = memory.delta, memory.before.size, format_bytes(memory.delta)
            real = rise > (memory.spread if memory.measured_alike else memory.noise) and not memory.a.failed
        elif self.measure == "reserved" and memory and memory.reserved_delta is not None:
            rise, base = memory.reserved_delta, memory.a.peak_reserved or 0
            real, shown = rise > memory.spread and not memory.a.failed, format_bytes(rise)
        else:
            remedy = "Record that in both runs, or drop this gate"
            raise TracekitError(f"--fail-on {self.text}", f"the runs do not both give {_NEEDS[self.measure]}", remedy)
        if real and rise > self.limit * (base if self.relative else 1):
            return f"{self.text}: {self.measure} rose by {shown}" + (f" ({rise / base:.1%})" if base else "")
        return None
