"""The allocator gives memory back to the driver and asks for it again, step after step."""

from __future__ import annotations

import re

from tracekit.changes.deltas import DevicePair, TimeChange
from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_evidence, for_room, for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.prose import plural
from tracekit.timing.step_time import Timing
from tracekit.units import format_bytes
from tracekit.vocabulary import step_parts

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.03

_EXPLANATION = f"""\
In a steady step the caching allocator never calls the driver. cudaFree waits for the GPU and
cudaMalloc is slow, so calling them in every step costs time. Either the program calls
torch.cuda.empty_cache(), or the GPU is so full that the allocator flushes its cache to serve a request.

One run raises this when it frees in every step and those calls leave the GPU idle for {_SHARE_OF_STEP:.0%} of it, or
when the log warns of it more than once: DeepSpeed's cache flushes, torchtitan's allocation retries, or
torch's "memory allocation failed with OOM". The allocator recovers from these, so none is a failure."""

# From this share of the GPU reserved, the allocator flushes for want of room. It is chosen.
_NEARLY_FULL = 0.9
# Calls are means per step, and fewer than this would be shown as none.
_LEAST_CALLS = 0.5
_GIVES_BACK = re.compile("Free|Unmap|Release|Unregister")


def _calls(time: Timing) -> str:
    return (
        ", ".join(f"{count:.0f} {name}" for name, count in time.allocator_calls.items() if count >= _LEAST_CALLS)
        or "none"
    )


def _frees(time: Timing) -> float:
    return sum(count for name, count in time.allocator_calls.items() if _GIVES_BACK.search(name))


def _fixes(device: Device, flushes: bool = False) -> list[Fix]:
    gain = device.time.of(step_parts.ALLOCATOR) if device.time else 0
    room = [for_room.EXPANDABLE_SEGMENTS(), with_gain(for_speed.LOWER_THE_PEAK(), gain)]
    keep_the_cache = with_gain(for_speed.NO_EMPTY_CACHE(), gain)
    if flushes:
        return room
    if not (device.peak_reserved and device.capacity):
        return [keep_the_cache, *room]
    within_reach = min(device.capacity - device.held_by_others, device.facts.memory_cap or device.capacity)
    return room if device.peak_reserved > _NEARLY_FULL * within_reach else [keep_the_cache]


def _on_device(device: Device) -> Claim | None:
    time, log = device.steady_time, device.log
    flushes = log.retries if log else None
    waiting = time.of(step_parts.ALLOCATOR) if time else 0
    if time and len(time.steps) > 1 and _frees(time) >= 1 and waiting > _SHARE_OF_STEP * time.step:
        title = f"The allocator calls the driver in every step: {wording.of_step(waiting, time)}"
        return Claim("warning", title, (f"per step: {_calls(time)}",), _fixes(device, bool(flushes)), ms=waiting)
    # The allocator also retries just before it gives up, and then the failure is the news.
    if log and flushes and flushes.reports > 1 and not device.failed:
        evidence = [f"{flushes.source} reports {flushes.count:,} retries, in {plural(flushes.reports, 'warning')}"]
        if log.reserved and log.capacity:
            evidence.append(f"{format_bytes(log.reserved)} is reserved, {log.reserved / log.capacity:.0%} of the GPU")
        title = "The allocator keeps flushing its cache for want of room"
        return Claim("warning", title, evidence, _fixes(device, flushes=True))
    return None


def _on_time_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := time.rise(step_parts.ALLOCATOR)):
        return None
    evidence = f"per step: {_calls(time.after)}; before: {_calls(time.before)}"
    if _frees(time.after) < _LEAST_CALLS:
        fix = for_evidence.PROFILE_LATER_STEPS()
        return Claim("warning", "The allocator's cache is still growing", (evidence,), (fix,), ms=rise)
    return Claim("warning", "The allocator now calls the driver in every step", (evidence,), _fixes(time.b), ms=rise)


def _on_change(change: DevicePair) -> Claim | None:
    """Compares two logs, whose timers show that B is slower, but not how long its cache flushes took."""
    slower = change.time is not None and change.time.after.from_log and change.time.worse
    return _on_device(change.b) if slower and not _on_device(change.a) else None


CHECK = Check(
    "allocator-churn",
    "The allocator frees and allocates in every step",
    _EXPLANATION,
    on_device=_on_device,
    on_change=_on_change,
    on_time_change=_on_time_change,
    needs=needs.SEVERAL_STEPS,
)
