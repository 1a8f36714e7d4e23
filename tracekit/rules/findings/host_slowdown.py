"""The same kernels, with longer gaps between them."""

from __future__ import annotations

from tracekit.changes import TimeChange
from tracekit.ds_config import release
from tracekit.rules.findings import wording
from tracekit.rules.findings.exposed_parameter_fetch import stalls
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m
from tracekit.units import format_ms

_EXPLANATION = """\
Raised by `tracekit diff` when the GPU runs as many kernels for as long as before, and the step is
slower because the host takes longer to hand them over. The cause is in Python or on the machine: new
hooks or logging, a library upgrade, or fewer or busier cores.

DeepSpeed 0.18.5 and 0.18.6 repeat a count in every gradient hook, which slows backward this way."""

_SAME = 0.1
_SLOW_HOOKS = ((0, 18, 5), (0, 18, 6))


def _past_slow_hooks(time: TimeChange) -> str | None:
    before, after = time.a.job.deepspeed, time.b.job.deepspeed
    is_new = release(after) in _SLOW_HOOKS and release(before) not in _SLOW_HOOKS
    return f"upgrade DeepSpeed from {after} to 0.18.7 or later" if is_new else None


def _slow_hooks_in_log(time: TimeChange) -> Claim | None:
    """A log shows no kernels, but backward alone slowing on just those releases is their signature."""
    rise, upgrade = time.by_operator.get((m.OTHER, "bwd"), 0), _past_slow_hooks(time)
    if not (upgrade and time.a.job.deepspeed and time.worse and rise > 0.75 * time.delta):
        return None
    evidence = f"bwd +{format_ms(rise)}; this release's gradient hooks are known to be slow, so the cause is inferred"
    return Claim("warning", f"Backward is slower on DeepSpeed {time.b.job.deepspeed}", (evidence,), (upgrade,), ms=rise)


def _on_change(time: TimeChange) -> Claim | None:
    before, after, rise = time.before, time.after, time.rise(m.OTHER)
    same_count = before.kernels and abs(after.kernels - before.kernels) <= _SAME * before.kernels
    same_length = abs(time.rise(m.COMPUTE)) <= _SAME * max(before.of(m.COMPUTE), rise)
    if after.from_log:
        return _slow_hooks_in_log(time)
    if not (time.matters(rise) and same_count and same_length) or stalls(time):
        return None
    evidence = [
        f"{before.kernels:,.0f} kernels in {format_ms(before.of(m.COMPUTE))} before, "
        f"{after.kernels:,.0f} in {format_ms(after.of(m.COMPUTE))} now",
        wording.lengths(time.risers(m.OTHER), change=True),
    ]
    evidence += filter(None, [wording.more_stops(time)])
    versions = time.a.job.deepspeed, time.b.job.deepspeed
    fixes = ["look for new hooks, logging or .item() calls, or record both runs with with_stack=True to see the Python"]
    if after.with_stacks and not before.with_stacks:
        fixes = ["record both runs alike: only B has with_stack=True, which itself slows the host"]
    elif upgrade := _past_slow_hooks(time):
        fixes.insert(0, upgrade)
    elif all(versions) and versions[0] != versions[1]:
        fixes.insert(0, f"try DeepSpeed {versions[0]} again in place of {versions[1]}")
    return Claim("warning", "The kernels are unchanged, and the host is slower", tuple(evidence), tuple(fixes), ms=rise)


CHECK = Check("host-slowdown", "The same kernels run, with longer gaps", _EXPLANATION, on_time_change=_on_change)
