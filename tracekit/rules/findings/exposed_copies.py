"""The GPU waits longer for copies, though they use pinned memory."""

from __future__ import annotations

from tracekit.changes import TimeChange
from tracekit.device import Device
from tracekit.rules.findings import wording
from tracekit.rules.findings.exposed_parameter_fetch import weight_uploads
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m

_EXPLANATION = """\
Raised by `tracekit diff` when no kernel runs for longer than before during pinned copies to or from
the host. Either more bytes move, they move at a lower rate, or they no longer overlap compute; the
evidence gives all three. Copies that fetch weights, and those that come with a newly offloaded
optimizer, belong to findings of their own."""

_DIRECTIONS = (m.TO_HOST, m.TO_DEVICE)
_CHANGED = 1.25


def added_wait(time: TimeChange) -> float:
    def waiting(device: Device, one: m.Timing) -> float:
        return one.moved(*_DIRECTIONS, pinned=True).exposed - weight_uploads(device, one).exposed

    return waiting(time.b, time.after) - waiting(time.a, time.before)


def _describe(traffic: m.Traffic) -> str:
    if not traffic.busy:
        return "none"
    hidden = max(0, 1 - traffic.exposed / traffic.busy)
    return f"{wording.volume(traffic)} per step at {wording.rate(traffic)}, {hidden:.0%} overlapped"


def _on_change(time: TimeChange) -> Claim | None:
    comes_with_offload = time.before.host_optimizer is None and time.matters(time.rise(m.CPU_OPTIMIZER))
    if comes_with_offload or not time.matters(rise := min(added_wait(time), time.rise(*_DIRECTIONS))):
        return None
    evidence = []
    for part in _DIRECTIONS:
        was, now = time.before.moved(part, pinned=True), time.after.moved(part, pinned=True)
        if now.exposed - was.exposed > rise / 10:
            evidence.append(f"{part}: {_describe(now)}; before: {_describe(was)}")
    was, now = (one.moved(*_DIRECTIONS, pinned=True) for one in (time.before, time.after))
    if now.size > _CHANGED * was.size:
        fix = "move less in each step: check the offload settings, the batch size, and calls to .cpu() or .to()"
    elif (was.gb_per_second or 0) > _CHANGED * (now.gb_per_second or 0):
        fix = "check the PCIe link (nvidia-smi -q), and keep ranks near their GPUs: deepspeed --bind_cores_to_rank"
    else:
        fix = "copy on a stream of its own with non_blocking=True; under DeepSpeed, set overlap_comm to true"
    fixes = (*wording.offload_upgrade(time.b), fix)
    return Claim("warning", "The GPU waits longer for copies", tuple(evidence), fixes, ms=rise)


CHECK = Check("exposed-copies", "The GPU waits longer for pinned copies", _EXPLANATION, on_time_change=_on_change)
