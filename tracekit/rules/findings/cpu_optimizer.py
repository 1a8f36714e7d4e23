"""The optimizer runs on the host, and the GPU waits for it."""

from __future__ import annotations

from tracekit.changes import TimeChange
from tracekit.device import Device
from tracekit.rules.findings import exposed_copies, wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m
from tracekit.units import format_ms

_EXPLANATION = """\
With offload_optimizer the step runs on the host: Adam itself, and the casts, scaling and zeroing
around it. The GPU has nothing to do meanwhile. One run raises this when that work is 30% of a step.
A diff raises it when the work is new, together with the gradient and weight copies that offload
brings, or when the same work has become slower.

It is bound by the host's cores and memory bandwidth. A trace does not hold the thread count, so a
slowdown of all its operations alike is put down to threads as an inference. torchrun sets
OMP_NUM_THREADS to 1 unless it is set already."""

_SHARE = 0.3
_THREADS = "give each rank more cores: set OMP_NUM_THREADS, or launch with deepspeed --bind_cores_to_rank"
_FEWER_STEPS = "raise gradient_accumulation_steps, so that the optimizer runs less often"
_NO_OFFLOAD = 'if its state fits on the GPU, set zero_optimization.offload_optimizer.device to "none"'


def _faster_build(device: Device, time: m.Timing) -> list[str]:
    if device.job.scalar_adam:
        return ["rebuild DeepSpeed's cpu_adam on this machine: the log says that it has no vector instructions"]
    if not time.from_log and "CPU" not in (time.host_optimizer or ""):
        return [f"use DeepSpeedCPUAdam in place of torch's {time.host_optimizer}"]
    return []


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or not device.is_gpu or time.of(m.CPU_OPTIMIZER) < _SHARE * time.step or not time.step:
        return None
    length = time.of(m.CPU_OPTIMIZER)
    evidence = [wording.lengths(time.operators_of(m.CPU_OPTIMIZER))]
    evidence += [f"the host ran with {device.job.threads} threads"] * bool(device.job.threads)
    return Claim(
        "warning",
        f"The GPU waits for the optimizer on the host: {wording.of_step(length, time)}",
        tuple(evidence),
        (*_faster_build(device, time), _THREADS, _FEWER_STEPS, _NO_OFFLOAD),
        ms=length,
    )


def _on_change(time: TimeChange) -> Claim | None:
    rise, before, after = time.rise(m.CPU_OPTIMIZER), time.before, time.after
    if not time.matters(rise) or not time.b.is_gpu:
        return None
    evidence = [wording.lengths(time.risers(m.CPU_OPTIMIZER), change=True)]
    if before.host_optimizer is None:
        moving = max(0, exposed_copies.added_wait(time))
        evidence += [f"{format_ms(moving)} more of gradient and weight copies with no kernel running"] * (moving > 1)
        fixes = (*_faster_build(time.b, after), _NO_OFFLOAD, _FEWER_STEPS, _THREADS)
        return Claim("warning", "The optimizer now runs on the host", tuple(evidence), fixes, ms=rise + moving)
    threads = time.a.job.threads, time.b.job.threads
    ranks = time.a.settings.world_size, time.b.settings.world_size
    if threads[0] and threads[1] and threads[1] < threads[0]:
        evidence.append(f"the host's threads fell from {threads[0]} to {threads[1]}")
    elif before.host_optimizer != after.host_optimizer:
        evidence.append(f"the optimizer went from {before.host_optimizer} to {after.host_optimizer}")
    elif ranks[0] and ranks[1] and ranks[1] < ranks[0]:
        evidence.append(f"each rank steps a larger shard: there are {ranks[1]}, against {ranks[0]}")
    elif not after.from_log:
        evidence.append(
            "the same operations take longer: fewer or busier cores, by inference (traces hold no thread count)"
        )
    title = (
        "The optimizer on the host takes "
        f"{after.of(m.CPU_OPTIMIZER) / max(before.of(m.CPU_OPTIMIZER), 1e-3):.1f}x as long"
    )
    return Claim("warning", title, tuple(evidence), (*_faster_build(time.b, after), _THREADS), ms=rise)


CHECK = Check(
    "cpu-optimizer", "The GPU waits for an optimizer on the host", _EXPLANATION, _on_device, on_time_change=_on_change
)
