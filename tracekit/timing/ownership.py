"""What was running at each instant of a trace, as claims on it in order of precedence."""

from __future__ import annotations

from functools import cached_property

import polars as pl

from tracekit.evidence.capture import (
    ANNOTATION,
    COLLECTIVE,
    KERNEL,
    LAUNCH,
    ON_DEVICE,
    OPERATOR,
    RUNTIME,
    TO_DEVICE,
    TO_HOST,
    Capture,
)
from tracekit.evidence.spans import (
    BACKWARD_NODE,
    BACKWARD_OPERATOR,
    END,
    LENGTH,
    NAME,
    OPTIMIZER_STEP,
    RECEIVES_GRADIENT,
    START,
    disjoint,
    divide,
    enclosing,
    named,
    outermost,
    tensor_calls,
    within,
)
from tracekit.frameworks import registry
from tracekit.timing.step_time import ACTIVATIONS, GRADIENTS, UPDATE, WEIGHTS
from tracekit.timing.transfers import on_the_host, weight_copies, with_kinds
from tracekit.vocabulary import collectives, phases, step_parts

ALLOCATOR_CALL = (
    r"^(cuda|hip)(Malloc|Free|Host(Alloc|Malloc|Free|Register|Unregister))"
    r"|^(cu|hip|ze)Mem(Alloc|Free|Create|Release|Map|Unmap|SetAccess|Address)"
)
LOADER = r"^enumerate\(DataLoader\)"
BETWEEN_OPERATORS = "(between operators)"

PART_OF_KIND = {
    KERNEL: step_parts.COMPUTE,
    COLLECTIVE: step_parts.COMMUNICATION,
    TO_DEVICE: step_parts.TO_DEVICE,
    TO_HOST: step_parts.TO_HOST,
}
_OWN_NAME = pl.col("name")
_HOST_GRADIENT_WORK = r"^aten::(copy_|to|fill_|zero_|mul_|add_|div_)$"
# Gradients are reduced from hooks on these nodes. A compiled graph holds its reductions itself.
_REDUCING_NODE = "AccumulateGrad|PostBackward|CompiledFunctionBackward"
_NOT_FORWARD = "(?i)backward|^autograd::|^torch::autograd::"
# Smaller copies than this are values that the program reads or sets, and no saved tensors. It is chosen.
_LEAST_SAVED_BYTES = 1024
# A kernel's name can run to pages of template arguments. This length is chosen to fit on a line.
_KERNEL_NAME_CHARACTERS = 80


def host_optimizer(capture: Capture, host_only: bool = False) -> str | None:
    """Returns the optimizer's class if it runs on the host.

    It says so, or it launches nothing in a trace that shows launches.
    """
    steps = named(capture.spans, OPTIMIZER_STEP)
    on_host = named(steps, "CPU")
    if on_host.is_empty() and steps.height:
        launches = capture.spans.filter(kind=LAUNCH).select("start_ns")
        if host_only or (capture.gpu_work.height and launches.height):
            on_host = steps if launches.filter(within(steps, START)).height < steps.height else on_host
    return on_host["name"][0].partition("#")[2].removesuffix(".step") if on_host.height else None


class TimeOwners:
    """`layers` run from the strongest claim to the weakest. GPU work keeps its row of `gpu_work`.

    `gpu_work` also has the collectives that ran on the host, with no stream.
    """

    def __init__(self, capture: Capture, device: str, steps: pl.DataFrame) -> None:
        self._spans, self._steps = capture.spans, steps
        self.calls = tensor_calls(capture.spans)
        self._launches = capture.spans.filter(kind=LAUNCH)
        self.backward = outermost(named(capture.spans, BACKWARD_OPERATOR))
        self.optimizer = named(capture.spans, OPTIMIZER_STEP)
        self.received_gradients = named(capture.spans, RECEIVES_GRADIENT)
        self._has_gpu = not capture.gpu_work.is_empty()
        self._host_only = device == "cpu"
        self.updates = self._update_windows(steps)
        self._forward = self._forward_windows(steps)
        self.host_optimizer = host_optimizer(capture, self._host_only)
        self.gpu_work = self._described(pl.concat([capture.gpu_work.filter(device=device), on_the_host(capture.spans)]))
        parts, rest = self._host_layers()
        within_device = _layer(self.gpu_work.filter(kind=ON_DEVICE), step_parts.OTHER, pl.col("operator"))
        self.layers = [*self._device_layers(), *parts, within_device, *rest]
        self._host_claims = [*parts, *rest]

    @property
    def host_layers(self) -> list[pl.DataFrame]:
        """The claims that the host's own work has, whatever the GPU is doing."""
        if self._host_only:
            return self.layers
        on_host = self.gpu_work.filter(pl.col("stream").is_null())
        return [_layer(on_host, step_parts.COMMUNICATION, NAME, pl.col("work_row")), *self._host_claims]

    @cached_property
    def driving_threads(self) -> list[int]:
        """The threads that run the step. A loader's or a watchdog's thread may wait for the GPU and delay nothing."""
        busiest = self._launches["thread"].mode().sort().head(1)
        others = (table["thread"] for table in (named(self._spans, "^ProfilerStep#"), self.backward, self.optimizer))
        return pl.concat([busiest, *others]).drop_nulls().unique().to_list()

    def reruns(self) -> pl.DataFrame:
        """Returns the forward operators that ran inside backward, with autograd recording them: recomputation."""
        tracked = self._spans.filter(pl.col("sequence").is_not_null(), kind=OPERATOR)
        forward = tracked.filter(~pl.col("name").is_in(named(tracked, _NOT_FORWARD)["name"].unique().implode()))
        return forward.filter(within(self.backward, START))

    def _update_windows(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Returns the span around each optimizer call, from the end of backward to whatever begins the next step."""
        openers = named(self._spans, f"^({registry.patterns().forward_operators})|{LOADER}")
        openers = openers.filter(~within(self.optimizer, START))
        after = pl.concat([openers["start_ns"], self.backward["start_ns"], steps["end_ns"]]).sort()
        before = pl.concat([self.backward["end_ns"], steps["start_ns"]]).sort()
        previous = (pl.lit(before).search_sorted(END).cast(pl.Int64) - 1).clip(0)
        following = pl.lit(after).search_sorted(END).clip(0, len(after) - 1)
        return self.optimizer.select(
            start_ns=pl.min_horizontal(START, pl.lit(before).gather(previous)),
            end_ns=pl.max_horizontal(END, pl.lit(after).gather(following)),
        )

    def _forward_windows(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Returns the stretches from an operator of the model to the backward pass, update or step that follows."""
        openers = named(self._spans, f"^({registry.patterns().forward_operators})")
        openers = openers.filter(~within(pl.concat([self.backward, self.optimizer]), START))
        closers = pl.concat([self.backward["start_ns"], self.optimizer["start_ns"], steps["end_ns"]]).sort()
        following = pl.lit(closers).search_sorted(START, "right").clip(0, len(closers) - 1)
        return disjoint(openers.select(START, end_ns=pl.lit(closers).gather(following)))

    def gradients_per_pass(self) -> int:
        """Counts the weights that a backward pass gives a gradient: a mark of the model that needs no shapes."""
        forward = named(self._spans, f"^({registry.patterns().forward_operators})").filter(
            ~within(self.backward, START)
        )
        if forward.is_empty():
            return 0
        received = self.received_gradients["start_ns"]
        return max(forward["start_ns"].sort().search_sorted(received).unique_counts(), default=0)

    def _described(self, gpu_work: pl.DataFrame) -> pl.DataFrame:
        gpu_work = enclosing(
            gpu_work, "launch_ns", self.calls, call=NAME, called_ns=START, call_shapes=pl.col("shapes")
        )
        gpu_work = enclosing(gpu_work, "launch_ns", self.backward, node=NAME.str.strip_prefix(BACKWARD_NODE))
        # Kernels' names are long and repeat, so each is read once.
        names = gpu_work.select(pl.col("name").unique()).with_columns(
            gathers=NAME.str.contains("(?i)all_?gather"),
            bare_name=NAME.str.replace(r"^void ", "").str.replace(r"[(<].*", "").str.head(_KERNEL_NAME_CHARACTERS),
        )
        gpu_work = gpu_work.join(names, on="name", maintain_order="left")
        brings_weights = (pl.col("kind") == TO_DEVICE) | pl.col("gathers")
        in_pass = ~within(self.updates, pl.col("launch_ns")) & pl.col("launch_ns").is_not_null()
        launch = pl.col("launch_ns")
        gpu_work = with_kinds(gpu_work.with_row_index("work_row"), self._spans).with_columns(
            phase=pl.when(within(self.backward, launch))
            .then(pl.lit(phases.BACKWARD))
            .when(within(self._forward, launch))
            .then(pl.lit(phases.FORWARD)),
            operator=pl.coalesce("call", "node", "bare_name"),
            fetch=brings_weights
            & in_pass
            & ~pl.col("node").str.contains("AccumulateGrad").fill_null(False)
            & (named(self._spans, registry.patterns().weight_fetch_operators).height > 0),
        )
        saved = _is_offloaded_activation()
        gpu_work = gpu_work.with_columns(saved=saved.fill_null(False))
        return gpu_work.with_columns(
            fetch=pl.col("fetch") & ~pl.col("saved"),
            purpose=pl.when("saved")
            .then(pl.lit(ACTIVATIONS))
            .when(pl.col("work_row").is_in(self._offloaded_weights(gpu_work).implode()))
            .then(pl.lit(WEIGHTS))
            .otherwise(self._purpose_of_collectives()),
        ).drop("saved", "gathers", "bare_name")

    def _offloaded_weights(self, gpu_work: pl.DataFrame) -> pl.Series:
        """Returns the rows that move weights for a forward pass. ZeRO's and FSDP's copies are known for their own."""
        launch = pl.col("launch_ns")
        elsewhere = pl.concat([table.select(START, END) for table in (self.backward, self.updates)])
        copies = gpu_work.filter(pl.col("kind").is_in([TO_DEVICE, TO_HOST]), ~pl.col("fetch"), ~pl.col("saved"))
        copies = copies.filter(launch.is_not_null(), ~within(elsewhere, launch))
        breaks = pl.concat([table["start_ns"] for table in (self._steps, self.backward, named(self._spans, LOADER))])
        return weight_copies(copies, self.calls, breaks)

    def _purpose_of_collectives(self) -> pl.Expr:
        """Tells by its place in the step what each collective is for. Fetches of weights are marked apart."""
        in_layer = (pl.col("phase") == phases.FORWARD) | ~pl.col("node").str.contains(_REDUCING_NODE)
        return (
            pl.when((pl.col("kind") != COLLECTIVE) | pl.col("fetch"))
            .then(None)
            .when(in_layer.fill_null(False) & (pl.col("collective") != collectives.BROADCAST))
            .then(pl.lit(ACTIVATIONS))
            .when(pl.col("collective").is_in(collectives.REDUCTIONS))
            .then(pl.lit(GRADIENTS))
            .when(within(self.updates, pl.col("launch_ns")))
            .then(pl.lit(UPDATE))
        )

    def _device_layers(self) -> list[pl.DataFrame]:
        layers = [
            _layer(self.gpu_work.filter(kind=kind), part, pl.col("operator"), pl.col("work_row"))
            for kind, part in PART_OF_KIND.items()
        ]
        if self._host_only:  # the host's operators are the run's kernels
            work = self.calls.filter(~within(pl.concat([self.optimizer, named(self._spans, LOADER)]), START))
            layers[0] = _layer(named(work, "^aten::"), step_parts.COMPUTE)
        return layers

    def _host_layers(self) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
        """Returns the claims of the host's own parts, and then those that only name what runs in `other`."""
        layers = []
        if self.host_optimizer:
            # With accumulation, gradients are also cast and added on the host during backward.
            launches = pl.lit(self._launches["start_ns"].sort())
            silent = launches.search_sorted(START) == launches.search_sorted(END)
            in_backward = named(self.calls, _HOST_GRADIENT_WORK).filter(silent & self._has_gpu)
            in_update = self.calls.filter(within(self.updates, START))
            layers += [
                _layer(self.optimizer, step_parts.CPU_OPTIMIZER),
                _layer(pl.concat([in_update, in_backward]), step_parts.CPU_OPTIMIZER),
            ]
        labels = self._spans.filter(kind=ANNOTATION).filter(~NAME.str.starts_with("ProfilerStep"))
        layers += [
            _layer(named(self._spans, ALLOCATOR_CALL), step_parts.ALLOCATOR),
            _layer(named(self._spans, LOADER), step_parts.DATA_LOADING, NAME.str.replace(r".*#", "")),
        ]
        return layers, [
            _layer(self.calls, step_parts.OTHER),
            _layer(self._spans.filter(pl.col("kind").is_in([RUNTIME, LAUNCH])), step_parts.OTHER),
            _layer(self.backward, step_parts.OTHER, NAME.str.strip_prefix(BACKWARD_NODE)),
            _layer(labels, step_parts.OTHER),
        ]

    def time_owned(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Returns nanoseconds by step and claim.

        They sum to the lengths of `steps`, which are disjoint and in order.
        """
        return self.pieces(steps).group_by("step", "part", "operator", "work_row").agg(ns=LENGTH.sum())

    def pieces(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Cuts the steps into stretches, each with its `step` and the `part`, `operator` and `work_row` that own it."""
        pieces = divide(steps.select(START, END).with_row_index("step"), self.layers)
        return pieces.with_columns(
            pl.col("part").fill_null(step_parts.OTHER), pl.col("operator").fill_null(BETWEEN_OPERATORS)
        )


def _is_offloaded_activation() -> pl.Expr:
    """Tells the copies of tensors that leave for the host in forward, and return at the same size in backward."""
    size, kind, phase = pl.col("size"), pl.col("kind"), pl.col("phase")
    leaves = (kind == TO_HOST) & (phase == phases.FORWARD) & (size >= _LEAST_SAVED_BYTES)
    returns = (kind == TO_DEVICE) & (phase == phases.BACKWARD)
    # An offloaded weight may have an activation's size, so no more can return than left.
    matched = returns.fill_null(False).cum_sum().over("size") <= leaves.sum().over("size")
    return (leaves & returns.any().over("size")) | (returns & matched)


def _layer(
    spans: pl.DataFrame, part: str, operator: pl.Expr = _OWN_NAME, work_row: pl.Expr | None = None
) -> pl.DataFrame:
    """Returns the claims of one part. Their words are categories, since a step is cut into very many pieces."""
    work_row = pl.lit(None, pl.UInt32) if work_row is None else work_row
    claims = disjoint(spans.select(START, END, operator=operator.cast(pl.Categorical), work_row=work_row))
    return claims.with_columns(part=pl.lit(part, pl.Categorical))
