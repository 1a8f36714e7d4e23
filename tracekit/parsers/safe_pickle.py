"""Unpickling that cannot run code."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import BinaryIO, NoReturn

from tracekit.errors import TracekitError, UnrelatedFileError

HOW_TO_DUMP = "Give the file that torch.cuda.memory._dump_snapshot() writes"


class _NamesGlobalError(Exception):
    pass


class _DataOnlyUnpickler(pickle.Unpickler):
    """Every callable that a pickle can reach comes through `find_class`, and a snapshot needs none."""

    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise _NamesGlobalError(f"{module}.{name}"[:80])


def load_data(path: Path, file: BinaryIO) -> object:
    try:
        return _DataOnlyUnpickler(file).load()
    except _NamesGlobalError as error:
        raise UnrelatedFileError(
            path, f"the pickle names {error}, so it is no memory snapshot and was not loaded", HOW_TO_DUMP
        ) from None
    except (TracekitError, OSError):
        raise
    except MemoryError as error:
        raise TracekitError(
            path, "the pickle needs more memory than there is", "Record with a smaller max_entries"
        ) from error
    except Exception as error:  # damaged opcodes surface as nearly any exception type
        cut = isinstance(error, EOFError) or "truncated" in str(error)
        raise TracekitError(
            path,
            "the pickle is truncated" if cut else f"the pickle is damaged ({str(error)[:80]})",
            "Copy it again, or dump it again and let the job finish writing",
        ) from error
