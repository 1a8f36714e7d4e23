"""Notes on the subfolders that are not read with a run. A gate must not pass if they hold captures or a failure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.evidence.log import Log
from tracekit.inputs.by_rank import Inputs
from tracekit.inputs.folders import (
    has_log_name,
    is_clearly_later,
    is_earlier_attempt,
    list_files,
    may_be_a_log,
    other_subfolders,
    walk,
)
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.recognition import peek, read
from tracekit.vocabulary.note import Note, NoteKind

# These are chosen, so that a look into the subfolders takes milliseconds even beside many checkpoints.
_SUBFOLDERS_LOOKED_INTO = 32
_FILES_LOOKED_AT = 8
# A subfolder may be a dataset. These limit the names that are listed, and the .txt and .jsonl files that are read.
_NAMES_LISTED = 5000
_TEXTS_READ = 32
_TEXT_BYTES = 16 << 20

_SUBFOLDERS_UNREAD = NoteKind(
    "The captures in {names:list} were not read. Name a subfolder to have it read.", hides_evidence=True
)
_FAILURE_IN_A_SUBFOLDER = NoteKind(
    "{name} shows a failure, and was not read with this run. If it is this run's log, name it too.", hides_evidence=True
)
_EARLIER_ATTEMPTS = NoteKind("This is the latest attempt. Earlier ones are in {names:list}.", shown_in_diff=False)


def with_captures(inputs: Inputs, bounds: Bounds) -> list[Path]:
    """Returns the subfolders that are not read although they hold captures, as far as a quick look shows."""
    found = []
    for subfolder in _unread_subfolders(inputs)[:_SUBFOLDERS_LOOKED_INTO]:
        with suppress(OSError, TracekitError):
            files = list(list_files([subfolder]))[:_FILES_LOOKED_AT]
            if any(_is_capture(path, bounds) for path in files):
                found.append(subfolder)
    return found


def notes_on_subfolders(
    inputs: Inputs, holding_captures: list[Path], bounds: Bounds, shown: Callable[[str], str]
) -> Iterator[Note]:
    """Yields notes on unread captures, on a failure in an unread log, and on earlier attempts.

    `shown` turns a temporary path into the user's name for it.
    """
    if holding_captures:
        yield _SUBFOLDERS_UNREAD(names=tuple(shown(str(folder)) for folder in holding_captures))
    others = [folder for folder in _unread_subfolders(inputs) if folder not in holding_captures]
    logs = (path for folder in others for path in _logs_in(folder, inputs))
    if failed := next((path for path in logs if _shows_a_failure(path, bounds)), None):
        yield _FAILURE_IN_A_SUBFOLDER(name=shown(str(failed)))
    attempts = [folder for path in inputs.paths for folder in other_subfolders(path) if is_earlier_attempt(folder)]
    if attempts:
        yield _EARLIER_ATTEMPTS(names=tuple(folder.name for folder in attempts))


def _logs_in(folder: Path, inputs: Inputs) -> Iterator[Path]:
    """Yields the logs that can be this run's. One that ended before the run wrote anything is an older run's."""
    names = [path for path in islice(walk(folder), _NAMES_LISTED) if may_be_a_log(path) and path not in inputs.named]
    texts = [path for path in names if not has_log_name(path)][:_TEXTS_READ]
    for path in [*filter(has_log_name, names), *texts]:
        with suppress(OSError):
            is_small = path not in texts or path.stat().st_size <= _TEXT_BYTES
            if is_small and not (inputs.files and all(is_clearly_later(own, path) for own in inputs.files)):
                yield path


def _unread_subfolders(inputs: Inputs) -> list[Path]:
    subfolders = (folder for path in inputs.paths for folder in other_subfolders(path))
    return [folder for folder in subfolders if folder not in inputs.paths and not is_earlier_attempt(folder)]


def _is_capture(path: Path, bounds: Bounds) -> bool:
    with suppress(TracekitError):
        return peek(path, bounds).capture is not None
    return False


def _shows_a_failure(path: Path, bounds: Bounds) -> bool:
    with suppress(TracekitError):
        log = read(path, bounds)
        return isinstance(log, Log) and bool(log.messages or log.kill or (log.error and log.error.is_uncaught))
    return False
