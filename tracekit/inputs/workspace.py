"""The temporary folder in which archives, URLs and standard input become local files.

Messages go on calling those files by the names that the user gave.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from tracekit.errors import TracekitError
from tracekit.inputs.folders import innermost, is_rank_name
from tracekit.inputs.sources import PathOrUrl, Stream, StreamFolder, Url
from tracekit.parsers.bounds import RAISE_SIZE, Bounds
from tracekit.parsers.recognition import holds_archive
from tracekit.parsers.signatures import is_checkpoint
from tracekit.units import MIB, format_bytes
from tracekit.vocabulary.note import Note, NoteKind

logger = logging.getLogger(__name__)

STANDARD_INPUT = Path("-")

# Each read from a bucket is a request. The sizes are chosen: a small file takes one, and a large one few.
_FIRST_PIECE_BYTES = MIB
_PIECE_BYTES = 16 * MIB

# This is given a download's size, if that is known, and yields a function to call with the size of each piece.
DownloadBar = Callable[[int | None], AbstractContextManager[Callable[[int], None] | None]]

ARCHIVE_TRUNCATED = NoteKind(
    "The archive {name} is truncated or damaged: its last files may be cut or missing.", hides_evidence=True
)


def stream_of(given: PathOrUrl, bounds: Bounds) -> Stream | StreamFolder | None:
    """Returns the stream or streams to copy for an input, or None for a local path. New kinds of input go here."""
    if isinstance(given, Url):
        from tracekit.inputs.remote import streams_at

        return streams_at(given, bounds)
    if given == STANDARD_INPUT:
        return Stream(name_of(given), _standard_input)
    return None


def name_of(given: PathOrUrl) -> str:
    """Returns what to call an input that the user gave."""
    return "standard input" if given == STANDARD_INPUT else str(given)


def _standard_input() -> AbstractContextManager[BinaryIO]:
    if not hasattr(sys.stdin, "buffer"):
        raise TracekitError("standard input", "it is closed, or gives no bytes", "Give the path of a file")
    return nullcontext(sys.stdin.buffer)


def refuse_standard_input_twice(a: object, b: object) -> None:
    """Refuses a diff of standard input with itself."""
    if all(side in ("-", STANDARD_INPUT) for side in (a, b)):
        raise TracekitError("standard input", "it can be only one of the two runs", "Give the other as a file")


@dataclass(frozen=True)
class Located:
    """Where a path that the user gave can be read."""

    path: Path
    archive: Path | None = None  # This is the archive that it came out of.
    notes: tuple[Note, ...] = ()


class Workspace:
    """A temporary folder that is made on first need, and removed on `close` or when nothing refers to it any more.

    A run keeps its workspace, because tables and plots read the ranks' files again.
    """

    def __init__(self, download_bar: DownloadBar = lambda size: nullcontext()) -> None:
        self._download_bar = download_bar
        self.folder: Path | None = None
        self.unreadable: dict[Path, TracekitError] = {}  # These are members of archives that could not be unpacked.
        self._located: dict[PathOrUrl, Located] = {}
        self._names: dict[str, str] = {}  # This maps each temporary path to the user's name for it.
        self._remove: Callable[[], object] | None = None

    def locate(self, path: PathOrUrl, bounds: Bounds) -> Located:
        """Returns the local file or folder for a path. A path may lead into an archive, as in runs.zip/before."""
        if path not in self._located:
            local = self._local(path, bounds)
            file = next((one for one in (local, *local.parents) if os.path.isfile(one)), None)  # noqa: PTH113
            if file is None or not holds_archive(file, bounds):
                self._located[path] = Located(local)
            else:
                top, notes = self._unpack(file, bounds)
                self._located[path] = Located(_inside(top, local.relative_to(file)), file, notes)
        return self._located[path]

    def holding(self, name: str, file: Path, content: bytes) -> Path:
        """Returns a new file with this content, which messages call `name`."""
        path = self._new_path(name, file)
        try:
            path.write_bytes(content)
        except OSError as error:
            raise _cannot_copy(name, error) from error
        return path

    def shown(self, text: str) -> str:
        """Returns the text with the user's names in place of temporary paths."""
        for place, name in self._names.items():
            text = text.replace(place, name)
        return text

    def renamed(self, error: TracekitError) -> TracekitError:
        """Returns the error with the user's names in place of temporary paths."""
        return type(error)(self.shown(error.path), self.shown(error.cause), self.shown(error.remedy))

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Gives the errors that are raised within it the user's names in place of temporary paths."""
        try:
            yield
        except TracekitError as error:
            if not self._names:
                raise
            raise self.renamed(error).with_traceback(error.__traceback__) from None

    def close(self) -> None:
        if self._remove:
            self._remove()

    def _new_path(self, name: str, ending: Path | None = None) -> Path:
        """Returns an unused path that ends in `ending`, or else as `name` does.

        Notes show a file's name, and that name may give its rank.
        """
        try:
            if self.folder is None:
                self.folder = Path(tempfile.mkdtemp(prefix="tracekit-")).absolute()
                self._remove = weakref.finalize(self, _remove, self.folder, os.getpid())
            place = Path(tempfile.mkdtemp(dir=self.folder)) / (ending or Path(name).name)
        except OSError as error:
            raise _cannot_copy(name, error) from error
        self._names[str(place)] = name
        return place

    def _local(self, given: PathOrUrl, bounds: Bounds) -> Path:
        """Returns a local path as it is, and copies anything else into the folder."""
        found = stream_of(given, bounds)
        if found is None:
            assert isinstance(given, Path)
            return given
        if not isinstance(given, Url):
            place = self._new_path(found.name)
            _copy_streams(found, place, bounds.stream_size)
            return place
        place = self._new_path(found.name, _local_name(given))
        with self._download_bar(found.size) as progress:
            _copy_streams(found, place, bounds.download_size, progress)
        return place

    def _unpack(self, archive: Path, bounds: Bounds) -> tuple[Path, tuple[Note, ...]]:
        """Returns the folder that an archive was unpacked into, and a note if it is truncated."""
        from tracekit.parsers.archives import unpack

        name = self.shown(str(archive))
        top = self._new_path(name)
        top.mkdir()
        logger.debug("unpacking %s into %s", name, top)
        unpacked = unpack(archive, top, bounds)
        self.unreadable |= unpacked.unreadable
        if not unpacked.is_cut_short:
            return top, ()
        return top, (ARCHIVE_TRUNCATED(name=name),)


def _inside(top: Path, member: Path) -> Path:
    """Returns a member of an unpacked archive, stepping through any folders that hold only one other folder."""
    place = top / member
    with suppress(OSError):  # It is a file, or it is missing, which reading it reports.
        return innermost(place)
    return place


def _copy_streams(
    source: Stream | StreamFolder, place: Path, limit: int, progress: Callable[[int], None] | None = None
) -> None:
    """Copies a stream to a file at `place`, or a folder of them to a folder. `limit` is for all of them together."""
    members = {Path(): None, **source.members} if isinstance(source, StreamFolder) else {Path(): source}
    copied = 0
    try:
        for member, stream in members.items():
            if stream is None:
                (place / member).mkdir(parents=True, exist_ok=True)
                continue
            (place / member).parent.mkdir(parents=True, exist_ok=True)
            (place / member).touch(0o600)  # Exports take their input's permissions, and this may be private.
            with (place / member).open("wb") as file, closing(_pieces(stream)) as pieces:
                for piece in pieces:
                    copied += len(piece)
                    if copied > limit:
                        cause = f"it holds more than {format_bytes(limit)}, the limit for a stream"
                        raise TracekitError(source.name, cause, RAISE_SIZE)
                    file.write(piece)
                    if progress:
                        progress(len(piece))
    except OSError as error:
        raise _cannot_copy(source.name, error) from error


def _pieces(stream: Stream) -> Generator[bytes, None, None]:
    with stream.open() as source:
        yield (head := source.read(_FIRST_PIECE_BYTES))
        # A checkpoint can take many gigabytes, and its head is enough to have it passed over.
        if not is_checkpoint(head):
            yield from iter(lambda: source.read(_PIECE_BYTES), b"")


def _local_name(url: Url) -> Path:
    """Returns the end of a URL as a relative path: its own name, and its folder's where that gives a rank."""
    *_, folder, name = str(url).rstrip("/").split("/")
    name = re.sub(r"[/\\\0]|^\.*$", "_", unquote(name) if url.is_web else name)
    return Path(folder, name) if is_rank_name(folder) else Path(name)


def _cannot_copy(name: str, error: OSError) -> TracekitError:
    cause = f"it cannot be copied to a temporary folder ({error.strerror or error})"
    return TracekitError(name, cause, "Set TMPDIR to a folder with room, or give a file")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that exits must leave its parent's files alone.
        shutil.rmtree(folder, ignore_errors=True)
