"""Files and folders behind a URL, read through fsspec's file systems.

Each scheme's library is an extra, and is imported only for such a URL. s3fs and gcsfs find their credentials and
endpoints in the usual places.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from tracekit.errors import TracekitError
from tracekit.inputs.folders import MAX_LOG_DEPTH, is_hidden, is_log_folder, is_rank_name, is_read_as_a_log
from tracekit.inputs.sources import InsecureRedirectError, Readable, Stream, StreamFolder, Url, without_url_secrets
from tracekit.parsers.bounds import ENTRIES_VARIABLE, Bounds
from tracekit.units import format_bytes

# gcsfs logs a traceback for an error that it also raises, and Python would print that for want of a handler.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

_EXTRA_BY_SCHEME = {"s3": "s3", "gs": "gs", "http": "https", "https": "https"}
_REMEDY_FOR_DENIAL_BY_EXTRA = {
    "s3": "Check the AWS credentials and their right to list and read. For a public bucket, set FSSPEC_S3_ANON=true",
    "gs": "Run `gcloud auth application-default login`, and check the account's right to list and read",
    "https": "Check the password or the signature in the URL, or the host's entry in ~/.netrc",
}
_TRY_AGAIN = "Try again, or download it and give the file"
_DETAIL_CHARACTERS = 200


def streams_at(url: Url, bounds: Bounds) -> Stream | StreamFolder:
    """Returns the file that a URL names, or the files to read of its folder. No download starts until one is opened."""
    name = str(url).rstrip("/")
    with _explaining_errors(name, "Check the credentials"):
        server = _Server(url)
    with _explaining_errors(name, server.remedy_for_denial):
        entry = server.top_entry()
        if not entry.is_folder:
            return server.stream(entry, name)
        members: dict[Path, Stream | None] = {}
        for path, member in _members(server, entry):
            members[path] = None if member.is_folder else server.stream(member, f"{name}/{path.as_posix()}")
            if len(members) > bounds.entries:
                remedy = f"Give the run's own folder. If this is it, raise the limit: {ENTRIES_VARIABLE}=200000"
                raise TracekitError(name, f"the folder has more than {bounds.entries:,} entries", remedy)
        return StreamFolder(name, members)


def _members(server: _Server, folder: _Entry) -> Iterator[tuple[Path, _Entry]]:
    """Yields a folder's entries, and the files of its rankN and logs folders, each with its path in the folder."""
    for entry in server.entries(folder):
        if entry.is_folder and is_rank_name(entry.name):
            yield from ((Path(entry.name, file.name), file) for file in server.entries(entry) if not file.is_folder)
        elif entry.is_folder and is_log_folder(entry.name):
            yield from _logs(server, entry, Path(entry.name))
        else:
            yield Path(entry.name), entry


def _logs(server: _Server, folder: _Entry, path: Path) -> Iterator[tuple[Path, _Entry]]:
    for entry in server.entries(folder):
        if entry.is_folder and len(path.parts) < MAX_LOG_DEPTH:
            yield from _logs(server, entry, path / entry.name)
        elif not entry.is_folder and is_read_as_a_log(path / entry.name):
            yield path / entry.name, entry


def _file_system(url: Url) -> Any:
    """Returns a new file system for the URL. A cached one would give old listings, in a notebook that watches a job."""
    try:
        if url.scheme == "s3":
            from s3fs import S3FileSystem

            return S3FileSystem(skip_instance_cache=True)
        if url.scheme == "gs":
            # The package's default class also asks a second, experimental service about each bucket.
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(skip_instance_cache=True, session_kwargs={"trust_env": True})
        from tracekit.inputs.web import WebFileSystem

        return WebFileSystem(url.text)
    except ImportError as error:
        cause = f"reading {url.scheme}:// needs a package that is not installed ({error.name})"
        remedy = f"Run `pip install 'torch-tracekit[{_EXTRA_BY_SCHEME[url.scheme]}]'`"
        raise TracekitError(str(url), cause, remedy) from None


class _Entry(NamedTuple):
    """A file or a folder on a server."""

    address: str  # The file system knows it by this: bucket/key, or a URL.
    is_folder: bool
    size: int | None = None
    name: str = ""  # This is its name in the folder that lists it.


class _Server:
    """The bucket or the web server of one URL."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._files = _file_system(url)
        self.remedy_for_denial = _REMEDY_FOR_DENIAL_BY_EXTRA[_EXTRA_BY_SCHEME[url.scheme]]

    def top_entry(self) -> _Entry:
        """Returns the file or the folder that the URL itself names."""
        address = self._url.text if self._url.is_web else self._url.text.partition("://")[2].rstrip("/")
        if "/" not in address:  # A bucket is a folder, and asking about the bucket itself takes other rights.
            return _Entry(address, is_folder=True)
        info = self._files.info(address)
        return _Entry(address, info["type"] == "directory", info.get("size"))

    def entries(self, folder: _Entry) -> Iterator[_Entry]:
        """Yields what lies directly in a folder and is not hidden."""
        for info in self._files.ls(folder.address, detail=True):
            address = info["name"]
            parent, _, name = address.rstrip("/").rpartition("/")
            if self._url.is_web:
                name = unquote(name)
            elif parent == folder.address:
                address = address.rstrip("/")
            else:  # A bucket's listing may include a marker for the folder itself.
                continue
            # The server chose the name, and it becomes part of a local path.
            if name and not is_hidden(name) and not any(character in name for character in "/\\\0"):
                yield _Entry(address, info["type"] == "directory", info.get("size"), name)

    def stream(self, file: _Entry, name: str) -> Stream:
        return Stream(name, partial(self._open, file, name), file.size)

    @contextmanager
    def _open(self, file: _Entry, name: str) -> Iterator[Readable]:
        """Yields the open file. An error in the caller's block, such as a full disk, is not put down to the server."""
        with ExitStack() as cleanup:
            with _explaining_errors(name, self.remedy_for_denial):
                # An index page gives no sizes.
                size = self._files.info(file.address).get("size") if file.size is None else file.size
                source = cleanup.enter_context(self._files.open(file.address, "rb", cache_type="none"))
            yield _Download(source, name, size or 0, self.remedy_for_denial)


@dataclass
class _Download:
    """A remote file that raises when its connection fails, or ends before the size that the server stated."""

    source: Readable
    name: str
    stated_size: int
    remedy_for_denial: str
    received: int = 0

    def read(self, size: int, /) -> bytes:
        with _explaining_errors(self.name, self.remedy_for_denial, is_midway=True):
            data = self.source.read(size)
        self.received += len(data)
        if not data and self.received < self.stated_size:
            arrived = f"{format_bytes(self.received)} of {format_bytes(self.stated_size)}"
            raise TracekitError(self.name, f"the download broke off after {arrived}", _TRY_AGAIN)
        return data


@contextmanager
def _explaining_errors(name: str, remedy_for_denial: str, is_midway: bool = False) -> Iterator[None]:
    """Turns whatever a file system raises into a `TracekitError`. They share no base class but `Exception`."""
    try:
        yield
    except TracekitError:
        raise
    except Exception as error:
        # The original is not chained, since a traceback would show a signed URL whole.
        raise TracekitError(name, *_cause_and_remedy(error, remedy_for_denial, is_midway)) from None


def _cause_and_remedy(error: Exception, remedy_for_denial: str, is_midway: bool) -> tuple[str, str]:
    status = getattr(error, "code", None)
    detail = without_url_secrets(" ".join(str(error).split()))[:_DETAIL_CHARACTERS] or type(error).__name__
    if isinstance(error, InsecureRedirectError):
        cause = f"the server redirects from https to {without_url_secrets(error.target)}, which is not encrypted"
        return cause, "Ask for an https link, or give that URL if you trust the network"
    if isinstance(error, FileNotFoundError) or status == HTTPStatus.NOT_FOUND:
        return "there is no such file or folder on the server", "Check the URL"
    if _is_denial(error) or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"access was refused ({detail})", remedy_for_denial
    if is_midway:
        return f"the download broke off ({detail})", _TRY_AGAIN
    return f"it cannot be fetched ({detail})", "Check the URL and the network, and try again"


def _is_denial(error: Exception) -> bool:
    """Tells whether s3fs, botocore or gcsfs was denied access. They may not be installed, so types go by name."""
    is_gcsfs_denial = type(error) is OSError and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__ or is_gcsfs_denial
