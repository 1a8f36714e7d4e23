"""The optimizer runs on the host, and the GPU waits for it."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import exposed_copies, wording
from tracekit.findings.exposed_parameter_fetch import uploads_of_new_offload
from tracekit.findings.finding import Check, Claim, undoing, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.deepspeed import sizing
from tracekit.timing.step_time import Timing
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.3

_EXPLANATION = f"""\
With offload_optimizer the step runs on the host: Adam itself, and the casts, scaling and zeroing around
it. The GPU has nothing to do meanwhile. One run raises this when that work is {_SHARE_OF_STEP:.0%} of a step. A diff
raises it when the work is new, together with the gradient and weight copies that offload brings, or
when the same work has become slower. FSDP's CPU offload moves the weights as well, and the wait for
them is counted here.

It is bound by the host's cores and memory bandwidth. A trace does not hold the thread count, so a
slowdown of all its operations alike is put down to threads as an inference. torchrun sets
OMP_NUM_THREADS to 1 unless it is set already."""


def _faster_build(device: Device, time: Timing) -> list[Fix]:
    """Returns a fix where the host runs a slow implementation of the optimizer."""
    if device.facts.scalar_adam:
        return [for_speed.REBUILD_CPU_ADAM()]
    if not time.from_log and "CPU" not in (time.host_optimizer or ""):
        return [for_speed.USE_CPU_ADAM(optimizer=time.host_optimizer)]
    return []


def _state_may_fit(device: Device) -> bool:
    """Tells whether the GPU has room for what is offloaded, on top of the present peak."""
    if not (device.expected_state and device.peak and device.capacity):
        return False
    offloaded = sum(sizing.on_host(device.expected_state.scenario).values())
    room = min(device.capacity - device.held_by_others, device.facts.memory_cap or device.capacity)
    return (device.peak_reserved or device.peak.size) + offloaded < room


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or not device.is_gpu or time.of(step_parts.CPU_OPTIMIZER) < _SHARE_OF_STEP * time.step or not time.step:
        return None
    length = time.of(step_parts.CPU_OPTIMIZER)
    evidence = [wording.lengths(time.operators_of(step_parts.CPU_OPTIMIZER))]
    if device.facts.threads:
        evidence.append(f"the host ran with {device.facts.threads} threads")
    on_the_gpu = with_gain(for_speed.OPTIMIZER_ON_GPU(), length)
    on_the_host = [
        *_faster_build(device, time),
        for_speed.MORE_CORES(),
        for_speed.FEWER_OPTIMIZER_STEPS(saved=length / 2),
    ]
    return Claim(
        "warning",
        f"The GPU waits for the optimizer on the host: {wording.of_step(length, time)}",
        evidence,
        [on_the_gpu, *on_the_host] if _state_may_fit(device) else [*on_the_host, on_the_gpu],
        ms=length,
    )


def _on_time_change(time: TimeChange) -> Claim | None:
    rise, before, after = time.rise(step_parts.CPU_OPTIMIZER), time.before, time.after
    if not time.matters(rise) or not time.b.is_gpu:
        return None
    evidence = [wording.lengths(time.slower_operators(step_parts.CPU_OPTIMIZER), change=True)]
    if before.host_optimizer is None:
        copying = max(0, exposed_copies.added_copy_wait(time))
        if copying > 1:
            evidence.append(f"{format_ms(copying)} more of gradient and weight copies with no kernel running")
        if uploads := uploads_of_new_offload(time):
            evidence.append(f"the weights are offloaded too, and layers wait {format_ms(uploads)} for them")
        total = min(rise + copying + uploads, time.delta) if uploads else rise + copying
        fixes = (
            *_faster_build(time.b, after),
            with_gain(undoing(for_speed.OPTIMIZER_ON_GPU(), time), min(total, time.delta)),
            for_speed.FEWER_OPTIMIZER_STEPS(saved=rise / 2),
            for_speed.MORE_CORES(),
        )
        return Claim("warning", "The optimizer now runs on the host", evidence, fixes, ms=total)
    threads = time.a.facts.threads, time.b.facts.threads
    ranks = time.a.facts.certain.world_size, time.b.facts.certain.world_size
    if threads[0] and threads[1] and threads[1] < threads[0]:
        evidence.append(f"the host's threads fell from {threads[0]} to {threads[1]}")
    elif before.host_optimizer != after.host_optimizer:
        evidence.append(f"the optimizer went from {before.host_optimizer} to {after.host_optimizer}")
    elif ranks[0] and ranks[1] and ranks[1] < ranks[0]:
        evidence.append(f"each rank steps a larger shard: there are {ranks[1]}, against {ranks[0]}")
    elif not after.from_log:
        evidence.append(
            "the same operations take longer, probably on fewer or busier cores: a trace does not count the threads"
        )
    title = (
        "The optimizer on the host takes "
        f"{after.of(step_parts.CPU_OPTIMIZER) / max(before.of(step_parts.CPU_OPTIMIZER), 1e-3):.1f}x as long"
    )
    return Claim(
        "warning", title, evidence, (*_faster_build(time.b, after), with_gain(for_speed.MORE_CORES(), rise)), ms=rise
    )


CHECK = Check(
    "cpu-optimizer",
    "The GPU waits for an optimizer on the host",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
)
