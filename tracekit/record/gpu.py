"""What torch and NVML know about the rank's GPU. Nothing here starts CUDA, or touches a GPU that is not in use."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

import torch


def _statistic_by_gpu(name: str) -> list[int]:
    if not torch.cuda.is_initialized():
        return []
    return [torch.cuda.memory_stats(index).get(name, 0) for index in range(torch.cuda.device_count())]


def busiest() -> int | None:
    """Returns the index of the GPU on which this process has reserved most, or None if it has used none."""
    highest = _statistic_by_gpu("reserved_bytes.all.peak")
    return highest.index(max(highest)) if any(highest) else None


def allocation_count() -> int:
    return sum(_statistic_by_gpu("allocation.all.allocated"))


def history_entries() -> int:
    """Returns how many entries the fullest GPU's history has been given. A block's end takes two."""
    counts = zip(_statistic_by_gpu("allocation.all.allocated"), _statistic_by_gpu("allocation.all.freed"), strict=True)
    return max((allocated + 2 * freed for allocated, freed in counts), default=0)


def peaks() -> list[dict[str, int]]:
    """Returns each GPU's highest figures by torch's own counters, which see what a wrapped history has dropped."""
    figures = zip(*map(_statistic_by_gpu, ("requested_bytes.all.peak", "reserved_bytes.all.peak")), strict=True)
    return [{"peak_requested_bytes": requested, "peak_reserved_bytes": reserved} for requested, reserved in figures]


def describe(index: int) -> dict[str, Any]:
    """Returns the sidecar's `gpu` block."""
    properties, reserved = torch.cuda.get_device_properties(index), torch.cuda.memory_reserved(index)
    found = {
        "name": properties.name,
        "capacity_bytes": properties.total_memory,
        "allocated_bytes": torch.cuda.memory_allocated(index),
        "reserved_bytes": reserved,
    }
    with suppress(RuntimeError):  # After an error in a kernel, every CUDA call fails.
        found["free_bytes"] = torch.cuda.mem_get_info(index)[0]
    with suppress(AttributeError):  # torch has this call from 2.6 on.
        found["memory_fraction"] = torch.cuda.get_per_process_memory_fraction(index)
    processes = bytes_by_process(index, getattr(properties, "uuid", None))
    own = processes.pop(os.getpid(), None)
    if own is None and len(processes) == 1:
        # In a container NVML gives the host's process ids, so this process is known only if it is alone.
        _, own = processes.popitem()
    found["outside_torch_bytes"] = None if own is None else max(0, own - reserved)
    found["other_processes"] = [{"pid": pid, "bytes": size} for pid, size in processes.items()]
    return found


def bytes_by_process(index: int, uuid: object) -> dict[int, int]:
    """Returns nothing without nvidia-ml-py, or on another vendor's GPU."""
    nvml = sys.modules.get("pynvml")  # torch has imported it, if it is installed.
    if nvml is None:
        return {}
    with suppress(Exception):
        nvml.nvmlInit()
        running = nvml.nvmlDeviceGetComputeRunningProcesses(_nvml_handle(nvml, index, uuid))
        return {process.pid: process.usedGpuMemory for process in running if process.usedGpuMemory}
    return {}


def _nvml_handle(nvml: Any, index: int, uuid: object) -> object:
    """Finds the device by its id where one is known, since torch's helper knows only whole GPUs and not MIG slices."""
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    names = []
    if index < len(visible) and visible[index].startswith("MIG-"):
        names.append(visible[index])
    if uuid is not None:
        names += [f"MIG-{uuid}", f"GPU-{uuid}"]
    for name in names:
        with suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetHandleByUUID(name)
    return torch.cuda._get_pynvml_handler(index)
