"""Where a device's memory was when a request failed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tracekit.allocator import segment_for
from tracekit.logged import OomMessage
from tracekit.memory import Memory
from tracekit.segments import segments_at
from tracekit.units import GIB, MIB


@dataclass(frozen=True)
class Account:
    """Bytes; None where the input does not say."""

    request: int
    allocated: int | None = None
    cached: int | None = None  # reserved by the allocator and idle
    private_idle: int = 0  # the part of `cached` that only a CUDA graph or a MemPool may use
    largest_hole: int | None = None
    free: int | None = None  # according to the driver
    capacity: int | None = None
    cap: int | None = None  # from set_per_process_memory_fraction
    outside_torch: int | None = None  # this process's context and libraries
    other_processes: int | None = None
    other_pids: tuple[int, ...] = ()
    among_equals: bool = False  # several other processes each hold about as much as this one

    @property
    def reserved(self) -> int:
        return (self.allocated or 0) + (self.cached or 0)

    @property
    def usable_cache(self) -> int:
        return (self.cached or 0) - self.private_idle

    @property
    def capped(self) -> bool:
        """Whether something other than the driver refused the request."""
        return self.cap is not None or (self.free is not None and self.free >= segment_for(self.request) + 64 * MIB)

    @property
    def headroom(self) -> int | None:
        """How much more the allocator could have reserved."""
        if self.cap is not None:
            room = max(0, self.cap - self.reserved)
            return room if self.free is None else min(room, self.free)
        return None if self.capped else self.free

    @property
    def unaccounted(self) -> int | None:
        """The part of the device that the input does not assign to anyone."""
        if self.capacity is None:
            return None
        known = self.reserved + (self.free or 0) + (self.outside_torch or 0) + (self.other_processes or 0)
        return max(0, self.capacity - known)


def account_at(memory: Memory, instant: int) -> Account:
    failure = memory.lifetimes.events.row(instant, named=True)
    allocated, reserved = memory.lifetimes.allocated_at(instant), memory.lifetimes.reserved_at(instant)
    segments = segments_at(memory, instant)
    holes = [(size, segment.private) for segment in segments for size in segment.holes()] if segments else None
    return Account(
        request=failure["size"],
        allocated=allocated,
        cached=None if reserved is None else max(0, reserved - allocated),
        private_idle=sum(size for size, private in holes or () if private),
        largest_hole=None if holes is None else max((size for size, private in holes if not private), default=0),
        free=failure["device_free"],
        capacity=memory.capture.capacities.get(memory.device),
    )


def describes(message: OomMessage, account: Account) -> bool:
    """Whether a log's message is about this failure. It gives the segment's size, not the request's."""
    same_request = any(_close(message.request, size, 0.01) for size in (account.request, segment_for(account.request)))
    if message.allocated is None or account.allocated is None:
        return same_request
    return same_request and _close(message.allocated, account.allocated + account.private_idle, 0.03)


def with_message(account: Account, message: OomMessage) -> Account:
    """The capture's exact figures, completed by what only torch's message knows."""
    account = replace(
        account,
        allocated=message.allocated if account.allocated is None else account.allocated,
        cached=message.cached if account.cached is None else account.cached,
        free=message.free if account.free is None else account.free,
        capacity=account.capacity or message.capacity,
        cap=message.allowed if message.allowed and message.allowed < 0.999 * (message.capacity or 1 << 62) else None,
    )
    own, others = message.this_process, list(message.other_processes)
    if own is None and account.allocated is not None:
        # In a container the job's own entry shows under a process id that it does not recognise.
        fitting = [
            entry
            for entry in others
            if -0.01 * account.reserved <= entry[1] - account.reserved < max(6 * GIB, account.reserved / 8)
        ]
        if fitting:
            others.remove(mine := min(fitting, key=lambda entry: entry[1]))
            own = mine[1]
    if own is None:
        return account
    hidden = (account.capacity or 0) - (account.free or 0) - own - sum(size for _, size in others)
    return replace(
        account,
        outside_torch=max(0, own - account.reserved),
        # A container cannot list processes outside it, but their memory is neither free nor ours.
        other_processes=sum(size for _, size in others) + (hidden if hidden > GIB and account.free is not None else 0),
        other_pids=tuple(pid for pid, _ in others),
        among_equals=len(others) > 1 and all(_close(size, own, 0.2) for _, size in others),
    )


def _close(a: int, b: int, share: float) -> bool:
    return abs(a - b) <= share * max(a, b) + 0.006 * MIB
