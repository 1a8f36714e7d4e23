"""Writes output files safely: never over an input or a file of another kind, and never half written."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tracekit.errors import TracekitError
from tracekit.inputs.sources import PathOrUrl
from tracekit.parsers import signatures
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.source import open_source

# A partial file keeps this much of the real name. At four bytes a character it stays under the usual limit of 255.
_NAME_CHARACTERS = 50
_HEAD_BYTES = 1 << 20  # This holds a whole config, and enough of any other kind to recognise it.
_OWNER_ONLY = 0o600


class OutputKind(NamedTuple):
    """A kind of file that tracekit writes. An existing file is replaced only if it is of the same kind."""

    noun: str
    suffixes: tuple[str, ...]  # If there are none, any name will do.
    recognises: Callable[[Path, bytes], object]  # Tells from a file and its first bytes if it is of this kind.


def _is_table(path: Path, head: bytes) -> bool:
    if not re.match(signatures.PARQUET, head):
        return bool(re.match(signatures.OWN_CSV, head.removeprefix(signatures.BYTE_ORDER_MARK)))
    import polars as pl

    with suppress(pl.exceptions.PolarsError), path.open("rb") as file:
        return list(pl.read_parquet_schema(file))[:2] == ["rank", "device"]
    return False


def _is_config(path: Path, head: bytes) -> bool:
    from tracekit.parsers.deepspeed_config import is_mostly_deepspeeds, read_config
    from tracekit.parsers.text import decode_text

    # A file of a script's arguments may hold some of DeepSpeed's keys among its own.
    config = read_config(path, decode_text(head))
    return bool(config and config.document and is_mostly_deepspeeds(config.document))


def _is_plan(_: Path, head: bytes) -> bool:
    from tracekit.parsers.plan import is_plan
    from tracekit.parsers.text import decode_text

    return is_plan(decode_text(head))


CONFIG = OutputKind("a DeepSpeed config", (), _is_config)
TABLE = OutputKind("a table that tracekit wrote", (".csv", ".parquet"), _is_table)
PAGE = OutputKind("a page that tracekit wrote", (".html", ".htm"), lambda _, head: re.match(signatures.OWN_PAGE, head))
PLOT = OutputKind("a plot that tracekit drew", (".png", ".svg"), lambda _, head: re.match(signatures.OWN_PLOT, head))
PLAN = OutputKind("a plan that tracekit wrote", (), _is_plan)
PERFETTO_TRACE = OutputKind(
    "an export for Perfetto", (".json", ".gz"), lambda _, head: signatures.PERFETTO_EXPORT.search(head)
)


def check_destination(path: Path, inputs: Iterable[PathOrUrl], kind: OutputKind) -> None:
    """Refuses a path that has the wrong suffix, cannot be a file, is an input, or holds another kind of file."""
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        raise TracekitError(path, "the format is not clear from the name", f"End it in {' or '.join(kind.suffixes)}")
    try:
        if not path.absolute().parent.is_dir():
            raise TracekitError(path, "its folder does not exist", "Create the folder, or choose another path")
        if not path.exists():
            return
        if not path.is_file():
            raise TracekitError(path, "not a regular file", "Give the path of a file to write")
        if any(isinstance(given, Path) and given.exists() and path.samefile(given) for given in inputs):
            raise TracekitError(path, "this is one of the inputs", "Choose another output path")
        if path.stat().st_size and not _is_of_kind(path, kind):
            cause = f"it exists and is not {kind.noun}, so it is not replaced"
            raise TracekitError(path, cause, "Choose another output path, or delete the file first")
    except OSError as error:
        raise _unwritable(path, error) from error


def _is_of_kind(path: Path, kind: OutputKind) -> bool:
    with suppress(TracekitError), open_source(path, Bounds()) as file:
        return bool(kind.recognises(path, file.read(_HEAD_BYTES)))
    return False


@contextmanager
def writing(path: Path, made_from: Path | None = None) -> Iterator[BinaryIO]:
    """Yields a temporary file that then replaces `path`, so that a failure or Ctrl-C leaves no half of a file.

    Its permissions are no wider than those of the file that it replaces, or the one that it is `made_from`.
    """
    target = Path(os.path.realpath(path))  # A link stays a link.
    partial = target.with_name(f".{path.name[:_NAME_CHARACTERS]}.{os.getpid()}.partial")
    try:
        originals = [original.stat() for original in (made_from, target) if original and original.exists()]
        if originals:
            partial.touch(_OWNER_ONLY)
        with partial.open("wb") as file:
            yield file
        if originals:
            _copy_permissions(originals, partial)
        partial.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def _copy_permissions(originals: list[os.stat_result], path: Path) -> None:
    """Gives `path` the permissions that all the originals grant, and the group of the first."""
    mode = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO
    for original in originals:
        mode &= original.st_mode
    if path.stat().st_gid != originals[0].st_gid:
        try:
            os.chown(path, -1, originals[0].st_gid)
        except OSError:  # Another group may then do only what everyone may.
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(PermissionError):  # Some mounts have no permissions to set.
        path.chmod(mode)


def _unwritable(path: Path, error: OSError) -> TracekitError:
    return TracekitError(
        path, f"cannot be written ({error.strerror or error})", "Check the space and permissions there"
    )
