"""Memory snapshots: the pickles of torch.cuda.memory._dump_snapshot()."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeGuard

import polars as pl

from tracekit.errors import TracekitError
from tracekit.evidence.capture import (
    ALLOC,
    ANNOTATION,
    BLOCKS,
    EVENTS,
    FREE,
    OOM,
    RELEASE,
    RESERVE,
    SEGMENTS,
    SPANS,
    UNRESERVE,
    Capture,
    Contents,
    table_of,
)
from tracekit.evidence.job import SETTINGS_AS_WRITTEN
from tracekit.evidence.stacks import Stacks, python_frame
from tracekit.parsers.bounds import IMPOSSIBLE_BYTES, Bounds
from tracekit.parsers.second_process import ProcessLostError
from tracekit.parsers.snapshot.head_start import SNAPSHOT_HEAD_START
from tracekit.parsers.snapshot.pieces import (
    RELEASE_CODE,
    TORCH_ACTIONS,
    FinalState,
    HistoryBatch,
    RawStack,
    Record,
    StackInterner,
    load_snapshot,
    pieces_of,
)
from tracekit.parsers.snapshot.safe_pickle import HOW_TO_DUMP
from tracekit.parsers.source import Source
from tracekit.parsers.text import clean
from tracekit.vocabulary.frames import Frame, Kind

_ACTIONS = {
    "alloc": ALLOC,
    "free_requested": FREE,
    "free_completed": RELEASE,
    "segment_alloc": RESERVE,
    "segment_map": RESERVE,
    "segment_free": UNRESERVE,
    "segment_unmap": UNRESERVE,
    "oom": OOM,
}
_ACTION_OF_CODE = pl.Series([_ACTIONS[name] for name in TORCH_ACTIONS], dtype=EVENTS["action"])

_RESERVED_CHANGE = {"segment_alloc": 1, "segment_free": -1}

_SETTINGS_CHARACTERS = 400  # This is chosen, well above the length of all the options together.

_NATIVE_FILE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|h|hpp|S|inc|o)$|\.so(\.\d+){0,4}$|^<(artificial|built-in)>$")
# These C++ frames are operators. They are renamed as a trace names them so that one rule serves both.
_OPERATORS = (
    (re.compile(r"at::_ops::(\w{1,80}?)(?:_(?:dim_|dtype|[A-Z])\w{0,80})?::call\b"), r"aten::\1"),
    (re.compile(r"torch::autograd::generated::(\w+)::apply\b"), r"\1"),
    (re.compile(r"(torch::autograd::AccumulateGrad)::apply\b"), r"\1"),
    (
        re.compile(r"torch::autograd::Engine::(evaluate_function|thread_main)\b"),
        "autograd::engine::evaluate_function",
    ),
)


def read_snapshot(path: Path, file: io.BufferedReader[Source], bounds: Bounds) -> Capture:
    """Reads a snapshot, or takes it from the second process if one has begun on this file."""
    try:
        if pieces := SNAPSHOT_HEAD_START.take(path):
            with suppress(ProcessLostError):
                return _capture(path, pieces)
        return _capture(path, pieces_of(load_snapshot(path, file, bounds), file.raw.delivered))
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
        pl.exceptions.PolarsError,
    ) as error:
        detail = f"no {error} key" if isinstance(error, KeyError) else str(error).partition("\n")[0][:80]
        raise TracekitError(path, f"the snapshot is malformed ({detail})", HOW_TO_DUMP) from error


def _capture(path: Path, pieces: Iterable[HistoryBatch | FinalState]) -> Capture:
    stacks, parts = Stacks(), [table_of(EVENTS)]
    for piece in pieces:
        if isinstance(piece, HistoryBatch):
            parts.append(_events(piece))
        else:
            snapshot, stack_of_list = piece.snapshot, pl.Series(_add_stacks(stacks, piece.frame_lists), dtype=pl.UInt32)
    events = pl.concat(parts, rechunk=True)
    events = events.with_columns(stack=stack_of_list.gather(events["stack"]))
    raw_segments = snapshot.get("segments") or []
    segments, blocks = _segments(raw_segments), _blocks(raw_segments, stacks)
    # A request that failed has no address, and may be absurd.
    for table in (events.select("action", "address", "size").filter(pl.col("action") != OOM), segments, blocks):
        if table["address"].has_nulls() or not table["size"].is_between(0, IMPOSSIBLE_BYTES).all():
            raise ValueError("an address or a size is missing or impossible")
    if any(table["size"].has_nulls() for table in (events, segments, blocks)):
        raise ValueError("a size is missing")
    settings = snapshot.get("allocator_settings") or {}
    expandable = settings.get("expandable_segments")
    if expandable is None and raw_segments:
        expandable = any(segment.get("is_expandable") for segment in raw_segments)
    return Capture(
        path=path,
        events=events,
        stacks=stacks,
        contents=Contents(streams=True, requested_sizes=True, older_blocks=True, running_lines=True),
        spans=_annotations(snapshot.get("external_annotations") or []),
        segments=segments,
        blocks=blocks,
        expandable_segments=None if expandable is None else bool(expandable),
        allocator_settings=_allocator_settings(settings),
        pinned_peak=pinned_peak(snapshot),
        lacks_history=not (events["action"] == ALLOC).any(),
    )


def _allocator_settings(settings: Record) -> dict[str, int | float | bool | str]:
    """Returns the settings that affect the cache, under the names that PYTORCH_CUDA_ALLOC_CONF gives them."""
    found = {key: settings.get(key) for key in ("expandable_segments", "garbage_collection_threshold")}
    limit, divisions = settings.get("max_split_size"), settings.get("roundup_power2_divisions")
    if isinstance(limit, int):
        found["max_split_size_mb"] = limit >> 20 if 0 < limit < IMPOSSIBLE_BYTES else "unlimited"
    if isinstance(divisions, dict):
        found["roundup_power2_divisions"] = max((n for n in divisions.values() if isinstance(n, int)), default=0)
    if isinstance(written := settings.get("PYTORCH_CUDA_ALLOC_CONF"), str):
        found[SETTINGS_AS_WRITTEN] = clean(written)[:_SETTINGS_CHARACTERS]
    return {key: value for key, value in found.items() if isinstance(value, str | bool) or _is_plausible_number(value)}


def _is_plausible_number(value: object) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and abs(value) < IMPOSSIBLE_BYTES


def _events(entries: HistoryBatch) -> pl.DataFrame:
    """Returns a batch as a table. Its `stack` has the interner's numbers, which `_capture` translates."""
    count, codes = len(entries.codes), pl.Series(entries.codes, dtype=pl.UInt8)
    frame_lists = pl.Series(entries.frame_lists, dtype=pl.UInt32)
    return table_of(
        EVENTS,
        count,
        device=pl.repeat(f"cuda:{entries.device}", count, dtype=pl.Categorical, eager=True),
        action=_ACTION_OF_CODE.gather(codes),
        address=entries.addresses,
        size=entries.sizes,
        stream=entries.streams,
        time_ns=pl.Series(entries.times_us, dtype=pl.Int64) * 1000,
        stack=pl.zeros(count, pl.UInt32, eager=True).scatter(codes.ne_missing(RELEASE_CODE).arg_true(), frame_lists),
        **({"device_free": entries.device_free} if entries.device_free else {}),
    )


def _segments(segments: list[Record]) -> pl.DataFrame:
    return table_of(
        SEGMENTS,
        device=[_device(segment) for segment in segments],
        address=[segment["address"] for segment in segments],
        size=[segment["total_size"] for segment in segments],
        private=[any(segment.get("segment_pool_id") or ()) for segment in segments],
        pool=[str(segment.get("segment_pool_id")) for segment in segments],
    )


def _blocks(segments: list[Record], stacks: Stacks) -> pl.DataFrame:
    """Returns the blocks that were in use when the snapshot was taken."""
    rows: dict[str, list[Any]] = {name: [] for name in BLOCKS}
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                # Until torch 2.1 a block had no address, and kept its frames under "history".
                older = (block.get("history") or [{}])[0]
                rows["device"].append(_device(segment))
                rows["address"].append(block.get("address", address))
                rows["size"].append(block.get("requested_size") or older.get("real_size") or block["size"])
                rows["stack"].append(block.get("frames") or older.get("frames"))
            address += block["size"]
    interner = StackInterner()
    numbers = interner.numbers_of(rows["stack"])
    stack_of_list = _add_stacks(stacks, interner.distinct)
    return table_of(BLOCKS, 0, **rows | {"stack": [stack_of_list[number] for number in numbers]})


def _device(segment: Record) -> str:
    return f"cuda:{int(segment.get('device', 0))}"


def _annotations(marks: list[Record]) -> pl.DataFrame:
    """Pairs the START and END marks of record_function() into spans."""
    opened: defaultdict[str, list[int]] = defaultdict(list)
    spans = []
    for mark in marks:
        name, time_us = mark.get("name"), mark.get("time_us")
        if not isinstance(name, str) or not isinstance(time_us, int):
            continue
        name, time_ns = clean(name), time_us * 1000
        if mark.get("stage") == "START":
            opened[name].append(time_ns)
        elif opened[name]:
            spans.append((name, opened[name].pop(), time_ns))
    names, starts, ends = ([span[column] for span in spans] for column in range(3))
    return table_of(SPANS, len(spans), name=names, kind=[ANNOTATION] * len(spans), start_ns=starts, end_ns=ends)


def _add_stacks(stacks: Stacks, raw_stacks: Iterable[RawStack]) -> list[int]:
    """Adds stacks to the table and returns their numbers. Each distinct frame is parsed only once."""

    @cache
    def number_of(raw: tuple[Any, Any, Any]) -> int:
        return stacks.add_frame(_parse_frame(*raw))

    return [stacks.add(map(number_of, raw)) for raw in raw_stacks]


def _parse_frame(name: str, file: str, line: object) -> Frame:
    """Returns a Python frame, an operator, or any other C++ frame."""
    name, file = clean(name), clean(file).replace("\\", "/")
    if not _NATIVE_FILE.search(file):
        # torch writes 2^64 - 1 for a line that it does not know.
        return python_frame(name, file, line if isinstance(line, int) and 0 < line < 1 << 31 else 0)
    for pattern, operator in _OPERATORS:
        if match := pattern.match(name):
            return Frame(Kind.OPERATOR, match.expand(operator))
    return Frame(Kind.NATIVE, name, file)


def pinned_peak(snapshot: dict[str, Any]) -> int | None:
    """Returns the most pinned host memory that torch held, or None if the snapshot shows none.

    It works back from the final state, since a history may lack its start.
    """
    held = peak = sum(int(segment["total_size"]) for segment in snapshot.get("host_segments") or [])
    for entry in reversed(snapshot.get("host_traces") or []):
        if entry["action"] in _RESERVED_CHANGE:
            held -= _RESERVED_CHANGE[entry["action"]] * int(entry["size"])
            peak = max(peak, held)
    return peak if 0 < peak < IMPOSSIBLE_BYTES else None
