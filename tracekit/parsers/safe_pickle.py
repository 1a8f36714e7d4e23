"""Unpickling that cannot run code, and that a small file cannot turn against the machine.

The C unpickler trusts its input: five bytes make it reserve gigabytes for its memo, and a nested
tuple as a key crashes it. So a file goes to it only if a quick scan finds nothing but what snapshots
are made of, and otherwise to the Python unpickler, whose every step can be checked.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from tracekit.errors import TracekitError, UnrelatedFileError
from tracekit.parsers.bounds import DEPTH_VARIABLE, Bounds

HOW_TO_DUMP = "Give the file that torch.cuda.memory._dump_snapshot() writes"
# The scan costs as much as the unpickling, and a file this large needs much memory in any case.
SCANNED_UP_TO = 32 << 20

_NUMBER = rb"K.|M..|J....|G.{8}|\x8a(?:" + b"|".join(re.escape(bytes([n])) + b".{%d}" % n for n in range(10)) + b")"
_SIZED = b"|".join(re.escape(bytes([n])) + b".{%d}" % n for n in range(256))
_SIZED_BY_FOUR = b"|".join(re.escape(bytes([n])) + rb"\0\0\0.{%d}" % n for n in range(256))
_MEMO = rb"\x94|q.|r...\0"
# An opening must be followed by something else within a few steps, or the stack could grow without end.
_PLAIN_RUN = re.compile(
    rb"(?s)(?:h.|j....|(?:%b){2}\x86|%b|%b|[uesa)N\x88\x89]|[\]}(](?!(?:[\]}(\x94]|q.|r....){24})"
    rb"|\x8c(?:%b)|X(?:%b)|\x95.{8}|\x80.){1,4096}" % (_NUMBER, _NUMBER, _MEMO, _SIZED, _SIZED_BY_FOUR)
)
_MAX_STACK = 100_000  # picklers flush every thousand items
_MAX_TUPLE_ITEMS = 10_000


class _NamesGlobalError(Exception):
    pass


class _TooDeepError(Exception):
    pass


def _refuse_global(module: str, name: str) -> NoReturn:
    raise _NamesGlobalError(f"{module}.{name}"[:80])


class _DataOnlyUnpickler(pickle.Unpickler):
    """Every callable that a pickle can reach comes through `find_class`, and a snapshot needs none."""

    def find_class(self, module: str, name: str, /) -> NoReturn:
        _refuse_global(module, name)


def _checked(step: Callable[[Any], None]) -> Callable[[Any], None]:
    def checked(unpickler: Any) -> None:
        step(unpickler)
        if len(unpickler.stack) > _MAX_STACK or len(unpickler.metastack) > unpickler.max_depth:
            raise _TooDeepError
        top = unpickler.stack[-1] if unpickler.stack else None
        if isinstance(top, tuple | frozenset) and id(top) not in unpickler.weights:
            # Hashing one visits all that it holds, however often the same thing is held.
            inner = [unpickler.weights.get(id(item), (1, 0, None)) for item in top]
            items, depth = 1 + sum(one[0] for one in inner), 1 + max((one[1] for one in inner), default=0)
            if depth > 1 and (items > _MAX_TUPLE_ITEMS or depth > min(unpickler.max_depth, 1000)):
                raise _TooDeepError
            unpickler.weights[id(top)] = items, depth, top

    return checked


class _CarefulUnpickler(pickle._Unpickler):
    dispatch = {  # noqa: RUF012
        code: _checked(step)
        for code, step in pickle._Unpickler.dispatch.items()
        if code != pickle.BYTEARRAY8[0]  # zeroes as many bytes as it is told to
    }

    def __init__(self, data: bytes, max_depth: int) -> None:
        super().__init__(io.BytesIO(data))
        self.max_depth = max_depth
        self.weights: dict[int, tuple[int, int, object]] = {}

    def find_class(self, module: str, name: str) -> NoReturn:
        _refuse_global(module, name)


def _is_plain(data: bytes) -> bool:
    at = 0
    while True:
        if run := _PLAIN_RUN.match(data, at):
            at = run.end()
        elif data[at : at + 1] == b"X":  # a long string, such as a C++ frame's name
            at += 5 + int.from_bytes(data[at + 1 : at + 5], "little")
        else:
            # The end, a file cut short, or a global, at which the unpickler stops of itself.
            cut_string = data[at : at + 1] == b"\x8c"
            return cut_string or data[at : at + 1] in (b"", b".", b"c", b"\x93") or at > len(data) - 5


def load_data(path: Path, file: BinaryIO, bounds: Bounds) -> object:
    try:
        if path.stat().st_size > SCANNED_UP_TO:
            return _DataOnlyUnpickler(file).load()
        data = file.read()
        if _is_plain(data):
            return _DataOnlyUnpickler(io.BytesIO(data)).load()
        return _CarefulUnpickler(data, bounds.depth).load()
    except _NamesGlobalError as error:
        raise UnrelatedFileError(
            path, f"the pickle names {error}, so it is no memory snapshot and was not loaded", HOW_TO_DUMP
        ) from None
    except _TooDeepError:
        raise TracekitError(
            path, "the pickle nests deeper than any snapshot does", f"{HOW_TO_DUMP}, or raise {DEPTH_VARIABLE}"
        ) from None
    except (TracekitError, OSError):
        raise
    except MemoryError as error:
        raise TracekitError(
            path, "the pickle needs more memory than there is", "Record with a smaller max_entries"
        ) from error
    except Exception as error:  # damaged opcodes surface as nearly any exception type
        cut = isinstance(error, EOFError) or re.search("truncated|exhausted|unpack requires|too short", str(error))
        raise TracekitError(
            path,
            "the pickle is truncated" if cut else f"the pickle is damaged ({str(error)[:80]})",
            "Copy it again, or dump it again and let the job finish writing",
        ) from error
