"""The limit that a failed request met, and the lines that bound a timeline. The page and the plots both draw them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tracekit.allocator.sizes import segment_for
from tracekit.oom.accounting import Account, was_refused_with_room
from tracekit.runs.timeline import MemoryTimeline
from tracekit.units import format_bytes

CAPACITY, MEMORY_CAP, LIMIT_FOR_PYTORCH = "capacity", "memory cap", "limit for PyTorch"
ROOM = "room on the GPU"  # A prediction is sure to fit within this.
OUTSIDE_PYTORCH, OTHER_PROCESSES, THE_REST = "outside PyTorch", "other processes", "the rest"
OUT_OF_REACH = "out of PyTorch's reach, at least"

# These are chosen by eye. A limit more than this many times as high as the data would flatten the picture.
_LIMIT_IN_VIEW = 1.6
# So would a huge request, which stretches a scale to at most this many times what there was.
REQUEST_IN_VIEW = 3
_HEADROOM = 1.05
_VISIBLE_SHARE = 1 / 1000  # A thinner band is less than a pixel high.


class Limit(NamedTuple):
    name: str
    size: int

    @property
    def label(self) -> str:
        return f"{self.name} {format_bytes(self.size)}"


@dataclass(frozen=True)
class Shortage:
    """A failed request beside what there was. No piece of the cache could serve it, so it comes on top of all that."""

    request: int
    wanted: int  # This is the request, or the segment that was asked for to hold it if only that does not fit.
    reserved: int
    limit: Limit | None = None  # It is None where the input does not show what refused the request.
    elsewhere: dict[str, int] = field(default_factory=dict)  # These count against the limit, and are not PyTorch's.

    @property
    def in_use(self) -> int:
        return self.reserved + sum(self.elsewhere.values())

    @property
    def missing(self) -> int:
        """Returns how far the request reaches past the limit."""
        return max(0, self.in_use + self.wanted - self.limit.size) if self.limit else 0


def shortage_of(account: Account) -> Shortage | None:
    """Returns None for an error message that gives too few figures to draw."""
    if not account.request or account.allocated is None:
        return None
    room, segment = account.headroom, segment_for(account.request)
    wanted = segment if room is not None and account.request <= room < segment else account.request
    shortage = Shortage(account.request, wanted, account.reserved)
    if was_refused_with_room(account):
        return shortage
    if account.cap is not None and (account.free is None or account.cap - account.reserved <= account.free):
        return replace(shortage, limit=Limit(MEMORY_CAP, account.cap))
    if account.capacity is not None:
        return replace(shortage, limit=Limit(CAPACITY, account.capacity), elsewhere=_held_elsewhere(account))
    if account.free is not None:
        return replace(shortage, limit=Limit(LIMIT_FOR_PYTORCH, account.reserved + account.free))
    return shortage


def _held_elsewhere(account: Account) -> dict[str, int]:
    sizes = {OUTSIDE_PYTORCH: account.outside_torch or 0, OTHER_PROCESSES: account.other_processes or 0}
    rest = account.unaccounted or 0
    if account.free is None:
        # The request failed, so less than its size was to be had.
        sizes[OUT_OF_REACH] = rest - account.request
    else:
        sizes[OUTSIDE_PYTORCH if account.outside_torch is None else THE_REST] = rest
    return {name: size for name, size in sizes.items() if size > 0}


class Band(NamedTuple):
    """A stretch of the GPU's memory that PyTorch could not have."""

    name: str
    start: int
    size: int


class Bounds(NamedTuple):
    """What is drawn above a timeline's data. The tightest limit comes first, and one above `top` is off the scale."""

    top: int
    limits: list[Limit]
    bands: list[Band]
    shortage: Shortage | None


def bounds_of(history: MemoryTimeline, target: Limit | None = None) -> Bounds:
    """Returns the bounds of a timeline. A `target`, such as another GPU, stands in for those that nothing ran into."""
    device = history.device
    shortage = shortage_of(device.oom.account) if device.oom and history.failure is not None else None
    highest = max(history.memory.lifetimes.allocated_at(history.peak), device.peak_reserved or 0, 1)
    limits, bands = [], []
    if shortage:
        highest = max(highest, min(shortage.reserved + shortage.wanted, REQUEST_IN_VIEW * highest))
    if shortage and shortage.limit:
        level = shortage.limit.size - sum(shortage.elsewhere.values())
        limits.append(Limit(LIMIT_FOR_PYTORCH, level) if shortage.elsewhere else shortage.limit)
        # The request has to be seen to cross this line, however little was held.
        highest = max(highest, min(shortage.reserved + shortage.wanted, REQUEST_IN_VIEW * level))
        for name, size in shortage.elsewhere.items():
            if size > _VISIBLE_SHARE * shortage.limit.size:
                bands.append(Band(name, level, size))
            level += size
    elif device.is_gpu and device.facts.memory_cap and not target:
        limits.append(Limit(MEMORY_CAP, device.facts.memory_cap))
    capacity = device.capacity or (device.oom.account.capacity if device.oom else None)
    if target:
        limits.append(target)
    elif capacity and all(limit.name != CAPACITY for limit in limits):
        limits.append(Limit(CAPACITY, capacity))
    top = max([highest, *(limit.size for limit in limits if limit.size <= _LIMIT_IN_VIEW * highest)])
    return Bounds(round(_HEADROOM * top), limits, bands, shortage)
