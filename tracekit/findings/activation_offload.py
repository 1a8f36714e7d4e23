"""Activations go to the host in forward and come back in backward, and the GPU waits for both trips."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import wording
from tracekit.findings.finding import Check, Claim, undoing, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.timing.step_time import ACTIVATIONS, Timing, Traffic
from tracekit.units import format_ms
from tracekit.vocabulary import phases, step_parts
from tracekit.vocabulary.frameworks import FSDP

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
torch's save_on_cpu and offload_wrapper, DeepSpeed's cpu_checkpointing and their kin move saved
activations to the host. They are known by copies that leave the GPU in forward and return at the same
size in backward. One run raises this when the GPU waits on them for {_SHARE_OF_STEP:.0%} of a step, and a diff when
that wait grew, together with the gaps that blocking copies leave.

Checkpointing frees about as much memory for the price of one more forward pass, which is mostly far
less than two trips over PCIe. The gain given for it is the wait less that pass."""

# Pinned copies ran at 44 to 49 GB/s on an H100's and an H200's PCIe 5. This is what half of that, PCIe 4, moves.
_PINNED_BYTES_PER_MS = 23e6
_DIRECTIONS = (step_parts.TO_HOST, step_parts.TO_DEVICE)


def _copies(time: Timing, pinned: bool | None = None) -> Traffic:
    return time.moved_for(ACTIVATIONS, *_DIRECTIONS, pinned=pinned)


def _evidence(time: Timing) -> list[str]:
    out, back = (time.moved_for(ACTIVATIONS, part) for part in _DIRECTIONS)
    memory = ", through pageable memory" if _copies(time, pinned=False).size > _copies(time).size / 2 else ""
    return [
        f"{wording.volume(out)} a step go to the host in forward at {wording.rate(out)}, "
        f"and return in backward at {wording.rate(back)}{memory}",
        f"the copies take {format_ms(_copies(time).busy)}, and the GPU waits for {format_ms(_copies(time).exposed)}",
    ]


def _keep_on_gpu(device: Device) -> Fix:
    config = device.facts.config
    if config and config.get("activation_checkpointing.cpu_checkpointing") is True:
        return for_speed.NO_CPU_CHECKPOINTING()
    if device.facts.strategy == FSDP:
        return for_speed.NO_OFFLOAD_WRAPPER()
    return for_speed.NO_SAVE_ON_CPU()


def _fixes(device: Device, time: Timing, gain: float) -> list[Fix]:
    fixes = [with_gain(_keep_on_gpu(device), gain)]
    forward = time.compute_by_phase.get(phases.FORWARD, 0)
    if not (device.facts.checkpointing or time.recomputed > forward / 2) and gain > forward:
        fixes.append(with_gain(for_speed.RECOMPUTE_INSTEAD(), gain - forward))
    pageable = _copies(time, pinned=False)
    if (faster := pageable.critical - pageable.size / _PINNED_BYTES_PER_MS) > 0:
        fixes.append(with_gain(for_speed.PIN_ACTIVATIONS(), min(gain, faster)))
    hideable = min(gain, _copies(time).critical, time.of(step_parts.COMPUTE))
    return [*fixes, with_gain(for_speed.OVERLAP_ACTIVATIONS(), hideable)]


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (copies := _copies(time)).exposed <= _SHARE_OF_STEP * time.step:
        return None
    title = f"The GPU waits for activations that are offloaded to the host: {wording.of_step(copies.exposed, time)}"
    return Claim("warning", title, _evidence(time), _fixes(device, time, copies.critical), ms=copies.exposed)


def _on_time_change(time: TimeChange) -> Claim | None:
    before, after = _copies(time.before), _copies(time.after)
    if not time.matters(rise := after.exposed - before.exposed):
        return None
    title, evidence = "The GPU waits longer for offloaded activations", _evidence(time.after)
    if not before.count:
        title = "Activations are now offloaded to the host"
        # The host also allocates room for each tensor, and waits for each copy.
        if (gaps := min(time.rise(step_parts.OTHER, step_parts.ALLOCATOR), time.delta - rise)) > time.floor:
            rise += gaps
            evidence.append(f"the gaps between kernels grew by {format_ms(gaps)}")
    keep, *others = _fixes(time.b, time.after, min(rise, time.delta))
    return Claim("warning", title, evidence, [keep if before.count else undoing(keep, time), *others], ms=rise)


CHECK = Check(
    "activation-offload",
    "The GPU waits for activations offloaded to the host",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
    symptoms=("host-slowdown",),
)
