"""Opening a file: compression and text encoding found from the content, and progress."""

from __future__ import annotations

import codecs
import gzip
import io
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from tracekit.errors import TracekitError
from tracekit.parsers.bounds import RAISE_SIZE, Bounds
from tracekit.parsers.text import encoding_of
from tracekit.units import format_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


# The buffer holds one of the trace parser's chunks.
_BUFFER_BYTES = 1 << 18
# Reads are smaller, so that a look at a file's first bytes decompresses little more than those.
_READ_BYTES = _BUFFER_BYTES // 4

# This is called with the file being read and the number of its bytes, as stored, just consumed.
Progress = Callable[[Path, int], None]


class Source(io.RawIOBase):
    """A file's decompressed bytes, up to `limit` of them. With `is_text`, UTF-16 and UTF-32 are turned into UTF-8.

    A compressed stream that stops early ends there, with `cut_short` set. `opening` holds the first decompressed
    bytes in their own encoding, and `delivered` counts all of them so far.
    """

    def __init__(
        self, path: Path, file: io.BufferedReader, limit: int, progress: Progress | None, is_text: bool = True
    ) -> None:
        self.path = path
        self.cut_short = False
        self.opening = b""
        self._file = file
        self._is_text = is_text
        self._progress = progress
        self._reported = 0
        self.limit = limit
        self.delivered = 0
        self._decoder: codecs.IncrementalDecoder | None = None
        self._ready = b""
        self._stream = _decompressed(file)

    @property
    def is_compressed(self) -> bool:
        return self._stream is not self._file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view = memoryview(buffer)
        while not self._ready and (data := self._next()):
            if not self.opening:
                self.opening = data
                # UTF-8 passes as it is, so that an export keeps its bytes and a note can give an offset.
                if self._is_text and not (encoding := encoding_of(data)).startswith("utf-8"):
                    self._decoder = codecs.getincrementaldecoder(encoding)("replace")
            self._ready = self._decoder.decode(data).encode() if self._decoder else data
        size = min(len(view), len(self._ready))
        view[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def _next(self) -> bytes:
        """Returns the next decompressed bytes, or none at the end. It enforces the limit and reports progress."""
        try:
            data = b"" if self.cut_short else self._stream.read(_READ_BYTES)
        except EOFError:
            self.cut_short, data = True, self._last_of_cut_stream()
        except Exception as error:  # Each of xopen's decompressors has an error type of its own.
            if isinstance(error, MemoryError) or getattr(error, "errno", None):  # The machine is at fault.
                raise
            raise TracekitError(
                self.path, f"the compressed data is corrupt ({error})", "Copy the file again from its source"
            ) from error
        self.delivered += len(data)
        if self.delivered > self.limit:
            raise too_large(self.path, self.limit)
        if self._progress:
            self.report(self.consumed)
        return data

    @property
    def consumed(self) -> int:
        """How many of the file's bytes, as stored, have been read."""
        return self._file.tell()

    def report(self, consumed: int) -> None:
        """Reports that the file has been read so far, here or by a second process."""
        if self._progress and consumed > self._reported:
            self._progress(self.path, consumed - self._reported)
            self._reported = consumed

    def _last_of_cut_stream(self) -> bytes:
        """Returns the end of a truncated stream, where a log has its error. The read that failed has dropped it.

        The file is decompressed again with `read1`, which drops nothing, except in the fast gzip readers of xopen.
        """
        data = bytearray()
        with suppress(EOFError, OSError, zlib.error):
            self._file.seek(0)
            is_gzip = isinstance(self._stream, gzip.GzipFile)
            stream = gzip.GzipFile(fileobj=self._file) if is_gzip else _decompressed(self._file)
            position = 0
            while more := cast(io.BufferedIOBase, stream).read1(_BUFFER_BYTES):
                data += more[max(0, self.delivered - position) :]
                position += len(more)
        return bytes(data)


def too_large(path: Path, limit: int) -> TracekitError:
    """Returns the error for a file that holds more than `limit` bytes."""
    cause = f"it holds more than {format_bytes(limit)}, the limit for a file of its kind and size on disk"
    return TracekitError(path, cause, RAISE_SIZE)


def _decompressed(file: io.BufferedReader) -> BinaryIO:
    """Returns the content of a gzip, bzip2, xz or zstd file as a stream, and any other file as it is."""
    from xopen import xopen

    return xopen(file, "rb", threads=0)  # With threads it may start another program, whose errors cannot be told apart.


@contextmanager
def open_source(
    path: Path, bounds: Bounds, progress: Progress | None = None, is_text: bool = True
) -> Iterator[io.BufferedReader[Source]]:
    """Yields the content of a file, and turns an `OSError` in reading it into a `TracekitError`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise TracekitError(path, "not a regular file", "Save it to a file, or pipe it in and give - as the path")
        limit = bounds.size_for(path.stat().st_size)
        with (
            path.open("rb", buffering=0) as named,
            # xopen would believe the ending of a name, so it gets the file without one and goes by the content.
            open(named.fileno(), "rb", closefd=False) as file,
            io.BufferedReader(Source(path, file, limit, progress, is_text), _BUFFER_BYTES) as reader,
        ):
            yield reader
    except (FileNotFoundError, NotADirectoryError) as error:
        if path.is_symlink():
            cause = f"it is a link to {path.readlink()}, which does not exist"
            raise TracekitError(path, cause, "Restore that file, or copy the run with `cp -L`") from error
        raise TracekitError(path, "no such file or folder", "Check the path") from error
    except OSError as error:
        raise TracekitError(
            path, f"cannot be read ({error.strerror or error})", "Check the path and its permissions"
        ) from error
