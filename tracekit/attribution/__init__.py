"""Time and memory charged to operators and modules, with backward charged to the forward call that it undoes."""

from __future__ import annotations

from functools import cached_property

import polars as pl

from tracekit import capture as c
from tracekit import spans as sp
from tracekit import steps as s
from tracekit.attribution import sizes
from tracekit.attribution.calls import find_calls
from tracekit.attribution.modules import innermost_at, with_paths
from tracekit.detail import Detail
from tracekit.layers import find_layers
from tracekit.lifetimes import Lifetimes, replay
from tracekit.spans import END, LENGTH, NAME, NS_PER_MS, START
from tracekit.timing import profiler_steps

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
_LAYERS = {"path": pl.String, "first": pl.Int64, "stop": pl.Int64}
_PASSES_TRIED = 4


class Attribution:
    def __init__(self, detail: Detail) -> None:
        self._detail = detail
        self._spans = detail.trace.spans if detail.trace else c.table(c.SPANS)
        self._modules = with_paths(self._spans.filter(kind=c.MODULE))
        self._calls = find_calls(self._spans)

    def context(self) -> pl.DataFrame:
        """For each allocation that the trace saw, by `born`: its operator, shapes, module and profiler step."""
        places, steps = self._detail.places, profiler_steps(self._spans)
        rows = sp.enclosing(places, "time_ns", sp.tensor_calls(self._spans), operator=NAME, shapes=pl.col("shapes"))
        rows = sp.enclosing(rows, "time_ns", self._calls, origin=pl.col("origin_ns"))
        numbers = steps["name"].cast(pl.String).str.extract(r"#(\d{1,9})$").cast(pl.Int64)
        return rows.select(
            "born",
            "operator",
            pl.col("shapes").cast(pl.String),
            module=pl.lit(self._modules["path"]).gather(innermost_at(self._modules, "origin", "time_ns")),
            profiler_step=pl.lit(numbers).gather(sp.index_at(steps, pl.col("time_ns"))),
        )

    def operators(self) -> pl.DataFrame:
        totals = _totals(self._measured_calls, "operator")
        return totals.sort("device_ms", "wall_ms", "operator", descending=[True, True, False])

    def modules(self) -> pl.DataFrame:
        """Each includes those inside it. Without module spans, the repeated layers stand in."""
        stand_ins = self._modules.is_empty()
        modules = self._layers_of_trace() if stand_ins else self._modules
        if modules.is_empty():
            return self._layers_of_history()
        backward = self._measured_calls.filter("backward")
        # A call that checkpointing repeats is backward's work, and is counted with that.
        nodes = sp.named(self._spans, sp.BACKWARD)
        forward = self._measured(modules.filter(~sp.within(nodes, START)).select(START, END, module="path"))
        forward = forward.with_columns(backward=False, output=_UNKNOWN if stand_ins else self._returned(forward))
        lineage = pl.lit(modules["lineage"]).gather(innermost_at(modules, "origin_ns", "first_run_ns"))
        undoing = sizes.flat(backward.with_columns(module=lineage), "module")
        return _totals(pl.concat([forward, undoing], how="diagonal"), "module")

    @cached_property
    def _lifetimes(self) -> Lifetimes | None:
        memory, trace = self._detail.memory, self._detail.trace
        if memory and memory.capture.rounded_sizes:
            return memory.lifetimes
        return replay(trace, self._detail.name) if trace and self._detail.name in trace.devices() else None

    @cached_property
    def _measured_calls(self) -> pl.DataFrame:
        calls, trace = self._measured(self._calls), self._detail.trace
        if self._lifetimes is None or trace is None:
            return calls.with_columns(output=_UNKNOWN, output_freed=_UNKNOWN)
        return calls.hstack(sizes.outputs(calls, self._lifetimes, trace.stacks))

    def _measured(self, calls: pl.DataFrame) -> pl.DataFrame:
        trace, lifetimes = self._detail.trace, self._lifetimes
        work = (trace.activities if trace else c.table(c.ACTIVITIES)).filter(device=self._detail.name)
        work = work.drop_nulls("launch_ns").sort("launch_ns")
        busy = pl.lit(pl.concat([pl.Series([0]), work.select(LENGTH.cum_sum()).to_series()]))
        launches = pl.lit(work["launch_ns"])
        device = busy.gather(launches.search_sorted(END, "right")) - busy.gather(launches.search_sorted(START, "left"))
        calls = calls.with_columns(wall=LENGTH, device=device if work.height else _UNKNOWN)
        if lifetimes is None:
            return calls.with_columns(_UNKNOWN.alias(name) for name in (*sizes.COLUMNS, "first", "stop"))
        times = pl.lit(lifetimes.events["time_ns"])
        calls = calls.with_columns(first=times.search_sorted(START, "left"), stop=times.search_sorted(END, "right"))
        return calls.hstack(sizes.between(calls, lifetimes))

    def _returned(self, modules: pl.DataFrame) -> pl.Series:
        """The output of the last operator in each module that kept anything, if that outlives the module."""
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

    def _layers(self, micro_step: int) -> list[tuple[str, int, int]]:
        """Those of one pass that ran to their end: a name, and the first and the next allocation."""
        assert self._detail.memory
        layers = find_layers(self._detail.memory.table, self._detail.memory.capture.stacks, micro_step)
        edges = zip(layers.starts, [*layers.starts[1:], layers.end], strict=True) if layers else ()
        return [(f"layer {n + 1}", first, stop) for n, (first, stop) in enumerate(edges) if stop is not None]

    def _layers_of_trace(self) -> pl.DataFrame:
        """As module calls, for every pass that the trace saw."""
        memory, places = self._detail.memory, self._detail.places
        seen = memory.table.filter(phase=s.FORWARD).join(places, on="born")["micro_step"] if memory else pl.Series()
        layers = pl.DataFrame([row for one in seen.unique().sort() for row in self._layers(one)], _LAYERS, orient="row")
        # A layer begins with the operator that made its first allocation.
        forward, time = sp.disjoint(self._calls.filter(~pl.col("backward"))), pl.col("time_ns")
        begun = places.select(
            "born", begun=pl.lit(forward["start_ns"]).gather(sp.index_at(forward, time)).fill_null(time)
        )
        return (
            layers.join(begun.select(first="born", start_ns="begun"), on="first")
            .join(begun.select(stop="born", end_ns=pl.col("begun") - 1), on="stop")
            .select(START, END, "path", lineage=pl.concat_list("path"))
            .filter(START < END)
            .sort("start_ns")
        )

    def _layers_of_history(self) -> pl.DataFrame:
        """A snapshot knows no times, and cannot tie backward to a layer. One pass stands for them all."""
        memory = self._detail.memory
        if memory is None:
            return pl.Schema({"module": pl.String(), **FIGURES}).to_frame()
        passes = memory.steps.intervals.filter(phase=s.FORWARD)["micro_step"].tail(_PASSES_TRIED).reverse()
        layers = pl.DataFrame(max(map(self._layers, passes), key=len, default=[]), _LAYERS, orient="row")
        layers = layers.hstack(sizes.between(layers, memory.lifetimes))
        unknown = dict.fromkeys(("wall", "device", "output"), _UNKNOWN)
        return _totals(layers.with_columns(module="path", backward=False, **unknown), "module")


def _totals(calls: pl.DataFrame, key: str) -> pl.DataFrame:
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
