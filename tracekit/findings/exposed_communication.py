"""Collectives that no compute overlaps."""

from __future__ import annotations

from math import isclose

from tracekit.changes.deltas import TimeChange
from tracekit.changes.lateness import without_waiting
from tracekit.device import Device
from tracekit.findings import wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_evidence, for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.prose import plural
from tracekit.timing.step_time import ACTIVATIONS, GRADIENTS, UPDATE, Timing, Traffic
from tracekit.units import format_ms
from tracekit.vocabulary import collectives, phases, step_parts

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.25
# A fix is offered if it can remove this share of the wait. It is chosen.
WORTH_HIDING = 0.25

_EXPLANATION = f"""\
Time in which a collective runs and no kernel does, leaving aside the gathering of weights, which has a
finding of its own. One run raises this when it is {_SHARE_OF_STEP:.0%} of a step.

The advice follows the kind of collective. Overlap and accumulation help only the reduction of
gradients, and overlap is advised only where backward has the compute to hide {WORTH_HIDING:.0%} of the wait.

A collective also lasts until the slowest rank joins it, so one rank's trace cannot tell a slow
network from a straggler. Give the traces of all ranks for that: a diff then leaves the waiting out.
Where the same collectives only take longer than before, it first advises looking for the reason."""

# These are chosen. A message of this many bytes is bound by bandwidth and not by latency, and even PCIe 3 or a
# 25 Gbit/s network carries more than this rate.
_LARGE_MESSAGE = 1e6
_SLOW_GB_PER_SECOND = 2
# Two runs have the same collectives if their numbers and their bytes differ by less than this share. It is chosen.
_SAME = 0.1


def _waiting(time: Timing) -> float:
    """Returns the exposed time of the collectives, apart from those that gather weights."""
    return time.of(step_parts.COMMUNICATION) - time.moved(step_parts.COMMUNICATION, fetch=True).exposed


def _collectives_for(time: Timing, purpose: str) -> Traffic:
    return time.moved_for(purpose, step_parts.COMMUNICATION)


def _hideable(time: Timing) -> float:
    """Returns how much more of the gradients' reduction could run beside backward's kernels."""
    reductions = _collectives_for(time, GRADIENTS)
    free_compute = time.compute_by_phase.get(phases.BACKWARD, 0) - (reductions.busy - reductions.exposed)
    return max(0, min(reductions.exposed, free_compute))


def _longest(time: Timing) -> Traffic | None:
    """Returns the collectives, of one kind and purpose, that compute waits for most."""
    found = (one for one in time.traffic if one.part == step_parts.COMMUNICATION and not one.fetch)
    return max(found, key=lambda one: one.exposed, default=None)


def _is_slow(traffic: Traffic) -> bool:
    rate = traffic.bus_gb_per_second
    return rate is not None and rate < _SLOW_GB_PER_SECOND and traffic.size > _LARGE_MESSAGE * traffic.count


def _fix_for_kind(traffic: Traffic) -> Fix | None:
    """Returns the fix that shortens these collectives themselves, where their kind or their rate tells."""
    if traffic.collective == collectives.ALL_TO_ALL:
        return for_speed.SHORTEN_ALL_TO_ALL()
    if traffic.collective == collectives.SEND_RECV:
        return for_speed.FILL_THE_PIPELINE()
    if _is_slow(traffic):
        return for_speed.CHECK_THE_NETWORK()
    return for_speed.NARROW_THE_LAYER_GROUP() if traffic.purpose == ACTIVATIONS else None


def _fixes(device: Device, time: Timing) -> list[Fix]:
    """Returns the fixes that help the kind of collective which the step waits for."""
    longest, worth_it = _longest(time), WORTH_HIDING * _waiting(time)
    for_kind = _fix_for_kind(longest) if longest else None
    fixes = [with_gain(for_kind, longest.critical)] if for_kind and longest else []
    fixes += _to_overlap(device, time)
    if _collectives_for(time, GRADIENTS).exposed >= worth_it:
        fixes.append(for_speed.FEWER_REDUCTIONS())
    elif longest and longest.purpose == UPDATE:
        fixes.append(for_speed.FEWER_OPTIMIZER_STEPS(saved=longest.critical / 2))
    if not fixes:
        fixes.append(for_speed.CHECK_THE_NETWORK())
    return [*fixes, *_to_rule_out_a_straggler(device)]


def _to_overlap(device: Device, time: Timing) -> list[Fix]:
    # ZeRO-3 overlaps unless its config says otherwise.
    if _hideable(time) < WORTH_HIDING * _waiting(time) or (device.facts.zero_stage == 3 and not device.facts.config):
        return []
    gain = min(_hideable(time), _collectives_for(time, GRADIENTS).critical)
    return [with_gain(for_speed.OVERLAP_COLLECTIVES(), gain)]


def _to_rule_out_a_straggler(device: Device) -> list[Fix]:
    lacks_ranks = device.facts.ranks_seen < (device.facts.certain.world_size or 2)
    return [for_evidence.GIVE_ALL_TRACES()] if lacks_ranks else []


def _wont_help(time: Timing) -> tuple[str, ...]:
    reductions, worth_it = _collectives_for(time, GRADIENTS).exposed, WORTH_HIDING * _waiting(time)
    if not time.compute_by_phase.get(phases.BACKWARD) or _hideable(time) >= worth_it:
        return ()
    if reductions < worth_it:
        return (f"overlapping or accumulating gradients (their reduction is {format_ms(reductions)} of the wait)",)
    return (f"more overlap (backward has {format_ms(_hideable(time))} of compute left to hide it behind)",)


def _evidence(time: Timing) -> list[str]:
    traffic = time.moved(step_parts.COMMUNICATION, fetch=False)
    if not traffic.busy:
        return []
    hidden = max(0, 1 - traffic.exposed / traffic.busy)
    count = plural(round(traffic.count), "collective")
    lines = [f"a step spends {format_ms(traffic.busy)} in {count}, and {hidden:.0%} of that overlaps other work"]
    if (longest := _longest(time)) and longest.bus_gb_per_second:
        rate = f"{longest.bus_gb_per_second:.2f} GB/s on the bus"
        lines.append(f"{longest.collective} moves {wording.volume(longest)} a step at {rate}, waiting included")
    return lines


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := _waiting(time)) <= _SHARE_OF_STEP * time.step:
        return None
    evidence = (*_evidence(time), wording.lengths(time.operators_of(step_parts.COMMUNICATION), 3))
    title = f"Compute waits for collectives: {wording.of_step(waiting, time)}"
    return Claim("warning", title, evidence, _fixes(device, time), _wont_help(time), ms=waiting)


def _only_take_longer(time: TimeChange, rise: float) -> bool:
    """Tells whether the same ranks exchange the same messages as before, so that the job itself is not the cause."""
    was, now = (one.moved(step_parts.COMMUNICATION, fetch=False) for one in (time.before, time.after))
    same_messages = isclose(was.count, now.count, rel_tol=_SAME) and isclose(was.size, now.size, rel_tol=_SAME)
    return same_messages and time.a.facts.world_size == time.b.facts.world_size and now.busy - was.busy > rise / 2


def _on_time_change(time: TimeChange) -> Claim | None:
    if not time.matters(rise := without_waiting(time, _waiting(time.after) - _waiting(time.before))):
        return None
    evidence = (
        *_evidence(time.after),
        wording.lengths(time.slower_operators(step_parts.COMMUNICATION), 3, change=True),
    )
    fixes = _fixes(time.b, time.after)
    if _only_take_longer(time, rise):
        fixes = [*_to_rule_out_a_straggler(time.b), for_speed.CHECK_THE_NETWORK(), *_to_overlap(time.b, time.after)]
    return Claim("warning", "Compute waits longer for collectives", evidence, fixes, _wont_help(time.after), ms=rise)


CHECK = Check(
    "exposed-communication",
    "Compute waits for collectives",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
)
