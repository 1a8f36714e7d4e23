"""Which sections the page of a run has, and in what order."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence

from tracekit.attribution.waiting import CollectivesAcrossRanks
from tracekit.device import Device, shown_devices
from tracekit.memory.levels import in_stacking_order
from tracekit.prose import plural
from tracekit.report.export import run_tables
from tracekit.report.page import bars, columns, device_parts, sections
from tracekit.report.page.device_parts import DeviceParts
from tracekit.report.page.predictions import host_section, tuning_section
from tracekit.report.page.sections import Charts, Section, Tables, Timelines, chart_section, key_of, table_section
from tracekit.report.page.tables import pack_table
from tracekit.report.screens import run as run_screen
from tracekit.runs.run import Run
from tracekit.runs.timeline import MemoryTimeline
from tracekit.runs.tuning import TuneAnswer
from tracekit.vocabulary.step_parts import PARTS

_MOST_DEVICES = 8  # This is chosen to be one machine's.


def of_run(run: Run, main: MemoryTimeline | None, tuning: TuneAnswer | None) -> str:
    """Returns the page of one run. `main` is the timeline of its main device, which the caller has already."""
    devices = shown_devices(run.devices)
    in_menu = devices[:_MOST_DEVICES]
    timelines, tables = _of_each_device(run, in_menu, main)
    pictures = []
    if timelines.payloads:
        left_out = plural(len(devices) - len(in_menu), "more device")
        remark = f"{left_out} left out. Analyse a rank's own files to see it." if devices != in_menu else ""
        pictures.append(Section("Memory over time", "explorer", timelines, remark, follows_device=True))
    pictures += [*_memory_charts(run, main), *host_section(run, tuning), *_time_charts(in_menu)]
    if tuning:
        pictures.append(tuning_section(run, tuning))
    tables += table_section("Findings", pack_table(run_tables.findings(run), columns.FINDINGS))
    if len(devices) > 1:
        tables += table_section("Ranks", _ranks(run))
    return sections.assemble(f"Input: {run.name}", list(run_screen.blocks(run)), pictures, tables, in_menu)


def _of_each_device(
    run: Run, devices: Sequence[Device], main: MemoryTimeline | None
) -> tuple[Timelines, list[Section]]:
    timelines, top, collectives = {}, 0, CollectivesAcrossRanks()
    payloads: dict[str, dict[str, str]] = {table.name: {} for table in device_parts.TABLES}
    # One rank's detail is held at a time, so that memory does not grow with their number.
    for device in devices:
        if main and main.device is device:
            parts = DeviceParts(device, main.detail, main)
        else:
            parts = DeviceParts(device, run.tables_of(device))
        if timeline := parts.timeline(sections.TIMELINE_BYTES // len(devices)):
            timelines[key_of(device)], top = timeline, max(top, parts.top)
        if parts.timed:
            collectives.add(device.rank, device.name, parts.timed.collective_calls())
        for table in device_parts.TABLES:
            if payload := table.pack(parts):
                payloads[table.name][key_of(device)] = payload
    tables = [
        Section(table.name, "table", Tables(payloads[table.name]), table.remark, follows_device=True)
        for table in device_parts.TABLES
        if payloads[table.name]
    ]
    remark = "Only the ranks in the menu are compared." if len(shown_devices(run.devices)) > len(devices) else ""
    tables += table_section("Collectives", pack_table(collectives.table(), columns.COLLECTIVES), remark)
    return Timelines(timelines, top), tables


def _memory_charts(run: Run, main: MemoryTimeline | None) -> Iterator[Section]:
    lead, devices = run.devices[0], shown_devices(run.devices)
    if lead.oom and (main is None or main.device is not lead or main.failure is None):
        yield chart_section("Memory at the failure", bars.account(lead.oom.account))
    if main and main.failure is not None:
        from tracekit.report.plots import sheet  # matplotlib is slow to import, and only this picture needs it.

        if panel := sheet.segment_map(main):
            yield Section(panel.name, "picture", base64.b64encode(sheet.picture([panel])).decode())
    if sum(device.peak is not None for device in devices) > 1:
        yield chart_section("Each device at its peak", bars.peaks(devices))


def _time_charts(devices: Sequence[Device]) -> Iterator[Section]:
    charts = {
        key_of(device): bars.step_time(device.steady_time)
        for device in devices
        if device.steady_time and not device.nodes
    }
    if charts:
        yield Section("Step time by part", "bars", Charts(charts), follows_device=True)


def _ranks(run: Run) -> str | None:
    """Packs the table of ranks, without the categories and the parts that no rank has."""
    held = {name for device in run.devices if device.peak for name in device.peak.by_category}
    unused = [part for part in PARTS if not any(device.time and device.time.of(part) for device in run.devices)]
    frame = run_tables.ranks(run).drop(f"{part}_ms" for part in unused)
    return pack_table(frame, columns.of_ranks(in_stacking_order(held)))
