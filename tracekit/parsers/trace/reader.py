"""Chrome traces: the JSON of torch.profiler's export_chrome_trace()."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from operator import ne
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from tracekit.errors import TracekitError
from tracekit.evidence.capture import (
    ANNOTATION,
    COLLECTIVE,
    GPU_WORK,
    KERNEL,
    LAUNCH,
    MODULE,
    ON_DEVICE,
    OPERATOR,
    RUNTIME,
    SPANS,
    TO_DEVICE,
    TO_HOST,
    Capture,
    Contents,
)
from tracekit.frameworks.communication import communicates
from tracekit.parsers.bounds import IMPOSSIBLE_BYTES, Bounds
from tracekit.parsers.second_process import ProcessLostError
from tracekit.parsers.source import Source
from tracekit.parsers.text import clean
from tracekit.parsers.trace.columns import MAX_NS, query_for
from tracekit.parsers.trace.head_start import TRACE_HEAD_START
from tracekit.parsers.trace.pieces import Piece, Summary, pieces_of
from tracekit.parsers.trace.stacks import ANNOTATION_NAME, MODULE_PREFIX, attach_stacks, python_calls
from tracekit.parsers.trace.stream import restore_windows_path
from tracekit.parsers.trace.tables import RowBatch, SpanKind, Table
from tracekit.privacy import masked
from tracekit.vocabulary.note import Importance, Note, NoteKind

# These are the words in the name of a copy. CUDA, ROCm and XPU each have their own.
_DIRECTIONS = {
    TO_DEVICE: r"HtoD|[HM]2D|HostToDevice",
    TO_HOST: r"DtoH|D2[HM]|DeviceToHost",
    COLLECTIVE: r"PtoP|P2P",
}
# A trace is noted as mostly Python if its calls exceed both this share of the events and this count.
_MOSTLY_PYTHON_SHARE = 0.98
_MANY_PYTHON_CALLS = 500_000
_MAX_RANK = 999_999_999

_REPAIRED_PATHS = NoteKind(
    "Repaired {count:plural Windows path} whose backslashes had been read as escapes.", Importance.ROUTINE
)
_UNREADABLE_EVENTS = NoteKind(
    "Left out {count:plural event} that could not be read<, the first at byte {at:,}>.", hides_evidence=True
)
_MOSTLY_PYTHON = NoteKind(
    "Python calls are nearly all of the trace. Keep imports and set-up outside the profiled steps."
)
OLD_PROFILER = NoteKind("The trace is from the profiler before Kineto: it has no memory events, copies or collectives.")


def read_trace(path: Path, file: io.BufferedReader[Source], head: bytes, start: int, bounds: Bounds) -> Capture:
    """Reads a trace, or takes it from the second process if one has begun on this file.

    `head` is the part of the file that is already read, and its events begin at `start`.
    """
    if pieces := TRACE_HEAD_START.take(path):
        with suppress(ProcessLostError):
            return _capture(path, _collect_tables(pieces, file.raw.report))
    return _capture(path, _collect_tables(pieces_of(path, file, head, start, bounds), file.raw.report))


def rank_in_head(head: bytes) -> int | None:
    """Returns the rank if the start of a trace gives it, as most do. Files can then be grouped without being read."""
    match = re.search(rb'"distributedInfo"\s*:\s*\{[^{}\[]*?"rank"\s*:\s*"?(\d{1,9})\b', head)
    return int(match[1]) if match else None


class _Tables(NamedTuple):
    spans: pl.DataFrame
    gpu_work: pl.DataFrame
    memory: pl.DataFrame
    summary: Summary


def _collect_tables(pieces: Iterable[Piece], on_progress: Callable[[int], None]) -> _Tables:
    """Joins the pieces into tables, in the file's order. Rows without a time are left out, and counted as dropped.

    Each batch's query runs on another thread while the next pieces are made.
    """
    queued: list[tuple[Table, Future[pl.DataFrame]]] = []
    with ThreadPoolExecutor(1) as background:
        for piece in pieces:
            if isinstance(piece, Summary):
                summary = piece
                continue
            on_progress(piece.consumed)
            for batch in piece.batches:
                query = query_for(batch)
                if queued:  # Text would pile up if the queries fell behind.
                    queued[-1][1].result()
                queued.append((batch.table, background.submit(query.collect, engine="in-memory")))

    def joined(*tables: Table) -> pl.DataFrame:
        frames = [frame.result() for table, frame in queued if table in tables]
        return pl.concat(frames, rechunk=False) if frames else query_for(RowBatch(tables[0], {}, {})).collect()

    spans, gpu_work, memory = joined(Table.SPANS, Table.CALLS), joined(Table.GPU_WORK), joined(Table.MEMORY)
    untimed = spans["end_ns"].null_count() + gpu_work["end_ns"].null_count() + memory["time_ns"].null_count()
    if untimed:
        spans, gpu_work, memory = (
            spans.drop_nulls("end_ns"),
            gpu_work.drop_nulls("end_ns"),
            memory.drop_nulls("time_ns"),
        )
    return _Tables(
        spans, gpu_work, memory.filter(pl.col("size") > 0), summary._replace(dropped=summary.dropped + untimed)
    )


def _capture(path: Path, tables: _Tables) -> Capture:
    spans, launched, events, summary = tables
    events = events.sort("time_ns", maintain_order=True)
    if spans.is_empty() and events.is_empty() and launched.is_empty():
        raise _no_events_error(path, summary)
    base = pl.lit(_integer(summary.metadata["baseTimeNanoseconds"]) or 0, dtype=pl.Int64)
    # Names are replaced by numbers, so that each distinct one is repaired and masked only once.
    raw_names = pl.concat([spans["name"].unique(), launched["name"].unique()]).cast(pl.String).unique().sort()
    number = pl.col("name").cast(pl.Enum(raw_names)).to_physical().cast(pl.UInt32)
    spans, launched = spans.with_columns(number), launched.with_columns(number)
    restored = [restore_windows_path(name) for name in raw_names]
    texts = [masked(name) for name in restored]
    half_precision = spans["half_precision"].drop_nulls()
    names = pl.Series("name", texts, dtype=pl.String)
    event_stacks, stacks = attach_stacks(events, spans, texts)
    gpu_work = _gpu_work(launched, spans, names, _gpu_names(launched, events, summary.backend))
    distributed, gpus = summary.metadata["distributedInfo"], _gpus(summary.metadata["deviceProperties"])
    distributed = distributed if isinstance(distributed, dict) else {}
    return Capture(
        path=path,
        events=events.with_columns(pl.col("time_ns") + base, stack=event_stacks),
        stacks=stacks,
        spans=_spans(spans, names, launched).with_columns(pl.col("start_ns", "end_ns") + base).rechunk(),
        gpu_work=gpu_work.with_columns(pl.col("start_ns", "end_ns", "launch_ns", "launched_ns") + base).rechunk(),
        python_calls=python_calls(spans, texts).with_columns(pl.col("start_ns", "end_ns") + base),
        rank=_integer(distributed.get("rank"), _MAX_RANK),
        world_size=_integer(distributed.get("world_size"), _MAX_RANK) or None,
        main_device=gpu_work["device"].mode().cast(pl.String).sort()[0] if gpu_work.height else "cpu",
        capacities={
            f"{summary.backend}:{gpu.get('id', index)}": size
            for index, gpu in enumerate(gpus)
            if (size := _integer(gpu.get("totalGlobalMem"), IMPOSSIBLE_BYTES))
        },
        gpu_model=next((clean(gpu["name"]) for gpu in gpus if isinstance(gpu.get("name"), str)), None),
        contents=Contents(operators=True, operator_clock=True),
        half_precision=half_precision.any() if len(half_precision) else None,
        lacks_history=events.is_empty(),
        notes=tuple(_notes(summary, sum(map(ne, restored, raw_names)))),
    )


def _spans(spans: pl.DataFrame, names: pl.Series, launched: pl.DataFrame) -> pl.DataFrame:
    """Returns the host's spans as a table of `SPANS`."""
    kind, number = pl.col("kind"), pl.col("name")
    is_module = pl.lit(names.str.starts_with(MODULE_PREFIX)).gather(number)
    is_annotation = pl.lit(names.str.contains(f"^({ANNOTATION_NAME.pattern})")).gather(number)
    is_runtime = kind == SpanKind.RUNTIME.value

    def kind_literal(name: str) -> pl.Expr:
        return pl.lit(name, dtype=SPANS["kind"])

    return spans.filter((kind != SpanKind.PYTHON.value) | is_module).select(
        pl.lit(names.str.strip_prefix(MODULE_PREFIX).cast(pl.Categorical)).gather(number).alias("name"),
        pl.when(is_module)
        .then(kind_literal(MODULE))
        .when(is_annotation | (kind == SpanKind.ANNOTATION.value))
        .then(kind_literal(ANNOTATION))
        .when(is_runtime & pl.col("link").is_in(launched["link"].implode()))
        .then(kind_literal(LAUNCH))
        .when(is_runtime)
        .then(kind_literal(RUNTIME))
        .otherwise(kind_literal(OPERATOR))
        .alias("kind"),
        "thread",
        "start_ns",
        "end_ns",
        pl.when(~is_runtime).then("link").alias("sequence"),
        "shapes",
        "element",
        "causal",
    )


def _gpu_work(launched: pl.DataFrame, spans: pl.DataFrame, names: pl.Series, gpus: dict[int, str]) -> pl.DataFrame:
    """Returns the kernels and copies as a table of `GPU_WORK`, each with the runtime call that launched it."""
    name = pl.col("name")
    direction = pl.coalesce(*(pl.when(name.str.contains(words)).then(pl.lit(k)) for k, words in _DIRECTIONS.items()))
    bare_name = name.str.replace_all("(anonymous namespace)::", "", literal=True)
    numbers = launched["name"].unique()
    by_name = pl.DataFrame({"number": numbers, "name": names.gather(numbers)}).with_columns(
        name=bare_name,  # Later stages cut a name at its first bracket.
        direction=direction.fill_null(ON_DEVICE),
        communicates=communicates(bare_name),
        pinned=pl.when(name.str.contains("Pinned|Pageable")).then(name.str.contains("Pinned")),
    )
    launches = (
        spans.filter(kind=SpanKind.RUNTIME.value)
        .select("link", "thread", launch_ns="start_ns", launched_ns="end_ns")
        .unique("link", keep="first")
    )
    is_collective = pl.col("communicates") | pl.col("collective").is_not_null()
    kernel = pl.when(is_collective).then(pl.lit(COLLECTIVE)).otherwise(pl.lit(KERNEL))
    return (
        launched.rename({"name": "number"})
        .join(by_name, on="number", maintain_order="left")
        .join(launches, on="link", how="left", maintain_order="left")
        .with_columns(
            device=pl.col("gpu").replace_strict(gpus, return_dtype=pl.String) if gpus else pl.lit(None, pl.String),
            kind=pl.when("is_kernel").then(kernel).otherwise("direction"),
        )
        .select(*GPU_WORK)
        .cast(GPU_WORK)
    )


def _gpu_names(launched: pl.DataFrame, events: pl.DataFrame, backend: str) -> dict[int, str]:
    """Returns the device name for each GPU number among the kernels.

    ROCm numbers one GPU differently in its kernels and in its memory events, so a lone GPU takes the name that its
    memory has.
    """
    with_work = launched["gpu"].unique().to_list()
    with_memory = [name for name in events["device"].unique() if name != "cpu"]
    if len(with_work) == len(with_memory) == 1:
        return {with_work[0]: with_memory[0]}
    return {index: f"{backend}:{index}" for index in with_work}


def _gpus(properties: Any) -> Sequence[dict[str, Any]]:
    return [gpu for gpu in properties if isinstance(gpu, dict)] if isinstance(properties, list) else []


def _integer(value: Any, most: int = MAX_NS) -> int | None:
    """Returns a metadata value as an integer from 0 to `most`, or None if it is anything else."""
    if isinstance(value, str) and re.fullmatch("[0-9]{1,19}", value):
        value = int(value)
    return value if type(value) is int and 0 <= value <= most else None


def _no_events_error(path: Path, summary: Summary) -> TracekitError:
    if summary.event_count and not summary.truncated:
        cause = "the trace holds no operators, kernels or memory events of torch's"
    else:
        cause = "the trace is truncated before its first event" if summary.truncated else "the trace holds no events"
    return TracekitError(
        path, cause, "Check that the profiler's schedule reached an active step, and export the trace again"
    )


def _notes(summary: Summary, paths_restored: int) -> Iterator[Note]:
    yield from summary.damage
    if paths_restored:
        yield _REPAIRED_PATHS(count=paths_restored)
    if summary.dropped:
        yield _UNREADABLE_EVENTS(count=summary.dropped, at=summary.dropped_at)
    if summary.is_legacy:
        yield OLD_PROFILER()
    if summary.python_call_count > max(_MOSTLY_PYTHON_SHARE * summary.event_count, _MANY_PYTHON_CALLS):
        yield _MOSTLY_PYTHON()
