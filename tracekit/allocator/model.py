"""A model of torch's CUDA caching allocator.

Addresses here are a segment's number, shifted, plus an offset. Numbers order segments as their real
addresses would, which is how ties between equal blocks are broken, and no two segments ever touch.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

from tracekit.allocator import SMALL_REQUEST, segment_for
from tracekit.units import MIB

OFFSET_BITS = 52
_KEY_BITS = 84  # a free block sorts as one integer: its size, then its address
_ADDRESS = (1 << _KEY_BITS) - 1
_OVERSIZE_SLACK = 20 * MIB
_UNLIMITED = 1 << 62

Pool = list[int]


@dataclass(frozen=True)
class Options:
    expandable_segments: bool = False
    max_split_size: int | None = None
    power2_divisions: int = 0
    # The most that may be reserved: what the driver has, or the process's memory fraction of it.
    limit: int | None = None


class Allocator:
    def __init__(self, options: Options) -> None:
        self.reserved = 0
        self.peak_reserved = 0
        self.retries = 0
        # For the next new segment. The driver hands out descending addresses, as a rule.
        self.next_segment: int | None = None
        self._numbers = count(1 << 24, -1)
        self._expandable = options.expandable_segments
        self._max_split = options.max_split_size or _UNLIMITED
        self._divisions = options.power2_divisions
        self._limit = _UNLIMITED if options.limit is None else options.limit
        self._pools: defaultdict[tuple[int, bool], Pool] = defaultdict(list)
        self._free: dict[int, int] = {}  # size by start
        self._free_ending: dict[int, int] = {}  # start by end
        self._live: dict[int, tuple[int, Pool]] = {}
        self._segments: dict[int, tuple[int, Pool]] = {}
        self._ranges: dict[tuple[int, bool], int] = {}  # each pool's one expandable range
        self._unmapped: dict[int, int] = {}
        self._grown = 0  # the block that the last growth made

    def allocate(self, request: int, stream: int) -> int | None:
        """The block's address, or None if the allocator would raise."""
        size = self._round(request) if self._divisions > 1 else (request + 511) & ~511 or 512
        small = size <= SMALL_REQUEST
        pool = self._pools[stream, small]
        index = self._best_fit(pool, size)
        if index is None:
            if not self._grow(pool, size, stream, small):
                return None
            index = bisect_left(pool, self._grown)
        key = pool.pop(index)
        start, held = key & _ADDRESS, key >> _KEY_BITS
        del self._free[start], self._free_ending[start + held]
        rest = held - size
        if rest >= 512 if small or self._expandable else rest > SMALL_REQUEST and size < self._max_split:
            self._add(pool, start + size, rest)
            held = size
        self._live[start] = held, pool
        return start

    def free(self, address: int) -> None:
        size, pool = self._live.pop(address)
        self._add_merged(pool, address, size)

    def empty_cache(self) -> None:
        for start in list(self._segments):
            self.release_segment(start)
        for stream, small in self._ranges:
            self._unmap(self._pools[stream, small], _page(small))

    def release_segment(self, start: int) -> bool:
        """Gives a segment back to the driver, if none of it is in use."""
        size, pool = self._segments.get(start, (None, []))
        if size is None or self._free.get(start) != size:
            return False
        self._remove(pool, start)
        del self._segments[start]
        self.reserved -= size
        return True

    def _round(self, request: int) -> int:
        step = (1 << request.bit_length() - 1) // self._divisions if request > 512 * self._divisions else 512
        return max(512, -(-request // step) * step)

    def _best_fit(self, pool: Pool, size: int) -> int | None:
        index = bisect_left(pool, size << _KEY_BITS)
        if index == len(pool):
            return None
        if self._expandable:  # a block that could grow is kept for last
            while index + 1 < len(pool) and self._reach(pool[index + 1]) < self._reach(pool[index]):
                index += 1
        held = pool[index] >> _KEY_BITS
        if held >= self._max_split and (size < self._max_split or held >= size + _OVERSIZE_SLACK):
            return None
        return index

    def _reach(self, key: int) -> int:
        size = key >> _KEY_BITS
        return size + self._unmapped.get((key & _ADDRESS) + size, 0)

    def _grow(self, pool: Pool, size: int, stream: int, small: bool) -> bool:
        extend = self._map if self._expandable else self._reserve
        if extend(pool, size, stream, small) or (
            self._release_oversize(pool, size) and extend(pool, size, stream, small)
        ):
            return True
        self.retries += 1
        self.empty_cache()
        return extend(pool, size, stream, small)

    def _take(self, size: int) -> bool:
        if self.reserved + size > self._limit:
            return False
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return True

    def _reserve(self, pool: Pool, size: int, stream: int, small: bool) -> bool:
        if not self._take(segment := segment_for(size)):
            return False
        start = (next(self._numbers) if self.next_segment is None else self.next_segment) << OFFSET_BITS
        self.next_segment = None
        self._segments[start] = segment, pool
        self._grown = self._add(pool, start, segment)
        return True

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        wanted = max(size, self._max_split)
        index = bisect_left(pool, wanted << _KEY_BITS)
        if index < len(pool):
            return self.release_segment(pool[index] & _ADDRESS)
        for key in reversed(pool[bisect_left(pool, self._max_split << _KEY_BITS) :]):
            if wanted > 0 and self.release_segment(key & _ADDRESS):
                wanted -= key >> _KEY_BITS
        return wanted <= 0

    def _map(self, pool: Pool, size: int, stream: int, small: bool) -> bool:
        if (stream, small) not in self._ranges:
            self._ranges[stream, small] = number = next(self._numbers)
            self._unmapped[number << OFFSET_BITS] = 1 << OFFSET_BITS - 1
        gaps = sorted(gap for gap in self._unmapped if gap >> OFFSET_BITS == self._ranges[stream, small])
        starts = (self._free_ending.get(gap, gap) for gap in gaps)
        options = ((at, self._pages_needed(at, size, _page(small))) for at in starts)
        start, pieces = next((at, found) for at, found in options if found is not None)
        if not self._take(sum(length for _, length in pieces)):
            return False
        for gap, length in pieces:
            if rest := self._unmapped.pop(gap) - length:
                self._unmapped[gap + length] = rest
            self._add_merged(pool, gap, length)
        self._grown = self._free[start] << _KEY_BITS | start
        return True

    def _pages_needed(self, start: int, size: int, page: int) -> list[tuple[int, int]] | None:
        """What to map so that `size` bytes from `start` are free. None if a live block is in the way."""
        pieces, at = [], start
        while at < start + size:
            if at in self._unmapped:
                pieces.append((at, min(self._unmapped[at], -(-(start + size - at) // page) * page)))
                at += pieces[-1][1]
            elif at in self._free:
                at += self._free[at]
            else:
                return None
        return pieces

    def _unmap(self, pool: Pool, page: int) -> None:
        for key in pool.copy():
            start, size = key & _ADDRESS, key >> _KEY_BITS
            base = start >> OFFSET_BITS << OFFSET_BITS
            first, stop = base + -(-(start - base) // page) * page, base + (start + size - base) // page * page
            if first >= stop:
                continue
            self._remove(pool, start)
            for piece, length in ((start, first - start), (stop, start + size - stop)):
                if length:
                    self._add(pool, piece, length)
            self.reserved -= stop - first
            stop += self._unmapped.pop(stop, 0)
            first = next((gap for gap, length in self._unmapped.items() if gap + length == first), first)
            self._unmapped[first] = stop - first

    def _add(self, pool: Pool, start: int, size: int) -> int:
        self._free[start], self._free_ending[start + size] = size, start
        insort(pool, key := size << _KEY_BITS | start)
        return key

    def _add_merged(self, pool: Pool, start: int, size: int) -> None:
        if start + size in self._free:
            size += self._remove(pool, start + size)
        if start in self._free_ending:
            start = self._free_ending[start]
            size += self._remove(pool, start)
        self._add(pool, start, size)

    def _remove(self, pool: Pool, start: int) -> int:
        size = self._free.pop(start)
        del self._free_ending[start + size], pool[bisect_left(pool, size << _KEY_BITS | start)]
        return size


def _page(small: bool) -> int:
    return 2 * MIB if small else 20 * MIB
