"""The tables that set a run's devices side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tracekit.device import Device
from tracekit.report.blocks import Row, Table, unit_for
from tracekit.vocabulary import categories, causes, step_parts

# These counts are chosen by eye. The first is the GPUs of two machines.
_DEVICES_SHOWN = 16
_DEVICES_BESIDE_A_VERDICT = 8
_CATEGORIES_SHOWN = 4


def memory_by_rank(devices: Sequence[Device], remarks: Mapping[Device, str]) -> Table:
    measured = [device for device in devices if device.peak or device.oom]
    shown = _chosen(measured, remarks, _DEVICES_SHOWN)
    peaks = [device.peak for device in shown if device.peak]
    unit, name = unit_for(max((peak.size for peak in peaks), default=0))
    largest = {category: max(peak.of(category) for peak in peaks) for one in peaks for category in one.by_category}
    largest.pop(categories.UNKNOWN, None)
    named = sorted(largest, key=lambda category: -largest[category])[:_CATEGORIES_SHOWN]
    # A log of a failure may have no rank's peak.
    header, title = (["peak"], f"Memory by rank, in {name}") if peaks else ([], "Failures by rank")
    if named:
        header += [*map(categories.in_words, named), "rest"]
    rows = []
    for device in shown:
        peak = device.peak
        sizes = [peak.size, *map(peak.of, named), peak.size - peak.of(*named)] if peak else []
        cells = [f"{size / unit:.2f}" for size in sizes[: len(header)]] or ["-"] * len(header)
        remark = f"out of memory: {causes.in_words(device.oom.cause)}" if device.oom else remarks.get(device, "")
        rows.append(Row(device.label(), cells, remark))
    return Table([*rows, *_the_others(measured, shown)], header, title)


def time_by_rank(devices: Sequence[Device], remarks: Mapping[Device, str], is_brief: bool = False) -> Table:
    timed = [device for device in devices if device.steady_time]
    shown, rows = _chosen(timed, remarks, _DEVICES_BESIDE_A_VERDICT if is_brief else _DEVICES_SHOWN), []
    for device in shown:
        if time := device.steady_time:
            waiting = time.of(step_parts.COMMUNICATION)
            cells = [f"{length:,.1f}" for length in (time.step, time.step - waiting, waiting)]
            rows.append(Row(device.label(), cells, remarks.get(device, ""), strong=device in remarks))
    header = ("step", "own work", "in collectives")
    return Table([*rows, *_the_others(timed, shown)], header, "Step time by rank, in ms")


def _chosen(devices: Sequence[Device], remarks: Mapping[Device, str], most: int) -> list[Device]:
    """Returns the devices that get a row, by rank. Those with a remark are always among them."""
    first = sorted(devices, key=lambda device: device not in remarks)[:most]
    return sorted(first, key=lambda device: (device.rank or 0, device.name))


def _the_others(devices: Sequence[Device], shown: Sequence[Device]) -> list[Row]:
    more = len(devices) - len(shown)
    return [Row(f"and {more:,} more", (), "`tracekit export --table ranks` lists them all")] if more else []
