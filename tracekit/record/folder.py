"""The folder of a recording."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracekit.errors import TracekitError

_SUFFIXES = ("snapshot.pickle", "trace.json.gz", "tracekit.json")


def recorded_files(folder: Path, rank: int | None = None) -> list[Path]:
    return sorted(path for suffix in _SUFFIXES for path in folder.glob(f"rank{'*' if rank is None else rank}.{suffix}"))


def prepare_folder(folder: Path, replacing: int | None = None) -> None:
    """Files of two runs in one folder would be read as one run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if replacing is not None and (folder / f"rank{replacing}.tracekit.json").exists():
            for path in recorded_files(folder, replacing):
                path.unlink()
    except OSError as error:
        raise TracekitError(folder, f"cannot be written ({error.strerror})", "Choose another folder") from error
    if earlier := recorded_files(folder, replacing):
        raise TracekitError(folder, f"it already holds {earlier[0].name}", "Choose a new folder, or empty this one")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields the path to write. Readers skip names that begin with a dot, and never see half a file."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
