"""The sidecar: what a capture lacks. Nothing here starts CUDA, or touches a GPU that the rank does not use."""

from __future__ import annotations

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tracekit._version import __version__
from tracekit.record.formats import SIDECAR_FORMAT, SIDECAR_VERSION
from tracekit.record.owners import Holdings

# The only variables that are stored.
ENVIRONMENT = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
)
_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning", "peft")
# These blocks of a DeepSpeed config say where logs go, and can hold a key to the service.
_PRIVATE_BLOCKS = ("wandb", "comet", "tensorboard", "csv_monitor", "nebula")


class Place(NamedTuple):
    rank: int
    world_size: int | None
    local_world_size: int | None


def _number(*variables: str) -> int | None:
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()), None)


def place(earlier: Place | None = None) -> Place:
    """`earlier` stands where the process group has already been destroyed."""
    local = _number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Place(torch.distributed.get_rank(), torch.distributed.get_world_size(), local)
    if earlier and earlier.world_size:
        return earlier
    rank = _number("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "LOCAL_RANK") or 0
    return Place(rank, _number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"), local)


def _statistic(name: str) -> list[int]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return [torch.cuda.memory_stats(gpu).get(name, 0) for gpu in gpus]


def busiest_gpu() -> int | None:
    peaks = _statistic("reserved_bytes.all.peak")
    return peaks.index(max(peaks)) if any(peaks) else None


def allocation_count() -> int:
    return sum(_statistic("allocation.all.allocated"))


def sidecar(
    where: Place, reason: str, gpu: int | None, request: int | None, holdings: Holdings | None
) -> dict[str, Any]:
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    config = holdings.deepspeed_config if holdings else None
    versions = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in _LIBRARIES}
    return {
        "format": SIDECAR_FORMAT,
        "version": SIDECAR_VERSION,
        **where._asdict(),
        "written_at": reason,
        "device": device,
        "versions": {"python": platform.python_version(), "tracekit": __version__}
        | {k: v for k, v in versions.items() if v},
        "environment": {name: os.environ[name] for name in ENVIRONMENT if name in os.environ},
        "deepspeed_config": config and {key: value for key, value in config.items() if key not in _PRIVATE_BLOCKS},
        "trained_parameters": holdings.trained_parameters if holdings else None,
        "failed_request_bytes": request,
        "gpu": {} if gpu is None else _gpu(gpu),
        "host": _host(),
        "owners_time_ns": holdings.time_ns if holdings else None,
        "owners": [
            {"address": address, "bytes": size, "category": category, "name": name}
            for (held_on, address), (size, category, name) in (holdings.blocks.items() if holdings else ())
            if held_on == device
        ],
    }


def _gpu(index: int) -> dict[str, Any]:
    properties, reserved = torch.cuda.get_device_properties(index), torch.cuda.memory_reserved(index)
    found = {
        "name": properties.name,
        "capacity_bytes": properties.total_memory,
        "allocated_bytes": torch.cuda.memory_allocated(index),
        "reserved_bytes": reserved,
    }
    with suppress(RuntimeError):  # after a sticky CUDA error
        found["free_bytes"] = torch.cuda.mem_get_info(index)[0]
    with suppress(AttributeError):  # before torch 2.6
        found["memory_fraction"] = torch.cuda.get_per_process_memory_fraction(index)
    processes = _processes(index)
    # In a container NVML gives the host's process ids, so this process is known only if it is alone.
    own = processes.pop(os.getpid(), None) or (processes.popitem()[1] if len(processes) == 1 else None)
    return found | {
        "outside_torch_bytes": own and max(0, own - reserved),
        "other_processes": [{"pid": pid, "bytes": size} for pid, size in processes.items()],
    }


def _processes(index: int) -> dict[int, int]:
    """Empty without nvidia-ml-py, or on another vendor's GPU."""
    with suppress(Exception):
        handle = torch.cuda._get_pynvml_handler(index)
        running = sys.modules["pynvml"].nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory for process in running if process.usedGpuMemory}
    return {}


def _host() -> dict[str, int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    found = {"cores": cores, "threads": torch.get_num_threads()}
    with suppress(OSError, KeyError):
        text = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
        sizes = {key: int(size) << 10 for key, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
        found |= {"total_bytes": sizes["MemTotal"], "used_bytes": sizes["MemTotal"] - sizes["MemAvailable"]}
        found["peak_resident_bytes"] = sizes["VmHWM"]
    return found
