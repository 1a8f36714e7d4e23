"""`tracekit.diff()`, and the `Diff` of two runs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from tracekit.api.analysis import Analysis, PathLike
from tracekit.errors import TracekitError
from tracekit.inputs.sources import path_or_url
from tracekit.inputs.workspace import refuse_standard_input_twice
from tracekit.report import terminal
from tracekit.report.export import diff_tables, json_documents
from tracekit.report.screens import diff as diff_screen
from tracekit.rules.custom import Rules, load_rules
from tracekit.runs.compare import ComparedRuns, compare
from tracekit.runs.load import load_run
from tracekit.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Diff:
    """What `diff` found. Every difference is B minus A, and tables list the largest first."""

    def __init__(self, comparison: ComparedRuns) -> None:
        self._comparison = comparison

    @property
    def regression(self) -> bool:
        """Whether step time or peak memory is worse by more than noise, or only B runs out of memory."""
        return self._comparison.regression

    @cached_property
    def categories(self) -> pl.DataFrame:
        """Each run's peak by category."""
        return diff_tables.categories(self._comparison)

    @cached_property
    def sites(self) -> pl.DataFrame:
        """The allocation sites whose bytes at the peak changed."""
        return diff_tables.sites(self._comparison)

    @cached_property
    def holders(self) -> pl.DataFrame:
        """The Python references whose bytes changed, where both runs are recordings."""
        return diff_tables.holders(self._comparison)

    @cached_property
    def parts(self) -> pl.DataFrame:
        """Each run's step time by part."""
        return diff_tables.parts(self._comparison)

    @cached_property
    def operators(self) -> pl.DataFrame:
        """Each run's step time by the operator that the GPU ran or waited for."""
        return diff_tables.operators(self._comparison)

    @cached_property
    def kernels(self) -> pl.DataFrame:
        """Each run's calls and time by kernel."""
        return diff_tables.kernels(self._comparison)

    def plot_memory(self, ax: Axes | None = None) -> Axes:
        """A waterfall from A's peak to B's, by category. Draws on `ax`, or on a new figure."""
        from tracekit.report.plots import style, waterfall

        if not (change := self._comparison.change.memory):
            raise self._error("memory", "Record a snapshot of each, or traces with profile_memory=True")
        waterfall.memory(ax := ax or style.new_axes(waterfall.HEIGHT), change)
        return ax

    def plot_step_time(self, ax: Axes | None = None) -> Axes:
        """A waterfall from A's step time to B's, by part. Draws on `ax`, or on a new figure."""
        from tracekit.report.plots import style, waterfall

        if not (change := self._comparison.change.time):
            raise self._error("step time", "Record a trace of each, with a schedule")
        waterfall.step_time(ax := ax or style.new_axes(waterfall.HEIGHT), change)
        return ax

    def _error(self, what: str, remedy: str) -> TracekitError:
        return TracekitError(self._comparison.runs[1].name, f"the runs do not both show their {what}", remedy)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit diff --json` prints."""
        return json_documents.diff_document(self._comparison)

    def __str__(self) -> str:
        return terminal.render(diff_screen.screen(self._comparison).everything())

    def _repr_html_(self) -> str:
        from tracekit.report import html

        return html.for_notebook(diff_screen.screen(self._comparison))

    def __repr__(self) -> str:
        return f"<Diff {self._comparison.trade!r}>"


def diff(a: PathLike | Analysis, b: PathLike | Analysis, *, rules: Rules = ()) -> Diff:
    """Explains what changed from run `a` to run `b`.

    Args:
        a: A file, a folder, a tar or zip archive, a URL, "-" for standard input, or an analysis already made.
            It may hold the stored JSON of an analysis in place of captures.
        b: Likewise.
        rules: As for `analyze`, for the sides that are paths.

    Raises:
        TracekitError: An input cannot be used, or the runs have no evidence in common.
    """
    refuse_standard_input_twice(a, b)
    # Both sides read the rules, and an iterator would be empty for the second.
    rules = rules if isinstance(rules, str) or not isinstance(rules, Iterable) else list(rules)
    return Diff(compare(_run_of(a, rules), _run_of(b, rules)))


def _run_of(side: PathLike | Analysis, rules: Rules) -> Run:
    if isinstance(side, Analysis):
        return side._run
    path = path_or_url(os.path.expanduser(side))  # noqa: PTH111 - A Path would mangle a URL.
    return load_run([path], load_rules(rules), for_diff=True)
