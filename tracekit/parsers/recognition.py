"""Telling from a file's first bytes what it is, and handing it to the parser of its kind."""

from __future__ import annotations

import codecs
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from tracekit.collector import collector_paused
from tracekit.errors import EmptyFileError, TracekitError, UnrelatedFileError
from tracekit.evidence.capture import Capture
from tracekit.evidence.graph_profile import Graph
from tracekit.evidence.job import ArgumentFile, LaunchConfig
from tracekit.evidence.log import Log
from tracekit.evidence.model import ModelConfig
from tracekit.evidence.recorded_steps import RecordedSteps
from tracekit.evidence.sidecar import Sidecar
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.parsers import nvidia_smi
from tracekit.parsers.accelerate_config import read_launch_config
from tracekit.parsers.argument_file import read_argument_file
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.deepspeed_config import MAX_CONFIG_BYTES, read_config
from tracekit.parsers.graph_profile import is_graph, read_graph
from tracekit.parsers.log.exports import MAX_EXPORT_BYTES, Export, export_reader
from tracekit.parsers.log.lines import without_json_records
from tracekit.parsers.model_config import MAX_MODEL_CONFIG_BYTES, find_model_config, may_be_model_config
from tracekit.parsers.plan import is_plan, read_plan
from tracekit.parsers.recorded_steps import MAX_STEP_FILE_BYTES, read_steps, steps_rank
from tracekit.parsers.sidecar import read_sidecar, sidecar_rank
from tracekit.parsers.signatures import (
    PERFETTO_EXPORT,
    WHAT_IS_READ,
    ZIP,
    NotEvidenceError,
    is_archive,
    refuse_by_signature,
    stored_analysis_error,
)
from tracekit.parsers.source import Progress, Source, open_source, too_large
from tracekit.parsers.text import decode_text, is_binary
from tracekit.parsers.trace.reader import rank_in_head, read_trace
from tracekit.parsers.trace.stream import find_events
from tracekit.units import format_bytes

SNAPSHOT = "snapshot"
TRACE = "trace"
SIDECAR = "sidecar"
STEPS = "steps"
PLAN = "plan"

# This is chosen to hold the metadata before a usual trace's events. `read` looks further where it must.
_HEAD_BYTES = 1 << 16
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{\]"]|\d+\s*,))')
_WEB_PAGE = re.compile(r"(?i)\s*<(!doctype html|html|\?xml)\b")

Content = Capture | Log | DeepSpeedConfig | LaunchConfig | ArgumentFile | ModelConfig | Graph | Sidecar | RecordedSteps


class Glance(NamedTuple):
    """What the first bytes of a file tell of its kind and its rank."""

    capture: str | None  # This is SNAPSHOT, TRACE, SIDECAR, STEPS or PLAN, if the head shows one of them.
    rank: int | None = None
    is_export: bool = False  # This holds for a trace that tracekit wrote for Perfetto.


def holds_archive(path: Path, bounds: Bounds) -> bool:
    """Tells whether a file is a tar or zip archive. One that cannot be opened is reported when it is read."""
    with suppress(TracekitError), open_source(path, bounds, is_text=False) as file:
        head = file.peek(_HEAD_BYTES)
        # A zip archive is read from its end, which a compressed stream does not allow.
        return is_archive(head) and not (file.raw.is_compressed and re.match(ZIP, head))
    return False


def peek(path: Path, bounds: Bounds) -> Glance:
    """Returns a file's kind and rank, as far as its first bytes show them."""
    with open_source(path, bounds) as file:
        head = _head(path, file)
    if _PICKLE.match(head):
        return Glance(SNAPSHOT)
    opening = decode_text(head)
    if (rank := sidecar_rank(opening)) is not None:
        return Glance(SIDECAR, rank)
    if (rank := steps_rank(opening)) is not None:
        return Glance(STEPS, rank)
    if is_plan(opening):
        return Glance(PLAN, 0)
    if _JSON.match(opening) and not export_reader(opening) and find_events(head) is not None:
        return Glance(TRACE, rank_in_head(head), bool(PERFETTO_EXPORT.search(head)))
    return Glance(None)


def read(path: Path, bounds: Bounds, progress: Progress | None = None) -> Content:
    """Returns the parsed content of a file of any kind, or raises a `TracekitError` that says why it is of no use."""
    try:
        return _read(path, bounds, progress)
    except MemoryError:
        raise TracekitError(
            path, "reading it needs more memory than there is", "Record fewer steps, or use a larger machine"
        ) from None


def _read(path: Path, bounds: Bounds, progress: Progress | None) -> Content:
    """Tries each kind in turn, from the surest signature to the log, which has none."""
    other_json = UnrelatedFileError(path, "JSON with neither trace events nor DeepSpeed settings", WHAT_IS_READ)
    # Parsing makes millions of objects and no cycles, and scanning them again and again would double its time.
    with open_source(path, bounds, progress) as file, collector_paused():
        if _PICKLE.match(_head(path, file)):
            from tracekit.parsers.snapshot.reader import read_snapshot

            return read_snapshot(path, file, bounds)
        head = file.read(_HEAD_BYTES)
        opening = decode_text(head)
        if is_binary(file.raw.opening, opening):
            raise UnrelatedFileError(path, "not a format that tracekit reads", WHAT_IS_READ)
        if sidecar_rank(opening) is not None:
            return read_sidecar(path, decode_text(head + file.read()))
        if steps_rank(opening) is not None:
            return read_steps(path, decode_text(head + file.read(MAX_STEP_FILE_BYTES)))
        if is_graph(opening):
            return read_graph(path, decode_text(head + file.read()))
        if is_plan(opening):
            return read_plan(path, decode_text(head + file.read()))
        if read_export := export_reader(opening):
            content = head + file.read(MAX_EXPORT_BYTES)
            if len(content) > MAX_EXPORT_BYTES:
                cause = f"it holds more than {format_bytes(MAX_EXPORT_BYTES)}, the limit for a notebook or an export"
                raise TracekitError(path, cause, "Give the log as text or as JSON lines, or export a shorter time")
            return _read_export(path, read_export(path, decode_text(content)))
        if nvidia_smi.is_query(opening):
            with open_source(path, bounds) as again:
                return nvidia_smi.read_query(path, again)
        is_json = bool(_JSON.match(opening))
        # A trace's metadata comes first, and is as long as its user made it.
        while (start := find_events(head) if is_json else None) is None:
            limit = bounds.event_size if is_json else MAX_CONFIG_BYTES
            if len(head) > limit or not (more := file.read(len(head))):
                break
            head += more
        if start is not None:
            return read_trace(path, file, head, start, bounds)
        if is_json and _is_a_reordered_analysis(head):
            raise stored_analysis_error(path)
        if not is_json and (launch := read_launch_config(path, opening)):
            return launch
        if len(head) <= MAX_CONFIG_BYTES and (config := read_config(path, decode_text(head))):
            return config
        may_be_model = len(head) <= MAX_MODEL_CONFIG_BYTES and may_be_model_config(opening)
        if may_be_model and (model := find_model_config(path, decode_text(head))):
            return model
        if len(head) <= MAX_CONFIG_BYTES and (arguments := read_argument_file(path, decode_text(head))):
            return arguments
        # A log of JSON lines may have only one.
        if is_json and _is_one_document(head) and without_json_records(head) == head:
            raise other_json
    log = _read_log(path, bounds, progress)
    # A log may open like JSON: with a dump of its arguments, or with mpirun's "[1,0]<stdout>:".
    if is_json and not (log.says_anything or (log.is_job_output and without_json_records(head) != head)):
        raise other_json
    if _WEB_PAGE.match(opening) and not log.says_anything:
        remedy = "If a download gave this, such as a sign-in page, fetch the file itself"
        raise UnrelatedFileError(path, "a web page, not a job's output", remedy)
    return log


def _read_log(path: Path, bounds: Bounds, progress: Progress | None) -> Log:
    """Reads text as a log, unless it is past the limit, or is a script or a report."""
    from tracekit.parsers.log.reader import read_log
    from tracekit.parsers.not_logs import MAX_SCRIPT_BYTES, refuse_if_not_a_log

    # Decompressing is hundreds of times faster than parsing lines, so the size is checked in a pass of its own.
    with open_source(path, bounds) as file:
        stored = path.stat().st_size
        file.raw.limit = bounds.log_size_for(stored)
        if stored > file.raw.limit:
            raise too_large(path, file.raw.limit)
        opening = file.read(MAX_SCRIPT_BYTES + 1)
        while file.raw.is_compressed and file.read(MAX_SCRIPT_BYTES):
            pass
    with open_source(path, bounds, progress) as file:
        log = read_log(path, file)
        log.is_cut_short |= file.raw.cut_short
    if len(opening) <= MAX_SCRIPT_BYTES and (log.says_anything or log.is_job_output or log.facts.sources):
        refuse_if_not_a_log(path, decode_text(opening))
    return log


def _read_export(path: Path, export: Export) -> Log:
    from tracekit.parsers.log.reader import read_log
    from tracekit.parsers.not_logs import MAX_SCRIPT_BYTES, refuse_if_not_a_log

    log = read_log(path, io.BytesIO(export.output.encode("utf-8", "replace")), export.code)
    if not (log.says_anything or log.is_job_output):
        kind = "a notebook whose cells show" if export.code else "a document that has"
        raise NotEvidenceError(path, f"{kind} no job's output", "Give the log that the job printed")
    if len(export.output) <= MAX_SCRIPT_BYTES:
        refuse_if_not_a_log(path, export.output)
    return log


def _is_a_reordered_analysis(document: bytes) -> bool:
    """Tells whether this is the JSON of `tracekit analyze`, whose signature is lost if a tool moves its keys."""
    with suppress(ValueError, RecursionError):
        keys = msgspec.json.decode(document.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw]).keys()
        return keys >= {"schema", "devices", "findings", "notes"}
    return False


def _is_one_document(head: bytes) -> bool:
    """Tells whether the bytes are one JSON value, or the start of one."""
    try:
        msgspec.json.decode(head.removeprefix(codecs.BOM_UTF8), type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return isinstance(error, RecursionError) or "truncated" in str(error)
    return True


def _head(path: Path, file: io.BufferedReader[Source]) -> bytes:
    """Returns the first bytes without consuming them. It refuses an empty file, and formats given by mistake."""
    head = file.peek(_HEAD_BYTES)
    if not head and file.raw.cut_short:
        raise TracekitError(path, "the compressed file is truncated", "Copy the file again from its source")
    if not head:
        raise EmptyFileError(path, "the file is empty", "Check that the job lived long enough to write it")
    refuse_by_signature(path, head, file.raw.opening)
    return head
