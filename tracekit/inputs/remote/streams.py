"""The streams that a URL stands for: one file, or those of a folder that a local one would have had read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.inputs.folders import DEEPEST_LOG, is_hidden, is_log_folder, is_rank_name, is_read_as_a_log
from tracekit.inputs.remote import buckets
from tracekit.inputs.remote.failures import TRY_AGAIN, explaining
from tracekit.inputs.remote.store import Entry, Store
from tracekit.inputs.sources import Readable, Stream, StreamFolder, Url
from tracekit.parsers.bounds import ENTRIES_VARIABLE, Bounds
from tracekit.units import format_bytes

_EXTRAS = {"s3": "s3", "gs": "gs", "http": "https", "https": "https"}


def streams_at(url: Url, bounds: Bounds) -> Stream | StreamFolder:
    """Asks the server what the URL names. Nothing is downloaded until a stream is opened."""
    name = str(url).rstrip("/")
    with explaining(name, "Check the credentials"):
        store = _store_for(url)
    with explaining(name, store.remedy_for_denial):
        entry = store.find(url.text)
        if not entry.is_folder:
            return _stream(store, entry, name)
        members: dict[Path, Stream | None] = {}
        for place, member in _members(store, entry):
            members[place] = None if member.is_folder else _stream(store, member, f"{name}/{place.as_posix()}")
            if len(members) > bounds.entries:
                remedy = f"Give the run's own folder. If this is it, raise the limit: {ENTRIES_VARIABLE}=200000"
                raise TracekitError(name, f"the folder has more than {bounds.entries:,} entries", remedy)
        return StreamFolder(name, members)


def _store_for(url: Url) -> Store:
    try:
        if url.scheme == "s3":
            return buckets.s3()
        if url.scheme == "gs":
            return buckets.google()
        from tracekit.inputs.remote.web import Web

        return Web(url.text)
    except ImportError as error:
        cause = f"reading {url.scheme}:// needs a package that is not installed ({error.name})"
        raise TracekitError(str(url), cause, f"Run `pip install 'torch-tracekit[{_EXTRAS[url.scheme]}]'`") from None


def _members(store: Store, folder: Entry) -> Iterator[tuple[Path, Entry]]:
    """Yields a folder's entries, and the files of its rankN and logs folders, each with its place in the folder."""
    for entry in filter(_is_plain, store.entries(folder)):
        if entry.is_folder and is_rank_name(entry.name):
            files = (inner for inner in store.entries(entry) if _is_plain(inner) and not inner.is_folder)
            yield from ((Path(entry.name, file.name), file) for file in files)
        elif entry.is_folder and is_log_folder(entry.name):
            yield from _logs(store, entry, Path(entry.name))
        else:
            yield Path(entry.name), entry


def _logs(store: Store, folder: Entry, place: Path) -> Iterator[tuple[Path, Entry]]:
    for entry in filter(_is_plain, store.entries(folder)):
        if entry.is_folder and len(place.parts) < DEEPEST_LOG:
            yield from _logs(store, entry, place / entry.name)
        elif not entry.is_folder and is_read_as_a_log(place / entry.name):
            yield place / entry.name, entry


def _is_plain(entry: Entry) -> bool:
    """Tells whether a name is that of one entry which is not hidden. The server chose it, and it becomes a path."""
    return bool(entry.name) and not is_hidden(entry.name) and not any(mark in entry.name for mark in "/\\\0")


def _stream(store: Store, file: Entry, name: str) -> Stream:
    return Stream(name, partial(_opened, store, file, name), file.size)


@contextmanager
def _opened(store: Store, file: Entry, name: str) -> Iterator[Readable]:
    """Yields the open file. What goes wrong in the caller's block, such as a full disk, is not the server's doing."""
    with ExitStack() as cleanup:
        with explaining(name, store.remedy_for_denial):
            if file.size is None:  # An index page gives no sizes.
                file = store.find(file.address)
            source = cleanup.enter_context(store.open(file))
        yield _Download(source, name, file.size, store.remedy_for_denial)


@dataclass
class _Download:
    """A remote file that says when its connection fails, or ends before the size that the server stated."""

    source: Readable
    name: str
    size: int | None
    remedy_for_denial: str
    received: int = 0

    def read(self, size: int, /) -> bytes:
        with explaining(self.name, self.remedy_for_denial, is_midway=True):
            data = self.source.read(size)
        self.received += len(data)
        if not data and self.received < (self.size or 0):
            arrived = f"{format_bytes(self.received)} of {format_bytes(self.size or 0)}"
            raise TracekitError(self.name, f"the download broke off after {arrived}", TRY_AGAIN)
        return data
