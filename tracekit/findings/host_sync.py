"""The host stops to read from the GPU, which then has nothing queued."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import wording
from tracekit.findings.exposed_parameter_fetch import gaps_from_late_fetches
from tracekit.findings.finding import Check, Claim, Severity, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.timing.idle import BULK_BYTES
from tracekit.timing.step_time import SyncPoint, Timing
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary import step_parts

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
.item(), .cpu(), an `if` on a tensor, nonzero() and torch.cuda.synchronize() all wait until the GPU has
finished everything before them. The GPU then idles until the host has launched something again. One run
raises this when those gaps are {_SHARE_OF_STEP:.0%} of a step. A diff raises it when the host stops more often, and
the gaps grew. Waits for copies of {format_bytes(BULK_BYTES)} or more belong to the findings on copies.

A stop also costs the host its lead over the GPU. So the gain of a fix includes the later gaps for
want of launches, as far as the time that the host was blocked would have covered them."""

# Counts of calls are means per step, and this many more would be shown as one.
_ONE_MORE = 0.5
_SYNC_POINTS_NAMED = 2
# What a program writes, for the operators that stop most often.
_AS_WRITTEN = {
    "aten::item": ".item()",
    "aten::_local_scalar_dense": ".item()",
    "aten::is_nonzero": "an `if` on a tensor",
    "aten::to": ".cpu(), .tolist() or .to()",
    "aten::index": "indexing by a mask",
    "aten::index_put_": "assigning through a mask",
    "cudaDeviceSynchronize": "torch.cuda.synchronize()",
    "hipDeviceSynchronize": "torch.cuda.synchronize()",
}
_COPIES = ("aten::to", "aten::copy_", "aten::_to_copy")
_READS = ("aten::item", "aten::_local_scalar_dense", "aten::is_nonzero", "aten::equal", "aten::allclose")


def _reads(time: Timing) -> list[SyncPoint]:
    """Returns the points at which the host waits to read a value, and not for a large copy."""
    return [point for point in time.sync_points if not point.bulk]


def _totals(time: Timing) -> SyncPoint:
    reads = _reads(time)
    count, gap, blocked = (sum(getattr(point, name) for point in reads) for name in ("count", "gap", "blocked"))
    return SyncPoint("", None, False, count, gap, blocked)


def _describe(point: SyncPoint) -> str:
    what = f"{_AS_WRITTEN[point.operator]} ({point.operator})" if point.operator in _AS_WRITTEN else point.operator
    where = f" in {point.place}" if point.place else ""
    how_often = "once" if round(point.count, 1) == 1 else f"{round(point.count, 1):,g} times"
    return f"{what}{where}: {how_often} a step, leaving the GPU idle for {format_ms(point.gap)}"


def _fixes(point: SyncPoint, time: Timing, gain: float) -> list[Fix]:
    if point.operator in _READS:
        fix = for_speed.READ_ONCE()
    elif point.operator in _COPIES:
        fix = for_speed.COPY_WITHOUT_BLOCKING()
    elif point.operator.startswith("aten::"):
        fix = for_speed.KEEP_SHAPES_FIXED(operator=point.operator)
    else:
        fix = for_speed.NO_SYNCHRONIZE()
    return [with_gain(fix, gain)] if time.with_stacks else [with_gain(fix, gain), for_speed.FIND_THE_STOPS()]


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (total := _totals(time)).gap <= _SHARE_OF_STEP * time.step:
        return None
    reads = _reads(time)
    gain = total.gap + min(total.blocked, time.other_by_cause[step_parts.LAUNCH])
    title = f"The host waits to read results back, and the GPU then idles: {wording.of_step(total.gap, time)}"
    evidence = [_describe(point) for point in reads[:_SYNC_POINTS_NAMED]]
    severity: Severity = "warning" if time.marked and not time.with_stacks else "info"
    return Claim(severity, title, evidence, _fixes(reads[0], time, gain), ms=total.gap)


def _grown(time: TimeChange) -> Sequence[SyncPoint]:
    """Returns B's reads by the operators that block more often than in A. Lines move, so they are not compared."""

    def count(side: Timing, operator: str) -> float:
        return sum(point.count for point in _reads(side) if point.operator == operator)

    reads = _reads(time.after)
    return [one for one in reads if count(time.after, one.operator) - count(time.before, one.operator) >= _ONE_MORE]


def _on_time_change(time: TimeChange) -> Claim | None:
    before, after, grown = _totals(time.before), _totals(time.after), _grown(time)
    if not grown or gaps_from_late_fetches(time) or time.after.with_stacks != time.before.with_stacks:
        return None
    # The host's wait may only have moved, from the end of the step to the new stops, and there it costs the lead.
    lost_lead = min(max(0, time.rise_in_gaps(step_parts.LAUNCH)), sum(point.blocked for point in grown))
    if not time.matters(rise := min(after.gap - before.gap + lost_lead, time.rise(step_parts.OTHER))):
        return None
    title = f"The host now stops for the GPU {after.count:,.0f} times a step, against {before.count:,.0f}"
    evidence = [_describe(point) for point in grown[:_SYNC_POINTS_NAMED]]
    return Claim("warning", title, evidence, _fixes(grown[0], time.after, rise), ms=rise)


CHECK = Check(
    "host-sync",
    "Blocking reads leave the GPU idle",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
    symptoms=("host-slowdown",),
)
