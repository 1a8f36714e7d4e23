"""Which rank was late in each step, and who waited. Only lengths are compared, since clocks differ between machines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median_low

from tracekit.changes import noise
from tracekit.changes.deltas import Ranks, TimeChange, differences
from tracekit.device import Device, main_devices
from tracekit.timing.step_time import Timing
from tracekit.vocabulary.step_parts import COMMUNICATION, OTHER

# The part `other` differs by chance: by up to 6.1 ms a step between four even ranks that shared an H100.
JITTER_MS = 10


@dataclass(frozen=True)
class LateStep:
    """One step's latest rank, against the median of the others, in milliseconds."""

    name: str
    device: Device
    usual_device: Device  # This is the median one of the others.
    lateness: float  # How much longer it works outside collectives.
    waiting: float  # How much longer the others spend in collectives.
    by_part: dict[str, float]  # What it spends more, or less, than the median rank.
    by_operator: dict[tuple[str, str], float]


@dataclass(frozen=True)
class _RankStep:
    """One step of one rank."""

    device: Device
    own: dict[str, float]  # Its parts, communication aside.
    operators: dict[tuple[str, str], float]
    communication: float

    @property
    def work(self) -> float:
        return sum(self.own.values())


def timed_ranks(devices: Sequence[Device]) -> Ranks:
    """Returns the ranks whose steps can be matched with each other's."""
    timed = [(device, time) for device in main_devices(devices) if (time := device.steady_time)]
    return [(device, time) for device, time in timed if time.marked and time.step_names]


def pace_setter(devices: Sequence[Device]) -> tuple[Device, Timing] | None:
    """Returns the device whose own work decides how long a step takes, if any has a step time.

    Collectives give the ranks steps of one length, and a rank that waits shows only that it does. So of the devices
    that are as slow as the slowest, this is the one that works longest outside them.
    """
    timed = [(device, time) for device in devices if (time := device.steady_time)]
    if len(timed) < 2:
        return next(iter(timed), None)
    slowest, longest = max(timed, key=lambda one: (one[0].is_gpu, one[1].step))

    def keeps_step(device: Device, time: Timing) -> bool:
        is_alike = (device.is_gpu, time.is_traced) == (slowest.is_gpu, longest.is_traced)
        chance = max(noise.time_floor(time.totals, longest.totals), noise.time_noise(time.totals, longest.totals))
        return is_alike and longest.step - time.step <= chance

    return max((one for one in timed if keeps_step(*one)), key=lambda one: one[1].step - one[1].of(COMMUNICATION))


def count_shared_steps(ranks: Ranks) -> int:
    """Counts the steps that all ranks have among their steady ones."""
    return len(_match_steps(ranks))


def late_steps(ranks: Ranks, least_share: float) -> list[LateStep]:
    """Returns the steps in which one rank's own work made the others wait, for more than a share of the step."""
    matched, found = _match_steps(ranks), []
    steps, has_operators = list(matched.values()), True
    for index, (name, step) in enumerate(matched.items()):
        *others, late = sorted(step, key=lambda one: (one.work, -(one.device.rank or 0)))
        usual = others[(len(others) - 1) // 2]
        lateness = late.work - usual.work
        # A delay after a step's last collective is waited for in the next step's first.
        waiting = max(_longer_wait(one, late.device) for one in steps[index : index + 2])
        in_gaps = late.own.get(OTHER, 0) - usual.own.get(OTHER, 0) > lateness / 2
        least = max(least_share * (late.work + late.communication), JITTER_MS if in_gaps else 0)
        if lateness > least and waiting >= lateness / 2:
            more = differences(usual.own, late.own), differences(usual.operators, late.operators)
            found.append(LateStep(name, late.device, usual.device, lateness, waiting, *more))
            has_operators &= bool(usual.operators and late.operators)
    # A stored analysis has the operators of only those two ranks, and with a rank left out they may be other ones.
    return found if has_operators else [replace(step, by_operator={}) for step in found]


def added_lateness(time: TimeChange) -> float:
    """Returns how much the latest rank's mean lateness grew from A to B. A run with one rank's trace has none."""
    return _mean_lateness(time.ranks_after) - _mean_lateness(time.ranks_before)


def _mean_lateness(ranks: Ranks) -> float:
    return sum(step.lateness for step in late_steps(ranks, least_share=0)) / max(1, count_shared_steps(ranks))


def added_waiting(time: TimeChange) -> float:
    """Returns how much of the change in `communication` is waiting for a later rank, and no transfer."""
    return _mean_waiting(time.b, time.ranks_after) - _mean_waiting(time.a, time.ranks_before)


def _mean_waiting(device: Device, ranks: Ranks) -> float:
    """Takes the least that any rank spent in a step's collectives for the transfer, and the rest for waiting."""
    waits = [
        own.communication - min(one.communication for one in step)
        for step in _match_steps(ranks).values()
        for own in step
        if own.device is device
    ]
    return fmean(waits) if waits else 0


def without_waiting(time: TimeChange, rise: float) -> float:
    """Returns a rise in the time of some collectives, less their share of the added waiting for late ranks."""
    whole = time.rise(COMMUNICATION)
    if rise <= 0 or whole <= 0:
        return rise
    return rise * (1 - min(1, max(0, added_waiting(time)) / whole))


def _longer_wait(step: Sequence[_RankStep], late: Device) -> float:
    """Returns how much longer the other ranks' median is in collectives than the late rank is."""
    own = next(one.communication for one in step if one.device is late)
    return median_low(one.communication for one in step if one.device is not late) - own


def _match_steps(ranks: Ranks) -> dict[str, list[_RankStep]]:
    """Returns every rank's side of each step that they all have, by the step's name."""
    if len(ranks) < 2:
        return {}
    steps: dict[str, list[_RankStep]] = {}
    for device, time in ranks:
        by_name = dict(zip(time.step_names, zip(time.steps, time.step_operators, strict=True), strict=True))
        for name, (parts, operators) in by_name.items():
            own = {part: length for part, length in parts.items() if part != COMMUNICATION}
            steps.setdefault(name, []).append(_RankStep(device, own, operators, parts.get(COMMUNICATION, 0)))
    return {name: step for name, step in steps.items() if len(step) == len(ranks)}
