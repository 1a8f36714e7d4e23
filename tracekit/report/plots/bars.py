"""Bar charts: each device's peak, a step's time, and the GPU's memory at a failure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tracekit.device import Device
from tracekit.memory.levels import in_stacking_order
from tracekit.oom.accounting import Account
from tracekit.prose import plural
from tracekit.report.blocks import unit_for
from tracekit.report.labels import part_in_words
from tracekit.report.palette import ALARM, INK, MUTED, colour_of, colour_of_part
from tracekit.report.plots.style import (
    SMALL,
    VISIBLE_SHARE,
    category_handles,
    label_axes,
    legend,
    mark_if_simulated,
    safe_text,
)
from tracekit.timing.step_time import Timing
from tracekit.units import format_bytes, format_ms

HEIGHT = 3.4
# These are chosen by eye.
_LABELLED_RANKS = 12  # With more ranks, a label for each would collide with the next.
_SPACED_RANKS = 64  # With more, the gaps between their bars would blur.
_BAR_WIDTH = 0.7
_RANK_TICKS, _DEVICE_TICKS = 16, 6  # A device's label is longer than a rank's number.
# A chart keeps room for this many bars, so that a lone one does not fill it.
_FEWEST_COLUMNS, _FEWEST_ROWS = 4, 3
# These are multiples of the longest bar, and leave room beyond it for a failure's mark or a label.
_FAILURE_MARK, _COLUMNS_END, _ROWS_END = 1.08, 1.14, 1.15


class _Bar(NamedTuple):
    name: str
    length: float
    label: str
    colour: str


def ranks(axes: Axes, devices: Sequence[Device]) -> None:
    """Draws a column for each device, with the categories at its peak stacked in it."""
    ordered = sorted(devices, key=lambda device: (device.rank or 0, device.name))
    peaks = [(device, device.peak) for device in ordered if device.peak]
    top = max(max(peak.size, device.peak_reserved or 0, 1) for device, peak in peaks)
    unit, unit_name = unit_for(top)
    places, tops = range(len(peaks)), [0.0] * len(peaks)
    width = _BAR_WIDTH if len(peaks) <= _SPACED_RANKS else 1
    categories = in_stacking_order({name for _, peak in peaks for name in peak.by_category})
    for name in categories:
        sizes = [peak.of(name) / unit for _, peak in peaks]
        axes.bar(places, sizes, width, tops, color=colour_of(name), linewidth=0)
        tops = [below + size for below, size in zip(tops, sizes, strict=True)]
    visible = [name for name in categories if any(peak.of(name) > top * VISIBLE_SHARE for _, peak in peaks)]
    handles = category_handles(reversed(visible))
    reserved = {place: device.peak_reserved / unit for place, (device, _) in enumerate(peaks) if device.peak_reserved}
    if reserved:
        ends = [place - _BAR_WIDTH / 2 for place in reserved], [place + _BAR_WIDTH / 2 for place in reserved]
        handles.append(axes.hlines(list(reserved.values()), *ends, color=INK, linewidth=1, label="reserved"))
    if failed := [place for place, (device, _) in enumerate(peaks) if device.oom]:
        heights = [_FAILURE_MARK * top / unit] * len(failed)
        handles += axes.plot(failed, heights, "X", color=ALARM, label="out of memory")
    x_label = _name_columns(axes, [device for device, _ in peaks], [peak.size for _, peak in peaks])
    margin = 0.6 + max(0, _FEWEST_COLUMNS - len(peaks)) / 2
    axes.set_xlim(-margin, len(peaks) - 1 + margin)
    axes.set_ylim(0, _COLUMNS_END * top / unit)
    legend(axes, handles)
    label_axes(axes, "Each device at its peak", x_label, unit_name)
    mark_if_simulated(axes, devices[0])


def _name_columns(axes: Axes, devices: Sequence[Device], peaks: Sequence[int]) -> str:
    """Names every column if there is room, and otherwise some. Returns the label that the axis then needs."""
    by_rank = len({device.rank for device in devices}) == len(devices) and devices[0].rank is not None
    if len(devices) <= _LABELLED_RANKS:
        names = [f"rank {device.rank}" if by_rank else device.label().replace(", ", "\n") for device in devices]
        labels = [f"{name}\n{format_bytes(peak)}" for name, peak in zip(names, peaks, strict=True)]
        axes.set_xticks(range(len(devices)), labels)
        return ""
    ticks = {place: str(device.rank) if by_rank else device.label() for place, device in enumerate(devices)}
    axes.xaxis.set_major_locator(MaxNLocator(_RANK_TICKS if by_rank else _DEVICE_TICKS, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda place, _: ticks.get(round(place), "")))
    return "rank" if by_rank else ""


def step_time(axes: Axes, device: Device, time: Timing) -> None:
    """Draws a bar for each part of the step, longest first."""
    bars = [
        _Bar(part_in_words(part), length, f"{format_ms(length)}, {length / time.step:.1%}", colour_of_part(part))
        for part, length in time.breakdown.items()
        if length > time.step * VISIBLE_SHARE
    ]
    _horizontal_bars(axes, sorted(bars, key=lambda bar: -bar.length))
    title = f"Step time on {device.label()}: {format_ms(time.step)}, from {plural(time.count, 'step')}"
    label_axes(axes, title, "ms per step")


def oom_account(axes: Axes, device: Device, account: Account) -> None:
    """Draws a bar for each figure of an out-of-memory message, which is all that a log can show."""
    sizes = {
        "allocated": account.allocated,
        "cached": account.cached,
        "outside PyTorch": account.outside_torch,
        "other processes": account.other_processes or None,
        "free, beyond the cap" if account.capped else "free": account.free,
        "wanted": account.request,
    }
    known = {name: size for name, size in sizes.items() if size is not None}
    unit, unit_name = unit_for(max(known.values()))
    bars = [
        _Bar(name, size / unit, format_bytes(size), ALARM if name == "wanted" else MUTED)
        for name, size in known.items()
    ]
    _horizontal_bars(axes, bars)
    capacity = f", of {format_bytes(account.capacity)}" if account.capacity else ""
    label_axes(axes, f"Memory on {device.label()} at the failure{capacity}", unit_name)


def _horizontal_bars(axes: Axes, bars: Sequence[_Bar]) -> None:
    """Draws the bars from the top down, each with its length in words at its end."""
    drawn = axes.barh(range(len(bars)), [bar.length for bar in bars], 0.65, color=[bar.colour for bar in bars])
    axes.bar_label(drawn, [bar.label for bar in bars], padding=4, fontsize=SMALL)
    axes.set_yticks(range(len(bars)), [safe_text(bar.name) for bar in bars])
    axes.set_xlim(0, _ROWS_END * max((bar.length for bar in bars), default=0) or 1)
    axes.set_ylim(max(len(bars), _FEWEST_ROWS) - 0.4, -0.6)
