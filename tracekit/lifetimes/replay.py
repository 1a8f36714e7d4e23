"""Replays one device's events into one row per allocation.

An instant is a position in the device's events: an allocation holds memory at instant t when `born <= t < released`.
Position -1 is the moment before the first event.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import polars as pl

from tracekit.evidence.capture import ALLOC, BLOCKS, FREE, RELEASE, RESERVE, UNRESERVE, Capture, table_of
from tracekit.vocabulary.frames import NO_STACK
from tracekit.vocabulary.instants import BEFORE, NEVER

LIFETIMES = pl.Schema(
    {
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "stream": pl.UInt64(),
        "born": pl.Int64(),
        "freed": pl.Int64(),  # the program let go
        "released": pl.Int64(),  # the allocator could reuse it
        "stack": pl.UInt32(),
        "free_stack": pl.UInt32(),
    }
)

# A block's events come in this order, and any of them may be missing.
_ALLOCATED, _FREED, _RELEASED = range(3)
_ABOVE_ANY_ADDRESS = 1 << 63
# Freeing stacks count as mere repeats of the allocating ones only if this many are. It is chosen to rule out chance.
_MIN_REPEATED_STACKS = 20


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """One device's events, the allocations that they make, and its levels of memory over time."""

    events: pl.DataFrame
    allocations: pl.DataFrame
    # These hold the bytes after each event, with the level before the first one in front: index = position + 1.
    allocated: pl.Series
    reserved: pl.Series | None
    # Whether memory from before the first event is counted. The host's totals start at zero with the profiler.
    knows_older: bool
    # Whether the capture's own totals disagree with its events.
    has_gaps: bool

    def peak(self) -> int:
        """Returns the first instant at which the allocated bytes are highest."""
        return (self.allocated.arg_max() or 0) - 1

    def peak_reserved(self) -> int | None:
        """Returns the most that was ever reserved, or None if the capture does not show it."""
        return None if self.reserved is None else int(self.reserved.top_k(1)[0])

    def allocated_at(self, instant: int) -> int:
        return int(self.allocated[instant + 1])

    def reserved_at(self, instant: int) -> int | None:
        return None if self.reserved is None else int(self.reserved[instant + 1])


def bytes_of(rows: pl.DataFrame) -> int:
    """Sums the sizes in a table of blocks."""
    return int(rows["size"].sum())


def live_at(instant: int) -> pl.Expr:
    """Selects the allocations that hold memory at an instant."""
    return (pl.col("born") <= instant) & (pl.col("released") > instant)


def instant_of(time_ns: int | None, times: pl.Series) -> int:
    """Returns the last event at or before a time. Where either has no clock, it is the end of the history."""
    return len(times) if time_ns is None or times.has_nulls() else int((times <= time_ns).sum()) - 1


def replay(capture: Capture, device: str) -> Lifetimes:
    """Pairs one device's allocations with their frees, and works out its levels after each event."""
    on_device = pl.col("device") == device
    events = capture.events.filter(on_device).drop("device").with_columns(position=pl.int_range(pl.len()))
    paired = _pair_events(events)
    older = _older_blocks(events, paired, capture.blocks.filter(on_device))
    allocations = pl.concat([older, paired]).sort("born", maintain_order=True)
    replayed = _allocated_levels(allocations, events.height)
    counted = pl.concat([replayed[:1], events["total_allocated"]])
    # The allocator's own count outranks the replay, and stands in for any events that were lost.
    drift = (counted - replayed).forward_fill()
    has_segments = capture.segments.height > 0 or (events["action"] == UNRESERVE).any()
    return Lifetimes(
        events=events,
        allocations=allocations,
        allocated=(replayed + drift).clip(0),
        reserved=None if device == "cpu" else _reserved_levels(events, capture.segments.filter(on_device)),
        knows_older=device != "cpu" and (has_segments or events["total_allocated"].is_not_null().any()),
        has_gaps=drift[-1] != 0,
    )


def _pair_events(events: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each block that has an event, by pairing the consecutive events at each address."""
    action, position = pl.col("action"), pl.col("position")
    events = events.filter(action.is_in([ALLOC, FREE, RELEASE]))
    key = _pair_by_size(events) if events["address"].has_nulls() else events["address"]
    stage = pl.when(action == ALLOC).then(_ALLOCATED).when(action == FREE).then(_FREED).otherwise(_RELEASED)
    ordered = (
        events.lazy()
        .select("address", "size", "stream", "stack", "position", key=pl.lit(key), stage=stage)
        .sort("key", maintain_order=True)
    )

    def next_of_key(column: str, ahead: int) -> pl.Expr:
        return pl.when(pl.col("key").shift(-ahead) == pl.col("key")).then(pl.col(column).shift(-ahead))

    stage, following = pl.col("stage"), next_of_key("stage", 1)
    starts = ((pl.col("key").shift() != pl.col("key")) | (stage <= stage.shift())).fill_null(True)
    # An address handed out again while live lost its free event; the old block ends there.
    freed = pl.when(stage == _ALLOCATED).then(next_of_key("position", 1)).otherwise(position)
    released = (
        pl.when((stage == _ALLOCATED) & (following == _FREED) & (next_of_key("stage", 2) == _RELEASED))
        .then(next_of_key("position", 2))
        .when((stage == _FREED) & (following == _RELEASED))
        .then(next_of_key("position", 1))
    )
    # Where releases are recorded, a block freed last at its address and not released is still pending.
    last_free = pl.when(stage == _ALLOCATED).then((following == _FREED) & next_of_key("stage", 2).is_null())
    pending = last_free.otherwise((stage == _FREED) & following.is_null()) & (stage == _RELEASED).any()
    paired = (
        ordered.select(
            "address",
            "size",
            "stream",
            born=pl.when(stage == _ALLOCATED).then(position).otherwise(BEFORE),
            freed=freed.fill_null(NEVER),
            released=pl.when(pending).then(NEVER).otherwise(pl.coalesce(released, freed, NEVER)),
            stack=pl.when(stage == _ALLOCATED).then("stack").otherwise(NO_STACK),
            free_stack=pl.when(stage == _FREED)
            .then("stack")
            .when((stage == _ALLOCATED) & (following == _FREED))
            .then(next_of_key("stack", 1))
            .otherwise(NO_STACK),
            starts=starts,
        )
        .filter("starts")
        .drop("starts")
        .collect()
    )
    return _without_repeated_free_stacks(paired.cast(LIFETIMES))


def _pair_by_size(events: pl.DataFrame) -> pl.Series:
    """Invents the addresses that the oldest traces lack, so that a free ends the newest block of its size."""
    live: defaultdict[int, list[int]] = defaultdict(list)
    keys = []
    for index, (action, size, address) in enumerate(events.select("action", "size", "address").iter_rows()):
        stand_in = _ABOVE_ANY_ADDRESS + index
        if address is None and action == ALLOC:
            live[size].append(stand_in)
        elif address is None and live[size]:
            stand_in = live[size].pop()
        keys.append(stand_in if address is None else address)
    return pl.Series(keys, dtype=pl.UInt64)


def _without_repeated_free_stacks(allocations: pl.DataFrame) -> pl.DataFrame:
    """Clears the freeing stacks if they only repeat the allocating ones, as they do with context="alloc"."""
    stack, free_stack = pl.col("stack"), pl.col("free_stack")
    ended = allocations.filter((pl.col("freed") != NEVER) & (pl.col("born") != BEFORE) & (stack != NO_STACK))
    if ended.height < _MIN_REPEATED_STACKS or not (ended["stack"] == ended["free_stack"]).all():
        return allocations
    # A block from before the history has no allocating stack, and takes the one that its free repeats.
    return allocations.with_columns(stack=pl.max_horizontal(stack, free_stack), free_stack=pl.lit(NO_STACK, pl.UInt32))


def _older_blocks(events: pl.DataFrame, paired: pl.DataFrame, blocks: pl.DataFrame) -> pl.DataFrame:
    """Returns the memory that is older than the capture and that no event touches.

    A snapshot lists those blocks in its final state. A trace gives only a total, which becomes one block.
    """
    older = blocks.join(paired.select("address"), on="address", how="anti", maintain_order="left")
    counted = events.filter(pl.col("total_allocated").is_not_null()).head(1)
    if counted.height:
        explained = bytes_of(paired.filter(live_at(counted["position"][0])))
        # Blocks that appear later only as a free were part of that total, unless events were lost.
        if (rest := counted["total_allocated"][0] - explained) > 0:
            older = table_of(BLOCKS, 1, size=[rest], stack=[NO_STACK])
    lifetime = {"born": BEFORE, "freed": NEVER, "released": NEVER, "free_stack": NO_STACK, "stream": None}
    return (
        older.with_columns(**{name: pl.lit(value) for name, value in lifetime.items()})
        .select(*LIFETIMES)
        .cast(LIFETIMES)
    )


def _allocated_levels(allocations: pl.DataFrame, event_count: int) -> pl.Series:
    """Returns the allocated bytes before the first event and after each one."""
    recorded, ended = allocations.filter(pl.col("born") != BEFORE), allocations.filter(pl.col("released") != NEVER)
    gains, losses = (pl.zeros(event_count + 1, pl.Int64, eager=True) for _ in range(2))
    # Each event begins at most one lifetime and ends at most one.
    gains.scatter(recorded["born"] + 1, recorded["size"])
    losses.scatter(ended["released"] + 1, ended["size"])
    return (gains - losses).cum_sum() + (bytes_of(allocations) - bytes_of(recorded))


def _reserved_levels(events: pl.DataFrame, segments: pl.DataFrame) -> pl.Series | None:
    """Returns the reserved bytes before the first event and after each one, or None if the capture does not say."""
    totals = events["total_reserved"]
    if (totals > 0).any():
        return pl.concat([totals[:1], totals]).forward_fill().backward_fill()
    action, size = pl.col("action"), pl.col("size")
    change = pl.when(action == RESERVE).then(size).when(action == UNRESERVE).then(-size).otherwise(0)
    changes = events.select(change).to_series()
    if segments.is_empty() and not (changes != 0).any():
        return None
    # The final segments are known, so earlier levels come from undoing events, wherever history begins.
    levels = pl.concat([pl.Series([0]), changes.cum_sum()])
    opening: int = max(bytes_of(segments) - levels[-1], -levels.bottom_k(1)[0])
    return levels + opening
