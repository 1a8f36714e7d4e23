"""The allocator's segments as they were at one instant, and the blocks inside them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from tracekit.allocator.replay import options_of
from tracekit.allocator.sizes import SMALL_REQUEST, block_for
from tracekit.evidence.capture import RESERVE, UNRESERVE
from tracekit.memory.labelled import Memory


@dataclass(frozen=True)
class Segment:
    address: int
    size: int
    private: bool = False  # of a CUDA graph or a MemPool
    # Each block has its offset within the segment, its size and its category. They are in the order of addresses.
    blocks: list[tuple[int, int, str]] = field(default_factory=list)
    expandable: bool = False

    def holes(self) -> Iterator[int]:
        """Yields the size of each free stretch between the blocks."""
        cursor, swallowed = 0, 0
        for offset, size, _ in [*self.blocks, (self.size, 0, "")]:
            if offset - cursor > swallowed:
                yield offset - cursor
            cursor = max(cursor, offset + size)
            # A large block swallows a remainder too small to split off, which only looks like a hole.
            # In an expandable segment every remainder is split off.
            swallowed = SMALL_REQUEST if size > SMALL_REQUEST and not self.expandable else 0

    def remainders(self) -> int:
        """Returns the bytes that large blocks keep beyond their rounded sizes."""
        return self.size - sum(size for _, size, _ in self.blocks) - sum(self.holes())


def power2_divisions(memory: Memory) -> int:
    """Returns the allocator's roundup_power2_divisions where the recorded sizes leave that rounding out, or else 0."""
    if not memory.capture.contents.requested_sizes:
        return 0
    return options_of(memory.capture.allocator_settings, expandable=None).power2_divisions


def segments_at(memory: Memory, instant: int) -> list[Segment]:
    """Returns the segments at an instant, by address. The list is empty for a capture that has no segments."""
    extents = _extents_at(memory, instant)
    live = memory.live(instant).filter(~pl.col("failed")).drop_nulls("address").sort("address")
    private = set(memory.capture.segments.filter("private", device=memory.device)["address"])
    divisions, segments = power2_divisions(memory), []
    for start, stop in extents:
        first, last = live["address"].search_sorted(pl.Series([start, stop], dtype=pl.UInt64), "left")
        inside = live[first:last].select("address", "size", "category").iter_rows()
        blocks = [
            (address - start, min(block_for(size, divisions), stop - address), category)
            for address, size, category in inside
        ]
        segments.append(
            Segment(start, stop - start, start in private, blocks, bool(memory.capture.expandable_segments))
        )
    return segments


def _extents_at(memory: Memory, instant: int) -> list[tuple[int, int]]:
    """Returns the start and stop of each segment: the final ones, with what happened after `instant` undone."""
    final = memory.capture.segments.filter(device=memory.device)
    extents = [(start, start + size) for start, size in final.select("address", "size").iter_rows()]
    later = memory.lifetimes.events[instant + 1 :].filter(pl.col("action").is_in([RESERVE, UNRESERVE]))
    for action, start, size in later.select("action", "address", "size").drop_nulls().reverse().iter_rows():
        if action == UNRESERVE:
            extents.append((start, start + size))
        else:  # An expandable segment grows page by page, so undoing a mapping may only trim one.
            extents = _cut_out(extents, start, start + size)
    extents.sort()
    return _join_touching(extents) if memory.capture.expandable_segments else extents


def _cut_out(extents: list[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int]]:
    """Returns what is left of the extents without the addresses from `start` up to `stop`."""
    pieces = []
    for low, high in extents:
        pieces += [(low, min(high, start)), (max(low, stop), high)]
    return [(low, high) for low, high in pieces if low < high]


def _join_touching(extents: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in extents:
        if joined and joined[-1][1] == start:
            joined[-1] = joined[-1][0], stop
        else:
            joined.append((start, stop))
    return joined
