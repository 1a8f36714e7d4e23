"""Step time: each instant of a step given to one part, with no need for stacks."""

from __future__ import annotations

import polars as pl

from tracekit import capture as c
from tracekit import spans as sp
from tracekit.spans import END, LENGTH, NAME, NS_PER_MS, START
from tracekit.timing import model as m
from tracekit.timing.baseline import Window, choose_baseline
from tracekit.timing.claims import ALLOCATOR_CALL, LOADER, Claims

_OVERFLOW_CHECK = r"^aten::(isfinite|isinf|isnan|_amp_foreach_non_finite_check_and_unscale_)$"
_SYNCHRONISE = r"^(cuda|hip)(Stream|Event|Device)Synchronize"
_OPERATORS_KEPT = 150
_REST = "(the rest)"


def timed_devices(capture: c.Capture) -> list[str]:
    """The devices that the capture can give a step time for."""
    if capture.activities.height:
        return sorted(capture.activities["device"].unique())
    if capture.spans["thread"].is_null().all():  # a snapshot's annotations
        return []
    return capture.devices()[:1] or ["cpu"]


def profiler_steps(spans: pl.DataFrame) -> pl.DataFrame:
    return sp.disjoint(sp.named(spans, r"^ProfilerStep#"))


def measure_steps(capture: c.Capture, device: str) -> m.Timing | None:
    marked = profiler_steps(capture.spans)
    all_steps = marked if marked.height else _whole(capture)
    if all_steps.is_empty():
        return None
    kept, left_out = choose_baseline(_windows(all_steps, capture.spans))
    steps = pl.DataFrame([(step.start_ns, step.end_ns) for step in kept], ["start_ns", "end_ns"], orient="row")
    claims = Claims(capture, device, all_steps)
    owned = claims.time_owned(steps)
    by_step: list[dict[str, float]] = [{} for _ in kept]
    for step, part, length in owned.group_by("step", "part").agg(pl.sum("ns")).sort("part").iter_rows():
        by_step[step][part] = length / NS_PER_MS
    in_steps = sp.within(steps, START)
    calls = sp.named(capture.spans, ALLOCATOR_CALL).filter(in_steps).group_by(NAME).len().sort("name")
    loaders = sp.named(capture.spans, LOADER)["name"].unique().to_list()
    gradients = claims.gradients_per_pass()
    received = claims.received_gradients.filter(in_steps).height
    return m.Timing(
        steps=tuple(by_step),
        by_operator=_by_operator(owned, len(kept)),
        left_out=tuple(left_out),
        traffic=_traffic(claims.activities, steps, owned),
        allocator_calls={name: count / len(kept) for name, count in calls.iter_rows()},
        kernels=claims.activities.filter(in_steps, kind=c.KERNEL).height / len(kept),
        synchronisations=sp.named(capture.spans, _SYNCHRONISE).filter(in_steps).height / len(kept),
        host_optimizer=claims.host_optimizer,
        loader_has_workers=any("MultiProcessing" in name for name in loaders) if loaders else None,
        operator_names=frozenset(owned.filter(part=m.COMPUTE)["operator"].unique().sort().head(_OPERATORS_KEPT)),
        with_stacks=(capture.spans["kind"] == c.MODULE).any(),
        marked=marked.height > 0,
        gradients=gradients,
        passes=round(received / gradients / len(kept)) if gradients else 0,
        stepped=any(step.stepped for step in kept),
        includes_first=len(kept) == 1 and kept[0].first_of_job,
    )


def _whole(capture: c.Capture) -> pl.DataFrame:
    everything = pl.concat([table.select("start_ns", "end_ns") for table in (capture.spans, capture.activities)])
    return everything.select(START.min(), END.max(), name=pl.lit("the whole trace")).filter(END > START)


def _windows(steps: pl.DataFrame, spans: pl.DataFrame) -> list[Window]:
    def count(pattern: str) -> pl.Expr:
        starts = pl.lit(sp.named(spans, pattern)["start_ns"].sort())
        return starts.search_sorted(END) - starts.search_sorted(START)

    def last(pattern: str, edge: str) -> pl.Expr:
        times = pl.lit(pl.concat([pl.Series([-(1 << 62)]), sp.named(spans, pattern)[edge].sort()]))
        return times.gather(times.search_sorted(END) - 1)

    rows = steps.select(
        NAME,
        START,
        END,
        trained=count(sp.BACKWARD) > 0,
        stepped=count(sp.OPTIMIZER_STEP) > 0,
        checked_overflow=count(_OVERFLOW_CHECK) > 0,
        allocator_calls=count(ALLOCATOR_CALL),
        first_of_job=NAME == "ProfilerStep#0",
        ends_with_check=last(_OVERFLOW_CHECK, "start_ns") > pl.max_horizontal(START, last(sp.BACKWARD, "end_ns")),
    )
    return [Window(*row) for row in rows.iter_rows()]


def _by_operator(owned: pl.DataFrame, steps: int) -> dict[tuple[str, str], float]:
    totals = owned.group_by("part", "operator").agg(pl.sum("ns")).sort(-pl.col("ns"), "part", "operator")
    name = pl.when(pl.int_range(pl.len()) < _OPERATORS_KEPT).then("operator").otherwise(pl.lit(_REST))
    kept = totals.with_columns(operator=name).group_by("part", "operator", maintain_order=True).agg(pl.sum("ns"))
    return {(part, operator): length / NS_PER_MS / steps for part, operator, length in kept.iter_rows()}


def _traffic(activities: pl.DataFrame, steps: pl.DataFrame, owned: pl.DataFrame) -> tuple[m.Traffic, ...]:
    exposed = owned.group_by("activity").agg(exposed=pl.sum("ns"))
    parts = {c.COLLECTIVE: m.COMMUNICATION, c.TO_DEVICE: m.TO_DEVICE, c.TO_HOST: m.TO_HOST}
    sorts = (
        activities.filter(pl.col("kind").is_in(list(parts)))
        .join(exposed, on="activity", how="left")
        .filter(sp.within(steps, START) | pl.col("exposed").is_not_null())
        .group_by("kind", "pinned", "fetch")
        .agg(pl.len(), pl.sum("size"), LENGTH.sum().alias("busy") / NS_PER_MS, pl.sum("exposed") / NS_PER_MS)
        .sort("kind", "pinned", "fetch")
    )
    return tuple(
        m.Traffic(parts[kind], pinned, fetch, *(figure / steps.height for figure in figures))
        for kind, pinned, fetch, *figures in sorts.iter_rows()
    )
