"""The folder of a recording."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError
from tracekit.formats import ATTEMPT_FOLDER

SNAPSHOT, TRACE, SIDECAR = "snapshot.pickle", "trace.json.gz", "tracekit.json"
# This is the last snapshot that still held the start of the job, once a later one does not.
START = "start.snapshot.pickle"


def rank_file(folder: Path, rank: int, suffix: str) -> Path:
    return folder / f"rank{rank}.{suffix}"


def recorded_files(folder: Path, rank: int | None = None) -> list[Path]:
    """Lists one rank's files, or every rank's."""
    stem = "rank*" if rank is None else f"rank{rank}"
    return sorted({path for suffix in (SNAPSHOT, START, TRACE, SIDECAR) for path in folder.glob(f"{stem}.{suffix}")})


def prepare_folder(folder: Path, rank: int) -> None:
    """Makes the folder, and removes the rank's earlier recording. Captures that were made by hand are refused."""
    with writing_in(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if rank_file(folder, rank, SIDECAR).exists():
            for path in recorded_files(folder, rank):
                path.unlink()
    if earlier := recorded_files(folder, rank):
        raise TracekitError(folder, f"it already holds {earlier[0].name}", "Choose a new folder, or empty this one")


def new_log(folder: Path) -> BinaryIO:
    """Opens a log under a free name. Each machine of a job runs its own command, and they may share the folder."""
    name, number = "job.log", 0
    while True:
        try:
            return (folder / name).open("x+b", buffering=0)
        except FileExistsError:
            number += 1
            name = f"job{number}.log"


def move_aside(files: Sequence[Path], folder: Path) -> Path:
    """Moves an earlier attempt's files to the first numbered subfolder that has no such files, and returns that."""
    subfolders = (folder / f"{ATTEMPT_FOLDER}{number}" for number in itertools.count(1))
    subfolder = next(one for one in subfolders if not any((one / path.name).exists() for path in files))
    subfolder.mkdir(exist_ok=True)
    for path in files:
        with suppress(FileNotFoundError):
            path.rename(subfolder / path.name)
    return subfolder


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Turns the system's error into one that names the folder and the remedy."""
    try:
        yield
    except OSError as error:
        raise TracekitError(folder, f"cannot be written ({error.strerror})", "Choose another folder") from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields the path to write. Readers skip names that begin with a dot, and never see half a file."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
