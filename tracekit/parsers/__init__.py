"""The only code that knows a file format. A file's kind comes from its content, never its name."""

from __future__ import annotations

import codecs
import gc
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from tracekit.capture import Capture
from tracekit.ds_config import DeepSpeedConfig
from tracekit.errors import EmptyFileError, TracekitError, UnrelatedFileError
from tracekit.graph import Graph
from tracekit.logged import Log
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.config import MAX_CONFIG_BYTES, read_config
from tracekit.parsers.graph import is_graph, read_graph
from tracekit.parsers.sidecar import read_sidecar, sidecar_rank
from tracekit.parsers.source import Progress, Source, open_source
from tracekit.parsers.text import decode_text, is_binary
from tracekit.parsers.trace import rank_in_head, read_trace
from tracekit.parsers.trace_stream import find_events
from tracekit.sidecar import Sidecar

__all__ = ["Progress", "peek", "read"]

SNAPSHOT = "snapshot"
TRACE = "trace"
SIDECAR = "sidecar"

_HEAD_BYTES = 1 << 16
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{\]"]|\d+\s*,))')
_WHAT_IS_READ = "Give a torch profiler trace, a memory snapshot, a DeepSpeed config or a training log"
_TIMELINE = "the output of torch's export_memory_timeline(), which holds totals and no allocations"
_USE_TRACE = "Give the same profile's export_chrome_trace() instead"
_UNPACK = "Unpack it, and give what is inside"
_OTHER_FORMATS = (
    (rb"(?s)PK\x03\x04.{26,300}data\.pkl", "a model checkpoint from torch.save()", _WHAT_IS_READ),
    (rb"PK\x03\x04", "a zip archive, such as a model checkpoint", f"{_WHAT_IS_READ}, unpacked"),
    (rb"(?s).{257}ustar(\x0000|  \0)", "a tar archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\x1f\x8b", "compressed twice", _UNPACK),
    (rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", "a model checkpoint from torch.save()", _WHAT_IS_READ),
    (rb'(?s).{4}\0{4}\{"|GGUF[\1-\x09]\0', "a model checkpoint", _WHAT_IS_READ),
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself", "Fetch it with `git lfs pull`"),
    (rb"\s*\[\s*\[\s*(\d{10,}|-1)\s*[,\]]", _TIMELINE, _USE_TRACE),
    (rb"(?s)\s*<html>.{0,200}GPU Memory Timeline", _TIMELINE, _USE_TRACE),
)


Content = Capture | Log | DeepSpeedConfig | Graph | Sidecar


class Glance(NamedTuple):
    capture: str | None  # SNAPSHOT, TRACE or SIDECAR, if the head shows one of these
    rank: int | None = None


def peek(path: Path, bounds: Bounds) -> Glance:
    with open_source(path, bounds) as file:
        head = _head(path, file)
    if _PICKLE.match(head):
        return Glance(SNAPSHOT)
    if (rank := sidecar_rank(decode_text(head))) is not None:
        return Glance(SIDECAR, rank)
    is_trace = _JSON.match(decode_text(head)) and find_events(head) is not None
    return Glance(TRACE, rank_in_head(head)) if is_trace else Glance(None)


def read(path: Path, bounds: Bounds, progress: Progress | None = None) -> Content:
    try:
        return _read(path, bounds, progress)
    except MemoryError:
        raise TracekitError(
            path, "reading it needs more memory than there is", "Record fewer steps, or use a larger machine"
        ) from None


def _read(path: Path, bounds: Bounds, progress: Progress | None) -> Content:
    other_json = UnrelatedFileError(path, "JSON with neither trace events nor DeepSpeed settings", _WHAT_IS_READ)
    with open_source(path, bounds, progress) as file, _collector_paused():
        if _PICKLE.match(_head(path, file)):
            from tracekit.parsers.snapshot import read_snapshot

            return read_snapshot(path, file, bounds)
        head = file.read(_HEAD_BYTES)
        opening = decode_text(head)
        if is_binary(opening):
            raise UnrelatedFileError(path, "not a format that tracekit reads", _WHAT_IS_READ)
        if sidecar_rank(opening) is not None:
            return read_sidecar(path, decode_text(head + file.read()))
        if is_graph(opening):
            return read_graph(path, decode_text(head + file.read()))
        is_json = bool(_JSON.match(opening))
        # A trace's metadata comes first, and is as long as its user made it.
        while (start := find_events(head) if is_json else None) is None:
            limit = bounds.event_size if is_json else MAX_CONFIG_BYTES
            if len(head) > limit or not (more := file.read(len(head))):
                break
            head += more
        if start is not None:
            return read_trace(path, file, head, start, bounds)
        if len(head) <= MAX_CONFIG_BYTES and (config := read_config(path, decode_text(head))):
            return config
        if is_json and _is_one_document(head):
            raise other_json
    from tracekit.parsers.log import read_log  # its patterns take a while to compile

    with open_source(path, bounds, progress) as file:
        log = read_log(path, file)
    # A log may open like JSON: with a dump of its arguments, or with mpirun's "[1,0]<stdout>:".
    if is_json and not log.says_anything:
        raise other_json
    return log


def _is_one_document(head: bytes) -> bool:
    try:
        msgspec.json.decode(head.removeprefix(codecs.BOM_UTF8), type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return isinstance(error, RecursionError) or "truncated" in str(error)
    return True


def _head(path: Path, file: io.BufferedReader[Source]) -> bytes:
    head = file.peek(_HEAD_BYTES)
    if not head and file.raw.cut_short:
        raise TracekitError(path, "the compressed file is truncated", "Copy the file again from its source")
    if not head:
        raise EmptyFileError(path, "the file is empty", "Check that the job lived long enough to write it")
    for signature, what, remedy in _OTHER_FORMATS:
        if re.match(signature, head):
            raise UnrelatedFileError(path, what, remedy)
    return head


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsing makes millions of objects and no cycles; scanning them again and again doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
