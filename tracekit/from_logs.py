"""What logs add to the devices that captures gave, and the devices that only a log knows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from tracekit import categories as cat
from tracekit import sizing
from tracekit.device import Device
from tracekit.growth import growth_in_readings
from tracekit.logged import Job, Log, OomMessage, Reading
from tracekit.memory import Moment
from tracekit.oom import verdict_from_message
from tracekit.settings import Settings, settings_from_job
from tracekit.timing import baseline
from tracekit.timing import model as m
from tracekit.units import listed

_STEP_NUMBER = re.compile(r"(?i)(step|iter|iteration|batch|epoch)[ =:#_]*\d+")


def with_logs(devices: Sequence[Device], logs: Sequence[Log], job: Job, notes: list[str]) -> list[Device]:
    devices = list(devices)
    last = {(message.rank, message.device): message for log in logs for message in log.messages}
    for message in last.values():
        # A library's bare error often follows the allocator's own, and is no second failure.
        if message.request or not any(other.request and other.rank == message.rank for other in last.values()):
            _add_failure(devices, message, job, notes)
    if len({log.path.with_suffix("") for log in logs if log.rank is None}) > 1:
        notes.append(f"The logs {listed([log.path.name for log in logs if log.rank is None])} were read as one run.")
    for rank in dict.fromkeys(log.rank for log in logs):
        log = _merged([log for log in logs if log.rank == rank])
        index = _home(devices, rank)
        if index is None:
            devices.append(Device(rank, "cuda:0", settings_from_job(job), job))
        devices[index if index is not None else -1] = _with_log(devices[index if index is not None else -1], log)
    return devices


def _add_failure(devices: list[Device], message: OomMessage, job: Job, notes: list[str]) -> None:
    if message.capacity and (message.allocated or 0) > message.capacity:
        notes.append("PyTorch had allocated more than the GPU holds: the driver probably spilled into host memory.")
    fitting = [index for index, device in enumerate(devices) if _may_be(device, message)]
    if not fitting:
        verdict = verdict_from_message(message)
        name = message.device or "cuda:0"
        devices.append(Device(message.rank, name, settings_from_job(job), job, oom=verdict, capacity=message.capacity))
    elif not any(devices[index].oom for index in fitting):
        devices[fitting[0]] = replace(devices[fitting[0]], oom=verdict_from_message(message))
        if devices[fitting[0]].peak:
            notes.append(
                "The log's out-of-memory error is not in the capture, which ended before it or is of another run."
            )
    elif not any(oom.message for index in fitting if (oom := devices[index].oom)):
        notes.append("The log's out-of-memory message does not match the capture's failure, and was not used.")


def _may_be(device: Device, message: OomMessage) -> bool:
    if None not in (message.rank, device.rank) and message.rank != device.rank:
        return False
    if not device.is_gpu or message.device == "cpu":
        return message.device == device.name
    return message.device in (device.name, None) or (device.peak is None and device.oom is None)


def _home(devices: Sequence[Device], rank: int | None) -> int | None:
    """A log that names no rank is the whole job's, in which only the first rank reports its memory."""
    fitting = [index for index, device in enumerate(devices) if rank is None or device.rank in (rank, None)]

    def preference(index: int) -> tuple[bool, int, int]:
        device = devices[index]
        return not device.is_gpu, device.rank or 0, -(device.peak.size if device.peak else 0)

    return min(fitting, key=preference, default=None)


def _merged(logs: Sequence[Log]) -> Log:
    timed = max(logs, key=lambda log: len(log.timers))
    return replace(
        timed,
        messages=(),
        readings=max((log.readings for log in logs), key=len),
        samples_per_second=max((log.samples_per_second for log in logs), key=len),
        overflows=max(log.overflows for log in logs),
        cache_flushes=max((log.cache_flushes for log in logs), key=len),
        processes=max((log.processes for log in logs), key=len),
        kill=max((log.kill for log in logs if log.kill), key=lambda kill: kill.proof is not None, default=None),
    )


def _with_log(device: Device, log: Log) -> Device:
    log = _merged([device.log, log]) if device.log else log
    device = replace(device, time=device.time or _timing(log, device.settings))
    if device.peak is None and log.readings and device.is_gpu:
        highest = max(log.readings, key=lambda reading: reading.peak)
        reserved = max((reading.reserved or 0 for reading in log.readings), default=0)
        inferred = _inferred_state(device, highest.peak)
        by_category = inferred | {cat.UNKNOWN: highest.peak - sum(inferred.values())}
        peak = Moment(
            size=highest.peak,
            by_category={name: size for name, size in sorted(by_category.items(), key=lambda part: -part[1]) if size},
            inferred=inferred,
            when=f"by the time of {highest.label}",
        )
        note = "The peak is the log's highest reading. Record a snapshot to see what it is made of."
        device = replace(
            device,
            peak=peak,
            peak_reserved=max(reserved, highest.peak) if reserved else None,
            growth=growth_in_readings([_unnumbered(reading) for reading in log.readings]),
            notes=(*device.notes, note),
        )
    if device.growth and device.oom and device.oom.message and not device.oom.composition:
        device = replace(device, oom=verdict_from_message(device.oom.message, device.growth))
    if log.kill and log.kill.cancelled:
        note = "Slurm cancelled the job, so its kill by signal 9 says nothing about memory."
        device = replace(device, notes=(*device.notes, note))
    return replace(device, log=replace(log, readings=[], timers=[]))


def _unnumbered(reading: Reading) -> Reading:
    """Readings labelled "step 1" and "step 2" are taken at the same point of the loop."""
    return replace(reading, label=_STEP_NUMBER.sub(r"\1", reading.label))


def _inferred_state(device: Device, peak: int) -> dict[str, int]:
    """What the config says is there all the time, if that fits in what was measured."""
    state = sizing.on_gpu(device.expectation.plan) if device.expectation else {}
    if device.settings.zero_stage != 3:
        state.pop(cat.GRADIENT, None)
    if device.buckets:
        state[cat.COMM_BUFFER] = device.buckets.size
    return {name: size for name, size in state.items() if size} if sum(state.values()) <= peak else {}


def _timing(log: Log, settings: Settings) -> m.Timing | None:
    lengths = [timers["fwd"] + timers.get("bwd", 0) + timers["step"] for timers in log.timers]
    windows = [
        baseline.Window(f"step {index + 1}", index, index + round(length * 1e6), first_of_job=index == 0)
        for index, length in enumerate(lengths)
    ]
    stepped = [window for window in windows if window.start_ns not in log.skipped]
    if not stepped or not median(lengths):
        return None
    kept, left_out = baseline.choose_baseline(stepped)
    left_out += [window.left_out(baseline.SKIPPED) for window in windows if window.start_ns in log.skipped]
    step_part = m.CPU_OPTIMIZER if settings.offload_optimizer else m.OTHER
    steps = [log.timers[window.start_ns] for window in kept]
    owners = {(m.OTHER, "fwd"), (m.OTHER, "bwd"), (step_part, "step")}
    return m.Timing(
        steps=tuple(
            {
                part: sum(step.get(name, 0) for owner, name in sorted(owners) if owner == part)
                for part in (m.OTHER, step_part)
            }
            for step in steps
        ),
        by_operator={owner: sum(step.get(owner[1], 0) for step in steps) / len(steps) for owner in sorted(owners)},
        left_out=tuple(left_out),
        host_optimizer="the optimizer" if settings.offload_optimizer else None,
        from_log=True,
    )
