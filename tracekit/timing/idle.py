"""Why the GPU is idle during the part `other` of a step, found by following each kernel back to its launch."""

from __future__ import annotations

import polars as pl

from tracekit.evidence.capture import ANNOTATION, LAUNCH, ON_DEVICE, OPERATOR, RUNTIME, TO_DEVICE, TO_HOST, Capture
from tracekit.evidence.job import JobFacts
from tracekit.evidence.spans import (
    END,
    LENGTH,
    NAME,
    START,
    disjoint,
    divide,
    enclosing,
    innermost,
    named,
    within,
)
from tracekit.frameworks.deepspeed import config_keys
from tracekit.timing.ownership import TimeOwners, lines_at
from tracekit.timing.step_time import ACTIVATIONS, SyncPoint
from tracekit.timing.steps import Steps
from tracekit.units import MIB
from tracekit.vocabulary import step_parts

SYNCHRONISE = r"^(cuda|cu|hip)(Stream|Event|Device|Ctx)Synchronize"
# A kernel reaches an idle GPU this soon after its launch returns. In traces of V100, A100, H100 and MI300 GPUs,
# the quickest twentieth start 5 to 17 microseconds after the launch begins.
LAUNCH_LATENCY_NS = 30_000
# A host in which no operator starts or ends for this long is not issuing work. It is chosen: Python between two
# operators takes tens of microseconds, and a few milliseconds at most where it is traced.
_SILENCE_NS = 5_000_000
# Where the job is known to use a disk, a shorter silence is put down to it. It is chosen too.
_DISK_SILENCE_NS = 1_000_000
_DISK_CODE = r"deepspeed/(runtime/swap_tensor|ops/aio|nvme)/"
# An operator whose own body takes this long, and asks nothing of the GPU, computes on the host. It is chosen: one that
# only makes a view or takes a cached block needs a few microseconds, and some tens where it is traced with its stack.
COMPUTING_NS = 250_000
# A call that copies this much waits for the copy, and is no mere read of a value. It is chosen.
BULK_BYTES = MIB
# A summary keeps this many of the places where the host waits for the GPU. It is chosen to keep it small.
_SYNC_POINTS_KEPT = 12


class IdleTime:
    """The stretches in which the GPU has nothing to run, and what the host does in each."""

    def __init__(self, capture: Capture, owners: TimeOwners, steps: Steps, facts: JobFacts) -> None:
        self._capture, self._owners, self._steps, self._facts = capture, owners, steps, facts
        self._work = owners.gpu_work.drop_nulls("stream")
        self.follows_launches = follows_launches(owners)
        queued = self._work.select(start_ns=pl.col("launched_ns") + LAUNCH_LATENCY_NS, end_ns=START)
        self.queued = queued.filter(END > START)  # Work had been launched, and could have started.
        self._blocking = _blocking_calls(capture, owners)

    def with_causes(self, pieces: pl.DataFrame) -> pl.DataFrame:
        """Gives the pieces of `other` a `cause`, cutting them where it changes.

        A gap that a blocking call leaves has that call's number as `sync_row`. It is charged to that call's operator,
        and not to whatever the host went on to, so that a read such as .item() has one cost wherever it is shown.
        """
        pieces = pieces.sort("start_ns")
        if not self.follows_launches:
            return pieces.with_columns(cause=pl.lit(step_parts.UNEXPLAINED), sync_row=pl.lit(None, pl.UInt32))
        silences = self._silences()
        # The first of these that covers an instant gives its cause. What none covers is a wait for a launch.
        claims = [
            _claims_of(self._work.filter(kind=ON_DEVICE), step_parts.UNEXPLAINED),
            _claims_of(self.queued, step_parts.UNEXPLAINED),
            _claims_of(self._disk_waits(silences), step_parts.DISK),
            _claims_of(self._cpu_operators(), step_parts.CPU_OPERATOR),
            _claims_of(silences.filter(LENGTH >= _SILENCE_NS), step_parts.UNEXPLAINED),
            _claims_of(self._gaps_at_syncs(), step_parts.SYNC, pl.col("sync_row")),
        ]
        callers = self._blocking.select("sync_row", caller=pl.coalesce("call", NAME).cast(pieces["operator"].dtype))
        return (
            divide(pieces, claims)
            .join(callers, on="sync_row", how="left", maintain_order="left")
            .with_columns(pl.col("cause").fill_null(step_parts.LAUNCH), operator=pl.coalesce("caller", "operator"))
            .drop("caller")
        )

    def sync_points(self, pieces: pl.DataFrame) -> tuple[SyncPoint, ...]:
        """Sums the blocking calls by operator and place, longest gaps first. It takes the rows of `with_causes`."""
        steps, spans = self._steps, self._capture.spans
        calls = self._blocking.filter(within(steps.on_host, START))
        if calls.is_empty():
            return ()
        gaps = pieces.drop_nulls("sync_row").group_by("sync_row").agg(gap=LENGTH.sum())
        labels = spans.filter(kind=ANNOTATION).filter(~NAME.str.starts_with("ProfilerStep"))
        calls = calls.with_columns(
            line=lines_at(self._capture, calls["start_ns"]),
            label=labels["name"].gather(innermost(labels, calls["start_ns"])).cast(pl.String),
        )
        totals = (
            calls.join(gaps, on="sync_row", how="left")
            .group_by("bulk", operator=pl.coalesce("call", NAME), place=pl.coalesce("line", "label"))
            .agg(count=pl.len() / len(steps.kept), gap=steps.mean_ms(pl.col("gap")), blocked=steps.mean_ms(LENGTH))
            .sort("gap", "operator", "place", "bulk", descending=[True, False, False, False])
        )
        return tuple(SyncPoint(**row) for row in totals.head(_SYNC_POINTS_KEPT).iter_rows(named=True))

    def _silences(self) -> pl.DataFrame:
        """Returns the stretches, of a millisecond or more, in which no operator or launch starts or ends."""
        active = self._capture.spans.select("kind", START, END).filter(pl.col("kind").is_in([OPERATOR, LAUNCH]))
        edges = pl.concat([table[edge] for table in (active, self._steps.every) for edge in ("start_ns", "end_ns")])
        stretches = edges.sort().to_frame("start_ns").with_columns(end_ns=START.shift(-1))
        return stretches.filter(LENGTH >= _DISK_SILENCE_NS)

    def _cpu_operators(self) -> pl.DataFrame:
        """Returns when the threads that drive the GPU compute on the host."""
        spans = self._capture.spans.select("name", "kind", "thread", START, END)
        threads = self._owners.driving_threads
        computing = [_computing_on_cpu(spans.filter(thread=one)) for one in threads]
        return pl.concat([spans.select(START, END).clear(), *computing])

    def _disk_waits(self, silences: pl.DataFrame) -> pl.DataFrame:
        """Returns when the host waits for NVMe. No operator marks that, so only a stack or the config can tell."""
        calls = self._capture.python_calls
        swapping = named(calls.select(START, END, name="file"), _DISK_CODE)
        config = self._facts.config
        if swapping.height or not config:
            return swapping
        middle = START + LENGTH // 2
        busy = pl.concat([self._owners.calls, self._capture.spans.filter(pl.col("kind").is_in([RUNTIME, LAUNCH]))])
        silences = silences.filter(~within(busy, middle))
        if config.get(f"{config_keys.OFFLOAD_PARAM}.device") == "nvme" and config.offload_param:
            return silences
        if config.get(f"{config_keys.OFFLOAD_OPTIMIZER}.device") == "nvme" and config.offload_optimizer:
            # Backward writes the gradients out, and the update reads and writes the optimizer's state.
            return silences.filter(within(self._owners.updates, middle) | within(self._owners.backward, middle))
        return silences.clear()

    def _gaps_at_syncs(self) -> pl.DataFrame:
        """Returns the GPU's gaps around each blocking call: from the call that made it, to the next work's start."""
        busy = disjoint(self._work.select(START, END))
        starts = pl.lit(pl.concat([busy["start_ns"], self._steps.on_gpu["end_ns"].tail(1)]).sort())
        following = starts.gather(starts.search_sorted(END, "left").clip(0, busy.height))
        # A wait for one stream leaves no gap while another has work.
        drained = self._blocking.filter(~within(busy, END))
        gaps = drained.select("sync_row", start_ns=pl.coalesce("called_ns", START), end_ns=following)
        return gaps.filter(END > START)


def follows_launches(owners: TimeOwners) -> bool:
    """Tells whether the trace ties most of the GPU's work to the calls that launched it."""
    launches = owners.gpu_work.drop_nulls("stream")["launch_ns"]
    return launches.count() > len(launches) / 2


def _blocking_calls(capture: Capture, owners: TimeOwners) -> pl.DataFrame:
    """Returns the runtime calls in which the threads that drive the GPU wait for it, numbered as `sync_row`.

    Each has the operator that made it as `call`, when that began, and whether it moved data in `bulk`.
    """
    copies = owners.gpu_work.filter(pl.col("kind").is_in([TO_HOST, TO_DEVICE]))
    # A copy to pageable memory returns only when it is done, and so does cudaMemcpy.
    awaited = copies.filter(pl.col("launched_ns") >= END, kind=TO_HOST)["launch_ns"]
    launches = capture.spans.filter(START.is_in(awaited.implode()), kind=LAUNCH)
    waits = pl.concat([named(capture.spans, SYNCHRONISE), named(launches, "(?i)memcpy")])
    waits = waits.filter(pl.col("thread").is_in(owners.driving_threads)).select("name", "thread", START, END)
    waits = enclosing(waits, "start_ns", owners.calls, call=NAME, called_ns=START)
    large = copies.filter((pl.col("size") >= BULK_BYTES) | (pl.col("purpose") == ACTIVATIONS))
    waits = waits.with_columns(bulk=pl.col("called_ns").is_in(large["called_ns"].implode()).fill_null(False))
    # A read blocks in its copy, and then once more to be sure of it. That counts as one call.
    return (
        waits.group_by("thread", key=pl.coalesce("called_ns", START))
        .agg(pl.first("name", "call", "called_ns", "bulk"), START.min(), END.max())
        .drop("key")
        .sort("start_ns", "thread")
        .with_row_index("sync_row")
    )


def _computing_on_cpu(spans: pl.DataFrame) -> pl.DataFrame:
    """Returns the long stretches that one thread spends in the body of a tensor operator that never calls the GPU.

    The operator may be nested in one that does, as when `.to()` converts a tensor before it copies it. One that is
    long only for calling many others, or for a tensor subclass's Python, has no such stretch.
    """
    operators = spans.filter(kind=OPERATOR)
    edges = pl.concat([operators["start_ns"], operators["end_ns"]]).sort()
    stretches = edges.to_frame("start_ns").with_columns(end_ns=START.shift(-1)).filter(LENGTH >= COMPUTING_NS)
    calls = pl.lit(spans.filter(pl.col("kind").is_in([RUNTIME, LAUNCH]))["start_ns"].sort())
    long = operators.filter(LENGTH >= COMPUTING_NS).with_columns(
        computes=NAME.str.starts_with("aten::") & (calls.search_sorted(START) == calls.search_sorted(END))
    )
    return stretches.filter(long["computes"].gather(innermost(long, stretches["start_ns"])))


def _claims_of(stretches: pl.DataFrame, cause: str, sync_row: pl.Expr | None = None) -> pl.DataFrame:
    """Returns the stretches as a table of claims for one cause."""
    sync_row = pl.lit(None, pl.UInt32) if sync_row is None else sync_row
    claims = stretches.with_columns(cause=pl.lit(cause, pl.Categorical), sync_row=sync_row)
    return disjoint(claims.select(START, END, "cause", "sync_row"))
