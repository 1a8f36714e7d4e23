"""Unpacking tar and zip archives.

tarfile and zipfile only read the members, and nothing but plain files and folders is written here, so no member can
lead out of the destination. Their `extractall` does not serve, even with tarfile's `data` filter: it has no limit on
size, makes real links, refuses an archive that was packed as ../run, and loses the end of a truncated log.
"""

from __future__ import annotations

import errno
import io
import os
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from tracekit.errors import TracekitError
from tracekit.parsers.bounds import ENTRIES_VARIABLE, RAISE_SIZE, Bounds
from tracekit.parsers.signatures import TAR, is_checkpoint
from tracekit.parsers.source import Source, open_source
from tracekit.units import KIB, MIB, format_bytes

# This holds every signature, and the longest path that a link can have.
_HEAD_BYTES = 4 * KIB
# Both libraries hold these whole. The limits are chosen: a real header or entry takes a few hundred bytes.
_TAR_HEADER_BYTES = 1 * MIB
_ZIP_INDEX_BYTES_PER_ENTRY = 512
_MAX_LEVELS = 64  # This is chosen, to stay far from Python's limit on recursion when the folders are removed.
_ZIP_IS_ENCRYPTED = 0x1
# zipfile inflates its other methods with no bound on memory.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# Windows' tools write backslashes. On Windows, a colon would name another drive.
_SEPARATOR = re.compile(r"[/\\:]" if os.name == "nt" else r"[/\\]")
_COPY_AGAIN = "Copy the archive again from its source"


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass
class Unpacked:
    """What was wrong with an archive that could be unpacked all the same."""

    is_cut_short: bool = False
    # An empty file stands in for each of these members, so that its error is reported if that path is read.
    unreadable: dict[Path, TracekitError] = field(default_factory=dict)


def unpack(path: Path, destination: Path, bounds: Bounds) -> Unpacked:
    """Writes an archive's files under `destination`, or refuses an archive that is corrupt or past a limit."""
    writer = _Writer(path, destination, bounds)
    with open_source(path, bounds, is_text=False) as file:
        try:
            if re.match(TAR, file.peek(_HEAD_BYTES)):
                _unpack_tar(file, writer)
            else:
                _unpack_zip(path, writer)
            writer.resolve_links()
        except OSError as error:
            remedy = "Unpack it yourself, and give the folder"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                remedy = "Set TMPDIR to a folder with more room"
            raise TracekitError(path, f"it cannot be unpacked ({error.strerror})", remedy) from error
        except (tarfile.TarError, zipfile.BadZipFile, NotImplementedError, RecursionError, ValueError) as error:
            raise TracekitError(path, f"the archive is truncated or corrupt ({error})", _COPY_AGAIN) from error
    if not any(destination.iterdir()):
        cause = "the archive is truncated or corrupt" if writer.result.is_cut_short else "the archive holds no files"
        raise TracekitError(path, cause, _COPY_AGAIN)
    return writer.result


class _Link(NamedTuple):
    written: str  # This is the target as the archive spells it.
    target: Path | None  # This is where the target was unpacked, or None if it lies outside the archive.


class _Writer:
    """Puts members into the destination, and holds the archive to its limits."""

    def __init__(self, archive: Path, destination: Path, bounds: Bounds) -> None:
        self.archive = archive
        self.bounds = bounds
        self.result = Unpacked()
        self._destination = destination
        self._size_limit = bounds.size_for(archive.stat().st_size)
        self._size = 0
        self._entries = 0
        self._links: dict[Path, _Link] = {}

    def count(self, size: int) -> None:
        """Counts an entry by the size that it declares. Neither library hands over more than that."""
        self._entries += 1
        self._size += max(0, size)
        if self._entries > self.bounds.entries:
            raise self.too_many_entries()
        if self._size > self._size_limit:
            cause = f"it unpacks to more than {format_bytes(self._size_limit)}, the limit for an archive of its size"
            raise TracekitError(self.archive, cause, RAISE_SIZE)

    def too_many_entries(self) -> TracekitError:
        return TracekitError(
            self.archive,
            f"it is past the limit of {self.bounds.entries:,} entries",
            f"Pack the run's own files alone, or raise the limit: {ENTRIES_VARIABLE}={10 * self.bounds.entries}",
        )

    def add_file(self, name: str, content: _Readable, size: int) -> Path:
        """Writes `size` bytes, or as many as there are, and returns the path of the new file."""
        place = self._path_for(name)
        place.parent.mkdir(parents=True, exist_ok=True)
        # Of two members with one name the later counts, as it does for tar.
        self._links.pop(place, None)
        self.result.unreadable.pop(place, None)
        place.touch(0o600)  # Exports take their input's permissions, and the original may have been private.
        with place.open("wb") as file:
            file.write(head := content.read(min(size, _HEAD_BYTES)))
            # A checkpoint can take many gigabytes, and its head is enough to have it passed over.
            if not is_checkpoint(head):
                while data := content.read(min(size - file.tell(), MIB)):
                    file.write(data)
        return place

    def add_unreadable(self, name: str, cause: str, remedy: str) -> None:
        place = self.add_file(name, io.BytesIO(), 0)
        self.result.unreadable[place] = TracekitError(place, cause, remedy)

    def add_link(self, name: str, target: str, is_hard: bool = False) -> None:
        """Remembers a link. A hard link's target counts from the archive's top, and a symbolic one's from itself."""
        place = self.add_file(name, io.BytesIO(), 0)
        folder = place.parent.relative_to(self._destination).as_posix()
        member = posixpath.normpath(posixpath.join(folder, target))
        if is_hard:
            self._links[place] = _Link(target, self._path_for(target))
        elif member.startswith(("/", "../")):
            self._links[place] = _Link(target, None)
        else:
            self._links[place] = _Link(target, self._path_for(member))

    def resolve_links(self) -> None:
        """Gives each link the content of the member that it leads to. No other link is followed."""
        for place, (written, target) in self._links.items():
            for _ in range(_MAX_LEVELS):
                if target not in self._links:
                    break
                target = self._links[target].target
            if target is None or target in self._links or target in self.result.unreadable or not target.is_file():
                cause = f"it is a link to {written}, which is no file in the archive"
                self.result.unreadable[place] = TracekitError(place, cause, "Pack it again with `tar -h`")
            else:
                place.unlink()
                place.hardlink_to(target)

    def _path_for(self, name: str) -> Path:
        """Returns where a member goes. As tar and unzip do, this drops a leading slash and every step upwards."""
        parts = [part for part in _SEPARATOR.split(name) if part not in ("", ".", "..")]
        if len(parts) > _MAX_LEVELS:
            raise ValueError(f"its folders nest more than {_MAX_LEVELS} deep")
        return self._destination.joinpath(*parts or ["unnamed"])


def _unpack_tar(file: io.BufferedReader[Source], writer: _Writer) -> None:
    """Unpacks a tar archive in one pass. Of one that stops early, all before that point is kept."""
    source, limit = file.raw, file.raw.limit
    try:
        source.limit = min(limit, _TAR_HEADER_BYTES)
        with tarfile.open(fileobj=file, mode="r|") as archive:
            while member := archive.next():
                vars(archive)["members"].clear()  # tarfile would keep every header.
                writer.count(member.size)
                source.limit = limit
                if member.issym() or member.islnk():
                    writer.add_link(member.name, member.linkname, is_hard=member.islnk())
                elif member.isreg():
                    # Where the archive is cut, `extractfile` would drop the last bytes, and a log's error with them.
                    content = archive.extractfile(member) if member.issparse() else archive.fileobj
                    assert content
                    writer.add_file(member.name, content, max(0, member.size))
                # What is left of this member, and then the next one's header, may be read.
                source.limit = min(limit, archive.offset + _TAR_HEADER_BYTES)
            source.limit = limit
            writer.result.is_cut_short = not _ends_properly(archive) or source.cut_short
    except tarfile.ReadError:
        writer.result.is_cut_short = True
    except TracekitError as error:
        if source.limit < limit and source.delivered > source.limit:
            raise ValueError(f"a header is longer than {format_bytes(_TAR_HEADER_BYTES)}") from error
        raise


def _ends_properly(archive: tarfile.TarFile) -> bool:
    """Tells whether zeros follow the last member. tarfile takes a missing or damaged header for the end too.

    Reading to the end also makes the decompressor compare its checksum.
    """
    stream = archive.fileobj
    assert stream
    while rest := stream.read(MIB):
        if rest.strip(b"\0"):
            return False
    return stream.tell() >= archive.offset + tarfile.BLOCKSIZE


class _ZipFileOnDisk(io.BufferedReader):
    """Refuses an overlong index. zipfile takes it in one read, and makes an object of each entry at once."""

    def __init__(self, path: Path, writer: _Writer) -> None:
        super().__init__(io.FileIO(path))
        self._writer = writer

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > max(MIB, self._writer.bounds.entries * _ZIP_INDEX_BYTES_PER_ENTRY):
            raise self._writer.too_many_entries()
        return super().read(size)


def _unpack_zip(path: Path, writer: _Writer) -> None:
    """Unpacks a zip archive. Each member has a checksum of its own, so a damaged one costs the others nothing."""
    with _ZipFileOnDisk(path, writer) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            writer.count(member.file_size)
        for member in archive.infolist():
            name = member.filename
            if name.endswith(("/", "\\")):
                continue
            if member.flag_bits & _ZIP_IS_ENCRYPTED or member.compress_type not in _ZIP_METHODS:
                cause = "it is encrypted, or packed by a method other than deflate"
                writer.add_unreadable(name, cause, "Unpack the archive, and give the folder")
                continue
            try:
                with archive.open(member) as content:
                    if stat.S_ISLNK(member.external_attr >> 16):
                        writer.add_link(name, content.read(_HEAD_BYTES).decode(errors="replace"))
                    else:
                        writer.add_file(name, content, member.file_size)
            except (zipfile.BadZipFile, zlib.error, EOFError):
                writer.add_unreadable(name, "its data in the archive is corrupt", _COPY_AGAIN)
