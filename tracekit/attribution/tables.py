"""The tables of operators and of modules. Backward's time and memory are charged to the forward call behind it."""

from __future__ import annotations

from functools import cached_property

import polars as pl

from tracekit.attribution.autograd_links import find_calls
from tracekit.attribution.call_memory import MEMORY_COLUMNS, exploded, find_outputs, memory_within
from tracekit.evidence.capture import GPU_WORK, MODULE, SPANS, table_of
from tracekit.evidence.spans import (
    BACKWARD_OPERATOR,
    END,
    LENGTH,
    NAME,
    NS_PER_MS,
    START,
    disjoint,
    enclosing,
    in_order,
    index_at,
    named,
    tensor_calls,
    within,
)
from tracekit.lifetimes.replay import Lifetimes, replay
from tracekit.memory.device_tables import DeviceTables
from tracekit.memory.layers import find_layers
from tracekit.timing.steps import profiler_steps
from tracekit.vocabulary import phases

FIGURES = pl.Schema(
    {
        "calls": pl.Int64(),
        "device_ms": pl.Float64(),
        "wall_ms": pl.Float64(),
        "backward_device_ms": pl.Float64(),
        "backward_wall_ms": pl.Float64(),
        "allocated_bytes": pl.Int64(),
        "kept_bytes": pl.Int64(),
        "peak_bytes": pl.Int64(),
        "output_bytes": pl.Int64(),
    }
)
_UNKNOWN = pl.lit(None, pl.Int64)
_LAYER_SCHEMA = {"path": pl.String, "first": pl.Int64, "stop": pl.Int64}
# The last pass may be cut short, so this many are searched for layers. It is chosen to keep the search cheap.
_PASSES_TRIED = 4
# A path keeps this many characters of its parent's. It is chosen to bound the text under very deep nesting.
_LONGEST_PATH = 400
_AFTER_ANY_TIME = 1 << 63


class Attribution:
    """Builds one device's tables of operators and of modules, and finds the call that made each allocation."""

    def __init__(self, tables: DeviceTables) -> None:
        self._tables = tables
        self._spans = tables.trace.spans if tables.trace else table_of(SPANS)
        self._modules = _with_paths(self._spans.filter(kind=MODULE))
        self._calls = find_calls(self._spans)

    def context(self) -> pl.DataFrame:
        """Returns the operator, shapes, module and profiler step of each allocation that the trace saw, by `born`."""
        places, steps = self._tables.places, profiler_steps(self._spans)
        rows = enclosing(places, "time_ns", tensor_calls(self._spans), operator=NAME, shapes=pl.col("shapes"))
        rows = enclosing(rows, "time_ns", self._calls, origin=pl.col("origin_ns"))
        numbers = steps["name"].cast(pl.String).str.extract(r"#(\d{1,9})$").cast(pl.Int64)
        return rows.select(
            "born",
            "operator",
            pl.col("shapes").cast(pl.String),
            module=pl.lit(self._modules["path"]).gather(_deepest_module_at(self._modules, "origin", "time_ns")),
            profiler_step=pl.lit(numbers).gather(index_at(steps, pl.col("time_ns"))),
        )

    def operators(self) -> pl.DataFrame:
        """Returns the `FIGURES` of each operator, the one with the most time on the device first."""
        totals = _sum_by(self._measured_calls, "operator")
        return totals.sort("device_ms", "wall_ms", "operator", descending=[True, True, False])

    def modules(self) -> pl.DataFrame:
        """Returns the `FIGURES` of each module, with all that ran inside it.

        Where no modules were recorded, the rows are the model's repeated layers.
        """
        uses_layers = self._modules.is_empty()
        modules = self._layers_of_trace() if uses_layers else self._modules
        if modules.is_empty():
            return self._layers_without_trace()
        backward = self._measured_calls.filter("backward")
        # A call that checkpointing repeats is backward's work, and is counted with that.
        nodes = named(self._spans, BACKWARD_OPERATOR)
        forward = self._measure(modules.filter(~within(nodes, START)).select(START, END, module="path"))
        forward = forward.with_columns(
            backward=False, output=_UNKNOWN if uses_layers else self._module_outputs(forward)
        )
        lineage = pl.lit(modules["lineage"]).gather(_deepest_module_at(modules, "origin_ns", "first_run_ns"))
        in_backward = exploded(backward.with_columns(module=lineage), "module")
        return _sum_by(pl.concat([forward, in_backward], how="diagonal"), "module")

    @cached_property
    def _lifetimes(self) -> Lifetimes | None:
        """Returns lifetimes whose events are on the operators' clock, or None if the run has none."""
        memory, trace = self._tables.memory, self._tables.trace
        if memory and memory.capture.contents.operator_clock:
            return memory.lifetimes
        return replay(trace, self._tables.name) if trace and self._tables.name in trace.devices() else None

    @cached_property
    def _measured_calls(self) -> pl.DataFrame:
        """Returns every call with its time, its memory and its output."""
        calls, trace = self._measure(self._calls), self._tables.trace
        if self._lifetimes is None or trace is None:
            return calls.with_columns(output=_UNKNOWN, output_freed=_UNKNOWN)
        return calls.hstack(find_outputs(calls, self._lifetimes, trace.stacks))

    def _measure(self, calls: pl.DataFrame) -> pl.DataFrame:
        """Adds each call's wall time, the time of the GPU work that it launched, and what it allocated."""
        trace, lifetimes = self._tables.trace, self._lifetimes
        work = (trace.gpu_work if trace else table_of(GPU_WORK)).filter(device=self._tables.name)
        work = work.drop_nulls("launch_ns").sort("launch_ns")
        busy = pl.lit(pl.concat([pl.Series([0]), work.select(LENGTH.cum_sum()).to_series()]))
        launches = pl.lit(work["launch_ns"])
        device = busy.gather(launches.search_sorted(END, "right")) - busy.gather(launches.search_sorted(START, "left"))
        calls = calls.with_columns(wall=LENGTH, device=device if work.height else _UNKNOWN)
        if lifetimes is None:
            return calls.with_columns(_UNKNOWN.alias(name) for name in (*MEMORY_COLUMNS, "first", "stop"))
        times = pl.lit(lifetimes.events["time_ns"])
        calls = calls.with_columns(first=times.search_sorted(START, "left"), stop=times.search_sorted(END, "right"))
        return calls.hstack(memory_within(calls, lifetimes))

    def _module_outputs(self, modules: pl.DataFrame) -> pl.Series:
        """Returns the output of the last operator in each module that kept anything, if that outlives the module."""
        keeping = self._measured_calls.filter(~pl.col("backward"), pl.col("kept") > 0).sort("end_ns")
        keeping = keeping.select("output", "output_freed", called_ns=START, returned_ns=END)
        last = (
            modules.with_row_index()
            .sort("end_ns")
            .join_asof(keeping, left_on="end_ns", right_on="returned_ns")
            .sort("index")
        )
        returned = (pl.col("called_ns") >= START) & (pl.col("output_freed") >= pl.col("stop"))
        return last.select(pl.when(returned).then("output")).to_series()

    def _finished_layers(self, micro_step: int) -> list[tuple[str, int, int]]:
        """Lists the layers of one pass that ran to their end: each one's name, its first allocation and the next's."""
        assert self._tables.memory
        layers = find_layers(self._tables.memory.table, self._tables.memory.capture.stacks, micro_step)
        if not layers:
            return []
        edges = zip(layers.starts, [*layers.starts[1:], layers.end], strict=True)
        return [(f"layer {number}", first, stop) for number, (first, stop) in enumerate(edges, 1) if stop is not None]

    def _layers_of_trace(self) -> pl.DataFrame:
        """Returns the repeated layers in the form of module calls, for every pass that the trace saw."""
        memory, places = self._tables.memory, self._tables.places
        seen = (
            memory.table.filter(phase=phases.FORWARD).join(places, on="born")["micro_step"] if memory else pl.Series()
        )
        rows = [row for micro_step in seen.unique().sort() for row in self._finished_layers(micro_step)]
        layers = pl.DataFrame(rows, _LAYER_SCHEMA, orient="row")
        # A layer begins with the operator that made its first allocation.
        forward, time = disjoint(self._calls.filter(~pl.col("backward"))), pl.col("time_ns")
        begun = places.select("born", begun=pl.lit(forward["start_ns"]).gather(index_at(forward, time)).fill_null(time))
        return (
            layers.join(begun.select(first="born", start_ns="begun"), on="first")
            .join(begun.select(stop="born", end_ns=pl.col("begun") - 1), on="stop")
            .select(START, END, "path", lineage=pl.concat_list("path"))
            .filter(START < END)
            .sort("start_ns")
        )

    def _layers_without_trace(self) -> pl.DataFrame:
        """Returns the memory of each layer in one forward pass, which stands for them all.

        A snapshot knows no times, and cannot tie backward to a layer.
        """
        memory = self._tables.memory
        if memory is None:
            return pl.Schema({"module": pl.String(), **FIGURES}).to_frame()
        passes = memory.steps.intervals.filter(phase=phases.FORWARD)["micro_step"].tail(_PASSES_TRIED).reverse()
        layers = pl.DataFrame(max(map(self._finished_layers, passes), key=len, default=[]), _LAYER_SCHEMA, orient="row")
        layers = layers.hstack(memory_within(layers, memory.lifetimes))
        unknown = dict.fromkeys(("wall", "device", "output"), _UNKNOWN)
        return _sum_by(layers.with_columns(module="path", backward=False, **unknown), "module")


def _sum_by(calls: pl.DataFrame, key: str) -> pl.DataFrame:
    """Sums measured calls into `FIGURES` for each value of `key`. A figure that no call knows stays null."""
    backward = pl.col("backward")

    def total(column: str, rows: pl.Expr | None = None) -> pl.Expr:
        values = pl.col(column) if rows is None else pl.col(column).filter(rows)
        return pl.when(pl.col(column).is_not_null().any()).then(values.sum())

    totals = calls.group_by(key, maintain_order=True).agg(
        calls=pl.when(backward.all()).then(pl.len()).otherwise((~backward).sum()),
        device_ms=total("device") / NS_PER_MS,
        wall_ms=total("wall") / NS_PER_MS,
        backward_device_ms=total("device", backward) / NS_PER_MS,
        backward_wall_ms=total("wall", backward) / NS_PER_MS,
        allocated_bytes=total("allocated"),
        kept_bytes=total("kept", ~backward),
        peak_bytes=pl.max("peak"),
        output_bytes=pl.col("output").filter(~backward).max(),
    )
    return totals.cast(FIGURES)


def _with_paths(modules: pl.DataFrame) -> pl.DataFrame:
    """Gives each module call its `path`, and its `lineage`: its own path and those of the modules around it.

    A module that checkpointing calls again has no callers around it, and keeps the path of its first call.
    """
    modules = in_order(modules)
    lineages: dict[str, list[str]] = {}
    running: list[tuple[int, list[str]]] = []  # the end and lineage of each open call, outermost first
    for name, start, end in modules.select(NAME, START, END).iter_rows():
        running = [entry for entry in running if entry[0] > start]
        if name not in lineages:
            around = running[-1][1] if running else []
            lineages[name] = [*around, f"{around[-1][-_LONGEST_PATH:]}/{name}" if around else name]
        running.append((end, lineages[name]))
    lineage = pl.Series([lineages[name] for name in modules["name"]], dtype=pl.List(pl.String))
    return modules.select(START, END, path=lineage.list.last(), lineage=lineage)


def _deepest_module_at(modules: pl.DataFrame, *instants: str) -> pl.Expr:
    """Gives the row of the deepest module running, at the first of the `instants` at which one is."""
    pieces = _cut_by_deepest_module(modules)
    return pl.coalesce(pl.lit(pieces["row"]).gather(index_at(pieces, pl.col(instant))) for instant in instants)


def _cut_by_deepest_module(modules: pl.DataFrame) -> pl.DataFrame:
    """Cuts the modules' time into pieces that each belong to the deepest module running."""
    pieces, cursor = [], 0
    running: list[tuple[int, int]] = []  # the end and row of each open call, outermost first
    # One more call, after all the others, closes those that are still open.
    for row, (start, end) in enumerate([*modules.select(START, END).iter_rows(), (_AFTER_ANY_TIME, 0)]):
        while running:
            deepest_end, deepest_row = running[-1]
            until = min(deepest_end, start)
            if cursor < until:
                pieces.append((cursor, until, deepest_row))
                cursor = until
            if deepest_end > start:
                break
            running.pop()
        running.append((end, row))
        cursor = start
    schema = dict.fromkeys(("start_ns", "end_ns", "row"), pl.Int64)
    return pl.DataFrame(pieces, schema, orient="row")
