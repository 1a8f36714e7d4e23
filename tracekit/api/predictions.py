"""The `Prediction` that `whatif` returns, and the `Tuning` that `tune` returns."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from tracekit.report import terminal
from tracekit.report.export import json_predictions
from tracekit.report.screens import tune as tune_screen
from tracekit.report.screens import whatif as whatif_screen
from tracekit.runs.predict import WhatIfAnswer
from tracekit.runs.tuning import TuneAnswer, label
from tracekit.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_CANDIDATES = pl.Schema(
    {
        "change": pl.String(),
        "step_ms": pl.Float64(),
        "peak_bytes": pl.Int64(),
        "reserved_bytes": pl.Int64(),
        "host_peak_bytes": pl.Int64(),
        "fits": pl.Boolean(),
    }
)


class Prediction:
    """What `Analysis.whatif` expects after a change. `print()` it for the command's report, as `--all` gives it."""

    def __init__(self, answer: WhatIfAnswer) -> None:
        self._answer = answer

    @property
    def peak_bytes(self) -> int:
        """The most that the fullest GPU would have allocated."""
        return self._answer.after.peak

    @property
    def host_peak_bytes(self) -> int:
        """The highest resident memory of one rank's process."""
        assert self._answer.after.host
        return self._answer.after.host.peak

    @property
    def step_ms(self) -> float | None:
        """The time of one optimizer step with no profiler running, or None without a trace."""
        return self._answer.step_after.ms if self._answer.step_after else None

    @property
    def fits(self) -> bool | None:
        """Whether the job would fit.

        None if the GPU's size is unknown, or if it or the host's RAM lies within the prediction's range.
        """
        return self._answer.after.fits

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit whatif --json` prints."""
        return json_predictions.whatif_document(self._answer)

    def __str__(self) -> str:
        return terminal.render(whatif_screen.screen(self._answer).everything())

    def _repr_html_(self) -> str:
        from tracekit.report import html

        return html.for_notebook(whatif_screen.screen(self._answer))

    def __repr__(self) -> str:
        return f"<Prediction {format_bytes(self.peak_bytes)}, fits={self.fits}>"


class Tuning:
    """What `tune` found. `print()` it for the command's report, as `--all` gives it."""

    def __init__(self, answer: TuneAnswer) -> None:
        self._answer = answer

    @property
    def best(self) -> dict[str, Any] | None:
        """The settings to change, as `Analysis.whatif` takes them, or None if nothing is sure to fit."""
        first: dict[str, Any] = self.to_dict()["candidates"][0]
        return first["set"] if first["fits"] else None

    @cached_property
    def candidates(self) -> pl.DataFrame:
        """One row for each candidate. Those that fit come first, fastest first."""
        pairs = zip(self._answer.candidates, self.to_dict()["candidates"], strict=True)
        return pl.DataFrame([{"change": label(one), **figures} for one, figures in pairs], _CANDIDATES)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each candidate's step time against its peak, on `ax` or on a new figure."""
        from tracekit.report.plots import style, tuning

        tuning.draw(ax := ax or style.new_axes(tuning.HEIGHT), self._answer)
        return ax

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit tune --json` prints."""
        return json_predictions.tune_document(self._answer)

    def __str__(self) -> str:
        return terminal.render(tune_screen.screen(self._answer).everything())

    def _repr_html_(self) -> str:
        from tracekit.report import html

        return html.for_notebook(tune_screen.screen(self._answer))

    def __repr__(self) -> str:
        return f"<Tuning {self.best}>"
