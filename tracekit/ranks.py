"""Each rank's own device."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit.device import Device


def main_devices(devices: Sequence[Device]) -> list[Device]:
    """For each rank the GPU on which it holds most, or its host if it has none. In order of rank."""

    def claim(device: Device) -> tuple[bool, int, bool]:
        return device.is_gpu, device.peak.size if device.peak else 0, device.time is not None

    chosen = {device.rank: device for device in sorted(devices, key=claim)}
    return sorted(chosen.values(), key=lambda device: (device.rank is None, device.rank or 0))
