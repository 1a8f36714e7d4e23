"""Time and memory charged to operators and modules, with backward charged to the forward call that it undoes."""

from __future__ import annotations

from functools import cached_property

import polars as pl

from tracekit.attribution.autograd_links import find_calls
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
from tracekit.evidence.stacks import Stacks, frame_test
from tracekit.lifetimes.replay import Lifetimes, replay
from tracekit.memory.device_tables import DeviceTables
from tracekit.memory.layers import find_layers
from tracekit.timing.steps import profiler_steps
from tracekit.vocabulary import phases
from tracekit.vocabulary.frames import Kind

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
# The last pass may be cut short, so this many are searched for layers. It is chosen to keep the search cheap.
_PASSES_TRIED = 4


# A path keeps this many characters of its parent's. It is chosen to bound the text under very deep nesting.
_LONGEST_PATH = 400
_AFTER_ANY_TIME = 1 << 63


COLUMNS = ("allocated", "kept", "peak")
# Autocast's copies of the weights and inputs, and contiguous copies, are kept for backward and not returned.
_COPY = frame_test(Kind.OPERATOR, r"aten::(_to_copy|to|clone|contiguous)")
# These allocate their result, and then perhaps a library's workspace.
_RESULT_FIRST = frame_test(Kind.OPERATOR, r"aten::(addmm|mm|bmm|baddbmm|_?convolution|max_pool\dd_with_indices)")
# These also keep statistics, a mask or a seed, all smaller than their result.
_RESULT_LARGEST = frame_test(
    Kind.OPERATOR,
    r"aten::((native|cudnn|miopen)_(layer|batch|group)_norm|_fused_rms_norm|native_dropout"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention\w*)",
)


class Attribution:
    """Builds one device's tables of operators and of modules, and places each allocation among them."""

    def __init__(self, detail: DeviceTables) -> None:
        self._detail = detail
        self._spans = detail.trace.spans if detail.trace else table_of(SPANS)
        self._modules = with_paths(self._spans.filter(kind=MODULE))
        self._calls = find_calls(self._spans)

    def context(self) -> pl.DataFrame:
        """Returns the operator, shapes, module and profiler step of each allocation that the trace saw, by `born`."""
        places, steps = self._detail.places, profiler_steps(self._spans)
        rows = enclosing(places, "time_ns", tensor_calls(self._spans), operator=NAME, shapes=pl.col("shapes"))
        rows = enclosing(rows, "time_ns", self._calls, origin=pl.col("origin_ns"))
        numbers = steps["name"].cast(pl.String).str.extract(r"#(\d{1,9})$").cast(pl.Int64)
        return rows.select(
            "born",
            "operator",
            pl.col("shapes").cast(pl.String),
            module=pl.lit(self._modules["path"]).gather(innermost_at(self._modules, "origin", "time_ns")),
            profiler_step=pl.lit(numbers).gather(index_at(steps, pl.col("time_ns"))),
        )

    def operators(self) -> pl.DataFrame:
        """Returns the `FIGURES` of each operator, the one with the most time on the device first."""
        totals = _sum_by(self._measured_calls, "operator")
        return totals.sort("device_ms", "wall_ms", "operator", descending=[True, True, False])

    def modules(self) -> pl.DataFrame:
        """Returns the `FIGURES` of each module and all inside it. Without module spans, repeated layers stand in."""
        stand_ins = self._modules.is_empty()
        modules = self._layers_of_trace() if stand_ins else self._modules
        if modules.is_empty():
            return self._layers_of_history()
        backward = self._measured_calls.filter("backward")
        # A call that checkpointing repeats is backward's work, and is counted with that.
        nodes = named(self._spans, BACKWARD_OPERATOR)
        forward = self._measure(modules.filter(~within(nodes, START)).select(START, END, module="path"))
        forward = forward.with_columns(backward=False, output=_UNKNOWN if stand_ins else self._module_outputs(forward))
        lineage = pl.lit(modules["lineage"]).gather(innermost_at(modules, "origin_ns", "first_run_ns"))
        undoing = flat(backward.with_columns(module=lineage), "module")
        return _sum_by(pl.concat([forward, undoing], how="diagonal"), "module")

    @cached_property
    def _lifetimes(self) -> Lifetimes | None:
        """Returns lifetimes whose events are on the operators' clock, or None if the run has none."""
        memory, trace = self._detail.memory, self._detail.trace
        if memory and memory.capture.contents.operator_clock:
            return memory.lifetimes
        return replay(trace, self._detail.name) if trace and self._detail.name in trace.devices() else None

    @cached_property
    def _measured_calls(self) -> pl.DataFrame:
        """Returns every call with its time, its memory and its output."""
        calls, trace = self._measure(self._calls), self._detail.trace
        if self._lifetimes is None or trace is None:
            return calls.with_columns(output=_UNKNOWN, output_freed=_UNKNOWN)
        return calls.hstack(outputs(calls, self._lifetimes, trace.stacks))

    def _measure(self, calls: pl.DataFrame) -> pl.DataFrame:
        """Adds each call's wall time, the time of the GPU work that it launched, and what it allocated."""
        trace, lifetimes = self._detail.trace, self._lifetimes
        work = (trace.gpu_work if trace else table_of(GPU_WORK)).filter(device=self._detail.name)
        work = work.drop_nulls("launch_ns").sort("launch_ns")
        busy = pl.lit(pl.concat([pl.Series([0]), work.select(LENGTH.cum_sum()).to_series()]))
        launches = pl.lit(work["launch_ns"])
        device = busy.gather(launches.search_sorted(END, "right")) - busy.gather(launches.search_sorted(START, "left"))
        calls = calls.with_columns(wall=LENGTH, device=device if work.height else _UNKNOWN)
        if lifetimes is None:
            return calls.with_columns(_UNKNOWN.alias(name) for name in (*COLUMNS, "first", "stop"))
        times = pl.lit(lifetimes.events["time_ns"])
        calls = calls.with_columns(first=times.search_sorted(START, "left"), stop=times.search_sorted(END, "right"))
        return calls.hstack(between(calls, lifetimes))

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
        assert self._detail.memory
        layers = find_layers(self._detail.memory.table, self._detail.memory.capture.stacks, micro_step)
        if not layers:
            return []
        edges = zip(layers.starts, [*layers.starts[1:], layers.end], strict=True)
        return [(f"layer {number}", first, stop) for number, (first, stop) in enumerate(edges, 1) if stop is not None]

    def _layers_of_trace(self) -> pl.DataFrame:
        """Returns the repeated layers in the form of module calls, for every pass that the trace saw."""
        memory, places = self._detail.memory, self._detail.places
        seen = (
            memory.table.filter(phase=phases.FORWARD).join(places, on="born")["micro_step"] if memory else pl.Series()
        )
        rows = [row for micro_step in seen.unique().sort() for row in self._finished_layers(micro_step)]
        layers = pl.DataFrame(rows, _LAYERS, orient="row")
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

    def _layers_of_history(self) -> pl.DataFrame:
        """Returns the memory of each layer in one forward pass, which stands for them all.

        A snapshot knows no times, and cannot tie backward to a layer.
        """
        memory = self._detail.memory
        if memory is None:
            return pl.Schema({"module": pl.String(), **FIGURES}).to_frame()
        passes = memory.steps.intervals.filter(phase=phases.FORWARD)["micro_step"].tail(_PASSES_TRIED).reverse()
        layers = pl.DataFrame(max(map(self._finished_layers, passes), key=len, default=[]), _LAYERS, orient="row")
        layers = layers.hstack(between(layers, memory.lifetimes))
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


def with_paths(modules: pl.DataFrame) -> pl.DataFrame:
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


def innermost_at(modules: pl.DataFrame, *instants: str) -> pl.Expr:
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


def between(extents: pl.DataFrame, lifetimes: Lifetimes) -> pl.DataFrame:
    """Measures each stretch of events from `first` up to `stop`, in the order of `extents`.

    It gives the bytes `allocated`, those of them `kept` past its end, and its `peak` above the level at its start.
    """
    level, size = pl.lit(lifetimes.allocated), pl.col("size")
    sums = (
        _events_within(extents, lifetimes)
        .with_columns(above=level.gather(pl.col("born") + 1) - level.gather("first"))
        .group_by("index")
        .agg(allocated=size.sum(), kept=size.filter("survives").sum(), peak=pl.max("above").clip(0))
    )
    return _in_order_of(extents, sums).select(pl.col(COLUMNS).fill_null(0))


def outputs(extents: pl.DataFrame, lifetimes: Lifetimes, stacks: Stacks) -> pl.DataFrame:
    """Finds the size of the block that each operator call returned and when it was freed, or nulls if in doubt."""
    stack, size, copy = pl.col("stack"), pl.col("size"), pl.col("copy")
    survivors = (
        _events_within(extents, lifetimes).filter("survives").with_columns(copy=stack.is_in(stacks.containing(_COPY)))
    )
    survivors = survivors.filter(~copy | copy.all().over("index"))
    certain = (
        (pl.len() == 1)
        | (stack.is_in(stacks.containing(_RESULT_FIRST)).all() & ~copy.any())
        | (stack.is_in(stacks.containing(_RESULT_LARGEST)).all() & (size == size.max()))
    )
    found = survivors.filter(certain.over("index")).unique("index", keep="first", maintain_order=True)
    return _in_order_of(extents, found).select(output="size", output_freed="freed")


def flat(table: pl.DataFrame, column: str) -> pl.DataFrame:
    """Returns a row for each item of a column of lists."""
    return table.explode(column, empty_as_null=False, keep_nulls=False)


def _events_within(extents: pl.DataFrame, lifetimes: Lifetimes) -> pl.DataFrame:
    """Returns a row for each event of each stretch, with the block that it made and whether that outlives it."""
    numbered = extents.select(pl.col("first", "stop").cast(pl.Int64)).with_row_index()
    events = flat(numbered.with_columns(born=pl.int_ranges("first", "stop")), "born")
    blocks = lifetimes.allocations.select("born", "size", "freed", "stack")
    events = events.join(blocks, on="born", how="left", maintain_order="left")
    return events.with_columns(survives=pl.col("freed") >= pl.col("stop"))


def _in_order_of(extents: pl.DataFrame, figures: pl.DataFrame) -> pl.DataFrame:
    """Returns a row of `figures` for each row of `extents`, with nulls where it has none."""
    return extents.with_row_index().select("index").join(figures, on="index", how="left", maintain_order="left")
