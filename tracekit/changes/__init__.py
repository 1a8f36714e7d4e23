"""What changed from run A to run B. Every difference is B minus A, and its parts sum to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from tracekit import categories as cat
from tracekit.changes import noise
from tracekit.changes.sites import SiteChange, compare_sites
from tracekit.device import Device
from tracekit.memory import Moment
from tracekit.timing.model import PARTS, Timing

_SAME_ACTIVATIONS = 0.95
_NEW = 10  # times as long as in any step of the other run
_Key = TypeVar("_Key")
_Number = TypeVar("_Number", int, float)


def differences(before: Mapping[_Key, _Number], after: Mapping[_Key, _Number]) -> dict[_Key, _Number]:
    """Those that are not zero, largest first."""
    found = {key: after.get(key, 0) - before.get(key, 0) for key in sorted({*before, *after}, key=str)}
    return dict(sorted(((key, delta) for key, delta in found.items() if delta), key=lambda item: -abs(item[1])))


@dataclass(frozen=True, eq=False)
class MemoryChange:
    a: Device
    b: Device
    before: Moment
    after: Moment

    @property
    def delta(self) -> int:
        return self.after.size - self.before.size

    @property
    def reserved_delta(self) -> int | None:
        before, after = self.a.peak_reserved, self.b.peak_reserved
        return None if before is None or after is None else after - before

    @property
    def by_category(self) -> dict[str, int]:
        return differences(self.before.by_category, self.after.by_category)

    @cached_property
    def sites(self) -> list[SiteChange]:
        # One recorded with stacks and one without have no sites in common, though nothing changed.
        evidence = {
            (bool(one.sites), bool(one.nodes), any(site.file for site in one.sites)) for one in (self.a, self.b)
        }
        # A trace knows where a function starts, and a snapshot the line that ran.
        found = compare_sites(self.a.sites, self.b.sites) if len(evidence) == 1 and self.measured_alike else []
        # Blocks that are older than one of the histories have no site there, and have not changed by that.
        older = differences(self.before.inferred, self.after.inferred)
        return [site for site in found if abs(older.get(site.category, 0)) <= self.noise]

    @property
    def at_dump(self) -> bool:
        """Without a history there are no peaks, only the state when each snapshot was taken."""
        return self.a.missing_history is not None and self.a.footprint is not None

    @property
    def measured_alike(self) -> bool:
        return len({one.footprint.rounded_sizes for one in (self.a, self.b) if one.footprint}) < 2

    @cached_property
    def spread(self) -> int:
        return noise.memory_spread([one.footprint.step_peaks for one in (self.a, self.b) if one.footprint])

    @cached_property
    def noise(self) -> int:
        return max(self.spread, noise.memory_floor(self.before.size, self.after.size, self.measured_alike))

    @property
    def worse(self) -> bool:
        """A run that ran out of memory would have gone higher, so passing it is no regression."""
        return self.delta > self.noise and not (self.a.failed and not self.b.failed)

    def rise(self, *categories: str) -> int:
        """Of their own high points: the peak may have moved to another part of the step."""
        highs = [one.footprint.highs if one.footprint else moment.by_category for one, moment in self._sides()]
        return sum(highs[1].get(category, 0) - highs[0].get(category, 0) for category in categories)

    def at_peak(self, *categories: str) -> int:
        return self.after.of(*categories) - self.before.of(*categories)

    def growth(self, *categories: str) -> int:
        """How much more of them there is, at the peak and, if that has moved, at their own high point too."""
        if bool(self.a.footprint) != bool(self.b.footprint):
            return 0
        # What a shorter capture could only call before_capture has not grown by getting a name.
        newly_named = max(0, -self.at_peak(cat.BEFORE_CAPTURE))
        more = self.at_peak(*categories)
        return (more if self._same_point else min(more, self.rise(*categories))) - newly_named

    @property
    def _same_point(self) -> bool:
        """Both peaks hold the same activations, so what differs between them is not just a matter of when."""
        held = self.before.of(cat.ACTIVATION), self.after.of(cat.ACTIVATION)
        return self.before.phase == self.after.phase and min(held) > _SAME_ACTIVATIONS * max(held) > self.noise

    def matters(self, size: int) -> bool:
        """Whether so much of a regression is worth a finding."""
        return self.worse and size > max(self.noise, self.delta / 10)

    def _sides(self) -> Sequence[tuple[Device, Moment]]:
        return (self.a, self.before), (self.b, self.after)


@dataclass(frozen=True, eq=False)
class TimeChange:
    a: Device
    b: Device
    before: Timing
    after: Timing

    @property
    def delta(self) -> float:
        return self.after.step - self.before.step

    @property
    def by_part(self) -> dict[str, float]:
        return differences(self.before.by_part, self.after.by_part)

    @property
    def by_operator(self) -> dict[tuple[str, str], float]:
        return differences(self.before.by_operator, self.after.by_operator)

    @property
    def floor(self) -> float:
        return noise.time_floor(self.before.totals, self.after.totals)

    @cached_property
    def noise(self) -> float:
        return max(self.floor, noise.time_noise(self.before.totals, self.after.totals))

    @cached_property
    def significant(self) -> bool:
        """Beyond the noise of the whole step, or of one steady part that makes up most of the change."""
        if abs(self.delta) <= self.floor:
            return False
        most = [part for part in PARTS if self.rise(part) / self.delta > 0.75]
        steady = (abs(self.rise(p)) > 2 * noise.time_noise(self.before.samples(p), self.after.samples(p)) for p in most)
        return abs(self.delta) > self.noise or any(steady) or self._has_a_new_part()

    def _has_a_new_part(self) -> bool:
        """Something that only the slower run does, in every step, needs no interval to be told from chance."""
        fast, slow = sorted((self.before, self.after), key=lambda time: time.step)
        new = [part for part in PARTS if min(slow.samples(part)) > _NEW * max(fast.samples(part))]
        apart = len(slow.steps) > 1 and min(slow.totals) > max(fast.totals)
        return apart and self.rise(*new) / self.delta > 0.5

    @property
    def worse(self) -> bool:
        return self.delta > 0 and self.significant

    def rise(self, *parts: str) -> float:
        return self.after.of(*parts) - self.before.of(*parts)

    def matters(self, length: float) -> bool:
        """Whether so much of a regression is worth a finding."""
        return self.worse and length > max(0.15 * self.delta, self.floor / 2)

    def risers(self, part: str, most: int = 4) -> dict[str, float]:
        grown = {name: delta for (owner, name), delta in self.by_operator.items() if owner == part}
        return dict([item for item in grown.items() if item[1] > 0.04 * self.rise(part)][:most])


@dataclass(frozen=True, eq=False)
class Change:
    """What findings see. A side is missing where the runs lack the evidence, or differ too much for a cause."""

    a: Device
    b: Device
    memory: MemoryChange | None
    time: TimeChange | None
