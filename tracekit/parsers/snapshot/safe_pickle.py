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
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from tracekit.errors import TracekitError, UnrelatedFileError
from tracekit.parsers.bounds import DEPTH_VARIABLE, Bounds

HOW_TO_DUMP = "Give the file that torch.cuda.memory._dump_snapshot() writes"
# A larger file goes to the C unpickler unscanned. The scan costs as much as the unpickling, and such a file needs much
# memory in any case.
SCANNED_UP_TO = 32 << 20

# These match a number's opcode with its operand, and up to 255 bytes of text behind a length of one byte or of four.
_NUMBER = (
    rb"K.|M..|J....|G.{8}|\x8a(?:" + b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(10)) + b")"
)
_SHORT_STRING = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(256))
_STRING = b"|".join(re.escape(bytes([size])) + rb"\0\0\0.{%d}" % size for size in range(256))

# The limits are chosen, far above what a snapshot needs. Picklers flush the stack every thousand items.
_MAX_STACK = 100_000
_MAX_TUPLE_ITEMS = 10_000
_MAX_TUPLE_DEPTH = 1000  # Hashing recurses in C, so this holds even where the user has raised the limit on nesting.
# In a snapshot one byte in ten, at the most, opens a list, a dict or a set.
_CONTAINER_OPCODES = (b"]", b"}", b"(", b"\x8f")
_MAX_CONTAINER_SHARE = 0.25
_CONTAINERS_ALWAYS_ALLOWED = 200_000
# A pickler numbers its memo from zero, and each entry takes several bytes of the file. So a file is allowed a page
# of 65,536 entries for each eight times as many bytes, rounded up to one of three sizes that each have a pattern.
_BYTES_PER_MEMO_PAGE = 8 << 16
_FEW_MEMO_PAGES, _MOST_MEMO_PAGES = (16, 256), 1024
_QUOTED_CHARACTERS = 80  # A refusal quotes this much from the file, and so stays one line.


def load_data(path: Path, file: BinaryIO, bounds: Bounds) -> object:
    """Returns the plain data in a pickle, or refuses the file. No code in it is run."""
    try:
        if path.stat().st_size > SCANNED_UP_TO:
            return _DataOnlyUnpickler(file).load()
        data = file.read()
        if sum(map(data.count, _CONTAINER_OPCODES)) > max(_CONTAINERS_ALWAYS_ALLOWED, _MAX_CONTAINER_SHARE * len(data)):
            raise TracekitError(path, "the pickle nests, or opens lists, without end", HOW_TO_DUMP)
        if _is_safe_for_c(data):
            return _DataOnlyUnpickler(_PeekableBytes(data)).load()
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
    except Exception as error:  # Damaged opcodes surface as nearly any exception type.
        cut = isinstance(error, EOFError) or re.search("truncated|exhausted|unpack requires|too short", str(error))
        raise TracekitError(
            path,
            "the pickle is truncated" if cut else f"the pickle is damaged ({str(error)[:_QUOTED_CHARACTERS]})",
            "Copy it again, or dump it again and let the job finish writing",
        ) from error


def _is_safe_for_c(data: bytes) -> bool:
    """Tells whether a pickle holds nothing but what snapshots are made of, so that the C unpickler is safe."""
    enough = (pages for pages in _FEW_MEMO_PAGES if len(data) < pages * _BYTES_PER_MEMO_PAGE)
    offset, safe_opcodes = 0, _safe_opcodes(next(enough, _MOST_MEMO_PAGES))
    while True:
        if run := safe_opcodes.match(data, offset):
            offset = run.end()
        elif data[offset : offset + 1] == b"X":  # This is a long string, such as a C++ frame's name.
            offset += 5 + int.from_bytes(data[offset + 1 : offset + 5], "little")
        else:
            # The unpickler stops by itself at the pickle's end, where the file is truncated, and at a global.
            cut_string = data[offset : offset + 1] == b"\x8c"
            return cut_string or data[offset : offset + 1] in (b"", b".", b"c", b"\x93") or offset > len(data) - 5


@cache
def _safe_opcodes(memo_pages: int) -> re.Pattern[bytes]:
    """Returns a pattern for the opcodes of snapshots, with memo indexes below `memo_pages` times 65,536."""
    memo = rb"\x94|q.|r..[\0-\x%02x]\0" % (memo_pages - 1) if memo_pages <= 256 else rb"\x94|q.|r...[\0-\3]"
    # An opcode that opens a container must be followed by something else within a few steps, or the stack could
    # grow without end.
    return re.compile(
        rb"(?s)(?:h.|j....|(?:%b){2}\x86|%b|%b|[uesa)N\x88\x89]|[\]}(](?!(?:[\]}(\x94]|q.|r....){24})"
        rb"|\x8c(?:%b)|X(?:%b)|\x95.{8}|\x80.){1,4096}" % (_NUMBER, _NUMBER, memo, _SHORT_STRING, _STRING)
    )


class _NamesGlobalError(Exception):
    pass


class _TooDeepError(Exception):
    pass


def _refuse_global(module: str, name: str) -> NoReturn:
    raise _NamesGlobalError(f"{module}.{name}"[:_QUOTED_CHARACTERS])


class _DataOnlyUnpickler(pickle.Unpickler):
    """Every callable that a pickle can reach comes through `find_class`, and a snapshot needs none."""

    def find_class(self, module: str, name: str, /) -> NoReturn:
        _refuse_global(module, name)


class _PeekableBytes(io.BytesIO):
    """Shows the C unpickler everything at once. Fed frame by frame, it can skip bytes that the scan read."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._data = memoryview(data)

    def peek(self, _: int = 0) -> memoryview:
        return self._data[self.tell() :]


def _checked(step: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps an opcode's step, so that it raises once the stack or a tuple outgrows its limit."""

    def checked(unpickler: Any) -> None:
        step(unpickler)
        if len(unpickler.stack) > _MAX_STACK or len(unpickler.metastack) > unpickler.max_depth:
            raise _TooDeepError
        top = unpickler.stack[-1] if unpickler.stack else None
        if isinstance(top, tuple | frozenset) and id(top) not in unpickler.tuple_sizes:
            # Hashing one visits all that it holds, however often the same thing is held.
            inner = [unpickler.tuple_sizes.get(id(item), (1, 0, None)) for item in top]
            items, depth = 1 + sum(one[0] for one in inner), 1 + max((one[1] for one in inner), default=0)
            if depth > 1 and (items > _MAX_TUPLE_ITEMS or depth > min(unpickler.max_depth, _MAX_TUPLE_DEPTH)):
                raise _TooDeepError
            unpickler.tuple_sizes[id(top)] = items, depth, top

    return checked


class _CarefulUnpickler(pickle._Unpickler):
    """The Python unpickler, with a check after every opcode."""

    dispatch = {  # noqa: RUF012
        code: _checked(step)
        for code, step in pickle._Unpickler.dispatch.items()
        if code != pickle.BYTEARRAY8[0]  # It zeroes as many bytes as it is told to.
    }

    def __init__(self, data: bytes, max_depth: int) -> None:
        super().__init__(io.BytesIO(data))
        self.max_depth = max_depth
        # By id: the items that hashing it would visit, its depth, and the tuple itself, so that the id stays its own.
        self.tuple_sizes: dict[int, tuple[int, int, object]] = {}

    def find_class(self, module: str, name: str) -> NoReturn:
        _refuse_global(module, name)
