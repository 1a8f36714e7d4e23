"""Reads a log, and tells its runs apart. Launchers and progress bars write around everything, so little is anchored."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from tracekit.evidence.job import FactSource
from tracekit.evidence.log import Log
from tracekit.formats import LOG_BEGAN, LOG_ENDED, LOG_GAP
from tracekit.parsers.log import failures, figures, statements
from tracekit.parsers.log.lines import take_apart
from tracekit.parsers.log.progress import Progress
from tracekit.parsers.log.skimmer import Skimmer

# These limits are chosen, to bound the time and the memory that a log can take.
_SEARCHED_CHARACTERS = 4000  # at each end of a line, whose middle may be a launcher's endless arguments
_MESSAGE_LINE_CHARACTERS = 1 << 16  # Many ranks' messages may share a line.
_MAX_RUNS = 64
_MAX_HELD_LINES = 2000
_MAX_OPENINGS = 4096

# A process prints each of these once as it starts: DeepSpeed's launcher and engine, torchrun, the Trainer, torchtitan.
_LAUNCHES = (":main] cmd = ", "Setting OMP_NUM_THREADS environment variable")
_OPENINGS = (
    *_LAUNCHES,
    "DeepSpeed info: version",
    "Stage 3 initialize beginning",
    "Before initializing optimizer states",
    "***** Running training *****",
    "Starting job: ",
    "DeepSpeedEngine configuration:",
)
_FINISHES = ("'train_runtime'", "exits successfully", "Training completed", "train metrics *")
_RECORDERS_LINES = (LOG_BEGAN, LOG_GAP, LOG_ENDED)
_EXIT_STATUS = re.compile(rf"{re.escape(LOG_ENDED)} (\d{{1,10}})\.")
# The Trainer reports on a run once, as a dict and as a table. Each machine prints the dict, with the same loss.
_REPORT = re.compile(r"\* train metrics \*|'train_runtime'(?:.{0,400}'train_loss': ([^,}]{1,30}))?")

_Statement = tuple[str, Sequence[str]]  # This is a line and its triggers.


def read_log(path: Path, file: IO[bytes]) -> Log:
    """Returns the last run in a log, with the latest of the others in its `earlier`."""
    triggers = [
        *_OPENINGS,
        *_FINISHES,
        *_RECORDERS_LINES,
        *figures.triggers(),
        *statements.triggers(),
        *failures.TRIGGERS,
    ]
    skimmer = Skimmer(file, triggers)
    runs: deque[Log] = deque(maxlen=_MAX_RUNS)
    reader = _RunReader(Log(path), skimmer)

    def wants_all() -> bool:
        return reader.wants_all

    is_recorded = False
    for text in skimmer.lines(wants_all):
        found = skimmer.triggers_in(text)
        is_recorded = is_recorded or LOG_BEGAN in found
        # The triggers come in their order, and those that can open a run are the first.
        if found and reader.is_ended_by(found[0], text):
            held = reader.release_held()
            runs.append(reader.finish(is_last=False))
            reader = _RunReader(Log(path, number=runs[-1].number + 1, first_line=skimmer.line_number()), skimmer, held)
        reader.feed(text, found)
    runs.append(reader.finish(is_last=True))
    runs[-1].is_cut_short |= is_recorded and runs[-1].exit_status is None
    return replace(runs.pop(), earlier=tuple(runs))


def _cut(text: str, at_each_end: int) -> str:
    return text if len(text) <= 2 * at_each_end else f"{text[:at_each_end]} {text[-at_each_end:]}"


class _RunReader:
    def __init__(self, log: Log, skimmer: Skimmer, held: Sequence[_Statement] = ()) -> None:
        self._log = log
        self._skimmer = skimmer
        self._progress = Progress()
        self._failures = failures.Failures(log, skimmer, self._progress)
        self._figures = figures.Figures(log, skimmer, self._progress)
        self._statements = statements.Statements()
        self._openings: set[tuple[str, int | str]] = set()
        # A job prints its model and its arguments before any opening. So what is stated after the latest step or
        # failure is held back, until it is known whether it is the start of another run.
        self._held: list[_Statement] = []
        self._held_at_step = 0
        self._has_finished = False
        self._reports: dict[str, str | None] = {}  # Each form of the Trainer's report has the loss that it gave.
        for statement in held:
            self._statements.feed(*statement)

    @property
    def wants_all(self) -> bool:
        return self._failures.wants_all or self._statements.wants_all

    def is_ended_by(self, trigger: str, line: str) -> bool:
        """Tells whether the line is of another run. Ranks and engines repeat an opening, but only before any work."""
        if trigger in self._reports and (report := _REPORT.search(line)):
            return report[1] is None or report[1] != self._reports[trigger]
        if trigger not in _OPENINGS:
            return False
        if trigger in _LAUNCHES and (self._has_finished or self._progress.has_trained):
            return True
        return self._has_worked() and (trigger, take_apart(line).writer) in self._openings

    def feed(self, line: str, triggers: Sequence[str]) -> None:
        text = _cut(line, _SEARCHED_CHARACTERS)
        self._progress.feed(text)
        self._figures.feed(text, triggers)
        self._failures.feed(_cut(line, _MESSAGE_LINE_CHARACTERS), triggers)
        for trigger in triggers:
            if trigger in _OPENINGS and len(self._openings) < _MAX_OPENINGS:
                self._openings.add((trigger, take_apart(text).writer))
            elif trigger in _FINISHES:
                self._has_finished = True
                self._failures.forget_errors()
                if report := _REPORT.search(text):
                    self._reports[trigger] = report[1]
            elif trigger == LOG_GAP:
                self._log.has_gap = True
            elif trigger == LOG_ENDED and (status := _EXIT_STATUS.search(text)):
                self._log.exit_status = int(status[1])
        self._state(text, triggers)

    def release_held(self) -> list[_Statement]:
        held, self._held = self._held, []
        return held

    def finish(self, is_last: bool) -> Log:
        log = self._log
        self._commit_held()
        self._figures.finish()
        self._failures.finish(is_last)
        log.facts = self._statements.facts(log.path).with_defaults(
            FactSource.LOG, host_resident=self._figures.host_resident()
        )
        if self._failures.host_memory:
            used, total = self._failures.host_memory
            log.facts = log.facts.with_overrides(FactSource.LOG, host_used=used, host_total=total)
        log.has_trained = self._progress.has_trained or self._has_finished
        log.stops_midway = (
            is_last and not self._has_finished and self._progress.is_cut_off_at(self._skimmer.last_line())
        )
        has_signs = self._progress.is_job_output or bool(self._openings) or log.exit_status is not None
        log.is_job_output = has_signs or log.has_trained
        return log

    def _has_worked(self) -> bool:
        return self._progress.has_trained or self._has_finished or self._failures.has_any

    def _state(self, text: str, triggers: Sequence[str]) -> None:
        if self._progress.watched != self._held_at_step or len(self._held) >= _MAX_HELD_LINES:
            self._commit_held()
        if not self._statements.wants_all and statements.may_precede_an_opening(triggers) and self._has_worked():
            self._held.append((text, triggers))
        else:
            self._statements.feed(text, triggers)

    def _commit_held(self) -> None:
        self._held_at_step = self._progress.watched
        for statement in self.release_held():
            self._statements.feed(*statement)
