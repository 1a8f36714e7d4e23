"""The panels of what a run's files show, which the pages of `analyze` and `tune` both have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.attribution.waiting import CollectivesAcrossRanks
from tracekit.device import Device, shown_devices
from tracekit.memory.levels import in_stacking_order
from tracekit.memory.segments import segments_at
from tracekit.prose import plural
from tracekit.report.curves import curves_of
from tracekit.report.export import run_tables
from tracekit.report.limits import Limit
from tracekit.report.page import bars, columns, device_parts, sections
from tracekit.report.page.device_parts import DeviceParts, DeviceTable
from tracekit.report.page.lines import LineChart
from tracekit.report.page.sections import Panel, Timelines, key_of, tabbed, table_panel
from tracekit.report.page.segments import segment_chart
from tracekit.report.page.tables import pack_table
from tracekit.report.segment_map import lay_out
from tracekit.runs.run import Run
from tracekit.runs.timeline import MemoryTimeline
from tracekit.vocabulary.step_parts import PARTS

MOST_DEVICES = 8  # The page's menu has as many devices as one machine, and so has the picture under the verdict.
EACH_PEAK, EACH_STEP = "Each device at its peak", "A step on each device"


def has_parts(device: Device) -> bool:
    """Tells whether the device has a step that something divides."""
    return bool(device.steady_time and len(device.steady_time.breakdown) > 1 and not device.nodes)


def curve_panels(devices: Sequence[Device], of_time: bool) -> list[Panel]:
    found = [curves for curves in curves_of(devices) if curves.is_of_time == of_time]
    return [Panel(curves.title, "lines", LineChart(curves)) for curves in found]


class RecordedPanels:
    """The panels of what the input shows, for the devices in the menu. That opens with the device that is `first`."""

    def __init__(self, run: Run, history: MemoryTimeline | None, first: Device, target: Limit | None = None) -> None:
        self._run, self._history, self._devices = run, history, shown_devices(run.devices)
        self.in_menu = sorted(self._devices, key=lambda device: device is not first)[:MOST_DEVICES]
        self._timelines: dict[str, str] = {}
        self._top = 0
        self._collectives = CollectivesAcrossRanks()
        self._payloads: dict[DeviceTable, dict[str, str]] = {
            table: {} for table in (*device_parts.MEMORY_TABLES, *device_parts.TIME_TABLES)
        }
        # One rank's tables are held at a time, so that memory does not grow with their number.
        for device in self.in_menu:
            if history and history.device is device:
                self._add(device, DeviceParts(device, history.tables, history, target))
            else:
                self._add(device, DeviceParts(device, run.tables_of(device), target=target))

    def _add(self, device: Device, parts: DeviceParts) -> None:
        if timeline := parts.timeline(sections.TIMELINE_BYTES // len(self.in_menu)):
            self._timelines[key_of(device)], self._top = timeline, max(self._top, parts.top)
        if parts.timed:
            self._collectives.add(device.rank, device.name, parts.timed.collective_calls())
        for table, payloads in self._payloads.items():
            if payload := table.pack(parts):
                payloads[key_of(device)] = payload

    def memory(self, of_the_host: Sequence[Panel]) -> list[Panel]:
        panels = [*self._explorer(), *curve_panels(self._devices, of_time=False), *self._segments()]
        has_peaks = sum(device.peak is not None for device in self._devices) > 1
        if has_peaks:
            panels.append(Panel(EACH_PEAK, "bars", bars.peaks(self._devices)))
        tables = self._tables(device_parts.MEMORY_TABLES)
        if has_peaks:
            tables += table_panel("Memory by rank", self._ranks(of_time=False))
        return [*panels, *of_the_host, *tabbed("Tables of memory", tables)]

    def time(self) -> list[Panel]:
        panels = []
        charts = {
            key_of(one): bars.step_time(one.steady_time) for one in self.in_menu if one.steady_time and has_parts(one)
        }
        if charts:
            panels.append(Panel("Step time by part", "bars_by_device", charts, follows_device=True))
        timed = [device for device in self._devices if has_parts(device)]
        if len(timed) > 1:
            panels.append(Panel(EACH_STEP, "bars", bars.steps_by_rank(timed)))
        tables = self._tables(device_parts.TIME_TABLES)
        remark = "Only the ranks in the menu are compared." if len(self._devices) > len(self.in_menu) else ""
        tables += table_panel("Collectives", pack_table(self._collectives.table(), columns.COLLECTIVES), remark)
        if sum(device.time is not None for device in self._devices) > 1:
            tables += table_panel("Time by rank", self._ranks(of_time=True))
        return [*panels, *curve_panels(self._devices, of_time=True), *tabbed("Tables of time", tables)]

    def _explorer(self) -> Iterator[Panel]:
        if not self._timelines:
            return
        remarks = ["The job has not run: this is a simulation."] if self.in_menu[0].facts.simulation else []
        if left_out := len(self._devices) - len(self.in_menu):
            remarks.append(f"{plural(left_out, 'more device')} left out. Analyse a rank's own files to see it.")
        timelines = Timelines(self._timelines, self._top)
        yield Panel("Memory over time", "explorer", timelines, " ".join(remarks), follows_device=True)

    def _segments(self) -> Iterator[Panel]:
        history = self._history
        if history is None or history.failure is None or history.device.oom is None:
            return
        if segments := segments_at(history.memory, history.failure):
            chart = segment_chart(lay_out(segments, history.device.oom.account))
            yield Panel(
                "Segments at the failure", "segments", chart, history.device.label() if self._devices[1:] else ""
            )

    def _tables(self, tables: Sequence[DeviceTable]) -> list[Panel]:
        return [
            Panel(table.name, "table", self._payloads[table], table.remark, follows_device=True)
            for table in tables
            if self._payloads[table]
        ]

    def _ranks(self, of_time: bool) -> str | None:
        """Packs a table of ranks, without the categories or the parts that no rank has."""
        devices, frame = self._run.devices, run_tables.ranks(self._run)
        if of_time:
            unused = [part for part in PARTS if not any(device.time and device.time.of(part) for device in devices)]
            return pack_table(frame.drop(f"{part}_ms" for part in unused), columns.TIME_OF_RANKS)
        held = {name for device in devices if device.peak for name in device.peak.by_category}
        return pack_table(frame, columns.memory_of_ranks(in_stacking_order(held)))
