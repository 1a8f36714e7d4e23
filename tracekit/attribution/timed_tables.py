"""The tables of one device's kernels, collectives and critical path. They are costly, so they are made on demand."""

from __future__ import annotations

from functools import cached_property
from weakref import WeakKeyDictionary

import polars as pl

from tracekit.evidence.capture import COLLECTIVE, KERNEL, Capture
from tracekit.evidence.spans import END, LENGTH, START, index_at, within
from tracekit.memory.device_tables import DeviceTables
from tracekit.timing.critical_path import CriticalPath
from tracekit.timing.idle import follows_launches
from tracekit.timing.kernels import with_flops, with_launching_product, with_names
from tracekit.timing.measure import timed_devices
from tracekit.timing.ownership import TimeOwners, lines_at
from tracekit.timing.steps import Steps, find_steps
from tracekit.vocabulary import step_parts

_FLOPS_PER_NS_AT_ONE_TFLOPS = 1000
# The three tables share most of their work. It is kept only for as long as the device's own tables are.
_CACHE: WeakKeyDictionary[DeviceTables, TimedTables | None] = WeakKeyDictionary()


class TimedTables:
    """Makes the three tables for one device. Every figure is a mean per steady step."""

    def __init__(self, capture: Capture, device: str, steps: Steps) -> None:
        self._capture, self._device, self._steps = capture, device, steps
        self._owners = TimeOwners(capture, device, steps.every)

    @classmethod
    def of(cls, tables: DeviceTables | None) -> TimedTables | None:
        """Returns the one instance for a device's tables, or None if the device has no step time."""
        if not tables or not tables.trace or tables.name not in timed_devices(tables.trace):
            return None
        if tables not in _CACHE:
            steps = find_steps(tables.trace, tables.name)
            _CACHE[tables] = cls(tables.trace, tables.name, steps) if steps else None
        return _CACHE[tables]

    @cached_property
    def path(self) -> pl.DataFrame | None:
        """The pieces of the critical path in order, or None where kernels cannot be followed to their launches."""
        if self._device != "cpu" and not follows_launches(self._owners):
            return None
        pieces = CriticalPath(self._capture, self._owners).pieces(self._steps.on_gpu)
        return pieces.with_columns(lines_at(self._capture, pieces["issued_ns"]))

    def critical_path(self) -> pl.DataFrame:
        """Returns the path by operator and line, longest first. Its rows sum to the step."""
        if self.path is None:
            return pl.DataFrame()
        keys = ["part", "runs_on", "operator", "line"]
        whole = self.path.select(LENGTH.sum()).item()
        totals = self.path.group_by(keys).agg(path_ms=self._steps.mean_ms(LENGTH), share=LENGTH.sum() / whole)
        return totals.sort(-pl.col("path_ms"), *keys)

    def kernels(self) -> pl.DataFrame:
        """Returns all that ran on the GPU, by kernel and launching operator, longest first."""
        steps, kind, flops = self._steps, pl.col("kind"), pl.col("flops")
        work = self._work().drop_nulls("stream")
        if work.is_empty():
            return pl.DataFrame()
        work = with_launching_product(with_names(work), self._capture.spans).with_columns(
            kernel_class=pl.when(kind == KERNEL)
            .then("kernel_class")
            .when(kind == COLLECTIVE)
            .then(pl.lit(step_parts.COMMUNICATION))
            .otherwise(pl.lit("memory")),
            operator=pl.coalesce("call", "node"),
        )
        totals = (
            with_flops(work)
            .group_by("kernel", pl.col("kernel_class").alias("class"), "operator")
            .agg(
                pl.col("precision").drop_nulls().first(),
                calls=pl.len() / len(steps.kept),
                device_ms=steps.mean_ms(LENGTH),
                critical_ms=self._critical_ms(),
                tflop_per_s=flops.sum() / LENGTH.filter(flops.is_not_null()).sum() / _FLOPS_PER_NS_AT_ONE_TFLOPS,
                full_name=pl.col("name").cast(pl.String).sort_by(LENGTH).last(),
            )
        )
        return totals.fill_nan(None).sort(-pl.col("device_ms"), "kernel", "operator")

    def collective_calls(self) -> pl.DataFrame:
        """Returns each collective of the steady steps in the order of its launch, with the name of its `step`.

        Its times are nanoseconds. `steps` is the number of steady steps.
        """
        steps, owners = self._steps, self._owners
        calls = self._work().filter(kind=COLLECTIVE)
        if calls.is_empty():
            return calls
        exposed = owners.pieces(steps.on_gpu).group_by("work_row").agg(exposed=LENGTH.sum())
        names = pl.lit(pl.Series([step.name for step in steps.kept], dtype=pl.String))
        # A rank launches the same collectives in a step as the others do, whenever its GPU comes to run them.
        step = pl.coalesce(index_at(steps.on_host, pl.col("launch_ns")), index_at(steps.on_gpu, START))
        return (
            calls.join(exposed, on="work_row", how="left")
            .sort("launch_ns", "start_ns")
            .select(
                pl.col("group").cast(pl.String),
                "group_size",
                "size",
                "bus_size",
                "on_path",
                kind="collective",
                step=names.gather(step),
                steps=pl.lit(len(steps.kept)),
                length=LENGTH,
                exposed=pl.col("exposed").fill_null(0),
                beside_compute=self._beside_compute(),
            )
        )

    def _beside_compute(self) -> pl.Expr:
        """Gives the nanoseconds of each row during which a compute kernel ran."""
        compute = self._owners.claims[0]  # The strongest claim is that of the compute kernels.
        if compute.is_empty():
            return pl.lit(0, pl.Int64)
        starts, ends = pl.lit(compute["start_ns"]), pl.lit(compute["end_ns"])
        passed = pl.lit(compute.select(LENGTH.cum_sum()).to_series())

        def until(instant: pl.Expr) -> pl.Expr:
            index = starts.search_sorted(instant, "right").cast(pl.Int64) - 1
            so_far = passed.gather(index) - (ends.gather(index) - instant).clip(0)
            return pl.when(index >= 0).then(so_far).otherwise(0)

        return until(END) - until(START)

    def _work(self) -> pl.DataFrame:
        """Returns the work that starts in the steady steps, with the nanoseconds of each that are `on_path`."""
        work = self._owners.gpu_work.filter(within(self._steps.on_gpu, START))
        if self.path is None:
            return work.with_columns(on_path=pl.lit(None, pl.Int64))
        on_path = self.path.group_by("work_row").agg(on_path=LENGTH.sum())
        return work.join(on_path, on="work_row", how="left").with_columns(pl.col("on_path").fill_null(0))

    def _critical_ms(self) -> pl.Expr:
        return pl.lit(None, pl.Float64) if self.path is None else self._steps.mean_ms(pl.col("on_path"))
