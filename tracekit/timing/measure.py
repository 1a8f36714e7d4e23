"""Measures one device's step time from a trace, and sums it into a `Timing`. It needs no stacks."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from tracekit.evidence.capture import COLLECTIVE, KERNEL, MODULE, ON_DEVICE, OPERATOR, TO_DEVICE, TO_HOST, Capture
from tracekit.evidence.job import JobFacts
from tracekit.evidence.spans import END, LENGTH, NAME, NS_PER_MS, START, named, within
from tracekit.timing.critical_path import CriticalPath
from tracekit.timing.idle import SYNCHRONISE, IdleTime
from tracekit.timing.kernels import total_flops, with_launching_product, with_names
from tracekit.timing.ownership import ALLOCATOR_CALL, BETWEEN_OPERATORS, LOADER, PART_OF_KIND, TimeOwners, lines_at
from tracekit.timing.step_time import THE_REST, KernelTime, Timing, Traffic
from tracekit.timing.steps import Steps, find_steps
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.note import Note, NoteKind

# A summary names at most this many operators, kernels, gaps and lines, and this many operators of each single step.
# They are chosen to keep the summaries of many ranks small.
_OPERATORS_KEPT = 150
_KERNELS_KEPT = 80
_GAPS_KEPT = 30
_LINES_KEPT = 3
_OPERATORS_KEPT_OF_A_STEP = 8
_TRAFFIC_KEYS = ("kind", "pinned", "fetch", "purpose", "collective")
# The critical path is walked, and the lines behind gaps are looked up, only for this share of a step. It is chosen:
# nothing smaller becomes a finding.
_WORTH_TRACING = 0.02
# The lines behind gaps are looked up for at most this many evenly spaced instants. It is chosen, for speed.
_INSTANTS_SAMPLED = 500
# Idle time without a cause gets a note from this share of a step. It is chosen.
_WORTH_A_NOTE = 0.25
# Recording an operator costs the host this long. With shapes and memory, three jobs on an H100's host took 6.0 to
# 7.3 microseconds an operator longer than untraced. The figure without them is chosen.
PROFILER_MS_IN_DETAIL = 0.007
_PROFILER_MS = 0.002

_NO_LAUNCHES = NoteKind(
    "The trace does not tie its kernels to their launches, so the GPU's idle time has no cause, steps end where the "
    "host's do, and there is no critical path. Record with both the CPU and the CUDA activity."
)
_QUEUED_YET_IDLE = NoteKind(
    "For much of a step the GPU has work queued and runs none of it. Another process may share the GPU, or the trace "
    "may lack some kernels."
)
_SILENT_UPDATE = NoteKind(
    "For much of a step the host runs no operator around its optimizer, as when it waits for NVMe. "
    "Give the job's DeepSpeed config too, which would tell."
)


def has_any_work(capture: Capture) -> bool:
    """Tells whether any operator or kernel ran. Annotations and the profiler's own calls to CUDA make no step."""
    return capture.gpu_work.height > 0 or (capture.spans["kind"] == OPERATOR).any()


def timed_devices(capture: Capture) -> list[str]:
    """Returns the devices that the capture can give a step time for."""
    if capture.gpu_work.height:
        return sorted(capture.gpu_work["device"].unique())
    if not has_any_work(capture):
        return []
    return capture.devices()[:1] or ["cpu"]


def measure_steps(capture: Capture, device: str, facts: JobFacts) -> Timing | None:
    """Splits the device's steady steps into parts, or returns None if the capture holds no whole step.

    The job's facts tell whether it waits for a disk, which a trace without stacks cannot.
    """
    if not (steps := find_steps(capture, device)):
        return None
    count = len(steps.kept)
    owners = TimeOwners(capture, device, steps.every)
    pieces = owners.pieces(steps.on_gpu)
    idle_time = IdleTime(capture, owners, steps, facts)
    idle = idle_time.with_causes(pieces.filter(part=step_parts.OTHER))
    charged = pl.concat([pieces.filter(pl.col("part") != step_parts.OTHER), idle.select(pieces.columns)])
    owned = charged.group_by("step", "part", "operator", "work_row").agg(ns=LENGTH.sum())
    on_host, on_gpu = within(steps.on_host, START), within(steps.on_gpu, START)
    kernels = owners.gpu_work.filter(on_gpu, kind=KERNEL).select("name", "thread", "launch_ns", "phase", START, END)
    kernels = with_launching_product(with_names(kernels), capture.spans)
    calls = named(capture.spans, ALLOCATOR_CALL).filter(on_host).group_by(NAME).len().sort("name")
    loaders = named(capture.spans, LOADER)["name"].unique().to_list()
    gradients = owners.gradients_per_pass()
    received = owners.received_gradients.filter(on_host).height
    launch_gaps = idle.filter(cause=step_parts.LAUNCH)
    return Timing(
        steps=_parts_of_each_step(owned, count),
        by_operator=_time_by_operator(owned, count),
        left_out=tuple(steps.left_out),
        traffic=_sum_traffic(capture, owners, steps, owned),
        allocator_calls={name: calls_made / count for name, calls_made in calls.iter_rows()},
        kernels=kernels.height / count,
        synchronisations=named(capture.spans, SYNCHRONISE).filter(on_host).height / count,
        host_optimizer=owners.host_optimizer,
        loader_has_workers=any("MultiProcessing" in name for name in loaders) if loaders else None,
        operator_names=frozenset(
            owned.filter(part=step_parts.COMPUTE)["operator"].unique().sort().head(_OPERATORS_KEPT)
        ),
        with_stacks=(capture.spans["kind"] == MODULE).any(),
        marked=steps.marked,
        gradients=gradients,
        passes=round(received / gradients / count) if gradients else 0,
        stepped=any(step.stepped for step in steps.kept),
        includes_first=count == 1 and steps.kept[0].first_of_job,
        compute_by_phase=_ms_by(kernels, "phase", steps),
        by_precision=_ms_by(kernels, "precision", steps),
        by_kernel=_time_by_kernel(kernels, steps),
        recomputed=kernels.filter(within(owners.recomputed_operators(), pl.col("launch_ns")))
        .select(steps.mean_ms(LENGTH))
        .item(),
        flops=(flops := total_flops(kernels)) and flops / count,
        idle_by_cause=_ms_by(idle.filter(pl.col("cause") != step_parts.UNEXPLAINED), "cause", steps),
        gaps=_gaps_by_operator(idle, steps),
        launch_gaps_in_optimizer=launch_gaps.filter(within(owners.optimizer, START))
        .select(steps.mean_ms(LENGTH))
        .item(),
        launch_gaps_by_line=_time_by_line(capture, launch_gaps, steps),
        sync_points=idle_time.sync_points(idle),
        profiler_cost=_profiler_cost(capture, steps),
        step_names=tuple(step.name for step in steps.kept),
        step_operators=_operators_of_each_step(capture, pieces, count),
        notes=tuple(_notes_on_idle_time(capture, owners, idle_time, idle, steps, facts)),
    )


def _parts_of_each_step(owned: pl.DataFrame, steps: int) -> tuple[dict[str, float], ...]:
    by_step: list[dict[str, float]] = [{} for _ in range(steps)]
    for step, part, length in owned.group_by("step", "part").agg(pl.sum("ns")).sort("part").iter_rows():
        by_step[step][part] = length / NS_PER_MS
    return tuple(by_step)


def _operators_of_each_step(
    capture: Capture, pieces: pl.DataFrame, steps: int
) -> tuple[dict[tuple[str, str], float], ...]:
    """Returns what took longest in each step, communication aside. A long pause in Python is named by its line."""
    own = pieces.filter(pl.col("part") != step_parts.COMMUNICATION).select("step", "part", "operator", START, END)
    if capture.python_calls.height:
        is_pause = (pl.col("operator") == BETWEEN_OPERATORS) & (LENGTH > NS_PER_MS)
        pauses = own.filter(is_pause)
        lines = lines_at(capture, pauses.select(START + LENGTH // 2).to_series())
        own = pl.concat(
            [
                own.filter(~is_pause),
                pauses.with_columns(operator=lines.fill_null(BETWEEN_OPERATORS).cast(pl.Categorical)),
            ]
        )
    totals = own.group_by("step", "part", "operator").agg(ns=LENGTH.sum()).sort(-pl.col("ns"), "part", "operator")
    by_step: list[dict[tuple[str, str], float]] = [{} for _ in range(steps)]
    for step, part, operator, length in totals.group_by("step").head(_OPERATORS_KEPT_OF_A_STEP).iter_rows():
        by_step[step][part, operator] = length / NS_PER_MS
    return tuple(by_step)


def _time_by_operator(owned: pl.DataFrame, steps: int) -> dict[tuple[str, str], float]:
    """Returns the milliseconds per step of each part and operator. All but the longest are summed as the rest."""
    totals = owned.group_by("part", "operator").agg(pl.sum("ns")).sort(-pl.col("ns"), "part", "operator")
    name = pl.when(pl.int_range(pl.len()) < _OPERATORS_KEPT).then("operator").otherwise(pl.lit(THE_REST))
    kept = totals.with_columns(operator=name).group_by("part", "operator", maintain_order=True).agg(pl.sum("ns"))
    return {(part, operator): length / NS_PER_MS / steps for part, operator, length in kept.iter_rows()}


def _time_by_kernel(kernels: pl.DataFrame, steps: Steps) -> dict[str, KernelTime]:
    """Returns each kernel's calls and milliseconds per step. All but the longest are summed as the rest."""
    totals = kernels.group_by("kernel").agg(calls=pl.len() / len(steps.kept), ms=steps.mean_ms(LENGTH))
    name = pl.when(pl.int_range(pl.len()) < _KERNELS_KEPT).then("kernel").otherwise(pl.lit(THE_REST))
    totals = totals.sort(-pl.col("ms"), "kernel").group_by(name, maintain_order=True).agg(pl.sum("calls", "ms"))
    return {kernel: KernelTime(calls, length) for kernel, calls, length in totals.iter_rows()}


def _gaps_by_operator(idle: pl.DataFrame, steps: Steps) -> dict[tuple[str, str], float]:
    totals = idle.group_by("cause", "operator").agg(ms=steps.mean_ms(LENGTH)).sort(-pl.col("ms"), "cause", "operator")
    return {(cause, operator): length for cause, operator, length in totals.head(_GAPS_KEPT).iter_rows()}


def _time_by_line(capture: Capture, gaps: pl.DataFrame, steps: Steps) -> dict[str, float]:
    """Estimates the milliseconds per step that the gaps spend under each line, from evenly spaced instants."""
    if capture.python_calls.is_empty() or not _is_worth_tracing(total := gaps.select(LENGTH.sum()).item(), steps):
        return {}
    spacing = max(1, total // _INSTANTS_SAMPLED)
    offsets = pl.int_range(spacing // 2, total, spacing, eager=True)
    passed = gaps.select(LENGTH.cum_sum()).to_series()
    rows = passed.search_sorted(offsets, "right")
    lines = lines_at(capture, gaps["end_ns"].gather(rows) - (passed.gather(rows) - offsets)).drop_nulls()
    longest = lines.value_counts().sort("count", "line", descending=[True, False]).head(_LINES_KEPT)
    return {line: count * spacing / NS_PER_MS / len(steps.kept) for line, count in longest.iter_rows()}


def _is_worth_tracing(nanoseconds: int, steps: Steps) -> bool:
    return nanoseconds > _WORTH_TRACING * sum(step.length for step in steps.kept)


def _ms_by(stretches: pl.DataFrame, key: str, steps: Steps) -> dict[str, float]:
    """Returns the milliseconds per step of the stretches with each value of `key`, longest first."""
    totals = stretches.drop_nulls(key).group_by(key).agg(ms=steps.mean_ms(LENGTH))
    return dict(totals.sort(-pl.col("ms"), key).iter_rows())


def _profiler_cost(capture: Capture, steps: Steps) -> float:
    """Estimates the milliseconds that recording its operators adds to the host's side of a step."""
    operators = capture.spans.filter(within(steps.on_host, START), kind=OPERATOR)
    in_detail = operators["shapes"].count() or capture.events.height
    return operators.height / len(steps.kept) * (PROFILER_MS_IN_DETAIL if in_detail else _PROFILER_MS)


def _sum_traffic(capture: Capture, owners: TimeOwners, steps: Steps, owned: pl.DataFrame) -> tuple[Traffic, ...]:
    """Sums the copies and collectives that agree in `_TRAFFIC_KEYS`, as means per step."""
    count = len(steps.kept)
    work = (
        owners.gpu_work.filter(pl.col("kind").is_in([COLLECTIVE, TO_DEVICE, TO_HOST]))
        .join(owned.group_by("work_row").agg(exposed=pl.sum("ns")), on="work_row", how="left")
        .filter(within(steps.on_gpu, START) | pl.col("exposed").is_not_null())
    )
    critical = pl.col("exposed")
    if work["launch_ns"].count() and _is_worth_tracing(int(work["exposed"].sum()), steps):
        links = CriticalPath(capture, owners).links(steps.on_gpu).filter("running")
        work = work.join(links.group_by("work_row").agg(on_path=LENGTH.sum()), on="work_row", how="left")
        # The path does not follow a collective that runs on the host, which counts for all that is exposed.
        critical = pl.when(pl.col("stream").is_null()).then("exposed").otherwise("on_path")
    totals = (
        work.group_by(_TRAFFIC_KEYS)
        .agg(
            count=pl.len() / count,
            size=pl.col("size").cast(pl.Float64).sum() / count,
            bus_size=pl.sum("bus_size") / count,
            busy=steps.mean_ms(LENGTH),
            exposed=steps.mean_ms(pl.col("exposed")),
            critical=pl.min_horizontal(steps.mean_ms(critical), steps.mean_ms(pl.col("exposed"))),
        )
        .sort(_TRAFFIC_KEYS)
    )
    return tuple(Traffic(PART_OF_KIND[row.pop("kind")], **row) for row in totals.iter_rows(named=True))


def _notes_on_idle_time(
    capture: Capture, owners: TimeOwners, idle_time: IdleTime, idle: pl.DataFrame, steps: Steps, facts: JobFacts
) -> Iterator[Note]:
    """Yields notes on idle time that has no cause, where its shape hints at one."""
    if owners.gpu_work["stream"].count() and not idle_time.follows_launches:
        yield _NO_LAUNCHES()
        return
    total, unexplained = sum(step.length for step in steps.kept), idle.filter(cause=step_parts.UNEXPLAINED)
    if unexplained.select(LENGTH.sum()).item() <= _WORTH_A_NOTE * total:
        return
    within_device = owners.gpu_work.filter(kind=ON_DEVICE)
    queued = within(idle_time.queued, START) & ~within(within_device, START)
    silent = within(owners.updates, START) & (pl.col("operator") == BETWEEN_OPERATORS) & ~queued
    queued_ms, silent_ms = (unexplained.filter(rows).select(steps.mean_ms(LENGTH)).item() for rows in (queued, silent))
    least = _WORTH_A_NOTE * total / NS_PER_MS / len(steps.kept)
    if queued_ms > least:
        yield _QUEUED_YET_IDLE()
    may_use_a_disk = "DeepSpeed" in (owners.host_optimizer or "") and not facts.config
    if silent_ms > least and may_use_a_disk and capture.python_calls.is_empty():
        yield _SILENT_UPDATE()
