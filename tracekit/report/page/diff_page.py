"""The page of a diff: the waterfall that backs the verdict, and a section each for memory and for time."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from tracekit.changes.deltas import TimeChange
from tracekit.report.export import diff_tables
from tracekit.report.labels import part_in_words
from tracekit.report.page import bars, columns, gauge, header, sections
from tracekit.report.page.device_parts import DeviceParts
from tracekit.report.page.sections import EVERY_DEVICE, Page, Panel, Section, Timelines, tabbed, table_panel
from tracekit.report.page.tables import pack_table
from tracekit.report.screens import diff as diff_screen
from tracekit.runs.compare import ComparedRuns
from tracekit.runs.stored import StoredRun
from tracekit.timing.step_time import Timing, Traffic
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.frames import NO_SITE

_SIDES = "AB"
_FOLLOWS_TIMELINES = "It follows the instants chosen in the two timelines below."
_SITES_ARE_NODES = (
    "In a graph, a site is a node, and its figure is what it keeps, whether or not that lasts until the peak."
)
_RECORDED_DIFFERENTLY = "The runs were not recorded alike, so one block may have two stacks. Trust the categories."
_HOST_MEMORY = {True: ", pinned", False: ", pageable", None: ""}


def of_diff(comparison: ComparedRuns) -> Page:
    memory_change, time_change = comparison.change.memory, comparison.change.time
    memory, time = _memory_panels(comparison), _time_panels(comparison)
    time_leads = diff_screen.is_about_time(comparison)
    picture = None
    if time_leads:
        picture = time.pop(0)
    elif memory_change:
        picture = memory.pop(0)
    elif drawn := gauge.at_failure(comparison.change.b):
        picture = Panel("Memory at B's failure", "gauge", drawn)
    has_failure = comparison.change.a.failed or comparison.change.b.failed
    is_same_peak = memory_change and abs(memory_change.delta) <= memory_change.noise and not has_failure
    is_same_step = time_change and not (time_change.significant or time_change.overall.significant)
    order = [
        Section("Memory", memory, folded_under="The peak did not change beyond noise" if is_same_peak else ""),
        Section("Time", time, folded_under="The step did not change beyond noise" if is_same_step else ""),
    ]
    return Page(
        header.of_diff(comparison), diff_screen.screen(comparison), picture, order[::-1] if time_leads else order
    )


def _memory_panels(comparison: ComparedRuns) -> list[Panel]:
    """Returns the panels of memory, with the waterfall first if the peaks were compared."""
    memory = comparison.change.memory
    waterfall = [Panel("Change in peak memory", "bars", bars.memory_change(memory))] if memory else []
    sites = diff_tables.sites(comparison).with_columns(pl.col("site").fill_null(NO_SITE))
    sites_remark = _SITES_ARE_NODES if comparison.change.b.nodes else ""
    tables = [
        *table_panel("Categories", pack_table(diff_tables.categories(comparison), columns.CATEGORY_CHANGES)),
        *table_panel("Holders", pack_table(diff_tables.holders(comparison), columns.HOLDER_CHANGES)),
        *table_panel("Allocation sites", pack_table(sites, columns.SITE_CHANGES), sites_remark),
    ]
    return [*waterfall, *tabbed("Tables of memory", tables), *_timelines(comparison)]


def _timelines(comparison: ComparedRuns) -> Iterator[Panel]:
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
        remark = _FOLLOWS_TIMELINES if is_alike else f"{_FOLLOWS_TIMELINES} {_RECORDED_DIFFERENTLY}"
        yield Panel("Where memory changed", "difference", None, remark)
    explorers = []
    for side, device in zip(_SIDES, devices, strict=True):
        if side in payloads:
            timelines = Timelines({EVERY_DEVICE: payloads[side]}, top, f"{side.lower()}.", "peak")
            explorers.append(Panel(f"Memory over time in {side}", "explorer", timelines, device.label()))
    yield from tabbed("Timelines", explorers)


def _time_panels(comparison: ComparedRuns) -> list[Panel]:
    """Returns the panels of time, with the waterfall first."""
    time = comparison.change.time
    if time is None:
        return []
    tables = []
    # A log's timers and the recorder's clock tell neither what the GPU did, nor for which operator.
    if time.before.is_traced and time.after.is_traced:
        tables = [
            *table_panel("Parts of the step", pack_table(diff_tables.parts(comparison), columns.PART_CHANGES)),
            *table_panel("Time by operator", pack_table(diff_tables.operators(comparison), columns.OPERATOR_CHANGES)),
            *table_panel("Kernels", pack_table(_gpu_work(comparison, time), columns.KERNEL_CHANGES)),
        ]
    return [Panel("Change in step time", "bars", bars.time_change(time)), *tabbed("Tables of time", tables)]


def _gpu_work(comparison: ComparedRuns, time: TimeChange) -> pl.DataFrame:
    """Returns the change in each kernel, and in each kind of copy and collective, largest first."""
    kernels = diff_tables.kernels(comparison)
    before, after = _traffic_by_name(time.before), _traffic_by_name(time.after)
    rows = []
    for name in before | after:
        (calls_before, ms_before), (calls_after, ms_after) = before.get(name, (0, 0)), after.get(name, (0, 0))
        rows.append((name, calls_before, calls_after, ms_before, ms_after, ms_after - ms_before))
    together = pl.concat([kernels, pl.DataFrame(rows, kernels.schema, orient="row")])
    return together.sort(pl.col("delta_ms").abs(), descending=True, maintain_order=True)


def _traffic_by_name(time: Timing) -> dict[str, tuple[float, float]]:
    """Returns the calls and the milliseconds of each kind of copy and collective, in a mean step."""
    found: dict[str, tuple[float, float]] = {}
    for traffic in time.traffic:
        calls, length = found.get(name := _name_of(traffic), (0, 0))
        found[name] = calls + traffic.count, length + traffic.busy
    return found


def _name_of(traffic: Traffic) -> str:
    if traffic.part == step_parts.COMMUNICATION:
        return f"collective: {traffic.collective or 'of an unknown kind'}"
    return part_in_words(traffic.part) + _HOST_MEMORY[traffic.pinned]
