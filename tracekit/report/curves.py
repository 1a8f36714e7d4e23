"""The curves of a whole run, as the plot and the page both draw them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from tracekit.device import Device
from tracekit.evidence.series import MEMORY_COLUMNS, Series
from tracekit.findings.slowdown import timed_series
from tracekit.report.blocks import unit_for
from tracekit.timing.from_series import without_warm_up
from tracekit.timing.slowdown import find_slowdown

_LEAST_POINTS = 3
_MOST_CURVES = 8
# These are chosen by eye. Pauses that are higher than the first share of the steps, by the second, leave the picture.
_SHOWN_SHARE, _HEADROOM = 0.99, 1.15


class Curve(NamedTuple):
    name: str
    x: Sequence[float]
    y: Sequence[float]


class Curves(NamedTuple):
    title: str
    x_label: str
    unit: str
    curves: Sequence[Curve]
    top: float
    mark: int | None = None  # Steps slowed down here.

    @property
    def is_of_time(self) -> bool:
        return self.unit == "ms"


def curves_of(devices: Sequence[Device]) -> list[Curves]:
    """Returns the curves of the first device that has any."""
    return next(filter(None, map(_of_device, devices)), [])


def _of_device(device: Device) -> list[Curves]:
    """Returns step time, and then memory by step and by the clock, as far as the device has them."""
    judged = timed_series(device)
    slowdown = find_slowdown(judged) if judged else None
    mark = slowdown.first_step if slowdown else None
    timed = judged or next((without_warm_up(one)[0] for one in device.series if len(one.timed) >= _LEAST_POINTS), None)
    found = [_step_time(timed, mark)] if timed and len(timed.timed) >= _LEAST_POINTS else []
    return [*found, *_memory(device.series, "step", mark), *_memory(device.series, "seconds", None)]


def _step_time(series: Series, mark: int | None) -> Curves:
    rows = series.timed
    top = max(
        rows["step_ms"].quantile(_SHOWN_SHARE) or 0, *rows["median_ms"].rolling_median(_LEAST_POINTS).drop_nulls()
    )
    curve = Curve(f"by {series.source}", rows["step"].to_list(), rows["step_ms"].to_list())
    return Curves("Step time over the run", "step", "ms", [curve], _HEADROOM * top or 1, mark)


def _memory(all_series: Sequence[Series], axis: str, mark: int | None) -> Iterator[Curves]:
    found = {
        f"{column.removesuffix('_bytes').replace('_', ' ')}, by {series.source}": points
        for series in all_series
        for column in MEMORY_COLUMNS
        if len(points := series.rows.select(x=axis, y=column).drop_nulls()) >= _LEAST_POINTS
    }
    if highest := max((points.select(pl.col("y").max()).item() for points in found.values()), default=0):
        size, unit = unit_for(highest)
        curves = [Curve(name, points["x"].to_list(), (points["y"] / size).to_list()) for name, points in found.items()]
        title = "Memory over the run" if axis == "step" else "Memory in use on the GPU"
        yield Curves(title, axis, unit, curves[:_MOST_CURVES], _HEADROOM * highest / size, mark)
