"""The only code that knows a file format. A file's kind comes from its content, never its name."""

from __future__ import annotations

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracekit.capture import Capture, DeepSpeedConfig, Log
from tracekit.errors import TracekitError, UnrelatedFileError
from tracekit.parsers.config import read_config
from tracekit.parsers.log import read_log
from tracekit.parsers.snapshot import read_snapshot
from tracekit.parsers.source import Progress, open_source
from tracekit.parsers.text import decode_text
from tracekit.parsers.trace import read_trace
from tracekit.parsers.trace_stream import find_events

__all__ = ["Progress", "read"]

_HEAD_BYTES = 1 << 16
# Captures can be far larger, but they are recognised before this matters.
_OTHER_JSON_BYTES = 64 << 20
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(r'\s*(\{\s*(["}]|//|/\*|#)|\[\s*[\[{\]"])')
_WHAT_IS_READ = "Give a torch profiler trace, a memory snapshot, a DeepSpeed config or a training log"


def read(path: Path, progress: Progress | None = None) -> Capture | Log | DeepSpeedConfig:
    with open_source(path, progress) as file, _collector_paused():
        head = file.peek(_HEAD_BYTES)
        if not head and file.raw.cut_short:
            raise TracekitError(path, "the compressed file is truncated", "Copy the file again from its source")
        if not head:
            raise TracekitError(path, "the file is empty", "Check that the job lived long enough to write it")
        if _PICKLE.match(head):
            return read_snapshot(path, file)
        if head.startswith(b"PK\x03\x04"):
            raise UnrelatedFileError(path, "a zip archive, such as a model checkpoint", _WHAT_IS_READ)
        text = decode_text(head)
        if "\0" in text[:1024]:
            raise UnrelatedFileError(path, "not a format that tracekit reads", _WHAT_IS_READ)
        if not _JSON.match(text):
            return read_log(path, file)
        head = b""
        while len(head) < _OTHER_JSON_BYTES and (more := file.read(max(len(head), _HEAD_BYTES))):
            head += more
            if (start := find_events(head)) is not None:
                return read_trace(path, file, head, start)
        if config := read_config(path, decode_text(head)):
            return config
        raise UnrelatedFileError(path, "JSON with neither trace events nor DeepSpeed settings", _WHAT_IS_READ)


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
