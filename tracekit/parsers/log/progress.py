"""How far a run has come, by its progress bars and by the steps that it reports."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tracekit.privacy import masked

_BAR = re.compile(r"\| {0,9}(\d{1,9})/(\d{1,9}) \[[^\]]{0,80}?(?:it/s|s/it)")
_TITLE = re.compile(r"([A-Za-z][^|\]\r]{0,60}?): {1,4}\d{1,3}%\|")
_BAR_CHARACTERS = 300  # This is chosen to hold a title and the bar itself on a wide terminal.
# These bars count something other than passes through the model.
_CHORE = re.compile(r"(?i)load|fetch|map|tokeniz|filter|convert|format|scan|cach|resolv|extract|process|split|captur")
_LOSS = re.compile(r"(?<![A-Za-z])[Ll]oss['\"]?\s{0,3}[:=]? {0,9}['\"]?-?\d")
_SIGNS_OF_A_JOB = re.compile(r"\[(INFO|WARNING)[\]|]| (INFO|WARNING) |\[rank\d|\b[Ee]poch:? \[?\d")


@dataclass
class Progress:
    steps: int = 0  # The most that the job is known to have made.
    # The steps that were seen to pass. A bar that is only drawn again, as all are when a job dies, adds none.
    watched: int = 0
    has_trained: bool = False  # A printed loss shows it too, but print() is buffered, so losses are not counted.
    is_counted: bool = False
    is_job_output: bool = False
    unfinished_bar: str | None = None  # The title of the last bar, if that is unfinished and counts no steps.
    _bar_is_unfinished: bool = False
    _counter: tuple[int, int | None] | None = None

    @property
    def number(self) -> int | None:
        """The job's own count of its steps, if the log shows one. Reports may come only every so many steps."""
        return self._counter[0] if self._counter else None

    def step(self, count: int = 1) -> None:
        self.watched += count
        self._know_of(self.watched)

    def reach(self, done: int, total: int | None = None) -> None:
        """Takes in a counter's value. Every rank may print it, and some lag behind."""
        before, same_total = self._counter or (done, total)
        if total != same_total or done < before / 2:  # It is another counter, or the next epoch's.
            before = done
        self._counter = max(before, done), total
        self.step(max(0, done - before))
        self._know_of(done)

    def feed(self, line: str) -> None:
        if "/" in line and (bar := _BAR.search(line)):
            titled = _TITLE.search(line, max(0, bar.start() - _BAR_CHARACTERS), bar.end())
            title, done, total = masked(titled[1].strip()) if titled else "", int(bar[1]), int(bar[2])
            self._bar_is_unfinished = done < total
            if _CHORE.search(title):
                self.is_job_output, self.unfinished_bar = True, title if done < total else None
            else:
                self.reach(done, total)
        elif not self.has_trained:
            self.has_trained = bool(_LOSS.search(line))
            self.is_job_output = self.is_job_output or self.has_trained or bool(_SIGNS_OF_A_JOB.search(line))

    def is_cut_off_at(self, last_line: str) -> bool:
        """Tells whether the log ends in mid-training. A job that stops early leaves a bar too, but goes on."""
        return self._bar_is_unfinished and bool(_BAR.search(last_line) or _LOSS.search(last_line))

    def _know_of(self, steps: int) -> None:
        self.steps = max(self.steps, steps)
        self.is_counted = self.is_job_output = True
        self.has_trained = self.has_trained or steps > 0
        self.unfinished_bar = None
