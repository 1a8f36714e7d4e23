"""What was running at each instant of a trace, and which part of the step that instant is charged to.

Several things can run at once, so each part has a claim on some stretches of time, and the strongest claim wins. A
kernel beats a collective, for example, and so only the exposed time of a collective counts as communication.
"""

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
    NAME,
    OPTIMIZER_STEP,
    RECEIVES_GRADIENT,
    START,
    disjoint,
    divide,
    enclosing,
    innermost,
    named,
    outermost,
    tensor_calls,
    within,
)
from tracekit.frameworks import registry
from tracekit.timing.collectives import host_collectives, with_kind_and_size
from tracekit.timing.offload import is_offloaded_activation, weight_copies
from tracekit.timing.step_time import ACTIVATIONS, GRADIENTS, UPDATE, WEIGHTS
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
# A kernel's name can run to pages of template arguments. This length is chosen to fit on a line.
_KERNEL_NAME_CHARACTERS = 80


class TimeOwners:
    """Decides which part of the step owns each instant on one device.

    `claims` has a table of stretches for each claim, from the strongest, which is compute, to the weakest.

    `gpu_work` has the device's kernels, copies and collectives, and the collectives that ran on the host, which have no
    stream. `_label_gpu_work` lists the columns that it adds.
    """

    def __init__(self, capture: Capture, device: str, steps: pl.DataFrame) -> None:
        self._spans, self._steps = capture.spans, steps
        self.calls = tensor_calls(capture.spans)  # The outermost tensor operators.
        self._launches = capture.spans.filter(kind=LAUNCH)
        self.backward = outermost(named(capture.spans, BACKWARD_OPERATOR))
        self.optimizer = named(capture.spans, OPTIMIZER_STEP)
        self.received_gradients = named(capture.spans, RECEIVES_GRADIENT)
        self._has_gpu = not capture.gpu_work.is_empty()
        self._host_only = device == "cpu"
        self.updates = self._update_windows(steps)  # The optimizer's step with the work around it, such as clipping.
        self._forward = self._forward_windows(steps)
        self.host_optimizer = host_optimizer(capture, self._host_only)
        work = pl.concat([capture.gpu_work.filter(device=device), host_collectives(capture.spans)])
        self.gpu_work = self._label_gpu_work(work)
        parts, rest = self._find_host_claims()
        within_device = _claims_of(self.gpu_work.filter(kind=ON_DEVICE), step_parts.OTHER, pl.col("operator"))
        self.claims = [*self._find_gpu_claims(), *parts, within_device, *rest]
        self._claims_of_host_work = [*parts, *rest]

    def pieces(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Cuts the steps into stretches, each with its `step` and the `part`, `operator` and `work_row` that own it."""
        pieces = divide(steps.select(START, END).with_row_index("step"), self.claims)
        return pieces.with_columns(
            pl.col("part").fill_null(step_parts.OTHER), pl.col("operator").fill_null(BETWEEN_OPERATORS)
        )

    @property
    def host_claims(self) -> list[pl.DataFrame]:
        """The claims that the host's own work has, whatever the GPU is doing."""
        if self._host_only:
            return self.claims
        on_host = self.gpu_work.filter(pl.col("stream").is_null())
        return [_claims_of(on_host, step_parts.COMMUNICATION, NAME, pl.col("work_row")), *self._claims_of_host_work]

    @cached_property
    def driving_threads(self) -> list[int]:
        """The threads that run the step. A loader's or a watchdog's thread may wait for the GPU and delay nothing."""
        busiest = self._launches["thread"].mode().sort().head(1)
        others = (table["thread"] for table in (named(self._spans, "^ProfilerStep#"), self.backward, self.optimizer))
        return pl.concat([busiest, *others]).drop_nulls().unique().to_list()

    def recomputed_operators(self) -> pl.DataFrame:
        """Returns the forward operators that ran inside backward, with autograd recording them: recomputation."""
        tracked = self._spans.filter(pl.col("sequence").is_not_null(), kind=OPERATOR)
        forward = tracked.filter(~pl.col("name").is_in(named(tracked, _NOT_FORWARD)["name"].unique().implode()))
        return forward.filter(within(self.backward, START))

    def gradients_per_pass(self) -> int:
        """Counts the weights that get a gradient in one backward pass. That tells models apart without shapes."""
        forward = named(self._spans, f"^({registry.patterns().forward_operators})").filter(
            ~within(self.backward, START)
        )
        if forward.is_empty():
            return 0
        received = self.received_gradients["start_ns"]
        return max(forward["start_ns"].sort().search_sorted(received).unique_counts(), default=0)

    def _update_windows(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Returns the span around each optimizer call, from the end of backward to whatever begins the next step."""
        beginnings = named(self._spans, f"^({registry.patterns().forward_operators})|{LOADER}")
        beginnings = beginnings.filter(~within(self.optimizer, START))
        after = pl.concat([beginnings["start_ns"], self.backward["start_ns"], steps["end_ns"]]).sort()
        before = pl.concat([self.backward["end_ns"], steps["start_ns"]]).sort()
        previous = (pl.lit(before).search_sorted(END).cast(pl.Int64) - 1).clip(0)
        following = pl.lit(after).search_sorted(END).clip(0, len(after) - 1)
        return self.optimizer.select(
            start_ns=pl.min_horizontal(START, pl.lit(before).gather(previous)),
            end_ns=pl.max_horizontal(END, pl.lit(after).gather(following)),
        )

    def _forward_windows(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Returns the stretches from an operator of the model to the backward pass, update or step that follows."""
        beginnings = named(self._spans, f"^({registry.patterns().forward_operators})")
        beginnings = beginnings.filter(~within(pl.concat([self.backward, self.optimizer]), START))
        endings = pl.concat([self.backward["start_ns"], self.optimizer["start_ns"], steps["end_ns"]]).sort()
        following = pl.lit(endings).search_sorted(START, "right").clip(0, len(endings) - 1)
        return disjoint(beginnings.select(START, end_ns=pl.lit(endings).gather(following)))

    def _label_gpu_work(self, gpu_work: pl.DataFrame) -> pl.DataFrame:
        """Adds to the GPU's work what the host's side of the trace says about it.

        - `work_row`: the row's number, by which other tables refer to it.
        - `call`, `called_ns` and `call_shapes`: the operator that launched it. `node`: the autograd node that did.
        - `operator`: the name to show, which is the operator's, or else the node's, or else the kernel's own.
        - `phase`: forward or backward, where it was launched in either.
        - `fetch`: whether it brings ZeRO-3's or FSDP's weights for a forward or backward pass.
        - `purpose`: what another copy or collective is for, where that shows.
        """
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
        gpu_work = with_kind_and_size(gpu_work.with_row_index("work_row"), self._spans).with_columns(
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
        saved = is_offloaded_activation()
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
        """Returns the `work_row` of the copies of offloaded weights, apart from ZeRO's and FSDP's fetches."""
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

    def _find_gpu_claims(self) -> list[pl.DataFrame]:
        """Returns the claims of kernels, collectives and copies, in that order."""
        claims = [
            _claims_of(self.gpu_work.filter(kind=kind), part, pl.col("operator"), pl.col("work_row"))
            for kind, part in PART_OF_KIND.items()
        ]
        if self._host_only:  # Without a GPU, the host's operators are the compute.
            work = self.calls.filter(~within(pl.concat([self.optimizer, named(self._spans, LOADER)]), START))
            claims[0] = _claims_of(named(work, "^aten::"), step_parts.COMPUTE)
        return claims

    def _find_host_claims(self) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
        """Returns the claims of the CPU optimizer, the allocator and the loader, and then the claims on `other`.

        The latter change no part's time. They only name the operator that was running.
        """
        claims = []
        if self.host_optimizer:
            # With accumulation, gradients are also cast and added on the host during backward.
            launches = pl.lit(self._launches["start_ns"].sort())
            launches_nothing = launches.search_sorted(START) == launches.search_sorted(END)
            in_backward = named(self.calls, _HOST_GRADIENT_WORK).filter(launches_nothing & self._has_gpu)
            in_update = self.calls.filter(within(self.updates, START))
            claims += [
                _claims_of(self.optimizer, step_parts.CPU_OPTIMIZER),
                _claims_of(pl.concat([in_update, in_backward]), step_parts.CPU_OPTIMIZER),
            ]
        labels = self._spans.filter(kind=ANNOTATION).filter(~NAME.str.starts_with("ProfilerStep"))
        claims += [
            _claims_of(named(self._spans, ALLOCATOR_CALL), step_parts.ALLOCATOR),
            _claims_of(named(self._spans, LOADER), step_parts.DATA_LOADING, NAME.str.replace(r".*#", "")),
        ]
        return claims, [
            _claims_of(self.calls, step_parts.OTHER),
            _claims_of(self._spans.filter(pl.col("kind").is_in([RUNTIME, LAUNCH])), step_parts.OTHER),
            _claims_of(self.backward, step_parts.OTHER, NAME.str.strip_prefix(BACKWARD_NODE)),
            _claims_of(labels, step_parts.OTHER),
        ]


def _claims_of(
    spans: pl.DataFrame, part: str, operator: pl.Expr = _OWN_NAME, work_row: pl.Expr | None = None
) -> pl.DataFrame:
    """Returns the spans as a table of claims for one part.

    Its names are categorical, since a step is cut into very many pieces.
    """
    work_row = pl.lit(None, pl.UInt32) if work_row is None else work_row
    claims = disjoint(spans.select(START, END, operator=operator.cast(pl.Categorical), work_row=work_row))
    return claims.with_columns(part=pl.lit(part, pl.Categorical))


def host_optimizer(capture: Capture, host_only: bool = False) -> str | None:
    """Returns the name of the optimizer's class if it runs on the host.

    It does if its name holds "CPU", or if it launches nothing where launches would show. With `host_only` there is no
    GPU to launch on.
    """
    steps = named(capture.spans, OPTIMIZER_STEP)
    on_host = named(steps, "CPU")
    if on_host.is_empty() and steps.height:
        launches = capture.spans.filter(kind=LAUNCH).select("start_ns")
        if host_only or (capture.gpu_work.height and launches.height):
            on_host = steps if launches.filter(within(steps, START)).height < steps.height else on_host
    return on_host["name"][0].partition("#")[2].removesuffix(".step") if on_host.height else None


def lines_at(capture: Capture, instants: pl.Series) -> pl.Series:
    """Gives the Python function that ran at each instant, or null where the trace has no stack for it.

    A library's function is followed by the user's own that led there, as "inner <- user". The line numbers are those at
    which the functions start, since a trace does not know the line that ran.
    """
    calls = capture.python_calls
    if calls.is_empty() or instants.is_empty():
        return pl.repeat(None, len(instants), dtype=pl.String, eager=True).alias("line")
    places = pl.DataFrame(
        {
            name: table["place"].gather(innermost(table, instants)).cast(pl.String)
            for name, table in (("inner", calls), ("user", calls.filter("by_user")))
        }
    )
    inner, user = pl.col("inner"), pl.col("user")
    both = pl.when(inner != user).then(pl.format("{} <- {}", inner, user))
    return places.select(line=pl.coalesce(both, inner, user)).to_series()
