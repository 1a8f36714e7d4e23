"""The allocator gives memory back to the driver and asks for it again, step after step."""

from __future__ import annotations

import re

from tracekit.changes import Change, TimeChange
from tracekit.device import Device
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m
from tracekit.units import plural

_EXPLANATION = """\
In a steady step the caching allocator never calls the driver. cudaFree waits for the GPU and
cudaMalloc is slow, so calling them in every step costs time. Either the program calls
torch.cuda.empty_cache(), or the GPU is so full that the allocator flushes its cache to serve a request.

One run raises this when it frees in every step and those calls leave the GPU idle for 3% of it, or
when DeepSpeed's log warns of cache flushes in more than one step."""

_SHARE = 0.03
_NEARLY_FULL = 0.9
_GIVES_BACK = re.compile("Free|Unmap|Release|Unregister")
_NO_EMPTY_CACHE = "remove torch.cuda.empty_cache() from the loop (torch_empty_cache_steps, in the Trainer)"


def _calls(time: m.Timing) -> str:
    return ", ".join(f"{count:.0f} {name}" for name, count in time.allocator_calls.items() if count >= 0.5) or "none"


def _frees(time: m.Timing) -> float:
    return sum(count for name, count in time.allocator_calls.items() if _GIVES_BACK.search(name))


def _fixes(device: Device, flushes: bool = False) -> tuple[str, ...]:
    room = ["lower the peak, with a smaller micro-batch or checkpointing, so that the cache need not be flushed"]
    if not device.settings.expandable_segments:
        room.insert(0, "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
    if flushes or (device.peak_reserved or 0) > _NEARLY_FULL * (device.capacity or 1 << 62):
        return tuple(room)
    return (_NO_EMPTY_CACHE,) if device.peak_reserved and device.capacity else (_NO_EMPTY_CACHE, *room)


def _on_device(device: Device) -> Claim | None:
    time, flushes = device.steady_time, device.log.cache_flushes if device.log else []
    if time and len(time.steps) > 1 and _frees(time) >= 1 and time.of(m.ALLOCATOR) > _SHARE * time.step:
        title = f"The allocator calls the driver in every step: {wording.of_step(time.of(m.ALLOCATOR), time)}"
        fixes = _fixes(device, bool(flushes))
        return Claim("warning", title, (f"per step: {_calls(time)}",), fixes, ms=time.of(m.ALLOCATOR))
    if len(flushes) > 1:
        evidence = f"DeepSpeed counted {sum(flushes):,} flushes in {plural(len(flushes), 'step')}"
        return Claim(
            "warning", "The allocator keeps flushing its cache for want of room", (evidence,), _fixes(device, True)
        )
    return None


def _on_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := time.rise(m.ALLOCATOR)):
        return None
    evidence = f"per step: {_calls(time.after)}; before: {_calls(time.before)}"
    if _frees(time.after) < 0.5:
        fix = "profile later steps, or keep shapes steady"
        return Claim("warning", "The allocator's cache is still growing", (evidence,), (fix,), ms=rise)
    return Claim("warning", "The allocator now calls the driver in every step", (evidence,), _fixes(time.b), ms=rise)


def _in_logs(change: Change) -> Claim | None:
    """A log's timers do not say how long the flushes took."""
    slower = change.time is not None and change.time.after.from_log and change.time.worse
    return _on_device(change.b) if slower and not _on_device(change.a) else None


CHECK = Check(
    "allocator-churn",
    "The allocator frees and allocates in every step",
    _EXPLANATION,
    _on_device,
    on_change=_in_logs,
    on_time_change=_on_change,
)
