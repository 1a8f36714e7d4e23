"""Bar charts, which need only the devices' summaries."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tracekit.device import Device
from tracekit.oom.account import Account
from tracekit.report.layout import unit_for
from tracekit.report.palette import ALARM, BETTER, INK, MUTED, colour_of
from tracekit.report.plots.style import SMALL, dress, legend, plain, swatches
from tracekit.timeline import in_stacking_order
from tracekit.timing.model import Timing
from tracekit.units import format_bytes, format_ms, plural

HEIGHT = 3.4
_LABELLED_RANKS = 12


def ranks(ax: Axes, devices: Sequence[Device]) -> None:
    ordered = sorted(devices, key=lambda device: (device.rank or 0, device.name))
    peaks = [(device, device.peak) for device in ordered if device.peak]
    top = max(max(peak.size, device.peak_reserved or 0, 1) for device, peak in peaks)
    unit, unit_name = unit_for(top)
    few = len(peaks) <= _LABELLED_RANKS
    places, tops = range(len(peaks)), [0.0] * len(peaks)
    categories = in_stacking_order({name for _, peak in peaks for name in peak.by_category})
    for name in categories:
        sizes = [peak.of(name) / unit for _, peak in peaks]
        ax.bar(places, sizes, 0.7 if len(peaks) <= 64 else 1, tops, color=colour_of(name), linewidth=0)
        tops = [below + size for below, size in zip(tops, sizes, strict=True)]
    handles = swatches(name for name in reversed(categories) if any(peak.of(name) > top / 2000 for _, peak in peaks))
    if reserved := {at: d.peak_reserved / unit for at, (d, _) in enumerate(peaks) if d.peak_reserved}:
        ends = [at - 0.35 for at in reserved], [at + 0.35 for at in reserved]
        handles.append(ax.hlines(list(reserved.values()), *ends, color=INK, linewidth=1, label="reserved"))
    if failed := [at for at, (device, _) in enumerate(peaks) if device.oom]:
        handles += ax.plot(failed, [1.08 * top / unit] * len(failed), "X", color=ALARM, label="out of memory")
    by_rank = len({device.rank for device, _ in peaks}) == len(peaks) and peaks[0][0].rank is not None
    if few:
        names = [f"rank {d.rank}" if by_rank else d.label().replace(", ", "\n") for d, _ in peaks]
        ax.set_xticks(places, [f"{name}\n{format_bytes(p.size)}" for name, (_, p) in zip(names, peaks, strict=True)])
    else:
        numbers = {at: str(device.rank) if by_rank else device.label() for at, (device, _) in enumerate(peaks)}
        ax.xaxis.set_major_locator(MaxNLocator(16 if by_rank else 6, integer=True))
        ax.xaxis.set_major_formatter(FuncFormatter(lambda at, _: numbers.get(round(at), "")))
    margin = 0.6 + max(0, 4 - len(peaks)) / 2
    ax.set_xlim(-margin, len(peaks) - 1 + margin)
    ax.set_ylim(0, 1.14 * top / unit)
    legend(ax, handles)
    dress(ax, "Each device at its peak", "rank" * (by_rank and not few), unit_name)


def step_time(ax: Axes, device: Device, time: Timing) -> None:
    parts = sorted(
        ((part, ms) for part, ms in time.by_part.items() if ms > time.step / 2000), key=lambda part: -part[1]
    )
    _rows(ax, [(part, ms, f"{format_ms(ms)}, {ms / time.step:.1%}", BETTER) for part, ms in parts])
    title = f"Step time on {device.label()}: {format_ms(time.step)}, from {plural(len(time.steps), 'step')}"
    dress(ax, title, "ms per step")


def account(ax: Axes, device: Device, found: Account) -> None:
    """All that a log's message says."""
    sizes = {
        "allocated": found.allocated,
        "cached": found.cached,
        "outside PyTorch": found.outside_torch,
        "other processes": found.other_processes or None,
        "free, beyond the cap" if found.capped else "free": found.free,
        "wanted": found.request,
    }
    known = {name: size for name, size in sizes.items() if size is not None}
    unit, unit_name = unit_for(max(known.values()))
    _rows(ax, [(n, size / unit, format_bytes(size), ALARM if n == "wanted" else MUTED) for n, size in known.items()])
    capacity = f", of {format_bytes(found.capacity)}" if found.capacity else ""
    dress(ax, f"Memory on {device.label()} at the failure{capacity}", unit_name)


def _rows(ax: Axes, rows: Sequence[tuple[str, float, str, str]]) -> None:
    """Each row is a name, a length, the length in words and a colour."""
    drawn = ax.barh(range(len(rows)), [row[1] for row in rows], 0.65, color=[row[3] for row in rows])
    ax.bar_label(drawn, [row[2] for row in rows], padding=4, fontsize=SMALL)
    ax.set_yticks(range(len(rows)), [plain(row[0]) for row in rows])
    ax.set_xlim(0, 1.15 * max((row[1] for row in rows), default=0) or 1)
    ax.set_ylim(max(len(rows), 3) - 0.4, -0.6)
