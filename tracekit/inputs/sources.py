"""What a user can give as input: a path or a URL. A URL and standard input are read as streams."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tracekit.errors import TracekitError

_WEB_SCHEMES = ("http", "https")
_SCHEMES = ("s3", "gs", *_WEB_SCHEMES)

# One letter before the colon is a drive on Windows.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_MANGLED_URL = re.compile(rf"({'|'.join(_SCHEMES)}):[/\\][^/\\]")
_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")


@dataclass(frozen=True, repr=False)
class Url:
    """A URL as it was typed. A `Path` would drop one of its slashes."""

    text: str

    @property
    def scheme(self) -> str:
        return self.text.partition(":")[0].lower()

    @property
    def is_web(self) -> bool:
        return self.scheme in _WEB_SCHEMES

    def __str__(self) -> str:
        """Returns the URL for messages, without its password and its query."""
        # In a bucket, ? and # are letters of a name like any other.
        name = self.text if self.scheme in ("s3", "gs") else re.split("[?#]", self.text)[0]
        return _PASSWORD.sub("", name)


PathOrUrl = Path | Url


def without_url_secrets(text: str) -> str:
    """Returns text without the passwords and the queries of its URLs. A signed URL's query is its key.

    `privacy.masked` would leave *** in their place, and miss the query of a URL that is quoted without its host.
    """
    return re.sub(r"\?\S+", "", _PASSWORD.sub("", text))


def path_or_url(given: str | os.PathLike[str]) -> PathOrUrl:
    """Returns what the user gave as a URL if it is one, or else as a path."""
    text = os.fspath(given)
    if _URL.match(text):
        url = Url(text)
        if url.scheme not in _SCHEMES:
            known = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
            raise TracekitError(str(url), f"{url.scheme}:// is not read", f"Give a path, or a URL with {known}")
        if not str(url).partition("://")[2].partition("/")[0]:
            raise TracekitError(str(url), "the URL names no bucket or host", "Give the whole URL")
        return url
    if _MANGLED_URL.match(text) and not os.path.lexists(text):
        cause = "this looks like a URL that has lost a slash, as it does in a Path"
        raise TracekitError(without_url_secrets(text).rpartition("@")[2], cause, "Give it as a string, with ://")
    return Path(text)


def local_path(given: str | os.PathLike[str]) -> Path:
    """Returns a path where only a local one will do. A URL would become a folder called "s3:"."""
    text = os.fspath(given)
    if _URL.match(text):
        raise TracekitError(str(Url(text)), "only a run can be given as a URL", "Give a local path")
    return Path(text)


@dataclass
class InsecureRedirectError(Exception):
    """An https URL redirects to one that is not encrypted."""

    target: str


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Stream:
    """Input that is no local file. It is copied into the workspace, and from then on read as any file or archive."""

    name: str  # Messages call it this.
    open: Callable[[], AbstractContextManager[Readable]]
    size: int | None = None


@dataclass(frozen=True)
class StreamFolder:
    """A remote folder: each file's stream by its path in the folder, and None for a subfolder that is not read."""

    name: str
    members: Mapping[Path, Stream | None]

    @property
    def size(self) -> int | None:
        """The bytes of all its files, or None if the size of any is not known."""
        sizes = [stream.size for stream in self.members.values() if stream]
        return None if None in sizes else sum(size or 0 for size in sizes)
