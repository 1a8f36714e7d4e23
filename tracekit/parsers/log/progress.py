"""How far a run has come, by its progress bars and by the steps that it reports."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tracekit.privacy import masked

_BAR = re.compile(r"\| {0,9}(\d{1,9})/(\d{1,9}) \[[^\]]{0,80}?(?:it/s|s/it)")
_TITLE = re.compile(r"([A-Za-z][^|\]\r]{0,60}?): {1,4}\d{1,3}%\|")
_BAR_CHARACTERS = 300  # This is chosen to hold a title and the bar itself on a wide terminal.
# Bars with these titles count something other than passes through the model.
_NOT_TRAINING_TITLE = re.compile(
    r"(?i)load|fetch|map|tokeniz|filter|convert|format|scan|cach|resolv|extract|process|split|captur"
)
_LOSS = re.compile(r"(?<![A-Za-z])[Ll]oss['\"]?\s{0,3}[:=]? {0,9}['\"]?-?\d")
_SIGNS_OF_A_JOB = re.compile(r"\[(INFO|WARNING)[\]|]| (INFO|WARNING) |\[rank\d|\b[Ee]poch:? \[?\d")


@dataclass
class Progress:
    """Counts one run's steps. Failures are placed by this count, to tell whether the job went on after them."""

    steps: int = 0  # The most steps that the job is known to have made, also before the log begins.
    # The steps that pass within the log. A bar that is only drawn again, as all are when a job dies, adds none.
    steps_observed: int = 0
    has_trained: bool = False  # A printed loss shows it too, but print() is buffered, so losses are not counted.
    has_step_count: bool = False
    is_job_output: bool = False
    unfinished_bar: str | None = None  # The title of the last bar, if that is unfinished and counts no steps.
    _bar_is_unfinished: bool = False
    _counter: tuple[int, int | None] | None = None  # The latest step counter's value and its total.

    @property
    def step_number(self) -> int | None:
        """The job's own count of its steps, if the log shows one. Reports may come only every so many steps."""
        return self._counter[0] if self._counter else None

    def add_steps(self, count: int = 1) -> None:
        self.steps_observed += count
        self._note_steps(self.steps_observed)

    def update_counter(self, done: int, total: int | None = None) -> None:
        """Takes in the value of a step counter, such as a bar's. Every rank may print it, and some lag behind."""
        before, earlier_total = self._counter or (done, total)
        if total != earlier_total or done < before / 2:  # It is another counter, or the next epoch's.
            before = done
        self._counter = max(before, done), total
        self.add_steps(max(0, done - before))
        self._note_steps(done)

    def feed(self, line: str) -> None:
        if "/" in line and (bar := _BAR.search(line)):
            titled = _TITLE.search(line, max(0, bar.start() - _BAR_CHARACTERS), bar.end())
            title, done, total = masked(titled[1].strip()) if titled else "", int(bar[1]), int(bar[2])
            self._bar_is_unfinished = done < total
            if _NOT_TRAINING_TITLE.search(title):
                self.is_job_output, self.unfinished_bar = True, title if done < total else None
            else:
                self.update_counter(done, total)
        elif not self.has_trained:
            self.has_trained = bool(_LOSS.search(line))
            self.is_job_output = self.is_job_output or self.has_trained or bool(_SIGNS_OF_A_JOB.search(line))

    def is_cut_off_at(self, last_line: str) -> bool:
        """Tells whether the log ends in mid-training.

        A job that stops early by choice also leaves an unfinished bar, but it prints something else after it.
        """
        return self._bar_is_unfinished and bool(_BAR.search(last_line) or _LOSS.search(last_line))

    def _note_steps(self, steps: int) -> None:
        self.steps = max(self.steps, steps)
        self.has_step_count = self.is_job_output = True
        self.has_trained = self.has_trained or steps > 0
        self.unfinished_bar = None
