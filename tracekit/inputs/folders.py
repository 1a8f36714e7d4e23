"""Which files a folder stands for, and which rank a file's name gives."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.formats import ATTEMPT_FOLDER
from tracekit.prose import listed

_RANK_IN_NAME = re.compile(r"(?i)(?<!lora)(?<!lora[-_ ])(local[-_ ]?)?rank[-_ =]?(\d{1,7})(?!\d)")
_LOG_FOLDER = re.compile(r"(?i)(.*[-_.])?logs?")
# A subfolder may hold a dataset or checkpoints, so there only the files that are named as logs are opened.
_LOG_NAME = re.compile(r"(?i)(.*\.(log|out|err|[oe]\d+)|std(out|err))(\.(gz|xz|bz2|zst|txt|\d+))?")
_TEXT_NAME = re.compile(r"(?i).*\.(txt|jsonl)(\.(gz|xz|bz2|zst))?")
_TORCHRUN_ATTEMPT = re.compile(r"attempt_\d{1,6}")
MAX_LOG_DEPTH = 6  # torchrun alone takes four levels, for logs/RUN/attempt_0/RANK/stderr.log.
# Copying a folder gives its files new times, in any order. This is chosen to be longer than that usually takes.
_CLEARLY_LATER_SECONDS = 60
_STANDARD_OUTPUT = 1


def rank_in_name(path: Path) -> int | None:
    """Returns the rank in a file's name, or that of its rankN folder.

    A global rank goes before a local one, and a name such as lora_rank8 gives none.
    """
    matches = [*_RANK_IN_NAME.finditer(path.name), *filter(None, [_RANK_IN_NAME.fullmatch(path.parent.name)])]
    return int(min(matches, key=lambda match: bool(match[1]))[2]) if matches else None


def name_without_rank(path: Path) -> str:
    """Returns what the names of one kind of file have in common across the ranks."""
    return _RANK_IN_NAME.sub("", path.name)


def is_rank_name(name: str) -> bool:
    return bool(_RANK_IN_NAME.fullmatch(name))


def is_log_folder(name: str) -> bool:
    return bool(_LOG_FOLDER.fullmatch(name))


def is_read_as_a_log(path: Path) -> bool:
    """Tells whether to read a file under logs/: any that is directly in it, and deeper ones by their names.

    Its subfolders may be TensorBoard's runs, with traces of their own.
    """
    return is_log_folder(path.parent.name) or may_be_a_log(path)


def has_log_name(path: Path) -> bool:
    return bool(_LOG_NAME.fullmatch(path.name))


def may_be_a_log(path: Path) -> bool:
    """Tells whether a file is named as a log, or as .txt or .jsonl, which notes and datasets are too."""
    return has_log_name(path) or bool(_TEXT_NAME.fullmatch(path.name))


def is_earlier_attempt(folder: Path) -> bool:
    """Tells whether a folder is one into which the recorder moved an earlier attempt at the job."""
    return bool(re.fullmatch(rf"{ATTEMPT_FOLDER}\d+", folder.name))


def is_clearly_later(file: Path, other: Path) -> bool:
    """Tells whether `file` was written after `other`, by more than a copy of their folder would explain."""
    with suppress(OSError):
        return file.stat().st_mtime > other.stat().st_mtime + _CLEARLY_LATER_SECONDS
    return False


def is_hidden(name: str) -> bool:
    """Tells whether a folder's entry is a hidden one, or what macOS adds to a zip archive."""
    return name.startswith(".") or name == "__MACOSX"


def list_files(paths: Iterable[Path]) -> dict[Path, bool]:
    """Returns each file to read, and whether the user named it rather than its folder.

    A folder stands for its own files, those in its rankN subfolders, and the logs in its logs/.
    """
    files: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        try:
            if not path.is_dir():
                files[path.absolute()] = (path, True)
                continue
            inside = sorted(filter(_is_input, _files_of_run(path)))
        except OSError as error:
            raise TracekitError(
                path, f"cannot be read ({error.strerror})", "Check the path and its permissions"
            ) from error
        if not inside:
            remedy = "Give the folder that the captures themselves are in"
            if subfolders := other_subfolders(path):
                remedy += f", such as {listed([str(folder) for folder in subfolders])}"
            raise TracekitError(path, "the folder itself holds no files", remedy)
        for entry in inside:
            files.setdefault(entry.absolute(), (entry, False))
    return dict(files.values())


def _files_of_run(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if _is_rank_folder(entry):
            yield from _files_of_run(entry)
        elif entry.is_dir() and is_log_folder(entry.name):
            yield from filter(is_read_as_a_log, walk(entry))
        else:
            yield entry


def innermost(folder: Path) -> Path:
    """Steps down through folders that hold nothing but one other folder, and returns the last. It enters no rankN."""
    while len(entries := _entries(folder)) == 1 and entries[0].is_dir() and not _is_rank_folder(entries[0]):
        folder = entries[0]
    return folder


def other_subfolders(folder: Path) -> list[Path]:
    """Returns the subfolders that are not read with a folder."""
    with suppress(OSError):
        subfolders = [entry for entry in _entries(folder) if entry.is_dir()]
        return [entry for entry in subfolders if not (is_rank_name(entry.name) or is_log_folder(entry.name))]
    return []


def walk(folder: Path, depth: int = MAX_LOG_DEPTH) -> Iterator[Path]:
    """Yields the files below a folder. Of torchrun's attempts it enters only the last."""
    try:
        entries = _entries(folder)
    except OSError:
        return
    attempts = [entry for entry in entries if _TORCHRUN_ATTEMPT.fullmatch(entry.name)]
    earlier = sorted(attempts, key=lambda entry: int(entry.name.rpartition("_")[2]))[:-1]
    for entry in entries:
        if not entry.is_dir():
            yield entry
        elif depth > 1 and entry not in earlier and not entry.is_symlink():
            yield from walk(entry, depth - 1)


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))


def _is_rank_folder(entry: Path) -> bool:
    return is_rank_name(entry.name) and entry.is_dir()


def _is_input(entry: Path) -> bool:
    """Tells whether to read an entry. A link that leads nowhere is kept, so that it is reported."""
    if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 - Path.exists raises if it may not look.
        return True
    return entry.is_file() and not _is_our_own_output(entry)


def _is_our_own_output(file: Path) -> bool:
    """Tells whether the shell has just made the file, as in `tracekit analyze run > run/report.txt`."""
    with suppress(OSError):
        status = file.stat()
        return status.st_size == 0 and os.path.samestat(status, os.fstat(_STANDARD_OUTPUT))
    return False
