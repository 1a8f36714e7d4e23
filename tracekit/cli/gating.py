"""--fail-on and --markdown, and how `analyze` and `diff` print their report and choose their exit status."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import click

from tracekit.cli import completion
from tracekit.cli.common import echo, for_terminal
from tracekit.prose import printable

if TYPE_CHECKING:
    from tracekit.gates.gate import Outcome
    from tracekit.report.blocks import Screen
    from tracekit.runs.compare import ComparedRuns
    from tracekit.runs.run import Run

_Command = TypeVar("_Command", bound=Callable[..., None])

_TRIPPED = 1


def gate_options(examples: str) -> Callable[[_Command], _Command]:
    """Adds --markdown and --fail-on to a command."""
    markdown = click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
    fail_on = click.option(
        "--fail-on",
        "gates",
        multiple=True,
        metavar="GATE",
        shell_complete=completion.gates,
        help=f"Exit with 1 on a finding's code, or on a gate such as {examples}.",
    )
    return lambda command: markdown(fail_on(command))


@dataclass(frozen=True)
class Output:
    """The format of a report: JSON, Markdown, or else text for a terminal."""

    as_json: bool
    markdown: bool = False
    show_all: bool = False

    def __post_init__(self) -> None:
        if self.as_json and self.markdown:
            raise click.UsageError("--json and --markdown exclude each other.")

    def finish(
        self, subject: Run | ComparedRuns, screen: Screen, input_names: str, outcomes: Sequence[Outcome]
    ) -> None:
        """Prints the report, and exits with 1 if a gate failed. `input_names` is the last line of a Markdown report.

        If no gate failed and one could not be judged, it raises that gate's error and prints no report.
        """
        from tracekit.gates.gate import Result

        failed = [outcome for outcome in outcomes if outcome.result is Result.FAILED]
        not_judged = [outcome for outcome in outcomes if outcome.result is Result.NOT_JUDGED]
        refusal = next((outcome.refusal for outcome in not_judged), None)
        if refusal and not failed:
            raise refusal
        echo(_json(subject, outcomes) if self.as_json else self._text(screen, input_names, outcomes))
        for outcome in failed:
            click.echo(f"tracekit: failed on {printable(str(outcome))}", err=True)
        for outcome in not_judged:
            click.echo(f"tracekit: could not judge {printable(str(outcome))}", err=True)
        if failed:
            click.get_current_context().exit(_TRIPPED)

    def _text(self, screen: Screen, input_names: str, outcomes: Sequence[Outcome]) -> str:
        from tracekit.report import markdown
        from tracekit.report.blocks import Notes
        from tracekit.report.screens import gates

        judged = list(gates.blocks(outcomes))
        if self.markdown and self.show_all:
            return markdown.render([*judged, *screen.everything(), Notes([input_names])])
        if self.markdown:
            return markdown.render_folded(screen, judged, input_names)
        return for_terminal(screen, self.show_all, judged)


def _json(subject: Run | ComparedRuns, outcomes: Sequence[Outcome]) -> str:
    from tracekit.report.export.json_documents import diff_document, run_document, with_gates
    from tracekit.report.export.json_text import to_json
    from tracekit.runs.run import Run

    document = run_document(subject) if isinstance(subject, Run) else diff_document(subject)
    return to_json(with_gates(document, outcomes))
