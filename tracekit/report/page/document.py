"""The page of a run and that of a diff: which sections each has, and in what order."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from tracekit.attribution.waiting import CollectivesAcrossRanks
from tracekit.device import Device, shown_devices
from tracekit.memory.levels import in_stacking_order
from tracekit.prose import plural
from tracekit.report.curves import curves_of
from tracekit.report.export import diff_tables, run_tables
from tracekit.report.files import writing
from tracekit.report.page import bars, columns, device_parts, sections
from tracekit.report.page.device_parts import DeviceParts
from tracekit.report.page.lines import LineChart
from tracekit.report.page.predictions import host_section, tuning_section
from tracekit.report.page.sections import (
    EVERY_DEVICE,
    Charts,
    Section,
    Tables,
    Timelines,
    chart_section,
    key_of,
    table_section,
)
from tracekit.report.page.tables import pack_table
from tracekit.report.screens import diff as diff_screen
from tracekit.report.screens import run as run_screen
from tracekit.runs.compare import ComparedRuns
from tracekit.runs.run import Run
from tracekit.runs.stored import StoredRun
from tracekit.runs.timeline import MemoryTimeline
from tracekit.runs.tuning import TuneAnswer
from tracekit.vocabulary.frames import NO_SITE
from tracekit.vocabulary.step_parts import PARTS

_MOST_DEVICES = 8  # The page's menu has as many devices as one machine.
_SIDES = "AB"
_FOLLOWS_TIMELINES = "It follows the instants chosen in the two timelines below."
_SITES_ARE_NODES = (
    "In a graph, a site is a node, and its figure is what it keeps, whether or not that lasts until the peak."
)
_RECORDED_DIFFERENTLY = "The runs were not recorded alike, so one block may have two stacks. Trust the categories."


def write(page: str, path: Path) -> None:
    with writing(path) as file:
        file.write(page.encode())


def of_run(run: Run, main_history: MemoryTimeline | None, tuning: TuneAnswer | None) -> str:
    """Returns the page of one run. `main_history` is passed in because the caller has built it already."""
    devices = shown_devices(run.devices)
    in_menu = devices[:_MOST_DEVICES]
    timelines, tables = _per_device_sections(run, in_menu, main_history)
    pictures = []
    if timelines.payloads:
        left_out = plural(len(devices) - len(in_menu), "more device")
        remark = f"{left_out} left out. Analyse a rank's own files to see it." if devices != in_menu else ""
        pictures.append(Section("Memory over time", "explorer", timelines, remark, follows_device=True))
    pictures += [*_memory_charts(run, main_history), *host_section(run, tuning), *_time_charts(in_menu)]
    pictures += [Section(curves.title, "lines", LineChart(curves)) for curves in curves_of(devices)]
    if tuning:
        pictures.append(tuning_section(run, tuning))
    tables += table_section("Findings", pack_table(run_tables.findings(run), columns.FINDINGS))
    if len(devices) > 1:
        tables += table_section("Ranks", _ranks(run))
    return sections.assemble(f"Input: {run.name}", list(run_screen.blocks(run)), pictures, tables, in_menu)


def _per_device_sections(
    run: Run, devices: Sequence[Device], main_history: MemoryTimeline | None
) -> tuple[Timelines, list[Section]]:
    """Returns the timelines and the tables of the devices in the menu."""
    timelines, top, collectives = {}, 0, CollectivesAcrossRanks()
    payloads: dict[str, dict[str, str]] = {table.name: {} for table in device_parts.TABLES}
    # One rank's tables are held at a time, so that memory does not grow with their number.
    for device in devices:
        if main_history and main_history.device is device:
            parts = DeviceParts(device, main_history.tables, main_history)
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


def _memory_charts(run: Run, main_history: MemoryTimeline | None) -> Iterator[Section]:
    main_device, devices = run.devices[0], shown_devices(run.devices)
    if main_device.oom and (
        main_history is None or main_history.device is not main_device or main_history.failure is None
    ):
        yield chart_section("Memory at the failure", bars.oom_account(main_device.oom.account))
    if main_history and main_history.failure is not None:
        from tracekit.report.plots import figure  # matplotlib is slow to import, and only this picture needs it.

        if panel := figure.segment_map(main_history):
            yield Section(panel.name, "picture", base64.b64encode(figure.render([panel])).decode())
    if sum(device.peak is not None for device in devices) > 1:
        yield chart_section("Each device at its peak", bars.peaks(devices))


def _time_charts(devices: Sequence[Device]) -> Iterator[Section]:
    charts = {
        key_of(device): bars.step_time(device.steady_time)
        for device in devices
        if device.steady_time and len(device.steady_time.breakdown) > 1 and not device.nodes
    }
    if charts:
        yield Section("Step time by part", "bars", Charts(charts), follows_device=True)


def _ranks(run: Run) -> str | None:
    """Packs the table of ranks, without the categories and the parts that no rank has."""
    held = {name for device in run.devices if device.peak for name in device.peak.by_category}
    unused = [part for part in PARTS if not any(device.time and device.time.of(part) for device in run.devices)]
    frame = run_tables.ranks(run).drop(f"{part}_ms" for part in unused)
    return pack_table(frame, columns.of_ranks(in_stacking_order(held)))


def of_diff(comparison: ComparedRuns) -> str:
    """Returns the page of a comparison, with one timeline for each side."""
    sites = diff_tables.sites(comparison).with_columns(pl.col("site").fill_null(NO_SITE))
    sites_remark = _SITES_ARE_NODES if comparison.change.b.nodes else ""
    tables = [
        *table_section("Categories", pack_table(diff_tables.categories(comparison), columns.CATEGORY_CHANGES)),
        *table_section("Allocation sites", pack_table(sites, columns.SITE_CHANGES), sites_remark),
        *table_section("Parts of the step", pack_table(diff_tables.parts(comparison), columns.PART_CHANGES)),
        *table_section("Time by operator", pack_table(diff_tables.operators(comparison), columns.OPERATOR_CHANGES)),
        *table_section("Kernels", pack_table(diff_tables.kernels(comparison), columns.KERNEL_CHANGES)),
    ]
    pictures = [*_waterfalls(comparison), *_timelines(comparison)]
    return sections.assemble(diff_screen.run_names(comparison), list(diff_screen.blocks(comparison)), pictures, tables)


def _waterfalls(comparison: ComparedRuns) -> list[Section]:
    """Returns the waterfalls. Time comes first if it changed beyond noise."""
    memory, time, found = comparison.change.memory, comparison.change.time, []
    if memory:
        found.append(chart_section("Change in peak memory", bars.memory_change(memory)))
    if time:
        found.append(chart_section("Change in step time", bars.time_change(time)))
    return found[::-1] if time and time.significant else found


def _timelines(comparison: ComparedRuns) -> Iterator[Section]:
    """Yields the flame graph of the difference, and then each side's timeline."""
    memory = comparison.change.memory
    devices = (memory.a, memory.b) if memory else (comparison.change.a, comparison.change.b)
    payloads, top = {}, 0
    for side, run, device in zip(_SIDES, comparison.runs, devices, strict=True):
        if isinstance(run, StoredRun):
            continue
        parts = DeviceParts(device, run.tables_of(device) if device.footprint else None)
        if payload := parts.timeline(sections.TIMELINE_BYTES // len(_SIDES)):
            payloads[side], top = payload, max(top, parts.top)
    if all(device.footprint for device in devices) and len(payloads) == len(_SIDES):
        is_alike = memory and memory.sites_are_comparable
        yield Section(
            "Where memory changed",
            "difference",
            remark=_FOLLOWS_TIMELINES if is_alike else f"{_FOLLOWS_TIMELINES} {_RECORDED_DIFFERENTLY}",
        )
    for side, device in zip(_SIDES, devices, strict=True):
        if side in payloads:
            timelines = Timelines({EVERY_DEVICE: payloads[side]}, top, f"{side.lower()}.", "peak")
            yield Section(f"Memory over time in {side}", "explorer", timelines, device.label())
