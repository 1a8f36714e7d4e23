"""The error that tracekit raises for anything a user can put right."""

from __future__ import annotations

import os

from tracekit.privacy import masked


class TracekitError(Exception):
    """A file that cannot be used: which one, why, and what to do about it."""

    def __init__(self, path: str | os.PathLike[str], cause: str, remedy: str) -> None:
        cause = masked(cause)  # It may quote the file.
        super().__init__(os.fspath(path), cause, remedy)
        self.path = os.fspath(path)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}. {self.remedy}."


class UnrelatedFileError(TracekitError):
    """Not one of the formats that tracekit reads, as opposed to a broken file in one of them."""


class EmptyFileError(TracekitError):
    pass
