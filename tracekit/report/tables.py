"""The tables that users get, in notebooks and on disk."""

from __future__ import annotations

import os
from pathlib import Path

import polars as pl

from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.lifetimes import BEFORE, NEVER
from tracekit.memory import Memory
from tracekit.run import Run

ALLOCATIONS = pl.Schema(
    {
        "rank": pl.Int64(),
        "device": pl.String(),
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
    }
)
# Spreadsheets run a cell that starts with one of these as a formula.
_FORMULA = r"^([=+\-@\t\r])"


def allocations_table(run: Run) -> pl.DataFrame:
    return pl.concat(
        [ALLOCATIONS.to_frame(), *(_rows(device, device.memory) for device in run.devices if device.memory)]
    )


def _rows(device: Device, memory: Memory) -> pl.DataFrame:
    born, released, stacks = pl.col("born"), pl.col("released"), memory.capture.stacks
    start, end = pl.when(born != BEFORE).then(born), pl.when(released != NEVER).then(released)
    times, peak = pl.lit(memory.lifetimes.events["time_ns"]), memory.lifetimes.peak()
    sites = pl.Series([stacks.site(stack) for stack in range(len(stacks.stacks))], dtype=pl.String)
    rows = memory.table.filter(~pl.col("failed")).with_columns(
        pl.when((born != BEFORE) & (pl.col("micro_step") >= 0)).then(pl.col("micro_step", "step")),
        rank=pl.lit(device.rank),
        device=pl.lit(device.name),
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


def check_destination(path: Path, inputs: list[Path]) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise TracekitError(path, "the format is not clear from the name", "End it in .csv or .parquet")
    if not path.absolute().parent.is_dir():
        raise TracekitError(path, "its folder does not exist", "Create the folder, or choose another path")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise TracekitError(path, "this is one of the inputs", "Choose another output path")


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Written beside `path` and then renamed, so that a failure leaves no half of a file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if path.suffix.lower() == ".csv":
                table.with_columns(pl.col(pl.String).str.replace(_FORMULA, "'$1")).write_csv(file)
            else:
                import pyarrow.parquet  # slow to import, and only needed here

                pyarrow.parquet.write_table(
                    table.to_arrow(compat_level=pl.CompatLevel.oldest()), file, compression="zstd"
                )
        partial.replace(path)
    except OSError as error:
        raise TracekitError(
            path, f"cannot be written ({error.strerror or error})", "Check the space and permissions there"
        ) from error
    finally:
        partial.unlink(missing_ok=True)
