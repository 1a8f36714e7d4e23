"""What is asked of a server, whatever its protocol."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from tracekit.inputs.sources import Readable


class Entry(NamedTuple):
    """A file or a folder on a server."""

    address: str  # The server is asked for it by this.
    name: str  # This is its own name, without its folder's.
    is_folder: bool
    size: int | None = None


class Store(Protocol):
    @property
    def remedy_for_denial(self) -> str: ...

    def find(self, url: str) -> Entry:
        """Returns what a URL names."""

    def entries(self, folder: Entry) -> Iterator[Entry]:
        """Yields what lies directly in a folder, and nothing else that its listing mentions."""

    def open(self, file: Entry) -> AbstractContextManager[Readable]: ...
