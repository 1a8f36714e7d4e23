"""The temporary folder in which archives and streams become files, and the names that the user knows those by."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError
from tracekit.inputs.copying import copy_streams, local_name, no_room
from tracekit.inputs.folders import innermost
from tracekit.inputs.sources import Given, Stream, StreamFolder, Url
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.recognition import holds_archive
from tracekit.vocabulary.note import Note, NoteKind

logger = logging.getLogger(__name__)

STANDARD_INPUT = Path("-")


# It is given the bytes to come, if they are known, and yields the function that is told of each piece.
Watch = Callable[[int | None], AbstractContextManager[Callable[[int], None] | None]]

ARCHIVE_TRUNCATED = NoteKind(
    "The archive {name} is truncated or damaged: its last files may be cut or missing.", hides_evidence=True
)


def stream_of(given: Given, bounds: Bounds) -> Stream | StreamFolder | None:
    """Returns the streams that an input stands for, if it is no local path. A new kind of source is added here."""
    if isinstance(given, Url):
        from tracekit.inputs.remote import streams_at

        return streams_at(given, bounds)
    if given == STANDARD_INPUT:
        return Stream(name_of(given), _standard_input)
    return None


def name_of(given: Given) -> str:
    """Returns what to call an input that the user gave."""
    return "standard input" if given == STANDARD_INPUT else str(given)


def _standard_input() -> AbstractContextManager[BinaryIO]:
    if not hasattr(sys.stdin, "buffer"):
        raise TracekitError("standard input", "it is closed, or gives no bytes", "Give the path of a file")
    return nullcontext(sys.stdin.buffer)


def check_sides(a: object, b: object) -> None:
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
    """The folder is made on first need, and removed on `close`, or when nothing refers to the workspace any more.

    A run keeps its workspace, because tables and plots read the ranks' files again.
    """

    def __init__(self, watch: Watch = lambda size: nullcontext()) -> None:
        self._watch = watch
        self.folder: Path | None = None
        self.unreadable: dict[Path, TracekitError] = {}  # These are members that could not be unpacked.
        self._located: dict[Given, Located] = {}
        self._names: dict[str, str] = {}  # Each place in the folder has the name of what was put there.
        self._remove: Callable[[], object] | None = None

    def locate(self, path: Given, bounds: Bounds) -> Located:
        """Returns the local file or folder for a path. A path may lead into an archive, as in runs.zip/before."""
        if path not in self._located:
            local = self._local(path, bounds)
            holder = next((one for one in (local, *local.parents) if os.path.isfile(one)), None)  # noqa: PTH113
            if holder is None or not holds_archive(holder, bounds):
                self._located[path] = Located(local)
            else:
                top, notes = self._unpack(holder, bounds)
                self._located[path] = Located(_inside(top, local.relative_to(holder)), holder, notes)
        return self._located[path]

    def shown(self, text: str) -> str:
        """Returns the text with the user's names in place of temporary paths."""
        for place, name in self._names.items():
            text = text.replace(place, name)
        return text

    def renamed(self, error: TracekitError) -> TracekitError:
        return type(error)(self.shown(error.path), self.shown(error.cause), self.shown(error.remedy))

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Makes the errors that pass through it name the archive and the member."""
        try:
            yield
        except TracekitError as error:
            if not self._names:
                raise
            raise self.renamed(error).with_traceback(error.__traceback__) from None

    def close(self) -> None:
        if self._remove:
            self._remove()

    def _new_place(self, name: str, ending: Path | None = None) -> Path:
        """Returns an unused path that ends as `name` does, since notes show a file's name and it may hold a rank."""
        try:
            if self.folder is None:
                self.folder = Path(tempfile.mkdtemp(prefix="tracekit-")).absolute()
                self._remove = weakref.finalize(self, _remove, self.folder, os.getpid())
            place = Path(tempfile.mkdtemp(dir=self.folder)) / (ending or Path(name).name)
        except OSError as error:
            raise no_room(name, error) from error
        self._names[str(place)] = name
        return place

    def _local(self, given: Given, bounds: Bounds) -> Path:
        """Returns a local path as it is, and copies anything else into the folder."""
        found = stream_of(given, bounds)
        if found is None:
            assert isinstance(given, Path)
            return given
        if not isinstance(given, Url):
            place = self._new_place(found.name)
            copy_streams(found, place, bounds.stream_size)
            return place
        place = self._new_place(found.name, local_name(given))
        with self._watch(found.size) as progress:
            copy_streams(found, place, bounds.download_size, progress)
        return place

    def _unpack(self, archive: Path, bounds: Bounds) -> tuple[Path, tuple[Note, ...]]:
        from tracekit.parsers.archives import unpack

        name = self.shown(str(archive))
        top = self._new_place(name)
        top.mkdir()
        logger.debug("unpacking %s into %s", name, top)
        unpacked = unpack(archive, top, bounds)
        self.unreadable |= unpacked.unreadable
        if not unpacked.is_cut_short:
            return top, ()
        return top, (ARCHIVE_TRUNCATED(name=name),)


def _inside(top: Path, member: Path) -> Path:
    """Returns a member of an unpacked archive. The folders that merely wrap a run are stepped through."""
    place = top / member
    with suppress(OSError):  # It is a file, or it is missing, which reading it reports.
        return innermost(place)
    return place


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that exits must leave its parent's files alone.
        shutil.rmtree(folder, ignore_errors=True)
