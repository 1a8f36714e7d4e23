"""Chrome traces: the JSON of torch.profiler's export_chrome_trace()."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from operator import ne
from pathlib import Path
from typing import Any

import polars as pl

from tracekit import capture as c
from tracekit.errors import TracekitError
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.source import Source
from tracekit.parsers.text import clean
from tracekit.parsers.trace_repair import restored_path
from tracekit.parsers.trace_stacks import ANNOTATION_NAME, MODULE_PREFIX, SpanKind, attach_stacks
from tracekit.parsers.trace_stream import EventStream
from tracekit.parsers.trace_tables import Tables
from tracekit.parsers.trace_times import MAX_NS
from tracekit.units import plural

_RECORD_MEMORY = "add profile_memory=True to the profiler: torch.profiler.profile(..., profile_memory=True)"
_COLLECTIVE = r"(?i)^(void )?(\w+::)*(nccl|rccl|msccl|oneccl|xccl|hccl)"
# CUDA, ROCm and XPU each have their own words.
_DIRECTIONS = {
    c.TO_DEVICE: r"HtoD|[HM]2D|HostToDevice",
    c.TO_HOST: r"DtoH|D2[HM]|DeviceToHost",
    c.COLLECTIVE: r"PtoP|P2P",
}
_MOSTLY_PYTHON = 0.98
_MANY_PYTHON_CALLS = 500_000
_MAX_RANK = 999_999_999


def read_trace(path: Path, file: io.BufferedReader[Source], head: bytes, start: int, bounds: Bounds) -> c.Capture:
    stream, tables = EventStream(path, file, head, start, bounds), Tables()
    for batch in stream:
        tables.add(batch)
    spans, launched = tables.spans.table(), tables.activities.table()
    events = pl.concat(tables.memory).sort("time_ns", maintain_order=True)
    if spans.is_empty() and events.is_empty() and launched.is_empty():
        raise _empty(path, stream, tables)
    base = pl.lit(_integer(stream.metadata("baseTimeNanoseconds")) or 0, dtype=pl.Int64)
    texts = [restored_path(name) for name in tables.names]
    names = pl.Series("name", texts, dtype=pl.String)
    event_stacks, stacks = attach_stacks(events, spans, texts)
    activities = _activities(launched, spans, names, _gpu_names(launched, events, tables.backend))
    distributed, gpus = stream.metadata("distributedInfo"), _gpus(stream.metadata("deviceProperties"))
    distributed = distributed if isinstance(distributed, dict) else {}
    return c.Capture(
        path=path,
        events=events.with_columns(pl.col("time_ns") + base, stack=event_stacks),
        stacks=stacks,
        spans=_spans(spans, names, launched, tables).with_columns(pl.col("start_ns", "end_ns") + base),
        activities=activities.with_columns(pl.col("start_ns", "end_ns", "launch_ns") + base),
        rank=_integer(distributed.get("rank"), _MAX_RANK),
        world_size=_integer(distributed.get("world_size"), _MAX_RANK) or None,
        main_device=activities["device"].mode().cast(pl.String).sort()[0] if activities.height else "cpu",
        capacities={
            f"{tables.backend}:{gpu.get('id', index)}": size
            for index, gpu in enumerate(gpus)
            if (size := _integer(gpu.get("totalGlobalMem"), 1 << 50))
        },
        gpu_model=next((clean(gpu["name"]) for gpu in gpus if isinstance(gpu.get("name"), str)), None),
        rounded_sizes=True,
        half_precision=tables.half_precision,
        missing_history=_RECORD_MEMORY if events.is_empty() else None,
        notes=tuple(_notes(stream, tables, spans, sum(map(ne, texts, tables.names)))),
    )


def rank_in_head(head: bytes) -> int | None:
    """Most traces give their rank before their events, which lets files be grouped without being read."""
    match = re.search(rb'"distributedInfo"\s*:\s*\{[^{}\[]*?"rank"\s*:\s*"?(\d{1,9})\b', head)
    return int(match[1]) if match else None


def _spans(spans: pl.DataFrame, names: pl.Series, launched: pl.DataFrame, tables: Tables) -> pl.DataFrame:
    shapes = pl.Series([b"".join(text.split()).decode() for text in tables.shapes], dtype=pl.Categorical)
    kind, number = pl.col("kind"), pl.col("name")
    is_module = pl.lit(names.str.starts_with(MODULE_PREFIX)).gather(number)
    is_annotation = pl.lit(names.str.contains(f"^({ANNOTATION_NAME.pattern})")).gather(number)
    is_runtime = kind == SpanKind.RUNTIME.value

    def called(name: str) -> pl.Expr:
        return pl.lit(name, dtype=c.SPANS["kind"])

    return spans.filter((kind != SpanKind.PYTHON.value) | is_module).select(
        pl.lit(names.str.strip_prefix(MODULE_PREFIX).cast(pl.Categorical)).gather(number).alias("name"),
        pl.when(is_module)
        .then(called(c.MODULE))
        .when(is_annotation | (kind == SpanKind.ANNOTATION.value))
        .then(called(c.ANNOTATION))
        .when(is_runtime & pl.col("link").is_in(launched["link"].implode()))
        .then(called(c.LAUNCH))
        .when(is_runtime)
        .then(called(c.RUNTIME))
        .otherwise(called(c.OPERATOR))
        .alias("kind"),
        "thread",
        "start_ns",
        "end_ns",
        pl.when(~is_runtime).then("link").alias("sequence"),
        pl.lit(shapes).gather(pl.col("shapes")).alias("shapes"),
    )


def _activities(launched: pl.DataFrame, spans: pl.DataFrame, names: pl.Series, gpus: dict[int, str]) -> pl.DataFrame:
    name = pl.col("name")
    direction = pl.coalesce(*(pl.when(name.str.contains(words)).then(pl.lit(k)) for k, words in _DIRECTIONS.items()))
    numbers = launched["name"].unique()
    meanings = pl.DataFrame({"number": numbers, "name": names.gather(numbers)}).with_columns(
        direction=direction.fill_null(c.ON_DEVICE),
        collective=name.str.contains(_COLLECTIVE),
        pinned=pl.when(name.str.contains("Pinned|Pageable")).then(name.str.contains("Pinned")),
    )
    launches = (
        spans.filter(kind=SpanKind.RUNTIME.value)
        .select("link", "thread", launch_ns="start_ns")
        .unique("link", keep="first")
    )
    kernel = pl.when("collective").then(pl.lit(c.COLLECTIVE)).otherwise(pl.lit(c.KERNEL))
    return (
        launched.rename({"name": "number"})
        .join(meanings, on="number", maintain_order="left")
        .join(launches, on="link", how="left", maintain_order="left")
        .with_columns(
            device=pl.col("gpu").replace_strict(gpus, return_dtype=pl.String) if gpus else pl.lit(None, pl.String),
            kind=pl.when("is_kernel").then(kernel).otherwise("direction"),
        )
        .select(*c.ACTIVITIES)
        .cast(c.ACTIVITIES)
    )


def _gpu_names(launched: pl.DataFrame, events: pl.DataFrame, backend: str) -> dict[int, str]:
    """ROCm numbers one GPU differently in its kernels and in its memory events."""
    busy = launched["gpu"].unique().to_list()
    holding = [name for name in events["device"].unique() if name != "cpu"]
    if len(busy) == len(holding) == 1:
        return {busy[0]: holding[0]}
    return {index: f"{backend}:{index}" for index in busy}


def _gpus(properties: Any) -> Sequence[dict[str, Any]]:
    return [gpu for gpu in properties if isinstance(gpu, dict)] if isinstance(properties, list) else []


def _integer(value: Any, most: int = MAX_NS) -> int | None:
    if isinstance(value, str) and re.fullmatch("[0-9]{1,19}", value):
        value = int(value)
    return value if type(value) is int and 0 <= value <= most else None


def _empty(path: Path, stream: EventStream, tables: Tables) -> TracekitError:
    if tables.event_count and not stream.truncated:
        cause = "the trace holds no operators, kernels or memory events of torch's"
    else:
        cause = "the trace is truncated before its first event" if stream.truncated else "the trace holds no events"
    return TracekitError(
        path, cause, "Check that the profiler's schedule reached an active step, and export the trace again"
    )


def _notes(stream: EventStream, tables: Tables, spans: pl.DataFrame, paths_restored: int) -> Iterator[str]:
    if stream.truncated:
        yield (
            f"The trace is truncated at byte {stream.bytes_read:,}: it was read to its last whole event, "
            "and the true peak may be missing."
        )
    elif stream.cut_after_events():
        yield "The trace is truncated after its last event. Only metadata can be missing."
    elif stream.damaged_outside():
        yield "The JSON around the events is damaged. The events, and the metadata that could be read, were used."
    if stream.repaired:
        yield f"Repaired {plural(stream.repaired, 'event')} with text that JSON does not allow{stream.first_damage()}."
    if paths_restored:
        yield f"Repaired {plural(paths_restored, 'Windows path')} whose backslashes had been read as escapes."
    if dropped := stream.dropped + tables.dropped + tables.spans.untimed + tables.activities.untimed:
        yield (
            f"Left out {plural(dropped, 'event')} that could not be "
            f"read{stream.first_damage() * (not stream.repaired)}."
        )
    if tables.legacy:
        yield "The trace is from the profiler before Kineto: it has no memory events, copies or collectives."
    python = (spans["kind"] == SpanKind.PYTHON.value).sum() + tables.built_in_calls
    if python > max(_MOSTLY_PYTHON * tables.event_count, _MANY_PYTHON_CALLS):
        yield "Python calls are nearly all of the trace. Keep imports and set-up outside the profiled steps."
