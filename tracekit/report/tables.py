"""The tables that users get, in notebooks and on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import polars as pl

from tracekit import categories as cat
from tracekit.attribution import FIGURES, Attribution
from tracekit.detail import Detail
from tracekit.device import Device
from tracekit.lifetimes import BEFORE, NEVER
from tracekit.report.files import writing
from tracekit.run import Run
from tracekit.timeline import levels
from tracekit.timing.model import PARTS

_DEVICE = {"rank": pl.Int64(), "device": pl.String()}
_CATEGORIES = dict.fromkeys(cat.MEANINGS, pl.Int64())
_PARTS = {f"{part}_ms": pl.Float64() for part in PARTS}
ALLOCATIONS = pl.Schema(
    {
        **_DEVICE,
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "category": pl.String(),
        "rule": pl.String(),
        "recorded": pl.Boolean(),
        "inferred": pl.Boolean(),
        "phase": pl.String(),
        "micro_step": pl.Int64(),
        "step": pl.Int64(),
        "start_event": pl.Int64(),
        "end_event": pl.Int64(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "at_peak": pl.Boolean(),
        "site": pl.String(),
        "operator": pl.String(),
        "shapes": pl.String(),
        "module": pl.String(),
        "profiler_step": pl.Int64(),
        "owner": pl.String(),
    }
)
OPERATORS = pl.Schema({**_DEVICE, "operator": pl.String(), **FIGURES})
MODULES = pl.Schema({**_DEVICE, "module": pl.String(), **FIGURES})
STEPS = pl.Schema({**_DEVICE, "step": pl.Int64(), "step_ms": pl.Float64(), **_PARTS})
_SIZES = dict.fromkeys(("peak_bytes", "reserved_bytes"), pl.Int64())
RANKS = pl.Schema({**_DEVICE, **_SIZES, "oom_cause": pl.String(), "step_ms": pl.Float64(), **_CATEGORIES, **_PARTS})
_LEVELS = dict.fromkeys(("event", "time_ns", "allocated_bytes", "reserved_bytes"), pl.Int64())
TIMELINE = pl.Schema({**_DEVICE, **_LEVELS, **_CATEGORIES})
FINDINGS = pl.Schema({**_DEVICE, **dict.fromkeys(("code", "severity", "title", "evidence", "fix"), pl.String())})
# Spreadsheets run a cell that starts with one of these as a formula.
_FORMULA = r"^([=+\-@\t\r])"


def _gathered(schema: pl.Schema, parts: Iterable[tuple[Detail | Device, pl.DataFrame]]) -> pl.DataFrame:
    """Columns that a part lacks are null. Those of a user's own categories are added at the end."""
    labelled = (
        rows.with_columns(rank=pl.lit(of.rank, pl.Int64), device=pl.lit(of.name)) for of, rows in parts if rows.height
    )
    return pl.concat([schema.to_frame(), *labelled], how="diagonal_relaxed").cast(schema)


def _zero_filled(table: pl.DataFrame, known: str) -> pl.DataFrame:
    categories = [name for name in table.columns if name in cat.MEANINGS or name not in {*RANKS, *TIMELINE}]
    return table.with_columns(pl.when(pl.col(known).is_not_null()).then(pl.col(categories).fill_null(0)))


def allocations(run: Run) -> pl.DataFrame:
    return _gathered(ALLOCATIONS, ((detail, allocations_of(detail)) for detail in run.details()))


def allocations_of(detail: Detail) -> pl.DataFrame:
    memory = detail.memory
    if memory is None:
        return ALLOCATIONS.to_frame()
    born, released, stacks = pl.col("born"), pl.col("released"), memory.capture.stacks
    start, end = pl.when(born != BEFORE).then(born), pl.when(released != NEVER).then(released)
    times, peak = pl.lit(memory.lifetimes.events["time_ns"]), memory.lifetimes.peak()
    sites = pl.Series([stacks.site(stack) for stack in range(len(stacks.stacks))], dtype=pl.String)
    rows = memory.table.filter(~pl.col("failed")).drop("operator")
    rows = rows.join(Attribution(detail).context(), on="born", how="left", maintain_order="left").with_columns(
        pl.when((born != BEFORE) & (pl.col("micro_step") >= 0)).then(pl.col("micro_step", "step")),
        rank=pl.lit(detail.rank),
        device=pl.lit(detail.name),
        recorded=born != BEFORE,
        inferred=memory.is_inferred(),
        start_event=start,
        end_event=end,
        start_ns=times.gather(start),
        end_ns=times.gather(end),
        at_peak=(born <= peak) & (released > peak),
        site=pl.lit(sites).gather(pl.col("stack")),
    )
    return rows.select(*ALLOCATIONS).cast(ALLOCATIONS)


def operators(run: Run) -> pl.DataFrame:
    traced = ((detail, Attribution(detail).operators()) for detail in run.details() if _is_main(detail))
    return _gathered(OPERATORS, (*traced, *((device, _nodes(device)) for device in run.devices)))


def _is_main(detail: Detail) -> bool:
    """A GPU job's operators are listed under its GPU, and not again under its host."""
    trace = detail.trace
    return detail.name != "cpu" or trace is None or (trace.activities.is_empty() and trace.devices() in ([], ["cpu"]))


def _nodes(device: Device) -> pl.DataFrame:
    rows = [(n.name, 1, n.device_ms, n.wall_ms, n.change, n.peak_above_start, n.output) for n in device.nodes]
    columns = ("operator", "calls", "device_ms", "wall_ms", "kept_bytes", "peak_bytes", "output_bytes")
    return pl.DataFrame(rows, {name: OPERATORS[name] for name in columns}, orient="row")


def modules(run: Run) -> pl.DataFrame:
    return _gathered(MODULES, ((detail, Attribution(detail).modules()) for detail in run.details() if _is_main(detail)))


def attributed(device: Device, detail: Detail | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The operators and the modules of one device."""
    if detail is None:
        return _nodes(device), MODULES.to_frame()
    attribution = Attribution(detail)
    return attribution.operators(), attribution.modules()


def timeline(run: Run) -> pl.DataFrame:
    parts = ((detail, levels(detail.memory)) for detail in run.details() if detail.memory)
    return _zero_filled(_gathered(TIMELINE, parts), "event")


def steps(run: Run) -> pl.DataFrame:
    def rows(device: Device) -> pl.DataFrame:
        found = enumerate(device.time.steps if device.time else ())
        return pl.DataFrame([{"step": n, "step_ms": float(sum(step.values())), **_in_ms(step)} for n, step in found])

    return _gathered(STEPS, ((device, rows(device)) for device in _by_rank(run)))


def ranks(run: Run) -> pl.DataFrame:
    def row(device: Device) -> pl.DataFrame:
        peak, time = device.peak, device.time
        memory = {"peak_bytes": peak.size, **peak.by_category} if peak else {}
        timing = {"step_ms": float(time.step), **_in_ms(time.by_part)} if time else {}
        cause = device.oom.cause if device.oom else None
        return pl.DataFrame([{**memory, **timing, "reserved_bytes": device.peak_reserved, "oom_cause": cause}])

    return _zero_filled(_gathered(RANKS, ((device, row(device)) for device in _by_rank(run))), "peak_bytes")


def findings(run: Run) -> pl.DataFrame:
    rows = [
        (
            f.rank,
            f.device.name,
            f.code,
            f.claim.severity,
            f.claim.title,
            "\n".join(f.claim.evidence),
            "\n".join(f.claim.fixes),
        )
        for f in run.findings
    ]
    return pl.DataFrame(rows, FINDINGS, orient="row")


def _in_ms(by_part: dict[str, float]) -> dict[str, float]:
    return {f"{part}_ms": float(by_part.get(part, 0)) for part in PARTS}


def _by_rank(run: Run) -> list[Device]:
    return sorted(run.devices, key=lambda device: (device.rank or 0, not device.is_gpu, device.name))


TABLES: dict[str, Callable[[Run], pl.DataFrame]] = {
    table.__name__: table for table in (allocations, operators, modules, timeline, steps, ranks, findings)
}


def write_table(table: pl.DataFrame, path: Path) -> None:
    with writing(path) as file:
        if path.suffix.lower() == ".csv":
            # `cat` on a CSV shows it on a terminal, so control characters go as well.
            text = pl.col(pl.String).str.replace(_FORMULA, "'$1").str.replace_all(r"[\p{Cc}&&[^\n]]", "\ufffd")
            for start in range(0, max(table.height, 1), 100_000):
                file.write(
                    table[start : start + 100_000].with_columns(text).write_csv(include_header=not start).encode()
                )
        else:
            import pyarrow.parquet  # slow to import, and only needed here

            pyarrow.parquet.write_table(table.to_arrow(compat_level=pl.CompatLevel.oldest()), file, compression="zstd")
