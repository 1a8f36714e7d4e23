"""--html and --plot. Neither matplotlib nor the page's code is imported unless one of them is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from tracekit.cli.common import PATH
from tracekit.report.files import check_destination

if TYPE_CHECKING:
    from tracekit.comparison import Comparison
    from tracekit.run import Run

_Command = TypeVar("_Command", bound=Callable[..., None])


def picture_options(command: _Command) -> _Command:
    plot = click.option("--plot", type=PATH, metavar="FILE", help="Also draw it, as a .png or .svg file.")
    html = click.option(
        "--html", type=PATH, metavar="FILE", help="Also write an interactive page that needs no network."
    )
    return html(plot(command))


@dataclass(frozen=True)
class Pictures:
    html: Path | None
    plot: Path | None

    def check(self, inputs: Sequence[Path]) -> None:
        """Before the slow work, and again once the files inside the folders are known."""
        if self.html:
            check_destination(self.html, inputs, (".html", ".htm"))
        if self.plot:
            check_destination(self.plot, inputs, (".png", ".svg"))

    def write_run(self, run: Run) -> None:
        if not (self.html or self.plot):
            return
        from tracekit.history import main_history
        from tracekit.report import of_run
        from tracekit.report.plots import sheet

        self.check(run.files)
        history = main_history(run)
        if self.plot:
            sheet.write(sheet.of_run(run, history), of_run.blocks(run), self.plot)
        if self.html:
            from tracekit.report import page

            page.write(page.of_run(run, history), self.html)

    def write_diff(self, comparison: Comparison) -> None:
        if not (self.html or self.plot):
            return
        from tracekit.report import of_diff
        from tracekit.report.plots import sheet

        self.check([file for run in comparison.runs for file in run.files])
        if self.plot:
            sheet.write(sheet.of_diff(comparison), of_diff.blocks(comparison), self.plot)
        if self.html:
            from tracekit.report import page

            page.write(page.of_diff(comparison), self.html)
