"""Where a device's memory was when a request failed."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit.allocator.sizes import segment_for
from tracekit.evidence.log import OomMessage
from tracekit.summary.culprit import Culprit
from tracekit.summary.holders import Request
from tracekit.summary.memory import Composition, Growth, Moment, Site
from tracekit.units import GIB, MIB
from tracekit.vocabulary import phases
from tracekit.vocabulary.notes.note import Note

# Idle cache matters from this share of what PyTorch holds, and so does a saving. It is chosen: the fixture
# oom-fragmentation has 25% of its reserved bytes idle, and oom-leak 8%.
FRAGMENTATION_SHARE = 0.10
# Memory that nobody is known to hold is a mystery above both of these. They are chosen to lie above the CUDA
# context and libraries, which take 0.7 to 1.3 GiB in the fixtures' logs.
_UNREACHED_SHARE = 0.25
_UNREACHED_BYTES = 2 * GIB
# The driver may refuse a segment that only just fits in what it calls free. This margin is chosen to allow for that.
_DRIVER_MARGIN = 64 * MIB


@dataclass(frozen=True)
class Account:
    """Who held a device's bytes when a request failed. A figure is None where the input does not say."""

    request: int
    allocated: int | None = None  # in whole blocks, as torch's message counts it
    cached: int | None = None  # reserved by the allocator and idle
    private_idle: int = 0  # the part of `cached` that only a CUDA graph or a MemPool may use
    private: int = 0  # all that such pools reserve, idle or not
    rounding: int = 0  # the part of `allocated` that the allocator added to the sizes that were asked for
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
        return max(0, (self.cached or 0) - self.private_idle)

    @property
    def capped(self) -> bool:
        """Tells whether something other than the driver refused the request."""
        if self.cap is not None:
            return True
        return self.free is not None and self.free >= segment_for(self.request) + _DRIVER_MARGIN

    @property
    def headroom(self) -> int | None:
        """Returns how much more the allocator could have reserved, or None if that is unknown."""
        if self.cap is not None:
            room = max(0, self.cap - self.reserved)
            return room if self.free is None else min(room, self.free)
        return None if self.capped else self.free

    @property
    def unaccounted(self) -> int | None:
        """Returns the part of the device that the input does not assign to anyone."""
        if self.capacity is None:
            return None
        known = self.reserved + (self.free or 0) + (self.outside_torch or 0) + (self.other_processes or 0)
        return max(0, self.capacity - known)


@dataclass(frozen=True)
class SiteAge:
    """What one place in the code holds at a failure."""

    site: Site
    since: str  # This says when the oldest of its blocks was made, as `Moment.when` does.
    is_growing: bool


@dataclass(frozen=True)
class Verdict:
    """The cause of an out-of-memory error, with the evidence for it."""

    cause: str
    account: Account
    moment: Moment
    composition: Composition | None = None
    growth: Growth | None = None
    message: OomMessage | None = None
    failures: int = 1
    culprit: Culprit | None = None
    site_ages: tuple[SiteAge, ...] = ()  # These are given where no cause is known.
    evidence: tuple[Note, ...] = ()  # This is what a cause without a culprit was inferred from.
    request: Request | None = None  # This is the statement that failed, if the recorder saw it.
    survived: bool = False  # the program caught the error and trained on


def is_unreached(account: Account) -> bool:
    """Tells whether PyTorch failed far below the device's size, with no word of what stood in its way."""
    if account.capped or account.capacity is None or account.allocated is None:
        return False
    missing = (account.unaccounted or 0) - (account.request if account.free is None else 0)
    return missing > max(_UNREACHED_SHARE * account.capacity, _UNREACHED_BYTES)


def shortfall_of(account: Account, moment: Moment, composition: Composition | None) -> int:
    """Returns the least that a change must save for the job to get past the failure."""
    missing = max(0, account.request - (account.headroom or 0))
    if composition is None:
        return missing
    early = moment.phase == phases.SETUP or (moment.phase == phases.FORWARD and moment.layer is not None)
    to_come = composition.state_to_come if moment.phase == phases.OPTIMIZER else 0
    # Early in a step far more is to come than the failed request.
    least = int(FRAGMENTATION_SHARE * composition.total) if early else 0
    return max(missing + to_come, least)
