"""Time and memory charged to operators and modules, with backward charged to the forward call that it undoes."""

from __future__ import annotations

import polars as pl

from tracekit import capture as c
from tracekit import spans as sp
from tracekit import steps as s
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
_MEMORY = ("allocated", "kept", "peak", "output")


class Attribution:
    def __init__(self, detail: Detail) -> None:
        self._detail = detail
        self._spans = detail.trace.spans if detail.trace else c.table(c.SPANS)
        self._modules = _with_paths(self._spans.filter(kind=c.MODULE))
        self._calls = _calls(self._spans)

    def context(self) -> pl.DataFrame:
        """For each allocation that the trace saw, by `born`: its operator, shapes, module and profiler step."""
        places, steps = self._detail.places, profiler_steps(self._spans)
        rows = sp.enclosing(places, "time_ns", sp.tensor_calls(self._spans), operator=NAME, shapes=pl.col("shapes"))
        rows = sp.enclosing(rows, "time_ns", self._calls, origin=pl.col("origin_ns"))
        modules = _innermost(self._modules)
        numbers = steps["name"].cast(pl.String).str.extract(r"#(\d{1,9})$").cast(pl.Int64)
        return rows.select(
            "born",
            "operator",
            pl.col("shapes").cast(pl.String),
            module=pl.lit(modules["path"]).gather(sp.index_at(modules, pl.coalesce("origin", "time_ns"))),
            profiler_step=pl.lit(numbers).gather(sp.index_at(steps, pl.col("time_ns"))),
        )

    def operators(self) -> pl.DataFrame:
        totals = _totals(self._measured(self._calls), "operator")
        return totals.sort("device_ms", "wall_ms", "operator", descending=[True, True, False])

    def modules(self) -> pl.DataFrame:
        """Each includes those inside it. Without module spans, the repeated layers of one pass stand in."""
        if self._modules.is_empty() and self._detail.memory and not self._detail.memory.capture.rounded_sizes:
            return self._layers_of_history()
        modules = self._modules if self._modules.height else self._layers_of_trace()
        forward = self._measured(modules.select("start_ns", "end_ns", module="path", backward=False))
        backward = self._measured(self._calls.filter("backward").drop_nulls("origin_ns")).sort("origin_ns")
        undone = _expanded(modules.select(START, END, module="path"), backward["origin_ns"])
        undoing = (
            backward.drop("start_ns", "end_ns").with_row_index("item").join(undone.select("item", "module"), on="item")
        )
        return _totals(pl.concat([forward, undoing.select(forward.columns[2:])], how="diagonal"), "module")

    def _lifetimes(self) -> Lifetimes | None:
        memory, trace = self._detail.memory, self._detail.trace
        if memory and memory.capture.rounded_sizes:
            return memory.lifetimes
        return replay(trace, self._detail.name) if trace and self._detail.name in trace.devices() else None

    def _measured(self, calls: pl.DataFrame) -> pl.DataFrame:
        trace, lifetimes = self._detail.trace, self._lifetimes()
        work = (trace.activities if trace else c.table(c.ACTIVITIES)).filter(device=self._detail.name)
        work = work.drop_nulls("launch_ns").sort("launch_ns")
        busy, launches = (
            pl.lit(pl.concat([pl.Series([0]), work.select(LENGTH.cum_sum()).to_series()])),
            pl.lit(work["launch_ns"]),
        )
        device = busy.gather(launches.search_sorted(END, "right")) - busy.gather(launches.search_sorted(START, "left"))
        calls = calls.with_columns(wall=LENGTH, device=device if work.height else pl.lit(None, pl.Int64))
        if lifetimes is None:
            return calls.with_columns(pl.lit(None, pl.Int64).alias(name) for name in _MEMORY)
        times = pl.lit(lifetimes.events["time_ns"])
        extents = calls.select(first=times.search_sorted(START, "left"), stop=times.search_sorted(END, "right"))
        return calls.hstack(_memory_between(extents, lifetimes, last_is_output="module" in calls.columns))

    def _layer_extents(self) -> pl.DataFrame:
        memory = self._detail.memory
        passes = memory.steps.intervals.filter(phase=s.FORWARD)["micro_step"].to_list() if memory else []
        layers = find_layers(memory.table, memory.capture.stacks, passes[-1]) if memory and len(passes) else None
        starts = layers.starts if layers else []
        stops = [*starts[1:], layers.end][: len(starts)] if layers else []
        rows = [(f"layer {n + 1}", a, b) for n, (a, b) in enumerate(zip(starts, stops, strict=True)) if b is not None]
        return pl.DataFrame(rows, {"path": pl.String, "first": pl.Int64, "stop": pl.Int64}, orient="row")

    def _layers_of_trace(self) -> pl.DataFrame:
        memory = self._detail.memory
        times = pl.lit(memory.lifetimes.events["time_ns"] if memory else pl.Series(dtype=pl.Int64))
        return self._layer_extents().select("path", start_ns=times.gather("first"), end_ns=times.gather("stop") - 1)

    def _layers_of_history(self) -> pl.DataFrame:
        assert self._detail.memory
        extents, unknown = self._layer_extents(), pl.lit(None, pl.Int64)
        sizes = _memory_between(extents, self._detail.memory.lifetimes, last_is_output=True)
        return _totals(
            extents.hstack(sizes).with_columns(module="path", backward=False, wall=unknown, device=unknown), "module"
        )


def _calls(spans: pl.DataFrame) -> pl.DataFrame:
    """Stretches that do not nest: backward's innermost nodes, and the tensor calls outside them."""
    nodes = sp.named(spans, f"^{sp.BACKWARD_NODE}")
    nodes = sp.in_order(nodes if nodes.height else sp.named(spans, sp.BACKWARD))
    nodes = nodes.filter((START.shift(-1).over("thread") >= END).fill_null(True))
    tensor_calls = sp.tensor_calls(spans)
    forward = sp.enclosing(tensor_calls, "start_ns", nodes, node=START).filter(pl.col("node").is_null())
    # A number is used by several operators in a row, and the last of them made the node.
    tracked = spans.filter(kind=c.OPERATOR).drop_nulls("sequence").filter(~NAME.str.contains(sp.BACKWARD))
    makers = sp.enclosing(tracked, "start_ns", tensor_calls, call=NAME)
    makers = makers.select("sequence", origin_ns=START, maker=pl.coalesce("call", NAME)).sort("origin_ns")
    backward = nodes.join_asof(makers, left_on="start_ns", right_on="origin_ns", by="sequence", check_sortedness=False)
    extent = "thread", "start_ns", "end_ns"
    node = NAME.str.strip_prefix(sp.BACKWARD_NODE)
    return pl.concat(
        [
            forward.select(*extent, operator=NAME, backward=False, origin_ns=START),
            backward.select(*extent, operator=pl.coalesce("maker", node), backward=True, origin_ns="origin_ns"),
        ]
    )


def _with_paths(modules: pl.DataFrame) -> pl.DataFrame:
    """A module that checkpointing calls again has no callers around it, and keeps the path of its first call."""
    modules = sp.in_order(modules)
    paths: dict[str, str] = {}
    running: list[tuple[int, str]] = []
    for name, start, end in modules.select(NAME, START, END).iter_rows():
        running = [entry for entry in running if entry[0] > start]
        running.append((end, paths.setdefault(name, f"{running[-1][1][-400:]}/{name}" if running else name)))
    return modules.with_columns(path=pl.Series([paths[name] for name in modules["name"]], dtype=pl.String))


def _innermost(modules: pl.DataFrame) -> pl.DataFrame:
    """The same time, cut into pieces that each belong to the deepest module running."""
    pieces, running, at = [], list[tuple[int, str]](), 0
    for start, end, path in [*modules.select(START, END, "path").iter_rows(), (1 << 63, 0, "")]:
        while running:
            until = min(running[-1][0], start)
            pieces.append((at, until, running[-1][1]))
            at = max(at, until)
            if running[-1][0] > start:
                break
            running.pop()
        running.append((end, path))
        at = start
    schema = {"start_ns": pl.Int64, "end_ns": pl.Int64, "path": pl.String}
    return pl.DataFrame([piece for piece in pieces if piece[0] < piece[1]], schema, orient="row")


def _expanded(extents: pl.DataFrame, instants: pl.Series) -> pl.DataFrame:
    """A row for each of the sorted `instants` inside each extent, with its index as `item`."""
    edges = pl.lit(instants).search_sorted(START, "left"), pl.lit(instants).search_sorted(END, "right")
    return _flat(extents.with_columns(item=pl.int_ranges(*edges, dtype=pl.UInt32)), "item")


def _flat(table: pl.DataFrame, column: str) -> pl.DataFrame:
    filled = table.filter(pl.col(column).list.len() > 0)
    return filled.explode(column) if filled.height else filled.with_columns(pl.col(column).list.first())


def _memory_between(extents: pl.DataFrame, lifetimes: Lifetimes, last_is_output: bool) -> pl.DataFrame:
    """For each stretch of events from `first` up to `stop`, in the same order."""
    extents = extents.select(pl.col("first", "stop").cast(pl.Int64)).with_row_index()
    level, size = pl.lit(lifetimes.allocated), pl.col("size")
    events = _flat(extents.with_columns(born=pl.int_ranges("first", "stop")), "born")
    blocks = lifetimes.allocations.select("born", "size", "freed")
    survivors = size.filter(pl.col("freed") >= pl.col("stop"))
    sums = (
        events.with_columns(above=level.gather(pl.col("born") + 1) - level.gather("first"))
        .join(blocks, on="born", how="left", maintain_order="left")
        .group_by("index")
        .agg(
            allocated=size.sum(),
            kept=survivors.sum(),
            peak=pl.max("above").clip(0),
            output=survivors.last() if last_is_output else survivors.first(),
        )
    )
    filled = extents.join(sums, on="index", how="left", maintain_order="left")
    return filled.select(pl.col("allocated", "kept", "peak").fill_null(0), "output")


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
