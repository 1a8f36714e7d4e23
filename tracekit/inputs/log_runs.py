"""Choosing one of the runs that a log holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.evidence.log import ErrorKind, Log
from tracekit.prose import plural
from tracekit.vocabulary.notes import on_logs
from tracekit.vocabulary.notes.note import Note

_RUN = re.compile(r"run(\d{1,9})")
_RUNS_OUTLINED = 6  # This is chosen, so that the note stays a few lines.


def run_in(path: Path) -> int | None:
    """Returns the run that a path such as job.log/run2 asks for."""
    match = _RUN.fullmatch(path.name)
    return int(match[1]) if match and path.parent.is_file() else None


def doubts_on(last: Log, number: int | None) -> Iterator[Note]:
    """Yields what keeps the run that is read from speaking for the whole log, unless that run was asked for."""
    others = [run for run in (*last.earlier, last) if run.says_anything or run.has_trained][:-1]
    if number is None and any(run.has_figures or run.messages or run.kill or run.error for run in others):
        yield on_logs.ONE_RUN_OF_SEVERAL(name=last.path.name, count=last.number)
    if last.went_on_after_error and last.exit_status != 0 and number in (None, last.number):
        yield on_logs.WENT_ON_AFTER_ERROR(name=last.path.name)


def choose_run(last: Log, number: int | None, notes: list[Note]) -> Log:
    """Returns the run that was asked for, or else the last that says anything. A note tells of the others."""
    runs = [*last.earlier, replace(last, earlier=())]
    if number is None:
        chosen = next((run for run in reversed(runs) if run.says_anything or run.has_trained), runs[-1])
    elif runs[0].number <= number <= last.number:
        chosen = runs[number - runs[0].number]
    else:
        cause = f"it holds {plural(last.number, 'run')}, and run {number} is not among those that were kept"
        if not 0 < number < last.number:
            cause = f"it holds {plural(last.number, 'run')}, so there is no run {number}"
        raise TracekitError(last.path, cause, f"Choose from run{runs[0].number} to run{last.number}")
    if others := [run for run in runs if run is not chosen]:
        outlines = "; ".join(map(_outline, runs[-_RUNS_OUTLINED:]))
        notes.append(
            on_logs.SEVERAL_RUNS(
                name=last.path.name,
                count=last.number,
                chosen=chosen.number,
                outlines=outlines[0].upper() + outlines[1:],
                other=others[-1].number,
            )
        )
    return chosen


def _outline(run: Log) -> str:
    ending = "shows no failure"
    if any(not message.survived for message in run.messages):
        ending = "ran out of memory"
    elif run.error and (run.error.is_uncaught or not run.kill):
        ending = "was stopped" if run.error.kind is ErrorKind.STOPPED else "failed"
    elif run.kill:
        ending = "was killed"
    return f"run {run.number}, from line {run.first_line:,}, {ending}"
