"""Ranks take memory on a GPU that is not theirs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from tracekit.device import Device, main_devices, runs_the_model
from tracekit.evidence.log import GpuProcess
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_room
from tracekit.prose import listed, plural
from tracekit.units import format_bytes

_EXPLANATION = """\
A process that touches CUDA before choosing its device gets a context on GPU 0, and torch.load puts
tensors back on the device that they were saved from. With many ranks, GPU 0 then fills first, with
memory that rank 0's own capture does not show. Any of these raises the finding:

  snapshots    A rank holds memory on GPU 0, or on another rank's GPU, and runs no model there.
  nvidia-smi   A process is listed on two GPUs, and is the smaller user of one that another has.
  OOM message  Two or more other processes hold nearly equal amounts of a device that is full: small
               ones, or as much as the process that failed."""

_FIXES = (for_room.SET_DEVICE_FIRST(), for_room.KEEP_OFF_OTHER_GPUS())
# All of these are chosen. Memory on another GPU is a stray if it is under this share of that on the rank's own.
_MINOR_SHARE = 0.5
# Processes within the first share of their median are alike, and the second share of them must be.
_ALIKE, _MOST = 0.2, 0.7
# A process under this share of the device holds little more than a context.
_SMALL_SHARE = 0.15


def _across_devices(devices: Sequence[Device]) -> Iterator[tuple[Device, Claim]]:
    found = _in_captures(devices)
    for device in devices:
        found = found or _in_process_table(device) or _in_message(device)
    if found:
        yield found


def _held(device: Device) -> int:
    return device.peak_reserved or (device.peak.size if device.peak else 0)


def _in_captures(devices: Sequence[Device]) -> tuple[Device, Claim] | None:
    own_gpus = {device.rank: device for device in main_devices(devices)}
    taken = {"cuda:0", *(device.name for device in own_gpus.values())}
    strays = [
        device
        for device in devices
        if device.is_gpu
        and device.name in taken
        and (home := own_gpus.get(device.rank)) not in (None, device)
        and not runs_the_model(device)
        and _held(device) > 0
        and (runs_the_model(home or device) or _held(device) < _MINOR_SHARE * _held(home or device))
    ]
    if not strays:
        return None
    gpu = Counter(device.name for device in strays).most_common(1)[0][0]
    strays = sorted((device for device in strays if device.name == gpu), key=lambda device: device.rank or 0)
    total, first = sum(map(_held, strays)), strays[0]
    evidence = [f"rank {listed([str(device.rank) for device in strays], 8)}; each has a CUDA context there too"]
    if first.peak and first.peak.sites:
        evidence.append(f"{format_bytes(first.peak.sites[0].size)} from {first.peak.sites[0].place}")
    verb = "holds" if len(strays) == 1 else "hold"
    title = f"{plural(len(strays), 'rank')} of other GPUs {verb} {format_bytes(total)} on {gpu}"
    return first, Claim("warning", title, evidence, _FIXES)


def _in_process_table(device: Device) -> tuple[Device, Claim] | None:
    rows = device.log.processes if device.log else []
    for table in sorted({row.table for row in rows}, reverse=True):
        if strays := _strays([row for row in rows if row.table == table]):
            gpu = Counter(row.gpu for row in strays).most_common(1)[0][0]
            strays = [row for row in strays if row.gpu == gpu]
            size = sum(row.size or 0 for row in strays)
            verb = "uses" if len(strays) == 1 else "use"
            title = f"{plural(len(strays), 'process')} of other GPUs also {verb} GPU {gpu}"
            if size:
                title += f": {format_bytes(size)}"
            evidence = f"nvidia-smi lists pid {listed([str(row.pid) for row in strays], 8)} on two GPUs each"
            return device, Claim("warning", title, (evidence,), _FIXES)
    return None


def _strays(rows: Sequence[GpuProcess]) -> list[GpuProcess]:
    """Returns the rows in which a process uses a GPU that is another process's main one.

    A process that spreads over several GPUs by itself is not among them.
    """
    home = {row.pid: row for row in sorted(rows, key=lambda row: (row.size or 0, row.gpu))}
    owned = {row.gpu for row in home.values()}
    return [row for row in rows if row.gpu != home[row.pid].gpu and row.gpu in owned]


def _in_message(device: Device) -> tuple[Device, Claim] | None:
    message, account = (device.oom.message, device.oom.account) if device.oom else (None, None)
    if not message or not account or not account.capacity or account.capped:
        return None
    sizes = [size for pid, size in message.other_processes if pid in account.other_pids]
    if sizes and not any(sizes):  # The driver gave no sizes, so these are what the GPU's other figures leave.
        sizes = [(account.other_processes or 0) // len(sizes)] * len(sizes)
    usual = median(sizes) if sizes else 0
    alike = [size for size in sizes if abs(size - usual) <= _ALIKE * usual]
    if len(alike) < max(2, _MOST * len(sizes)) or not (
        0 < usual < _SMALL_SHARE * account.capacity or account.among_equals
    ):
        return None
    title = f"{len(alike)} other processes each hold about {format_bytes(usual)} of {device.name}"
    evidence = f"{format_bytes(sum(alike))} in all; by their equal sizes, they are probably this job's other ranks"
    return device, Claim("warning", title, (evidence,), _FIXES)


CHECK = Check(
    "foreign-device-use",
    "Ranks take memory on a GPU that is not theirs",
    _EXPLANATION,
    across_devices=_across_devices,
    needs=needs.HISTORY_OF_RANKS,
)
