"""The timeline and the tables that a run's page shows for the device chosen in its menu."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import polars as pl

from tracekit.attribution.block_modules import BlockModules, find_block_modules
from tracekit.attribution.tables import Attribution
from tracekit.attribution.timed_tables import TimedTables
from tracekit.device import Device
from tracekit.memory.device_tables import DeviceTables
from tracekit.report.limits import Bounds, Limit, bounds_of
from tracekit.report.page import columns
from tracekit.report.page.history import landmarks_of, pack_graph, pack_history
from tracekit.report.page.tables import pack_module_tree, pack_table
from tracekit.runs.timeline import MemoryTimeline
from tracekit.timing.steps import find_steps
from tracekit.vocabulary.step_parts import PARTS


class DeviceParts:
    """Packs one device's timeline and tables for the page. A method returns None if the input lacks the evidence."""

    def __init__(
        self,
        device: Device,
        tables: DeviceTables | None,
        history: MemoryTimeline | None = None,
        target: Limit | None = None,
    ) -> None:
        self._device, self._tables, self._history, self._target = device, tables, history, target
        if history is None and device.footprint and tables and tables.memory:
            self._history = MemoryTimeline(device, tables, tables.memory)
        self._attribution = Attribution(tables) if tables else None

    @cached_property
    def _context(self) -> pl.DataFrame:
        assert self._attribution
        return self._attribution.context()

    @cached_property
    def _modules(self) -> BlockModules:
        if self._history is None:
            return BlockModules(pl.DataFrame(), {})
        return find_block_modules(self._history.memory, self._context)

    @cached_property
    def _bounds(self) -> Bounds:
        assert self._history
        return bounds_of(self._history, self._target)

    @property
    def top(self) -> int:
        """The bytes at which the timeline's scale ends."""
        return self._bounds.top if self._history else max((node.peak for node in self._device.nodes), default=0)

    def timeline(self, budget: int) -> str | None:
        if self._device.nodes:
            return pack_graph(self._device.nodes)
        if self._history is None:
            return None
        time = self._device.steady_time
        names = dict(zip(self._numbers_on_the_timeline, time.step_names, strict=False)) if time and time.marked else {}
        landmarks = landmarks_of(self._history, self._bounds, names)
        return pack_history(self._history, landmarks, self._context, self._modules, budget)

    def nodes(self) -> str | None:
        nodes = enumerate(self._device.nodes)
        rows = [node._asdict() | {"number": number, "ms": node.ms or None} for number, node in nodes]
        return pack_table(pl.DataFrame({name: [row[name] for row in rows] for name in columns.NODES}), columns.NODES)

    def modules(self) -> str | None:
        if self._attribution is None:
            return None
        return pack_module_tree(self._attribution.modules(), columns.MODULES, self._modules.names)

    def operator_memory(self) -> str | None:
        if self._attribution is None:
            return None
        frame = self._attribution.operators().drop_nulls("allocated_bytes")
        return pack_table(frame.sort("allocated_bytes", descending=True, maintain_order=True), columns.OPERATOR_MEMORY)

    def operator_time(self) -> str | None:
        """Packs the same figures that the verdict quotes, so that the page gives an operator only one time."""
        time = self._device.steady_time
        # A log has timers in their place, which the chart of the step shows.
        if time is None or not time.is_traced:
            return None
        rows = [
            {"operator": operator, "part": part, "step_ms": length, "share": length / time.step}
            for (part, operator), length in sorted(time.by_operator.items(), key=lambda entry: -entry[1])
            if length
        ]
        return pack_table(pl.DataFrame(rows), columns.OPERATOR_TIME)

    def steps(self) -> str | None:
        time = self._device.steady_time
        # The steps of a log are on the chart of the whole run.
        if time is None or not time.step_names:
            return None
        parts = [part for part in PARTS if time.of(part)]
        frame = pl.DataFrame(
            {"name": time.step_names, "step_ms": time.totals} | {f"{part}_ms": time.samples(part) for part in parts},
            strict=False,
        )
        if self._numbers_on_the_timeline:
            frame = frame.with_columns(step=pl.Series(self._numbers_on_the_timeline))
        return pack_table(frame, columns.STEPS)

    @cached_property
    def _numbers_on_the_timeline(self) -> list[int]:
        """Returns the number that the timeline gives each timed step, or none if they cannot be matched one to one.

        A timed step is matched by its middle allocation.
        """
        history, trace = self._history, self._tables.trace if self._tables else None
        if history is None or trace is None or (timed := find_steps(trace, self._device.name)) is None:
            return []
        numbers = []
        for start, end in timed.on_host.iter_rows():
            made = history.tables.places.filter(pl.col("time_ns").is_between(start, end))["born"].sort()
            begun = [number for first, number in history.steps if len(made) and first <= made[len(made) // 2]]
            numbers += begun[-1:]
        return numbers if len(set(numbers)) == len(timed.kept) else []

    @cached_property
    def timed(self) -> TimedTables | None:
        return TimedTables.of(self._tables) if self._device.steady_time else None

    def idle_causes(self) -> str | None:
        time = self._device.steady_time
        if time is None or not time.idle_by_cause:
            return None
        rows = [{"cause": cause, "operator": name, "idle_ms": length} for (cause, name), length in time.gaps.items()]
        return pack_table(pl.DataFrame(rows), columns.IDLE_CAUSES)

    def kernels(self) -> str | None:
        return pack_table(self.timed.kernels(), columns.KERNELS) if self.timed else None

    def critical_path(self) -> str | None:
        return pack_table(self.timed.critical_path(), columns.CRITICAL_PATH) if self.timed else None


class DeviceTable(NamedTuple):
    """A table that the page has for each device: its heading, how to pack it, and the remark under the heading."""

    name: str
    pack: Callable[[DeviceParts], str | None]
    remark: str = ""


MEMORY_TABLES = (
    DeviceTable("Nodes", DeviceParts.nodes),
    DeviceTable(
        "Modules",
        DeviceParts.modules,
        "Sums over the whole trace, warm-up included. Without a trace, the layers of one forward pass.",
    ),
    DeviceTable("Memory by operator", DeviceParts.operator_memory, "Sums over the whole trace, warm-up included."),
)
TIME_TABLES = (
    DeviceTable("Time by operator", DeviceParts.operator_time),
    DeviceTable("Idle causes", DeviceParts.idle_causes),
    DeviceTable("Kernels", DeviceParts.kernels),
    DeviceTable(
        "Critical path",
        DeviceParts.critical_path,
        "The chain of work that sets the length of a step. Work that it hides is not listed. "
        "Here the gap after a read such as `.item()` goes to whatever the host ran during it.",
    ),
    DeviceTable("Steps", DeviceParts.steps),
)
