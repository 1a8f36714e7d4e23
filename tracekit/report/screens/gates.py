"""The gates' outcomes, for a reader who sees neither the command nor its exit status."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.gates.gate import Outcome, Result
from tracekit.report.blocks import Block, Headline

_HEADLINES = {
    Result.FAILED: ("Failed the gate", "error"),
    Result.NOT_JUDGED: ("Could not be judged", "warning"),
    Result.PASSED: ("Passed the gate", "good"),
}


def blocks(outcomes: Sequence[Outcome]) -> Iterator[Block]:
    """Yields a headline for each kind of result, worst first, with its gates under it."""
    any_failed = any(outcome.result is Result.FAILED for outcome in outcomes)
    for result, (title, severity) in _HEADLINES.items():
        if lines := [str(outcome) for outcome in outcomes if outcome.result is result]:
            yield Headline("Other gates passed" if any_failed and result is Result.PASSED else title, severity, lines)
