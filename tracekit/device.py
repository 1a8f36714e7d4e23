"""One device as findings, diffs and reports see it, and which of a run's devices they look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from tracekit.fixes.priced import RankedFixes
from tracekit.measured_device import MeasuredDevice
from tracekit.vocabulary import categories

# A device runs the model if its activations and gradients exceed its peak divided by this, which ignores stray tensors.
_COMPUTING_DIVISOR = 100


class Detail(Enum):
    """How much of a device is known. A stored analysis keeps less than all of some."""

    FULL = auto()
    BRIEF = auto()  # It has its figures and settings, and no sites, holders, operators or kernels.
    TOTALS = auto()  # It has only its peak and its mean step, with their parts.


@dataclass(frozen=True, eq=False)
class Device(MeasuredDevice):
    """What was measured, and the fixes that were priced while the device's tables were still in memory."""

    ranked_fixes: RankedFixes | None = None
    detail: Detail = Detail.FULL
    shows: frozenset[str] | None = None  # A stored device has the names of the gates' needs that its captures met.

    def with_counted_peaks(self, peak: int, reserved: int) -> Device:
        """Returns a copy that takes in the peaks that torch's own counters reported, where those are higher."""
        peak, reserved = max(self.counted_peak, peak), max(self.counted_reserved, reserved)
        return replace(self, counted_peak=peak, counted_reserved=reserved)


def runs_the_model(device: Device) -> bool:
    """Tells whether part of the model is seen to run on the device, as opposed to memory that only lies there."""
    peaks = device.footprint.category_peaks if device.footprint else {}
    peak = device.peak.size if device.peak else 0
    passes = sum(
        peaks.get(category, 0)
        for category in (categories.ACTIVATION, categories.ACTIVATION_GRADIENT, categories.GRADIENT)
    )
    return passes > peak / _COMPUTING_DIVISOR


def main_devices(devices: Sequence[Device]) -> list[Device]:
    """Picks for each rank, in order, the GPU that it computes on and holds most of, or its host if it has none."""

    def precedence(device: Device) -> tuple[bool, bool, int, bool]:
        return device.is_gpu, runs_the_model(device), device.peak.size if device.peak else 0, device.time is not None

    chosen = {device.rank: device for device in sorted(devices, key=precedence)}
    return sorted(chosen.values(), key=lambda device: (device.rank is None, device.rank or 0))


def fullest_device(devices: Sequence[Device]) -> Device:
    """Returns the GPU with the highest peak, or the host if only that has one."""
    return max(devices, key=lambda device: (bool(device.peak), device.is_gpu, device.peak.size if device.peak else 0))


def shown_devices(devices: Sequence[Device]) -> list[Device]:
    """Returns the devices worth a line or a picture. Beside a GPU, the host's few tensors are not, unless it failed."""
    has_gpu = any(device.is_gpu for device in devices)
    return [device for device in devices if device.is_gpu or device.oom or not has_gpu]
