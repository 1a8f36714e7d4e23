"""Weights are kept on the host, and the GPU waits for them in every forward pass."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.timing.offload import LEAST_LAYERS
from tracekit.timing.step_time import WEIGHTS, Timing, Traffic
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
A device_map with "cpu" or "disk" in it, accelerate's cpu_offload and diffusers' CPU offload keep
weights off the GPU, and upload them for each forward pass. One run raises this when the GPU waits on
those copies for {_SHARE_OF_STEP:.0%} of a step, and a diff when that wait grew, together with the gaps around them.
Pinning the batch does not shorten them.

They are known by uploads that have the shape of a layer's weight, or that come before each of {LEAST_LAYERS} or
more layers in a row. A model that is moved whole shows only in a trace with shapes. The fetches of
ZeRO-3 and FSDP have a finding of their own."""


def _copies(time: Timing) -> Traffic:
    return time.moved_for(WEIGHTS, step_parts.TO_DEVICE, step_parts.TO_HOST)


def _evidence(time: Timing) -> list[str]:
    up, back = (time.moved_for(WEIGHTS, part) for part in (step_parts.TO_DEVICE, step_parts.TO_HOST))
    returning = f", and {wording.volume(back)} go back" if back.count else ""
    return [
        f"{wording.volume(up)} a step come to the GPU in {up.count:,.0f} copies at {wording.rate(up)}{returning}",
        "that they are weights is inferred from the layers that run after them",
    ]


def _fixes(gain: float) -> list[Fix]:
    return [
        with_gain(for_speed.KEEP_WEIGHTS_ON_THE_GPU(), gain),
        for_speed.MAKE_THE_WEIGHTS_FIT(),
        for_speed.SHARE_THE_UPLOADS(),
    ]


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (copies := _copies(time)).exposed <= _SHARE_OF_STEP * time.step:
        return None
    title = f"The GPU waits for weights that are offloaded to the host: {wording.of_step(copies.exposed, time)}"
    return Claim("warning", title, _evidence(time), _fixes(copies.critical), ms=copies.exposed)


def _on_time_change(time: TimeChange) -> Claim | None:
    before, after = _copies(time.before), _copies(time.after)
    rise, evidence = after.exposed - before.exposed, _evidence(time.after)
    if rise <= time.floor:
        return None
    # For each weight the host also runs a hook, waits for the copy, and may empty the allocator's cache.
    gaps = min(time.rise(step_parts.OTHER, step_parts.ALLOCATOR), time.delta - rise)
    if after.count > before.count and gaps > time.floor:
        rise += gaps
        evidence.append(f"the gaps between kernels grew by {format_ms(gaps)}")
    if not time.matters(rise):
        return None
    title = "The GPU waits longer for offloaded weights" if before.count else "Weights are now offloaded to the host"
    return Claim("warning", title, evidence, _fixes(min(rise, time.delta)), ms=rise)


CHECK = Check(
    "weight-offload",
    "The GPU waits for weights offloaded to the host",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
    symptoms=("host-slowdown", "host-sync", "host-bound", "allocator-churn"),
    needs=needs.TRACE,
)
