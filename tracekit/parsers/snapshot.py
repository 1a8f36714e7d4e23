"""Memory snapshots: the pickles of torch.cuda.memory._dump_snapshot()."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import itemgetter, ne
from pathlib import Path
from typing import Any, TypeGuard

import polars as pl

from tracekit import capture as c
from tracekit.errors import TracekitError, UnrelatedFileError
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.safe_pickle import HOW_TO_DUMP, load_data
from tracekit.parsers.snapshot_frames import FrameInterner
from tracekit.parsers.source import Source
from tracekit.parsers.text import clean

Record = dict[str, Any]

_ACTIONS = {
    "alloc": c.ALLOC,
    "free_requested": c.FREE,
    "free_completed": c.RELEASE,
    "segment_alloc": c.RESERVE,
    "segment_map": c.RESERVE,
    "segment_free": c.UNRESERVE,
    "segment_unmap": c.UNRESERVE,
    "oom": c.OOM,
}
_ACTION_CODES = {name: c.ACTIONS.index(action) for name, action in _ACTIONS.items()}
_ACTION_NAMES = pl.Series(c.ACTIONS, dtype=c.EVENTS["action"])
_RELEASE_CODE, _OOM_CODE = c.ACTIONS.index(c.RELEASE), c.ACTIONS.index(c.OOM)
_BATCH_ENTRIES = 16384
_MAX_SIZE = 1 << 50
_MAX_DEVICES = 1024
_RECORD_HISTORY = "call torch.cuda.memory._record_memory_history() before the model is built"


def read_snapshot(path: Path, file: io.BufferedReader[Source], bounds: Bounds) -> c.Capture:
    file.raw.limit = bounds.size_for(path.stat().st_size, pickled=True)
    snapshot = load_data(path, file, bounds)
    if isinstance(snapshot, list) and snapshot and isinstance(snapshot[0], dict) and "blocks" in snapshot[0]:
        snapshot = {"segments": snapshot}  # torch.cuda.memory_snapshot() gives only this list
    if not isinstance(snapshot, dict) or not {"segments", "device_traces"} & snapshot.keys():
        raise UnrelatedFileError(path, "a pickle, but not a memory snapshot", HOW_TO_DUMP)
    try:
        _check_counts(snapshot, file.raw.delivered)
        return _capture(path, snapshot)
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


def _check_counts(snapshot: Record, pickled_bytes: int) -> None:
    """A pickle can name one list a million times, and so describe far more than it holds."""
    blocks = sum(len(segment["blocks"]) for segment in snapshot.get("segments") or [])
    if blocks > pickled_bytes or len(snapshot.get("device_traces") or []) > _MAX_DEVICES:
        raise ValueError("it lists more blocks or devices than a file of its size can")


def _capture(path: Path, snapshot: Record) -> c.Capture:
    frames = FrameInterner()
    histories = enumerate(snapshot.get("device_traces") or [])
    parts = [_events(index, batch, frames) for index, entries in histories for batch in _drain(entries or [])]
    events = pl.concat([c.table(c.EVENTS), *parts], rechunk=True)
    raw_segments = snapshot.get("segments") or []
    segments, blocks = _segments(raw_segments), _blocks(raw_segments, frames)
    # A request that failed has no address, and may be absurd.
    for table in (events.select("action", "address", "size").filter(pl.col("action") != c.OOM), segments, blocks):
        if table["address"].has_nulls() or not table["size"].is_between(0, _MAX_SIZE).all():
            raise ValueError("an address or a size is missing or impossible")
    if any(table["size"].has_nulls() for table in (events, segments, blocks)):
        raise ValueError("a size is missing")
    settings = snapshot.get("allocator_settings") or {}
    expandable = settings.get("expandable_segments")
    if expandable is None and raw_segments:
        expandable = any(segment.get("is_expandable") for segment in raw_segments)
    return c.Capture(
        path=path,
        events=events,
        stacks=frames.stacks,
        spans=_annotations(snapshot.get("external_annotations") or []),
        segments=segments,
        blocks=blocks,
        expandable_segments=None if expandable is None else bool(expandable),
        allocator_settings=_allocator_settings(settings),
        missing_history=None if (events["action"] == c.ALLOC).any() else _RECORD_HISTORY,
    )


def _allocator_settings(settings: Record) -> dict[str, int | float | bool | str]:
    """Those that shape the cache, under the names that PYTORCH_CUDA_ALLOC_CONF gives them."""
    found = {key: settings.get(key) for key in ("expandable_segments", "garbage_collection_threshold")}
    limit, divisions = settings.get("max_split_size"), settings.get("roundup_power2_divisions")
    if isinstance(limit, int):
        found["max_split_size_mb"] = limit >> 20 if 0 < limit < _MAX_SIZE else "unlimited"
    if isinstance(divisions, dict):
        found["roundup_power2_divisions"] = max((n for n in divisions.values() if isinstance(n, int)), default=0)
    return {key: value for key, value in found.items() if isinstance(value, str | bool) or _is_modest(value)}


def _is_modest(value: object) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and abs(value) < _MAX_SIZE


def _drain(entries: list[Record]) -> Iterator[list[Record]]:
    """Batches that stay in the CPU's cache while each column is read, and are freed as the table grows."""
    entries.reverse()
    while entries:
        batch = entries[: -_BATCH_ENTRIES - 1 : -1]
        del entries[-_BATCH_ENTRIES:]
        yield batch


def _events(device: int, entries: list[Record], frames: FrameInterner) -> pl.DataFrame:
    codes = list(map(_ACTION_CODES.get, map(itemgetter("action"), entries)))
    if None in codes:  # an action that this release does not know may put anything in its fields
        entries = [entry for entry, code in zip(entries, codes, strict=True) if code is not None]
        codes = [code for code in codes if code is not None]

    def column(key: str, rows: Iterable[Record] = entries) -> list[Any]:
        return list(map(dict.get, rows, repeat(key)))  # twice as fast as a comprehension

    # A release carries the stack of whoever noticed it, which says nothing about the block.
    has_stack = map(ne, codes, repeat(_RELEASE_CODE))
    stacks = pl.Series(frames.stacks_of(column("frames", compress(entries, has_stack))), dtype=pl.UInt32)
    action = pl.Series(codes, dtype=pl.UInt8)
    return c.table(
        c.EVENTS,
        len(entries),
        device=pl.repeat(f"cuda:{device}", len(entries), dtype=pl.Categorical, eager=True),
        action=_ACTION_NAMES.gather(action),
        address=column("addr"),
        size=column("size"),
        stream=column("stream"),
        time_ns=pl.Series(column("time_us"), dtype=pl.Int64) * 1000,
        stack=pl.zeros(len(entries), pl.UInt32, eager=True).scatter(
            action.ne_missing(_RELEASE_CODE).arg_true(), stacks
        ),
        **({"device_free": column("device_free")} if _OOM_CODE in codes else {}),
    )


def _segments(segments: list[Record]) -> pl.DataFrame:
    return c.table(
        c.SEGMENTS,
        device=[_device(segment) for segment in segments],
        address=[segment["address"] for segment in segments],
        size=[segment["total_size"] for segment in segments],
        private=[any(segment.get("segment_pool_id") or ()) for segment in segments],
    )


def _blocks(segments: list[Record], frames: FrameInterner) -> pl.DataFrame:
    rows: dict[str, list[Any]] = {name: [] for name in c.BLOCKS}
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
    return c.table(c.BLOCKS, 0, **rows | {"stack": frames.stacks_of(rows["stack"])})


def _device(segment: Record) -> str:
    return f"cuda:{int(segment.get('device', 0))}"


def _annotations(marks: list[Record]) -> pl.DataFrame:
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
    return c.table(c.SPANS, len(spans), name=names, kind=[c.ANNOTATION] * len(spans), start_ns=starts, end_ns=ends)
