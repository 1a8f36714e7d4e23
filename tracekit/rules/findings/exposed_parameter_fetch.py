"""Layers wait for their weights."""

from __future__ import annotations

from tracekit import ds_config as ds
from tracekit.changes import TimeChange
from tracekit.device import Device
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.settings import FSDP
from tracekit.timing import model as m
from tracekit.units import format_ms, scientific

_EXPLANATION = """\
Under ZeRO-3 and FSDP each layer's weights are gathered from other ranks, or fetched from the host,
before it runs. That costs nothing while it overlaps the layer before. This finding counts the
all-gathers and pinned uploads of forward and backward during which no kernel ran. One run raises it
when they are a tenth of a step.

ZeRO-3 overlaps them only with overlap_comm, and only as far ahead as stage3_prefetch_bucket_size
allows. Too large a value hurts as well: a layer waits for everything queued on the fetching stream,
weights for later layers included. A slower rank also shows as a long all-gather on the others."""

_SHARE = 0.1


def weight_uploads(device: Device, time: m.Timing) -> m.Traffic:
    """Where the config keeps the weights on the GPU, what is uploaded in a pass is something else."""
    if device.settings.config and not device.settings.offload_param:
        return m.Traffic(m.TO_DEVICE)
    return time.moved(m.TO_DEVICE, pinned=True, fetch=True)


def _fetched(device: Device, time: m.Timing) -> m.Traffic:
    uploads, gathers = weight_uploads(device, time), time.moved(m.COMMUNICATION, fetch=True)
    return m.Traffic(
        m.TO_DEVICE,
        size=uploads.size,
        busy=uploads.busy + gathers.busy,
        exposed=uploads.exposed + gathers.exposed,
    )


def _fixes(device: Device, earlier: Device | None = None) -> tuple[str, ...]:
    if device.settings.framework == FSDP:
        return ("prefetch further ahead (forward_prefetch, set_modules_to_forward_prefetch), or wrap larger units",)
    config, old = device.settings.config, earlier.settings.config if earlier else None
    now, was = (one.count(ds.PREFETCH) if one else None for one in (config, old))
    fixes = []
    if not config or config.overlap_comm is False:
        fixes.append("set overlap_comm to true" + ", if it is not" * (not config))
    if now is not None and was is not None and now != was:
        fixes.append(f"set stage3_prefetch_bucket_size back from {scientific(now)} to {scientific(was)}")
    else:
        # Too little leaves the GPU idle, and too much queues the next layer's weights behind later ones.
        default = int(ds.DEFAULTS[ds.PREFETCH])
        if now is None:
            fixes.append(f"try stage3_prefetch_bucket_size at {scientific(default)}, and at twice that")
        else:
            target = 2 * now if default <= now < 4 * default else default
            fixes.append(f"try stage3_prefetch_bucket_size at {scientific(target)}, from {scientific(now)}")
    return (*fixes, "raise the micro-batch size, which gives each fetch more compute to hide behind")


def _evidence(fetched: m.Traffic) -> str:
    uploaded = f", with {wording.volume(fetched)} from the host" * bool(fetched.size)
    return (
        f"fetching takes {format_ms(fetched.busy)} a step{uploaded}; "
        f"{1 - fetched.exposed / fetched.busy:.0%} overlaps compute"
    )


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (fetched := _fetched(device, time)).exposed <= _SHARE * time.step or not fetched.busy:
        return None
    title = f"Layers wait for their weights: {wording.of_step(fetched.exposed, time)}"
    return Claim("warning", title, (_evidence(fetched),), _fixes(device), ms=fetched.exposed)


def stalls(time: TimeChange) -> float:
    """A weight that was not prefetched stops the host, which then cannot queue kernels ahead. The gaps that follow."""
    before, after = _fetched(time.a, time.before), _fetched(time.b, time.after)
    return max(0, time.rise(m.OTHER)) if wording.more_stops(time) and after.busy > 1.05 * before.busy > 0 else 0


def _on_change(time: TimeChange) -> Claim | None:
    before, after = _fetched(time.a, time.before), _fetched(time.b, time.after)
    if not time.matters(rise := after.exposed - before.exposed + stalls(time)) or not after.busy:
        return None
    evidence = [f"waiting went from {format_ms(before.exposed)} to {format_ms(after.exposed)}", _evidence(after)]
    if gaps := stalls(time):
        evidence.append(f"{wording.more_stops(time)}, which leaves {format_ms(gaps)} more of gaps")
    title = (
        "Layers wait longer for their weights" if before.exposed > rise / 10 else "Layers now wait for their weights"
    )
    return Claim("warning", title, tuple(evidence), _fixes(time.b, time.a), ms=rise)


CHECK = Check(
    "exposed-parameter-fetch",
    "Layers wait for their weights to arrive",
    _EXPLANATION,
    _on_device,
    on_time_change=_on_change,
)
