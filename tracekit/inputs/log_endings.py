"""Which of the failures in a job's logs is the cause, and which only follow from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracekit.evidence.log import ErrorKind, JobError, Log
from tracekit.vocabulary.notes import on_logs
from tracekit.vocabulary.notes.note import Note

# Running out of memory leads to none of these.
_INDEPENDENT = (ErrorKind.ON_THE_DEVICE, ErrorKind.IN_THE_CODE)
# A launcher or a scheduler answers each of these by killing what is left of the job.
_ENDS_THE_JOB = (*_INDEPENDENT, ErrorKind.UNEXPLAINED, ErrorKind.MAY_BE_MEMORY, ErrorKind.STOPPED)
_MOST_TELLING_FIRST = (*_ENDS_THE_JOB, ErrorKind.CUT_OFF, ErrorKind.SECONDHAND, ErrorKind.DIED)


def with_one_ending(logs: Sequence[Log], has_captures: bool, notes: list[Note]) -> list[Log]:
    """Returns the logs with at most one error among them, and without a kill that was only the clean-up."""
    # Beside a capture, an error that may have been caught is not worth the headline.
    errors = [log.error for log in logs if log.error and (log.error.is_uncaught or not has_captures)]
    error = min(errors, key=lambda error: (_MOST_TELLING_FIRST.index(error.kind), not error.is_uncaught), default=None)
    ran_out = any(not message.survived for log in logs for message in log.messages)
    kills = [log.kill for log in logs if log.kill]
    is_killed = any(kill.proof or kill.is_first_failure for kill in kills)
    if kills and not is_killed:
        is_killed = not (ran_out or _has_ended(error) or any(kill.is_clean_up for kill in kills))
        if not is_killed:
            notes.append(on_logs.LAUNCHERS_KILL())
    if error and (ran_out or is_killed) and not (error.kind in _INDEPENDENT and error.is_uncaught):
        error = None
    return [
        replace(log, error=error if log.error is error else None, kill=log.kill if is_killed else None) for log in logs
    ]


def _has_ended(error: JobError | None) -> bool:
    return error is not None and error.is_uncaught and error.kind in _ENDS_THE_JOB
