"""What was running at each instant of a trace, as claims on it in order of precedence."""

from __future__ import annotations

import polars as pl

from tracekit import capture as c
from tracekit import spans as sp
from tracekit.spans import END, NAME, START
from tracekit.steps.hints import FORWARD_OPERATOR
from tracekit.timing import model as m

ALLOCATOR_CALL = (
    r"^(cuda|hip)(Malloc|Free|Host(Alloc|Malloc|Free|Register|Unregister))"
    r"|^(cu|hip|ze)Mem(Alloc|Free|Create|Release|Map|Unmap|SetAccess|Address)"
)
LOADER = r"^enumerate\(DataLoader\)"
BETWEEN_OPERATORS = "(between operators)"

_PART_OF_KIND = {c.KERNEL: m.COMPUTE, c.COLLECTIVE: m.COMMUNICATION, c.TO_DEVICE: m.TO_DEVICE, c.TO_HOST: m.TO_HOST}
_GATHERS_WEIGHTS = r"PreBackwardFunction|LinearFunctionForZeroStage3|^FSDP::|^FullyShardedDataParallel\."
_HOST_GRADIENT_WORK = r"^aten::(copy_|to|fill_|zero_|mul_|add_|div_)$"


def host_optimizer(capture: c.Capture, host_only: bool = False) -> str | None:
    """Its class, if it runs on the host: it says so, or it launches nothing in a trace that shows launches."""
    steps = sp.named(capture.spans, sp.OPTIMIZER_STEP)
    on_host = sp.named(steps, "CPU")
    if on_host.is_empty() and steps.height:
        launches = capture.spans.filter(kind=c.LAUNCH).select("start_ns")
        if host_only or (capture.activities.height and launches.height):
            on_host = steps if launches.filter(sp.within(steps, START)).height < steps.height else on_host
    return on_host["name"][0].partition("#")[2].removesuffix(".step") if on_host.height else None


class Claims:
    """`layers` run from the strongest claim to the weakest. GPU work keeps its row of `activities`."""

    def __init__(self, capture: c.Capture, device: str, steps: pl.DataFrame) -> None:
        self._spans = capture.spans
        self._calls = sp.tensor_calls(capture.spans)
        self._launches = capture.spans.filter(kind=c.LAUNCH)
        self._backward = sp.outermost(sp.named(capture.spans, sp.BACKWARD))
        self._optimizer = sp.named(capture.spans, sp.OPTIMIZER_STEP)
        self.received_gradients = sp.named(capture.spans, sp.RECEIVES_GRADIENT)
        self._has_gpu = not capture.activities.is_empty()
        self._host_only = device == "cpu"
        self._updates = self._update_windows(steps)
        self.host_optimizer = host_optimizer(capture, self._host_only)
        self.activities = self._described(capture.activities.filter(device=device))
        self.layers = [*self._device_layers(), *self._host_layers()]

    def _update_windows(self, steps: pl.DataFrame) -> pl.DataFrame:
        """From the end of backward to whatever begins the next step, around each optimizer call."""
        openers = sp.named(self._spans, f"^({FORWARD_OPERATOR.pattern})|{LOADER}")
        openers = openers.filter(~sp.within(self._optimizer, START))
        after = pl.concat([openers["start_ns"], self._backward["start_ns"], steps["end_ns"]]).sort()
        before = pl.concat([self._backward["end_ns"], steps["start_ns"]]).sort()
        previous = (pl.lit(before).search_sorted(END).cast(pl.Int64) - 1).clip(0)
        following = pl.lit(after).search_sorted(END).clip(0, len(after) - 1)
        return self._optimizer.select(
            start_ns=pl.min_horizontal(START, pl.lit(before).gather(previous)),
            end_ns=pl.max_horizontal(END, pl.lit(after).gather(following)),
        )

    def gradients_per_pass(self) -> int:
        """How many weights a backward pass gives a gradient: a mark of the model that needs no shapes."""
        forward = sp.named(self._spans, f"^({FORWARD_OPERATOR.pattern})").filter(~sp.within(self._backward, START))
        received = self.received_gradients["start_ns"]
        return max(forward["start_ns"].sort().search_sorted(received).unique_counts(), default=0) * bool(forward.height)

    def _described(self, activities: pl.DataFrame) -> pl.DataFrame:
        activities = sp.enclosing(activities, "launch_ns", self._calls, call=NAME)
        activities = sp.enclosing(activities, "launch_ns", self._backward, node=NAME.str.strip_prefix(sp.BACKWARD_NODE))
        brings_weights = (pl.col("kind") == c.TO_DEVICE) | NAME.str.contains("(?i)all_?gather")
        in_pass = ~sp.within(self._updates, pl.col("launch_ns")) & pl.col("launch_ns").is_not_null()
        return activities.with_row_index("activity").with_columns(
            operator=pl.coalesce(
                "call", "node", NAME.str.replace(r"^void ", "").str.replace(r"[(<].*", "").str.head(80)
            ),
            fetch=brings_weights
            & in_pass
            & ~pl.col("node").str.contains("AccumulateGrad").fill_null(False)
            & (sp.named(self._spans, _GATHERS_WEIGHTS).height > 0),
        )

    def _device_layers(self) -> list[pl.DataFrame]:
        layers = [
            _layer(self.activities.filter(kind=kind), part, pl.col("operator"), pl.col("activity"))
            for kind, part in _PART_OF_KIND.items()
        ]
        if self._host_only:  # the host's operators are the run's kernels
            work = self._calls.filter(~sp.within(pl.concat([self._optimizer, sp.named(self._spans, LOADER)]), START))
            layers[:2] = [
                _layer(sp.named(work, "^aten::"), m.COMPUTE),
                _layer(sp.named(self._spans, "^(gloo|mpi|ccl):"), m.COMMUNICATION),
            ]
        return layers

    def _host_layers(self) -> list[pl.DataFrame]:
        layers = []
        if self.host_optimizer:
            # With accumulation, gradients are also cast and added on the host during backward.
            launches = pl.lit(self._launches["start_ns"].sort())
            silent = launches.search_sorted(START) == launches.search_sorted(END)
            in_backward = sp.named(self._calls, _HOST_GRADIENT_WORK).filter(silent & self._has_gpu)
            in_update = self._calls.filter(sp.within(self._updates, START))
            layers += [
                _layer(self._optimizer, m.CPU_OPTIMIZER),
                _layer(pl.concat([in_update, in_backward]), m.CPU_OPTIMIZER),
            ]
        labels = self._spans.filter(kind=c.ANNOTATION).filter(~NAME.str.starts_with("ProfilerStep"))
        return [
            *layers,
            _layer(sp.named(self._spans, ALLOCATOR_CALL), m.ALLOCATOR),
            _layer(sp.named(self._spans, LOADER), m.DATA_LOADING, NAME.str.replace(r".*#", "")),
            _layer(self.activities.filter(kind=c.ON_DEVICE), m.OTHER, pl.col("operator")),
            _layer(self._calls, m.OTHER),
            _layer(self._spans.filter(pl.col("kind").is_in([c.RUNTIME, c.LAUNCH])), m.OTHER),
            _layer(self._backward, m.OTHER, NAME.str.strip_prefix(sp.BACKWARD_NODE)),
            _layer(labels, m.OTHER),
        ]

    def time_owned(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Nanoseconds by step and claim. They sum to the lengths of `steps`, which are disjoint and in order."""
        edges = pl.concat([table[edge] for table in (steps, *self.layers) for edge in ("start_ns", "end_ns")])
        at = pl.col("at")
        pieces = (
            edges.unique()
            .sort()
            .to_frame("at")
            .with_columns(ns=at.shift(-1) - at, step=sp.index_at(steps, at), owner=pl.lit(None, pl.Int64))
            .drop_nulls("step")
        )
        owned, offset = [], 0
        for layer in self.layers:
            pieces = pieces.with_columns(owner=sp.index_at(layer, at) + offset)
            owned.append(pieces.drop_nulls("owner"))
            pieces = pieces.filter(pl.col("owner").is_null())
            offset += layer.height
        owners = pl.concat(self.layers).drop("start_ns", "end_ns").with_columns(owner=pl.int_range(pl.len()))
        return (
            pl.concat([*owned, pieces])
            .group_by("step", "owner")
            .agg(pl.sum("ns"))
            .join(owners, on="owner", how="left")
            .with_columns(pl.col("part").fill_null(m.OTHER), pl.col("operator").fill_null(BETWEEN_OPERATORS))
        )


def _layer(spans: pl.DataFrame, part: str, operator: pl.Expr = NAME, activity: pl.Expr | None = None) -> pl.DataFrame:
    activity = pl.lit(None, pl.UInt32) if activity is None else activity
    table = spans.with_columns(part=pl.lit(part), operator=operator, activity=activity)
    return sp.disjoint(table.select("start_ns", "end_ns", "part", "operator", "activity"))
