"""Steps became slower at some point of the run."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from tracekit.device import Device
from tracekit.evidence.series import Series
from tracekit.findings.finding import Check, Claim
from tracekit.findings.needs import Need
from tracekit.fix_catalogue import for_evidence, for_room
from tracekit.timing.from_series import without_warm_up
from tracekit.timing.slowdown import (
    LEAST_PASSING_SHARE,
    LEAST_RATIO,
    LEAST_STEPS,
    Slowdown,
    can_be_judged,
    find_slowdown,
)
from tracekit.units import format_bytes, format_duration, format_ms

_EXPLANATION = f"""\
From some step on, the usual step takes {LEAST_RATIO - 1:.0%} longer or more, for at least {LEAST_STEPS} steps, at
once or gradually. If the run recovers, the slow stretch must be {LEAST_PASSING_SHARE:.0%} of it.

It needs the times of the whole run: a recording, or a log with DeepSpeed's timers, Megatron's or
ms-swift's reports, or a progress bar. Warm-up, pauses for evaluation and saving, and times that only
swing do not count. Nor do steps that do more work, where the input gives their samples or tokens. A
log seldom does, so a schedule of longer sequences may raise it.

A sudden change usually comes from outside: another job on the machine, a GPU that throttles, a slower
link or disk. A gradual one usually comes from something that the job keeps adding to."""

_PARTS = {"forward_ms": "forward", "backward_ms": "backward", "optimizer_ms": "the optimizer"}
# A part of the step, or the memory, is named if it grew by this share. It is chosen.
_NOTABLE_SHARE = 0.1


def timed_series(device: Device) -> Series | None:
    """Returns the most exact series that is long enough to judge, without its warm-up."""
    return next(filter(can_be_judged, (without_warm_up(series)[0] for series in device.series)), None)


def _on_device(device: Device) -> Claim | None:
    series = timed_series(device)
    found = find_slowdown(series) if series else None
    if not (series and found and (levels := found.levels("median_ms"))):
        return None
    before, after = levels
    change = f"from {format_ms(before)} to {format_ms(after)}, {after / before:.1f}x as long"
    when = f"gradually, from about step {found.first_step:,}" if found.is_gradual else _from_step(found)
    until = "" if found.last_step is None else f", until step {found.last_step:,}"
    evidence = [f"that has cost {format_duration(found.lost_ms)}, according to {series.source}"]
    evidence += [*_parts_that_grew(found, after - before), *_memory(device, found)]
    start = found.after["step"][0]
    fixes = [for_evidence.TRACE_BOTH_SPEEDS(step=start), for_evidence.LOOK_AT_THE_MACHINE()]
    if found.is_gradual:
        fixes = [for_room.FIND_WHAT_GROWS(), fixes[0]]
    return Claim(
        "warning",
        f"Steps slowed down {when}{until}: {change}",
        evidence,
        fixes,
        ms=after - before,
        is_over_the_run=True,
    )


def _from_step(found: Slowdown) -> str:
    is_exact = found.after["steps"][0] == 1
    return f"{'at' if is_exact else 'at about'} step {found.first_step:,}"


def _parts_that_grew(found: Slowdown, rise: float) -> Iterator[str]:
    parts = {name: levels for column, name in _PARTS.items() if (levels := found.levels(column))}
    grown = {name: levels for name, levels in parts.items() if levels[1] - levels[0] >= _NOTABLE_SHARE * rise}
    if grown:
        yield ", ".join(f"{name} from {format_ms(low)} to {format_ms(high)}" for name, (low, high) in grown.items())


def _memory(device: Device, found: Slowdown) -> Iterator[str]:
    """Says whether the memory rose with the time. A cache that nears the GPU's size has to be flushed."""
    step = pl.col("step")
    for series in device.series:
        for name in ("allocated", "reserved"):
            sides = step < found.first_step, step >= found.after["step"][0]
            before, after = (series.rows.filter(side)[f"{name}_bytes"].median() for side in sides)
            if isinstance(before, float) and isinstance(after, float) and after > (1 + _NOTABLE_SHARE) * before:
                yield f"{name} memory rose too, from {format_bytes(before)} to {format_bytes(after)}"
                return


CHECK = Check(
    "slowdown",
    "Steps became slower during the run",
    _EXPLANATION,
    on_device=_on_device,
    comes_first=True,
    needs=Need(
        "long-series",
        f"the times of {2 * LEAST_STEPS} steps",
        "Give the whole log, with its progress bar or timers, or run the job under `tracekit record`",
        timed_series,
        one_rank_is_enough=True,
    ),
)
