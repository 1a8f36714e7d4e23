"""The allocator's segments as they were at one instant, and the blocks inside them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from tracekit import capture as c
from tracekit.allocator import SMALL_REQUEST, rounded
from tracekit.memory import Memory


@dataclass(frozen=True)
class Segment:
    address: int
    size: int
    private: bool = False  # of a CUDA graph or a MemPool
    # Offset within the segment, size and category, in the order of their addresses.
    blocks: list[tuple[int, int, str]] = field(default_factory=list)

    def holes(self) -> Iterator[int]:
        """A large block swallows a remainder too small to split off, which only looks like a hole."""
        cursor, least = 0, 0
        for offset, size, _ in [*self.blocks, (self.size, 0, "")]:
            if offset - cursor > least:
                yield offset - cursor
            cursor, least = max(cursor, offset + size), SMALL_REQUEST * (size > SMALL_REQUEST)


def segments_at(memory: Memory, instant: int) -> list[Segment]:
    """By address. Empty for a capture that has no segments."""
    extents = _extents(memory, instant)
    live = memory.live(instant).filter(~pl.col("failed")).drop_nulls("address").sort("address")
    private = set(memory.capture.segments.filter("private", device=memory.device)["address"])
    segments = []
    for start, stop in extents:
        first, last = live["address"].search_sorted(pl.Series([start, stop], dtype=pl.UInt64), "left")
        inside = live[first:last].select("address", "size", "category").iter_rows()
        blocks = [(at - start, min(rounded(size), stop - at), category) for at, size, category in inside]
        segments.append(Segment(start, stop - start, start in private, blocks))
    return segments


def _extents(memory: Memory, instant: int) -> list[tuple[int, int]]:
    """The final segments, with what happened after `instant` undone."""
    final = memory.capture.segments.filter(device=memory.device)
    extents = [(start, start + size) for start, size in final.select("address", "size").iter_rows()]
    later = memory.lifetimes.events[instant + 1 :].filter(pl.col("action").is_in([c.RESERVE, c.UNRESERVE]))
    for action, start, size in later.select("action", "address", "size").drop_nulls().reverse().iter_rows():
        if action == c.UNRESERVE:
            extents.append((start, start + size))
        else:  # an expandable segment grows page by page, so undoing a mapping may only trim one
            pieces = (piece for a, b in extents for piece in ((a, min(b, start)), (max(a, start + size), b)))
            extents = [(a, b) for a, b in pieces if a < b]
    extents.sort()
    if not memory.capture.expandable_segments:
        return extents
    joined: list[tuple[int, int]] = []
    for start, stop in extents:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    return joined
