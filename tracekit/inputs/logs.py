"""Which of the runs in a log is the job's, and which of its failures is the cause."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import ErrorKind, JobError, Log
from tracekit.inputs.timeouts import fault_in
from tracekit.prose import plural
from tracekit.vocabulary.note import Importance, Note, NoteKind

_RUN = re.compile(r"run(\d{1,9})")
_RUNS_OUTLINED = 6  # This is chosen, so that the note stays a few lines.

# Running out of memory leads to none of these.
_NOT_FROM_MEMORY = (ErrorKind.ON_THE_DEVICE, ErrorKind.IN_THE_CODE)
# A launcher or a scheduler answers each of these by killing what is left of the job.
_ENDS_THE_JOB = (*_NOT_FROM_MEMORY, ErrorKind.UNEXPLAINED, ErrorKind.MAY_BE_MEMORY, ErrorKind.STOPPED)
_SAYS_NO_CAUSE = (ErrorKind.SECONDHAND, ErrorKind.DIED)
# Of several errors, the one whose kind comes first here is taken for the cause.
_MOST_TELLING_FIRST = (*_ENDS_THE_JOB, ErrorKind.CUT_OFF, *_SAYS_NO_CAUSE)

_SEVERAL_RUNS = NoteKind(
    "{name} holds {count:,} runs, and run {chosen} was read. {outlines}. Name another as {name}/run{other}, to "
    "analyse it or to diff two.",
    Importance.DECISIVE,
)
_ONE_RUN_OF_SEVERAL = NoteKind("{name} holds {count:,} runs. To judge the last alone, name {name}/run{count}.")
_WENT_ON_AFTER_ERROR = NoteKind(
    "{name} has an error that may have ended a process, and training after it. `tracekit record` would tell.",
    Importance.DECISIVE,
)
_LAUNCHERS_KILL = NoteKind("A process was also killed by signal 9. That followed the failure, and is not its cause.")


def run_number_in(path: Path) -> int | None:
    """Returns the number in a path such as job.log/run2, or None for any other path."""
    match = _RUN.fullmatch(path.name)
    return int(match[1]) if match and path.parent.is_file() else None


def notes_for_gates(last: Log, number: int | None) -> Iterator[Note]:
    """Yields the reasons why a gate cannot judge the whole log by one run. `number` is the run that was asked for.

    Other runs may have figures or failures of their own, and training may have gone on after a process died.
    """
    others = [run for run in (*last.earlier, last) if run.says_anything or run.has_trained][:-1]
    if number is None and any(run.has_figures or run.messages or run.kill or run.error for run in others):
        yield _ONE_RUN_OF_SEVERAL(name=last.path.name, count=last.number)
    if last.went_on_after_error and last.exit_status != 0 and number in (None, last.number):
        yield _WENT_ON_AFTER_ERROR(name=last.path.name)


def choose_run(last: Log, number: int | None, notes: list[Note]) -> Log:
    """Returns run `number`, or else the last one that trained or shows anything. A note lists the log's runs."""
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
            _SEVERAL_RUNS(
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


def with_root_cause_only(logs: Sequence[Log], has_captures: bool, facts: JobFacts, notes: list[Note]) -> list[Log]:
    """Returns the logs with only the failure that ended the job.

    At most one error is left among them, and no kill that was only the launcher cleaning up after a failure.
    """
    # Beside a capture, an error that may have been caught is not worth the headline.
    errors = [log.error for log in logs if log.error and (log.error.is_uncaught or not has_captures)]
    error = min(errors, key=lambda error: (_MOST_TELLING_FIRST.index(error.kind), not error.is_uncaught), default=None)
    ran_out = any(not message.survived for log in logs for message in log.messages)
    kills = [log.kill for log in logs if log.kill]
    is_killed = any(kill.proof or kill.is_first_failure for kill in kills)
    if kills and not is_killed:
        is_killed = not (ran_out or _ended_the_job(error) or any(kill.is_clean_up for kill in kills))
        if not is_killed:
            notes.append(_LAUNCHERS_KILL())
    if error and (ran_out or is_killed) and not (error.kind in _NOT_FROM_MEMORY and error.is_uncaught):
        error = None
    timeouts = {rank: timeout for log in logs for rank, timeout in log.timeouts.items()}
    if error and error.kind in _SAYS_NO_CAUSE and (fault := fault_in(timeouts, facts)):
        logs = [replace(log, error=fault) if log.error is error else log for log in logs]
        error = fault
    return [
        replace(log, error=error if log.error is error else None, kill=log.kill if is_killed else None) for log in logs
    ]


def _ended_the_job(error: JobError | None) -> bool:
    return error is not None and error.is_uncaught and error.kind in _ENDS_THE_JOB
