"""The step waits for state that is offloaded to NVMe."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.deepspeed import config_keys
from tracekit.timing.step_time import Timing
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
With an offload device of "nvme", DeepSpeed reads the optimizer's state or the weights from disk and
writes them back in every step. No operator marks that. It shows as time in which the GPU is idle and
the host runs nothing, so only the job's config, or a trace with stacks, can say that it is the disk.
One run raises this when it is {_SHARE_OF_STEP:.0%} of a step, and a diff when it grew.

Host RAM is many times faster. If the state must stay on disk, check that nvme_path is a local NVMe
drive, tune the aio block with ds_nvme_tune, and let reads and writes overlap the optimizer."""

_BLOCKS = (config_keys.OFFLOAD_OPTIMIZER, config_keys.OFFLOAD_PARAM)


def _on_disk(device: Device) -> list[str]:
    config = device.facts.config
    return [block for block in _BLOCKS if config and config.get(f"{block}.device") == "nvme"]


def _evidence(device: Device, time: Timing) -> list[str]:
    waiting = format_ms(time.other_by_cause[step_parts.DISK])
    if blocks := _on_disk(device):
        names = " and ".join(block.removeprefix(config_keys.ZERO) for block in blocks)
        return [f"the GPU is idle and the host runs no operator for {waiting} a step; the config puts {names} on NVMe"]
    return [f"the GPU is idle for {waiting} a step while the host is in DeepSpeed's code for swapping tensors"]


def _fixes(device: Device, time: Timing) -> list[Fix]:
    blocks, config = _on_disk(device) or [config_keys.OFFLOAD_OPTIMIZER], device.facts.config
    waiting = time.other_by_cause[step_parts.DISK]
    fixes = [
        with_gain(for_speed.OFFLOAD_TO_RAM(blocks=" and ".join(blocks)), waiting),
        for_speed.FASTER_DISK(),
    ]
    if config_keys.OFFLOAD_OPTIMIZER in blocks:
        if config_keys.OFFLOAD_PARAM not in blocks:
            fixes.append(for_speed.FEWER_OPTIMIZER_STEPS(saved=waiting / 2))
        if not (config and config.get(f"{config_keys.OFFLOAD_OPTIMIZER}.pipeline_read") is True):
            fixes.append(with_gain(for_speed.OVERLAP_THE_DISK(), min(waiting, time.of(step_parts.CPU_OPTIMIZER))))
    return fixes


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := time.other_by_cause[step_parts.DISK]) <= _SHARE_OF_STEP * time.step:
        return None
    title = f"The step waits for the NVMe disk: {wording.of_step(waiting, time)}"
    return Claim("warning", title, _evidence(device, time), _fixes(device, time), ms=waiting)


def _on_time_change(time: TimeChange) -> Claim | None:
    # Where only B's config was given, A's own wait for the disk has no name, and has not grown by getting one.
    if not time.matters(rise := min(time.rise_in_gaps(step_parts.DISK), time.rise(step_parts.OTHER))):
        return None
    is_new = not time.before.other_by_cause[step_parts.DISK]
    title = "The step now waits for NVMe" if is_new else "The step waits longer for NVMe"
    return Claim("warning", title, _evidence(time.b, time.after), _fixes(time.b, time.after), ms=rise)


CHECK = Check(
    "nvme-wait",
    "The step waits for state offloaded to NVMe",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
    symptoms=("host-slowdown",),
    needs=needs.DISK_USE,
)
