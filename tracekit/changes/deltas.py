"""What changed from run A to run B. Every difference is B minus A, and its parts sum to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import fsum
from typing import TypeVar

from tracekit.changes import noise
from tracekit.changes.node_pairs import NodePair, pair_nodes
from tracekit.changes.nodes import node_sites
from tracekit.changes.sites import HolderChange, SiteChange, compare_holders, compare_sites
from tracekit.device import Detail, Device
from tracekit.memory.labelled import Moment
from tracekit.timing.step_time import THE_REST, KernelTime, Timing
from tracekit.vocabulary import categories
from tracekit.vocabulary.step_parts import PARTS

# The thresholds for memory are chosen, not measured.
# Two peaks are at the same point of a step if one holds this share of the other's activations.
_SAME_ACTIVATIONS = 0.95
# A cause is reported only if it exceeds the regression divided by this.
_MEMORY_CAUSE_DIVISOR = 10

# Those for time are chosen too.
# A part that makes up this share of a change is tested alone. It must exceed its own noise this many times, since a
# second test gives chance a second try.
DOMINANT_SHARE = 0.75
PART_NOISE_MARGIN = 2
# A part is new if it always takes this many times as long as in any step of the other run. New parts must together
# make up this share of the change.
_NEW_PART_RATIO = 10
NEW_PARTS_SHARE = 0.5
# A cause is reported only if it exceeds a share of the regression, and a share of the least change that counts.
_TIME_CAUSE_SHARE = 0.15
_TIME_CAUSE_SHARE_OF_FLOOR = 0.5
# An operator is named if it makes up this share of its part's rise, and only so many are, to fit on a line.
_OPERATOR_SHARE = 0.04
_OPERATORS_NAMED = 4

# These name the steps that a change of time is measured on.
STEP_TIME, UNTRACED_STEP, STEP_WITH_PAUSES = "step time", "untraced step", "untraced step with its pauses"

Ranks = Sequence[tuple[Device, Timing]]  # Each rank's main device, with its steady steps.
_Key = TypeVar("_Key")
_Number = TypeVar("_Number", int, float)


def without_details(time: Timing) -> Timing:
    """Returns a trace's timing without what ran in its steps."""
    return replace(time, by_operator={}, by_kernel={}, gaps={}, traffic=(), sync_points=()) if time.is_traced else time


def differences(before: Mapping[_Key, _Number], after: Mapping[_Key, _Number]) -> dict[_Key, _Number]:
    """Returns `after` minus `before` for each key where that is not zero, largest first."""
    found = {key: after.get(key, 0) - before.get(key, 0) for key in sorted({*before, *after}, key=str)}
    return dict(sorted(((key, delta) for key, delta in found.items() if delta), key=lambda item: -abs(item[1])))


@dataclass(frozen=True, eq=False)
class MemoryChange:
    """How the peak of one device differs between two runs."""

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

    @property
    def sites_are_comparable(self) -> bool:
        # One recorded with stacks and one without have no sites in common, though nothing changed.
        evidence = {
            (bool(device.sites), bool(device.nodes), any(site.file for site in device.sites))
            for device in (self.a, self.b)
        }
        # A trace knows where a function starts, and a snapshot the line that ran.
        return len(evidence) == 1 and self.measured_alike

    @cached_property
    def node_pairs(self) -> list[NodePair]:
        """Returns each node with its counterpart, where both runs are graph profiles."""
        return pair_nodes(self.a.nodes, self.b.nodes) if self.a.nodes and self.b.nodes else []

    @cached_property
    def sites(self) -> list[SiteChange]:
        """Returns the allocation sites whose bytes changed, where the runs' evidence lets them be compared."""
        if self.node_pairs:
            return node_sites(self.node_pairs)
        found = compare_sites(self.a.sites, self.b.sites) if self.sites_are_comparable else []
        # Blocks that are older than one of the histories have no site there, and have not changed by that.
        older = differences(self.before.inferred_without_stack, self.after.inferred_without_stack)
        return [site for site in found if abs(older.get(site.category, 0)) <= self.noise]

    @cached_property
    def holders(self) -> list[HolderChange]:
        """Returns the variables whose bytes changed, where both runs were recorded with their holders."""
        return compare_holders(self.a.holders, self.b.holders) if self.a.holders and self.b.holders else []

    @property
    def at_dump(self) -> bool:
        """Tells whether the figures are the state at each snapshot's dump. Without a history there are no peaks."""
        return self.a.lacks_history and self.a.footprint is not None

    @property
    def measured_alike(self) -> bool:
        """Tells whether both runs count bytes in the same way: as requested, or as whole blocks."""
        known = (device.footprint for device in (self.a, self.b) if device.detail is not Detail.TOTALS)
        return len({footprint.contents.requested_sizes for footprint in known if footprint}) < 2

    @cached_property
    def spread(self) -> int:
        """Returns how far the peak moves from one step to the next within a run."""
        return noise.memory_spread([device.footprint.step_peaks for device in (self.a, self.b) if device.footprint])

    @cached_property
    def noise(self) -> int:
        """Returns the largest change of the peak that does not count."""
        return max(self.spread, noise.memory_floor(self.before.size, self.after.size, self.measured_alike))

    @property
    def worse(self) -> bool:
        """Tells whether the peak rose beyond the noise.

        A run that ran out of memory would have gone higher, so passing it is no regression.
        """
        return self.delta > self.noise and not (self.a.failed and not self.b.failed)

    def rise_of_highs(self, *category_names: str) -> int:
        """Returns the change in the most that each of these categories ever holds, at the peak or not."""
        before, after = (
            device.footprint.category_peaks if device.footprint else moment.by_category
            for device, moment in self._sides()
        )
        return sum(after.get(category, 0) - before.get(category, 0) for category in category_names)

    def rise_at_peak(self, *category_names: str) -> int:
        """Returns the change in what these categories hold at each run's peak."""
        return self.after.of(*category_names) - self.before.of(*category_names)

    def growth(self, *category_names: str) -> int:
        """Returns how much these categories really grew, and not by a peak that moved within the step.

        That is their rise at the peak, but no more than the rise of their own highs if the peak has moved.
        """
        if bool(self.a.footprint) != bool(self.b.footprint):
            return 0
        # What a shorter capture could only call before_capture has not grown by getting a name.
        newly_named = max(0, -self.rise_at_peak(categories.BEFORE_CAPTURE))
        more = self.rise_at_peak(*category_names)
        return (more if self._same_point else min(more, self.rise_of_highs(*category_names))) - newly_named

    @property
    def _same_point(self) -> bool:
        """Tells whether both peaks hold the same activations, so that they differ by more than when they fall."""
        held = self.before.of(categories.ACTIVATION), self.after.of(categories.ACTIVATION)
        return self.before.phase == self.after.phase and min(held) > _SAME_ACTIVATIONS * max(held) > self.noise

    def matters(self, size: int) -> bool:
        """Tells whether the peak got worse, and `size` is enough of that to be reported as a cause."""
        return self.worse and size > max(self.noise, self.delta / _MEMORY_CAUSE_DIVISOR)

    def _sides(self) -> Sequence[tuple[Device, Moment]]:
        return (self.a, self.before), (self.b, self.after)


@dataclass(frozen=True, eq=False)
class TimeChange:
    """How the step time differs between two runs, in milliseconds, on the device of each that `pace_setter` picks."""

    a: Device
    b: Device
    before: Timing
    after: Timing
    ranks_before: Ranks  # These are all of the run's ranks that have steps, for telling who waits for whom.
    ranks_after: Ranks
    measured_on: str = STEP_TIME

    @cached_property
    def untraced(self) -> TimeChange | None:
        """Returns the change in the usual untraced step, if the recorder timed both runs."""
        return self if self.measured_on == UNTRACED_STEP else self._of_untraced(UNTRACED_STEP)

    @cached_property
    def with_pauses(self) -> TimeChange | None:
        """Returns the change in the mean of the untraced steps, which alone shows a stall in every few of them."""
        return self._of_untraced(STEP_WITH_PAUSES)

    def _of_untraced(self, measured_on: str) -> TimeChange | None:
        if not (self.before.untraced and self.after.untraced):
            return None
        before, after = (
            Timing.of_untraced(steps, with_pauses=measured_on == STEP_WITH_PAUSES)
            for steps in (self.before.untraced, self.after.untraced)
        )
        return replace(self, before=before, after=after, ranks_before=(), ranks_after=(), measured_on=measured_on)

    @cached_property
    def overall(self) -> TimeChange:
        """Returns the change that the runs are judged by. Untraced steps come first: they are many, and the job's own.

        A trace can still settle what a few uneven ones leave in doubt.
        """
        usual, with_pauses = self.untraced, self.with_pauses
        if usual is None or with_pauses is None:
            return self
        if with_pauses.worse and not usual.worse:
            return with_pauses
        return self if self.significant and not usual.significant else usual

    @property
    def delta(self) -> float:
        return self.after.step - self.before.step

    @property
    def by_part(self) -> dict[str, float]:
        return differences(self.before.by_part, self.after.by_part)

    @property
    def breakdown(self) -> dict[str, float]:
        return differences(self.before.breakdown, self.after.breakdown)

    @property
    def by_operator(self) -> dict[tuple[str, str], float]:
        return differences(self.before.by_operator, self.after.by_operator)

    @property
    def by_kernel(self) -> dict[str, tuple[KernelTime, KernelTime]]:
        """Returns each kernel before and after, the one whose time changed most first."""
        before = _comparable_kernels(self.before.by_kernel, self.after.by_kernel)
        after, absent = _comparable_kernels(self.after.by_kernel, self.before.by_kernel), KernelTime()
        sides = {name: (before.get(name, absent), after.get(name, absent)) for name in sorted({*before, *after})}
        return dict(sorted(sides.items(), key=lambda item: -abs(item[1][1].ms - item[1][0].ms)))

    @property
    def floor(self) -> float:
        """Returns the change that is too small to count, however steady the steps are."""
        return noise.time_floor(self.before.totals, self.after.totals)

    @cached_property
    def noise(self) -> float:
        """Returns the largest change of the whole step that may be chance."""
        return max(self.floor, noise.time_noise(self.before.totals, self.after.totals))

    @cached_property
    def significant(self) -> bool:
        """Tells whether the change exceeds the noise of the whole step, or of one part that makes up most of it.

        Untraced steps decide it where they can.
        """
        if abs(self.delta) <= self.floor:
            return False
        if self.measured_on == STEP_TIME and (untraced := self.untraced):
            if untraced.significant:
                return untraced.delta * self.delta > 0
            if self.is_only_in_traces:
                return False
        return abs(self.delta) > self.noise or self._has_a_steady_part() or self._has_a_new_part()

    @property
    def is_only_in_traces(self) -> bool:
        """Tells whether the traced steps changed by more than the untraced ones can have, and those did not."""
        untraced = self.untraced
        if untraced is None or untraced.significant:
            return False
        return abs(self.delta) > max(self.floor, abs(untraced.delta) + untraced.noise)

    def _has_a_steady_part(self) -> bool:
        """Tells whether one part makes up most of the change, and moved by well more than its own noise."""
        for part in PARTS:
            if self.rise(part) / self.delta > DOMINANT_SHARE:
                own_noise = noise.time_noise(self.before.samples(part), self.after.samples(part))
                if abs(self.rise(part)) > PART_NOISE_MARGIN * own_noise:
                    return True
        return False

    def _has_a_new_part(self) -> bool:
        """Tells whether most of the change is work that only the slower run does, and does in every step.

        That needs no interval to be told from chance.
        """
        fast, slow = sorted((self.before, self.after), key=lambda time: time.step)
        new = [part for part in PARTS if min(slow.samples(part)) > _NEW_PART_RATIO * max(fast.samples(part))]
        apart = len(slow.steps) > 1 and min(slow.totals) > max(fast.totals)
        return apart and self.rise(*new) / self.delta > NEW_PARTS_SHARE

    @property
    def worse(self) -> bool:
        return self.delta > 0 and self.significant

    def rise(self, *parts: str) -> float:
        """Returns the change in the time of these parts together."""
        return self.after.of(*parts) - self.before.of(*parts)

    def rise_in_gaps(self, cause: str) -> float:
        """Returns the change in the GPU's idle time of one cause."""
        return self.after.other_by_cause[cause] - self.before.other_by_cause[cause]

    def matters(self, length: float) -> bool:
        """Tells whether the step got slower, and `length` is enough of that to be reported as a cause."""
        return self.worse and length > max(_TIME_CAUSE_SHARE * self.delta, _TIME_CAUSE_SHARE_OF_FLOOR * self.floor)

    def slower_operators(self, part: str) -> dict[str, float]:
        """Returns the operators that account for a part's rise, with the change in each, largest first."""
        least = _OPERATOR_SHARE * self.rise(part)
        grown = [(name, delta) for (owner, name), delta in self.by_operator.items() if owner == part and delta > least]
        return dict(grown[:_OPERATORS_NAMED])


@dataclass(frozen=True, eq=False)
class DevicePair:
    """The change from A to B, as findings see it.

    `memory` or `time` is None where the runs lack the evidence, or differ too much for a cause to be named.
    """

    a: Device
    b: Device
    memory: MemoryChange | None
    time: TimeChange | None


def _comparable_kernels(own: Mapping[str, KernelTime], other: Mapping[str, KernelTime]) -> Mapping[str, KernelTime]:
    """Returns `own`, with those kernels moved into "the rest" that may be in the other run's rest.

    A summary names only its longest kernels, so one that the other run does not name need not be gone from it.
    """
    if THE_REST not in other:
        return own
    shortest = min(kernel.ms for name, kernel in other.items() if name != THE_REST)
    named = {name: one for name, one in own.items() if name != THE_REST and (name in other or one.ms > shortest)}
    rest = [kernel for name, kernel in own.items() if name not in named]
    return named | {THE_REST: KernelTime(fsum(one.calls for one in rest), fsum(one.ms for one in rest))}
