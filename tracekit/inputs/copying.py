"""Copies streams to local files, within a limit."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from tracekit.errors import TracekitError
from tracekit.inputs.folders import is_rank_name
from tracekit.inputs.sources import Stream, StreamFolder, Url
from tracekit.parsers.bounds import RAISE_SIZE
from tracekit.parsers.signatures import is_checkpoint
from tracekit.units import MIB, format_bytes

# Each read from a bucket is a request. The sizes are chosen: a small file takes one, and a large one few.
_FIRST_PIECE = MIB
_PIECE = 16 * MIB


def copy_streams(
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
            (place / member).touch(0o600)  # What is written from it gets its permissions.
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
        raise no_room(source.name, error) from error


def _pieces(stream: Stream) -> Generator[bytes, None, None]:
    with stream.open() as source:
        yield (head := source.read(_FIRST_PIECE))
        # A checkpoint can take many gigabytes, and its head is enough to have it passed over.
        if not is_checkpoint(head):
            yield from iter(lambda: source.read(_PIECE), b"")


def local_name(url: Url) -> Path:
    """Returns the end of a URL as a relative path: its own name, and its folder's where that gives a rank."""
    *_, folder, name = str(url).rstrip("/").split("/")
    name = re.sub(r"[/\\\0]|^\.*$", "_", unquote(name) if url.is_web else name)
    return Path(folder, name) if is_rank_name(folder) else Path(name)


def no_room(name: str, error: OSError) -> TracekitError:
    cause = f"it cannot be copied to a temporary folder ({error.strerror or error})"
    return TracekitError(name, cause, "Set TMPDIR to a folder with room, or give a file")
