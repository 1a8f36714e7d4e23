"""Layers wait for their weights."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.changes.lateness import without_waiting
from tracekit.device import Device
from tracekit.findings import wording
from tracekit.findings.exposed_communication import WORTH_HIDING
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.deepspeed import config_keys
from tracekit.timing.step_time import Timing, Traffic
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.frameworks import FSDP

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
Under ZeRO-3 and FSDP each layer's weights are gathered from other ranks, or fetched from the host,
before it runs. That costs nothing while it overlaps the layer before. This finding counts the
all-gathers and pinned uploads of forward and backward during which no kernel ran. One run raises it
when they are {_SHARE_OF_STEP:.0%} of a step.

ZeRO-3 overlaps them only with overlap_comm, and only as far ahead as stage3_prefetch_bucket_size
allows. Too large a value hurts as well: a layer waits for everything queued on the fetching stream,
weights for later layers included. A slower rank also shows as a long all-gather on the others."""

# These are chosen too. A prefetch this many times the default is too large, and is not doubled again.
_FAR_ABOVE_DEFAULT = 4
# Fetching has become slower from this ratio.
_SLOWER = 1.05
# Waiting is new if there was less than this share of the rise before.
_NEW_SHARE = 0.1


def weight_uploads(device: Device, time: Timing) -> Traffic:
    """Returns the pinned uploads of weights. There are none where the config keeps the weights on the GPU."""
    if device.facts.config and not device.facts.offload_param:
        return Traffic(step_parts.TO_DEVICE)
    return time.moved(step_parts.TO_DEVICE, pinned=True, fetch=True)


def _fetched(device: Device, time: Timing) -> Traffic:
    """Returns the uploads and the all-gathers of weights together. Its `size` is that of the uploads alone."""
    uploads, gathers = weight_uploads(device, time), time.moved(step_parts.COMMUNICATION, fetch=True)
    return Traffic(
        step_parts.TO_DEVICE,
        size=uploads.size,
        busy=uploads.busy + gathers.busy,
        exposed=uploads.exposed + gathers.exposed,
        critical=uploads.critical + gathers.critical,
    )


def _fixes(device: Device, time: Timing, earlier: Device | None = None) -> list[Fix]:
    fetched = _fetched(device, time)
    free_compute = time.of(step_parts.COMPUTE) - (fetched.busy - fetched.exposed)
    if free_compute < WORTH_HIDING * fetched.exposed:
        # Fetching earlier only helps where there is compute to hide it behind.
        link = for_speed.CHECK_THE_LINK() if fetched.size else for_speed.CHECK_THE_NETWORK()
        return [for_speed.HIDE_FETCHES(), link]
    gain = min(fetched.critical, free_compute)
    if device.facts.strategy == FSDP:
        return [with_gain(for_speed.PREFETCH_FURTHER(), gain)]
    earlier_fetches = for_speed.OVERLAP_COLLECTIVES(), _prefetch_size_fix(device, earlier)
    return [*(with_gain(fix, gain) for fix in earlier_fetches), for_speed.HIDE_FETCHES()]


def _prefetch_size_fix(device: Device, earlier: Device | None) -> Fix:
    """Suggests another size for ZeRO-3's prefetch.

    Too little leaves the GPU idle, and too much queues the next layer's weights behind later ones.
    """
    configs = device.facts.config, earlier.facts.config if earlier else None
    now, was = (config.count(config_keys.PREFETCH) if config else None for config in configs)
    default = int(config_keys.DEFAULTS[config_keys.PREFETCH])
    if now is None:
        return for_speed.TRY_DEFAULT_PREFETCH(size=default)
    if was is not None and now != was:
        return for_speed.RESTORE_PREFETCH(present=now, size=was)
    return for_speed.TRY_PREFETCH(
        present=now, size=2 * now if default <= now < _FAR_ABOVE_DEFAULT * default else default
    )


def _evidence(fetched: Traffic) -> str:
    uploaded = f", with {wording.volume(fetched)} from the host" if fetched.size else ""
    return (
        f"fetching takes {format_ms(fetched.busy)} a step{uploaded}; "
        f"{1 - fetched.exposed / fetched.busy:.0%} overlaps compute"
    )


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (fetched := _fetched(device, time)).exposed <= _SHARE_OF_STEP * time.step or not fetched.busy:
        return None
    title = f"Layers wait for their weights: {wording.of_step(fetched.exposed, time)}"
    return Claim("warning", title, (_evidence(fetched),), _fixes(device, time), ms=fetched.exposed)


def gaps_from_late_fetches(time: TimeChange) -> float:
    """Returns the gaps that follow when a weight was not prefetched, and the host cannot queue kernels ahead."""
    before, after = _fetched(time.a, time.before), _fetched(time.b, time.after)
    if wording.more_syncs(time) and after.busy > _SLOWER * before.busy > 0:
        return max(0, time.rise(step_parts.OTHER))
    return 0


def uploads_of_new_offload(time: TimeChange) -> float:
    """Returns the new wait for weights where FSDP's one switch has moved both them and the optimizer to the host."""
    is_new = time.before.host_optimizer is None and time.matters(time.rise(step_parts.CPU_OPTIMIZER))
    if not is_new or time.b.facts.strategy != FSDP:
        return 0
    return max(0, weight_uploads(time.b, time.after).exposed - weight_uploads(time.a, time.before).exposed)


def _on_time_change(time: TimeChange) -> Claim | None:
    before, after = _fetched(time.a, time.before), _fetched(time.b, time.after)
    uploads = weight_uploads(time.b, time.after).exposed - weight_uploads(time.a, time.before).exposed
    gathers = without_waiting(time, after.exposed - before.exposed - uploads)
    rise = uploads + gathers + gaps_from_late_fetches(time) - uploads_of_new_offload(time)
    if not time.matters(rise) or not after.busy:
        return None
    evidence = [f"waiting went from {format_ms(before.exposed)} to {format_ms(after.exposed)}", _evidence(after)]
    if gaps := gaps_from_late_fetches(time):
        evidence.append(f"{wording.more_syncs(time)}, which leaves {format_ms(gaps)} more of gaps")
    title = (
        "Layers wait longer for their weights"
        if before.exposed > _NEW_SHARE * rise
        else "Layers now wait for their weights"
    )
    return Claim("warning", title, evidence, _fixes(time.b, time.after, time.a), ms=rise)


CHECK = Check(
    "exposed-parameter-fetch",
    "Layers wait for their weights to arrive",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
)
