"""What the recorder reads of the host: its cores, its memory, and the limit that a container or Slurm sets on that."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

_KIB = 1024


def describe(root: Path = Path("/")) -> dict[str, int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    found = {"cores": cores, "threads": torch.get_num_threads()}
    with suppress(OSError, KeyError):  # Only Linux has these files.
        text = (root / "proc/meminfo").read_text() + (root / "proc/self/status").read_text()
        sizes = {key: int(size) * _KIB for key, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
        found |= {"total_bytes": sizes["MemTotal"], "used_bytes": sizes["MemTotal"] - sizes["MemAvailable"]}
        found["peak_resident_bytes"] = sizes["VmHWM"]
        found["resident_bytes"] = sizes["VmRSS"]
        if (limit := min(_limits(root), default=sizes["MemTotal"])) < sizes["MemTotal"]:
            found["limit_bytes"] = limit
    return found


def free_bytes_per_rank(ranks: int) -> int:
    """Returns how much more each of a machine's ranks could take, or 0 where the system does not say."""
    found = describe()
    if "resident_bytes" not in found:
        return 0
    free = (found["total_bytes"] - found["used_bytes"]) // ranks
    if "limit_bytes" in found:
        return max(0, min(free, found["limit_bytes"] // ranks - found["resident_bytes"]))
    return free


def private_bytes() -> int:
    """Returns the process's resident memory without mapped files, such as a dataset's. Off Linux it is 0."""
    with suppress(OSError):
        _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return 0


def release_freed_memory() -> None:
    """Has glibc hand back to the system what the process has freed, which it would otherwise keep."""
    with suppress(AttributeError, OSError, TypeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


def _limits(root: Path) -> list[int]:
    """Returns the memory limit of the process's control group, and of each group above it, in either version."""
    limits = []
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # A group without a limit says "max", or has no such file.
                limits.append(int((root / "sys/fs/cgroup" / controllers / folder / name).read_text()))
    return limits
