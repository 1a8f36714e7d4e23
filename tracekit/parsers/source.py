"""Opening a file: decompression found from the content, and progress."""

from __future__ import annotations

import io
import lzma
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from isal import igzip, isal_zlib

from tracekit.errors import TracekitError
from tracekit.parsers.bounds import SIZE_VARIABLE, Bounds
from tracekit.units import format_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Called with the file being read and the number of its bytes, as stored, just consumed.
Progress = Callable[[Path, int], None]

_BUFFER_BYTES = 1 << 18
_INFLATE_ERROR = cast("type[Exception]", isal_zlib.error)  # its stub calls it an instance
_CORRUPT = (_INFLATE_ERROR, zlib.error, lzma.LZMAError, igzip.BadGzipFile)


class Source(io.RawIOBase):
    """A file's decompressed bytes. A compressed stream that stops early ends there, with `cut_short` set."""

    def __init__(self, path: Path, file: io.BufferedReader, limit: int, progress: Progress | None) -> None:
        self.path = path
        self.cut_short = False
        self._file = file
        self._progress = progress
        self._reported = 0
        self._limit = limit
        self.delivered = 0
        magic = file.peek(6)
        self._stream: BinaryIO | io.BufferedIOBase = file
        if magic.startswith(b"\x1f\x8b"):
            self._stream = igzip.IGzipFile(fileobj=file)  # type: ignore[no-untyped-call]
        elif magic.startswith(b"\xfd7zXZ\0"):
            self._stream = lzma.LZMAFile(file)  # noqa: SIM115  (the caller closes `file`)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view = memoryview(buffer)
        try:
            # Small reads, because the one that meets a cut-off stream loses all that it had inflated.
            data = b"" if self.cut_short else self._stream.read(min(len(view), _BUFFER_BYTES // 4))
        except EOFError:
            self.cut_short, data = True, b""
        except _CORRUPT as error:
            raise TracekitError(
                self.path, f"the compressed data is corrupt ({error})", "Copy the file again from its source"
            ) from error
        self.delivered += len(data)
        if self.delivered > self._limit:
            raise TracekitError(
                self.path,
                f"it holds more than {format_bytes(self._limit)}, the limit for a file of its size on disk",
                f"If it is a real capture, raise the limit: {SIZE_VARIABLE}=200GiB",
            )
        view[: len(data)] = data
        if self._progress:
            consumed = self._file.tell()
            self._progress(self.path, consumed - self._reported)
            self._reported = consumed
        return len(data)


@contextmanager
def open_source(path: Path, bounds: Bounds, progress: Progress | None = None) -> Iterator[io.BufferedReader[Source]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise TracekitError(path, "not a regular file", "Save the capture to a file and give its path")
        with (
            path.open("rb") as file,
            io.BufferedReader(
                Source(path, file, bounds.size_for(path.stat().st_size), progress), _BUFFER_BYTES
            ) as reader,
        ):
            yield reader
    except FileNotFoundError as error:
        raise TracekitError(path, "no such file or folder", "Check the path") from error
    except OSError as error:
        raise TracekitError(
            path, f"cannot be read ({error.strerror or error})", "Check the path and its permissions"
        ) from error
