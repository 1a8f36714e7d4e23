"""The speeds of copies, collectives, the optimizer and the disk that are assumed where a trace has measured none.

Notes and the docs call them stated rates.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_BYTES_PER_MS = 1e6  # at one GB a second
_MS_PER_NS = 1e-6


class Rate(NamedTuple):
    """Milliseconds for one unit of something, and how many times less or more it may be on another machine."""

    name: str
    ms: float
    spread: float


def _per_byte(name: str, gb_per_second: float, spread: float) -> Rate:
    return Rate(name, 1 / (gb_per_second * _BYTES_PER_MS), spread)


# Measured on an H100 and an H200, over PCIe 5. An older card has half of that link.
_PINNED_TO_HOST, _PINNED_TO_GPU = 50, 43
_HAS_PCIE_5 = re.compile(r"\b(G?H[12]00|H800|H20|G?B[123]00|RTX 50\d0|Blackwell|MI3\d\d\w?)\b")
_PAGEABLE_TO_HOST, _PAGEABLE_TO_GPU = 8.6, 4.5
# DeepSpeed's CPU Adam, with its casts and scaling, took 5.6 ns an element on one thread, and 0.62 to 0.86 on eight.
_ADAM_NS_ON_ONE_THREAD = 5.6
_USUAL_THREADS = 8
# Copying into and out of the buffers for NVMe made it take this many times as long.
_WITH_SWAPPING = 1.3
# However many threads there are, the machine's memory allows no less than this. It is chosen.
_ADAM_LEAST_NS = 0.35
# This is chosen to lie between a PCIe card's memory and an H100's.
_USUAL_MEMORY_GB_PER_SECOND = 1500

# One virtual disk gave 1 GB/s. A local drive gives several times that.
DISK = _per_byte("NVMe", 1.5, 2.2)
# These are chosen, not measured: between PCIe and NVLink in one machine, and between Ethernet and InfiniBand.
_WITHIN_A_MACHINE = _per_byte("collectives", 80, 3.5)
_ACROSS_MACHINES = _per_byte("collectives", 20, 3.5)


def copy(to_host: bool, pinned: bool, gpu_model: str | None) -> Rate:
    if not pinned:
        return _per_byte("pageable copies", _PAGEABLE_TO_HOST if to_host else _PAGEABLE_TO_GPU, 2.2)
    speed = _PINNED_TO_HOST if to_host else _PINNED_TO_GPU
    if _HAS_PCIE_5.search(gpu_model or ""):
        return _per_byte("pinned copies", speed, 1.4)
    return _per_byte("pinned copies", speed / 2, 2)


def host_optimizer(threads: int | None, ranks_on_machine: int, on_nvme: bool) -> Rate:
    ns = max(_ADAM_NS_ON_ONE_THREAD / (threads or _USUAL_THREADS), _ADAM_LEAST_NS * ranks_on_machine)
    spread = 1.6 if threads else 2
    if on_nvme:
        return Rate("the optimizer under NVMe offload", _WITH_SWAPPING * ns * _MS_PER_NS, spread)
    return Rate("the optimizer on the host", ns * _MS_PER_NS, spread)


def gpu_memory(measured_gb_per_second: float | None) -> Rate:
    if measured_gb_per_second:
        return _per_byte("the optimizer on the GPU", measured_gb_per_second, 1.3)
    return _per_byte("the optimizer on the GPU", _USUAL_MEMORY_GB_PER_SECOND, 2.2)


def collectives(spans_machines: bool) -> Rate:
    return _ACROSS_MACHINES if spans_machines else _WITHIN_A_MACHINE
