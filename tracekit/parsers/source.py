"""Opening a file: compression and text encoding found from the content, and progress."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from isal import igzip, isal_zlib

from tracekit.errors import TracekitError
from tracekit.parsers.bounds import SIZE_VARIABLE, Bounds
from tracekit.parsers.text import wide_decoder
from tracekit.units import format_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Called with the file being read and the number of its bytes, as stored, just consumed.
Progress = Callable[[Path, int], None]

_BUFFER_BYTES = 1 << 18
_INFLATE_ERROR = cast("type[Exception]", isal_zlib.error)  # its stub calls it an instance
_CORRUPT = (_INFLATE_ERROR, zlib.error, lzma.LZMAError)


class Source(io.RawIOBase):
    """A file's decompressed bytes, with UTF-16 and UTF-32 turned into UTF-8.

    A compressed stream that stops early ends there, with `cut_short` set.
    """

    def __init__(self, path: Path, file: io.BufferedReader, limit: int, progress: Progress | None) -> None:
        self.path = path
        self.cut_short = False
        self._file = file
        self._progress = progress
        self._reported = 0
        self.limit = limit
        self.delivered = 0
        self._decoder: codecs.IncrementalDecoder | None = None
        self._ready = b""
        magic = file.peek(10)
        self._stream: BinaryIO | io.BufferedIOBase = file
        if magic.startswith(b"\x1f\x8b"):
            self._stream = igzip.IGzipFile(fileobj=file)  # type: ignore[no-untyped-call]
        elif magic.startswith(b"\xfd7zXZ\0"):
            self._stream = lzma.LZMAFile(file)  # noqa: SIM115  (the caller closes `file`)
        elif re.match(rb"BZh[1-9]1AY&SY", magic):
            self._stream = bz2.BZ2File(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view = memoryview(buffer)
        while not self._ready and (data := self._next()):
            if self.delivered == len(data):
                self._decoder = wide_decoder(data)
            self._ready = self._decoder.decode(data).encode() if self._decoder else data
        size = min(len(view), len(self._ready))
        view[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def _next(self) -> bytes:
        try:
            # Small reads, because the one that meets a cut-off stream loses all that it had inflated.
            data = b"" if self.cut_short else self._stream.read(_BUFFER_BYTES // 4)
        except EOFError:
            self.cut_short, data = True, self._last_of_cut_stream()
        except (*_CORRUPT, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the data's
                raise
            raise TracekitError(
                self.path, f"the compressed data is corrupt ({error})", "Copy the file again from its source"
            ) from error
        self.delivered += len(data)
        if self.delivered > self.limit:
            raise TracekitError(
                self.path,
                f"it holds more than {format_bytes(self.limit)}, the limit for a file of its size on disk",
                f"If it is a real capture, raise the limit: {SIZE_VARIABLE}=200GiB",
            )
        if self._progress:
            consumed = self._file.tell()
            self._progress(self.path, consumed - self._reported)
            self._reported = consumed
        return data

    def _last_of_cut_stream(self) -> bytes:
        """Of a small file, the read that failed was the only one. The standard library can hand over its part."""
        data = bytearray()
        if not self.delivered:
            with suppress(EOFError, OSError, *_CORRUPT):
                self._file.seek(0)
                stream = gzip.GzipFile(fileobj=self._file)
                while len(data) < _BUFFER_BYTES and (more := stream.read1(_BUFFER_BYTES)):
                    data += more
        return bytes(data)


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
