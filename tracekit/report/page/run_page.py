"""The pages of `analyze` and `tune`: which picture backs the verdict, and which panels each section has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.attribution.waiting import CollectivesAcrossRanks
from tracekit.device import Device, shown_devices
from tracekit.findings import leading, memory_growth, rank_imbalance
from tracekit.findings.finding import Finding
from tracekit.fixes.for_host import offloaded_job
from tracekit.memory.levels import in_stacking_order
from tracekit.memory.segments import segments_at
from tracekit.prose import plural
from tracekit.report.curves import curves_of
from tracekit.report.export import run_tables
from tracekit.report.limits import Limit
from tracekit.report.page import bars, columns, device_parts, gauge, header, predictions, sections
from tracekit.report.page.device_parts import DeviceParts, DeviceTable
from tracekit.report.page.lines import LineChart
from tracekit.report.page.sections import Page, Panel, Section, Timelines, key_of, tabbed, table_panel
from tracekit.report.page.segments import segment_chart
from tracekit.report.page.tables import pack_table
from tracekit.report.screens import run as run_screen
from tracekit.report.screens import tune as tune_screen
from tracekit.report.segment_map import lay_out
from tracekit.runs.run import Run
from tracekit.runs.timeline import MemoryTimeline
from tracekit.runs.tuning import TuneAnswer
from tracekit.vocabulary.step_parts import PARTS

_MOST_DEVICES = 8  # The page's menu has as many devices as one machine, and so has the picture under the verdict.
_EACH_PEAK, _EACH_STEP = "Each device at its peak", "A step on each device"


def of_run(run: Run, history: MemoryTimeline | None, tuning: TuneAnswer | None) -> Page:
    """Returns the page of `analyze`. `history` is the main device's timeline, which the caller has built already."""
    finding = leading(run.findings)
    recorded = _RecordedPanels(run, history, finding.device if finding else run.devices[0])
    is_about_time = bool(finding.claim.ms) if finding else any(device.steady_time for device in run.devices)
    picture = _time_picture(run, finding) if is_about_time else _memory_picture(run, finding)
    memory = Section("Memory", _without(picture, recorded.memory(_host_panels(run, tuning))))
    time = Section("Time", _without(picture, recorded.time()))
    asides = predictions.other_settings(tuning) if tuning else []
    order = [time, memory] if is_about_time else [memory, time]
    return Page(header.of_run(run), run_screen.screen(run), picture, order, asides, recorded.in_menu)


def of_tuning(run: Run, history: MemoryTimeline | None, tuning: TuneAnswer) -> Page:
    """Returns the page of `tune`. Its limits are those of the machine that the job is tuned for."""
    best = None if tuning.is_short else tuning.best
    recorded = _RecordedPanels(run, history, tuning.device, predictions.room_of(tuning))
    picture = Panel("Predicted peak of each candidate", "bars", predictions.peak_chart(tuning, best))
    memory = recorded.memory(_estimated_host(tuning))
    time = recorded.time()
    if tuning.best.step:
        time.insert(0, Panel("Predicted step of each candidate", "bars", predictions.step_time_chart(tuning, best)))
    remark = "Whatever is not called a prediction shows the job as it was recorded."
    order = [Section("Time", time, remark), Section("Memory", memory, remark)]
    return Page(header.of_tuning(run, tuning), tune_screen.screen(tuning), picture, order, devices=recorded.in_menu)


def _without(picture: Panel | None, panels: Sequence[Panel]) -> list[Panel]:
    """Leaves out the panel that stands under the verdict already."""
    return [panel for panel in panels if picture is None or panel.name != picture.name]


def _memory_picture(run: Run, finding: Finding | None) -> Panel | None:
    device = finding.device if finding else run.devices[0]
    where = f" on {device.label()}" if len(shown_devices(run.devices)) > 1 else ""
    if device.oom and (device.failed or not device.peak):
        drawn = gauge.at_failure(device)
        return Panel(f"Memory at the failure{where}", "gauge", drawn) if drawn else None
    # A job that ended in another way is not explained by its memory.
    if run.ending:
        return None
    code = finding.code if finding else None
    if code == rank_imbalance.CHECK.code:
        return Panel(_EACH_PEAK, "bars", bars.peaks(shown_devices(run.devices)))
    if (code == memory_growth.CHECK.code or not device.footprint) and (
        curves := _curve_panels([device], of_time=False)
    ):
        return curves[0]
    if device.peak and device.peak.size and not device.has_only_setup_readings:
        instant = "at the dump" if device.lacks_history and device.footprint else "at the peak"
        name = "Simulated memory" if device.facts.simulation else "Memory"
        return Panel(f"{name} {instant}{where}", "gauge", gauge.at_peak(device, device.peak))
    return None


def _time_picture(run: Run, finding: Finding | None) -> Panel | None:
    devices = shown_devices(run.devices)
    timed = [device for device in devices if _has_parts(device)]
    curves = _curve_panels(devices, of_time=True)
    if curves and (not timed or (finding and finding.claim.is_over_the_run)):
        return curves[0]
    if len(timed) > 1:
        name = _EACH_STEP if len(timed) <= _MOST_DEVICES else "A step on some of the devices"
        return Panel(name, "bars", bars.steps_by_rank(timed, finding.device if finding else None, _MOST_DEVICES))
    if timed and (time := timed[0].steady_time):
        return Panel("Where a step goes", "gauge", gauge.of_step(time))
    return None


def _has_parts(device: Device) -> bool:
    """Tells whether the device has a step that something divides."""
    return bool(device.steady_time and len(device.steady_time.breakdown) > 1 and not device.nodes)


def _curve_panels(devices: Sequence[Device], of_time: bool) -> list[Panel]:
    found = [curves for curves in curves_of(devices) if curves.is_of_time == of_time]
    return [Panel(curves.title, "lines", LineChart(curves)) for curves in found]


def _host_panels(run: Run, tuning: TuneAnswer | None) -> list[Panel]:
    """Returns the host's memory, where the job offloads or its process was measured."""
    device = run.devices[0]
    # This estimate needs no memory history. It is preferred, since the verdict and the details quote it too.
    if job := offloaded_job(device):
        return [predictions.host_panel(job.need, device.facts.host_resident)]
    return _estimated_host(tuning) if tuning else []


def _estimated_host(tuning: TuneAnswer) -> list[Panel]:
    host = tuning.present.estimate.host
    if host and (host.offloaded or host.is_measured):
        return [predictions.host_panel(host, tuning.device.facts.host_resident)]
    return []


class _RecordedPanels:
    """The panels of what the input shows, for the devices in the menu. That opens with the device that is `first`."""

    def __init__(self, run: Run, history: MemoryTimeline | None, first: Device, target: Limit | None = None) -> None:
        self._run, self._history, self._devices = run, history, shown_devices(run.devices)
        self.in_menu = sorted(self._devices, key=lambda device: device is not first)[:_MOST_DEVICES]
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
        panels = [*self._explorer(), *_curve_panels(self._devices, of_time=False), *self._segments()]
        has_peaks = sum(device.peak is not None for device in self._devices) > 1
        if has_peaks:
            panels.append(Panel(_EACH_PEAK, "bars", bars.peaks(self._devices)))
        tables = self._tables(device_parts.MEMORY_TABLES)
        if has_peaks:
            tables += table_panel("Memory by rank", self._ranks(of_time=False))
        return [*panels, *of_the_host, *tabbed("Tables of memory", tables)]

    def time(self) -> list[Panel]:
        panels = []
        charts = {
            key_of(one): bars.step_time(one.steady_time) for one in self.in_menu if one.steady_time and _has_parts(one)
        }
        if charts:
            panels.append(Panel("Step time by part", "bars_by_device", charts, follows_device=True))
        timed = [device for device in self._devices if _has_parts(device)]
        if len(timed) > 1:
            panels.append(Panel(_EACH_STEP, "bars", bars.steps_by_rank(timed)))
        tables = self._tables(device_parts.TIME_TABLES)
        remark = "Only the ranks in the menu are compared." if len(self._devices) > len(self.in_menu) else ""
        tables += table_panel("Collectives", pack_table(self._collectives.table(), columns.COLLECTIVES), remark)
        if sum(device.time is not None for device in self._devices) > 1:
            tables += table_panel("Time by rank", self._ranks(of_time=True))
        return [*panels, *_curve_panels(self._devices, of_time=True), *tabbed("Tables of time", tables)]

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
