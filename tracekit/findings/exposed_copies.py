"""The GPU waits longer for copies, though they use pinned memory."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import wording
from tracekit.findings.exposed_parameter_fetch import weight_uploads
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fixes import candidates
from tracekit.timing.step_time import Timing, Traffic
from tracekit.vocabulary import step_parts

_EXPLANATION = """\
Raised by `tracekit diff` when no kernel runs for longer than before during pinned copies to or from
the host. Either more bytes move, they move at a lower rate, or they no longer overlap compute; the
evidence gives all three. Copies of weights or saved activations, and those that come with a newly
offloaded optimizer, belong to findings of their own."""

_DIRECTIONS = (step_parts.TO_HOST, step_parts.TO_DEVICE)
# A volume or a rate has changed from this ratio, and a direction is named from this share of the rise. Both are chosen.
_CHANGED = 1.25
_NAMED_SHARE = 0.1


def added_copy_wait(time: TimeChange) -> float:
    """Returns how much longer B waits than A for pinned copies, apart from those of weights and activations."""

    def waiting(device: Device, one: Timing) -> float:
        return one.plain_copies(*_DIRECTIONS, pinned=True).exposed - weight_uploads(device, one).exposed

    return waiting(time.b, time.after) - waiting(time.a, time.before)


def _describe(traffic: Traffic) -> str:
    if not traffic.busy:
        return "none"
    hidden = max(0, 1 - traffic.exposed / traffic.busy)
    return f"{wording.volume(traffic)} per step at {wording.rate(traffic)}, {hidden:.0%} overlapped"


def _on_time_change(time: TimeChange) -> Claim | None:
    comes_with_offload = time.before.host_optimizer is None and time.matters(time.rise(step_parts.CPU_OPTIMIZER))
    if comes_with_offload or not time.matters(rise := min(added_copy_wait(time), time.rise(*_DIRECTIONS))):
        return None
    evidence = []
    for part in _DIRECTIONS:
        was, now = time.before.plain_copies(part, pinned=True), time.after.plain_copies(part, pinned=True)
        if now.exposed - was.exposed > _NAMED_SHARE * rise:
            evidence.append(f"{step_parts.in_words(part)}: {_describe(now)}; before: {_describe(was)}")
    was, now = (one.plain_copies(*_DIRECTIONS, pinned=True) for one in (time.before, time.after))
    if now.size > _CHANGED * was.size:
        fix = for_speed.COPY_LESS()
    elif (was.gb_per_second or 0) > _CHANGED * (now.gb_per_second or 0):
        fix = for_speed.CHECK_THE_LINK()
    else:
        fix = for_speed.OVERLAP_COPIES()
    fixes = (*candidates.for_old_offload(time.b.facts), with_gain(fix, min(rise, now.critical)))
    return Claim("warning", "The GPU waits longer for copies", evidence, fixes, ms=rise)


CHECK = Check("exposed-copies", "The GPU waits longer for pinned copies", _EXPLANATION, on_time_change=_on_time_change)
