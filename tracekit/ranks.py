"""Each rank's own device."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit import categories as cat
from tracekit.device import Device


def computes(device: Device) -> bool:
    """Whether part of the model is seen to run there, as opposed to memory that only lies there."""
    highs, peak = device.footprint.highs if device.footprint else {}, device.peak.size if device.peak else 0
    passes = sum(highs.get(category, 0) for category in (cat.ACTIVATION, cat.ACTIVATION_GRADIENT, cat.GRADIENT))
    return passes > peak / 100


def main_devices(devices: Sequence[Device]) -> list[Device]:
    """For each rank the GPU that it computes on and holds most of, or its host if it has none. In order of rank."""

    def claim(device: Device) -> tuple[bool, bool, int, bool]:
        return device.is_gpu, computes(device), device.peak.size if device.peak else 0, device.time is not None

    chosen = {device.rank: device for device in sorted(devices, key=claim)}
    return sorted(chosen.values(), key=lambda device: (device.rank is None, device.rank or 0))


def shown_devices(devices: Sequence[Device]) -> list[Device]:
    """Beside a GPU, the host's few tensors are not worth a line or a picture."""
    has_gpu = any(device.is_gpu for device in devices)
    return [device for device in devices if device.is_gpu or device.oom or not has_gpu]
