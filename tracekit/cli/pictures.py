"""--html and --plot. Neither matplotlib nor the page's code is imported unless one of them is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from tracekit.cli.common import PATH
from tracekit.inputs.sources import PathOrUrl
from tracekit.report.files import PAGE, PLOT, check_destination

if TYPE_CHECKING:
    from tracekit.runs.compare import ComparedRuns
    from tracekit.runs.run import Run
    from tracekit.runs.tuning import TuneAnswer

_Command = TypeVar("_Command", bound=Callable[..., None])


def picture_options(command: _Command) -> _Command:
    """Adds --html and --plot to a command."""
    plot = click.option("--plot", type=PATH, metavar="FILE", help="Also draw it, as a .png or .svg file.")
    html = click.option(
        "--html", type=PATH, metavar="FILE", help="Also write an interactive page that needs no network."
    )
    return html(plot(command))


@dataclass(frozen=True)
class Pictures:
    """The files that --html and --plot ask for."""

    html: Path | None
    plot: Path | None

    def check(self, inputs: Sequence[PathOrUrl]) -> None:
        """Refuses a destination that cannot be used.

        It is called before the slow work, and again once it is known which files the input folders hold.
        """
        if self.html:
            check_destination(self.html, inputs, PAGE)
        if self.plot:
            check_destination(self.plot, inputs, PLOT)

    def write_run(self, run: Run, tuning: TuneAnswer | None = None) -> None:
        """Writes the picture and the page of one run, if they were asked for. With a `tuning`, that is the answer."""
        if not (self.html or self.plot):
            return
        from tracekit.runs.run import main_timeline

        self.check(run.files)
        history = main_timeline(run)
        if self.plot:
            from tracekit.report.plots import figure
            from tracekit.report.screens import run as run_screen

            figure.write(figure.of_run(run, history), run_screen.screen(run).answer, self.plot)
        if self.html:
            from tracekit.report.page import run_page
            from tracekit.runs.tuning import tune_if_possible

            if tuning:
                run_page.of_tuning(run, history, tuning).write(self.html)
            else:
                run_page.of_run(run, history, tune_if_possible(run)).write(self.html)

    def write_diff(self, comparison: ComparedRuns) -> None:
        """Writes the picture and the page of a comparison, if they were asked for."""
        if not (self.html or self.plot):
            return
        self.check([file for run in comparison.runs for file in run.files])
        if self.plot:
            from tracekit.report.plots import figure
            from tracekit.report.screens import diff as diff_screen

            figure.write(figure.of_diff(comparison), diff_screen.screen(comparison).answer, self.plot)
        if self.html:
            from tracekit.report.page import diff_page

            diff_page.of_diff(comparison).write(self.html)
