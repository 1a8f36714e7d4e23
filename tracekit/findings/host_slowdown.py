"""The same kernels, with longer gaps between them."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.findings import wording
from tracekit.findings.exposed_parameter_fetch import gaps_from_late_fetches
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_evidence, for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.deepspeed.config import release
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

_EXPLANATION = """\
Raised by `tracekit diff` when the GPU runs as many kernels for as long as before, and the step is
slower because the host takes longer to hand them over. The cause is in Python or on the machine: new
hooks or logging, a library upgrade, or fewer or busier cores.

DeepSpeed 0.18.5 and 0.18.6 repeat a count in every gradient hook, which slows backward this way."""

# Both are chosen. Kernels within this share are the same, and backward must make up the next share of a change.
_SAME = 0.1
_BACKWARD_SHARE = 0.75
_RELEASES_WITH_SLOW_HOOKS = ((0, 18, 5), (0, 18, 6))


def _upgrade_fix(time: TimeChange) -> Fix | None:
    """Returns the advice to upgrade, if only B runs a DeepSpeed release with slow gradient hooks."""
    before, after = time.a.facts.deepspeed_version, time.b.facts.deepspeed_version
    is_new = release(after) in _RELEASES_WITH_SLOW_HOOKS and release(before) not in _RELEASES_WITH_SLOW_HOOKS
    return for_speed.UPGRADE_PAST_SLOW_HOOKS(version=after) if is_new else None


def _slow_hooks_in_log(time: TimeChange) -> Claim | None:
    """A log shows no kernels, but backward alone slowing on just those releases is their signature."""
    rise, upgrade = time.by_operator.get((step_parts.OTHER, "bwd"), 0), _upgrade_fix(time)
    if not (upgrade and time.a.facts.deepspeed_version and time.worse and rise > _BACKWARD_SHARE * time.delta):
        return None
    evidence = f"bwd +{format_ms(rise)}; this release's gradient hooks are known to be slow, so the cause is inferred"
    return Claim(
        "warning", f"Backward is slower on DeepSpeed {time.b.facts.deepspeed_version}", (evidence,), (upgrade,), ms=rise
    )


def _on_time_change(time: TimeChange) -> Claim | None:
    before, after, rise = time.before, time.after, time.rise(step_parts.OTHER)
    same_count = before.kernels and abs(after.kernels - before.kernels) <= _SAME * before.kernels
    same_length = abs(time.rise(step_parts.COMPUTE)) <= _SAME * max(before.of(step_parts.COMPUTE), rise)
    if after.from_log:
        return _slow_hooks_in_log(time)
    if not (time.matters(rise) and same_count and same_length) or gaps_from_late_fetches(time):
        return None
    evidence = [
        f"{before.kernels:,.0f} kernels in {format_ms(before.of(step_parts.COMPUTE))} before, "
        f"{after.kernels:,.0f} in {format_ms(after.of(step_parts.COMPUTE))} now",
        wording.lengths(time.slower_operators(step_parts.OTHER), change=True),
    ]
    evidence += filter(None, [wording.more_syncs(time)])
    versions = time.a.facts.deepspeed_version, time.b.facts.deepspeed_version
    fixes = [for_evidence.LOOK_FOR_HOOKS()]
    if after.with_stacks and not before.with_stacks:
        fixes = [for_evidence.RECORD_ALIKE()]
    elif upgrade := _upgrade_fix(time):
        fixes.insert(0, upgrade)
    elif all(versions) and versions[0] != versions[1]:
        fixes.insert(0, for_speed.TRY_EARLIER_RELEASE(earlier=versions[0], version=versions[1]))
    return Claim("warning", "The kernels are unchanged, and the host is slower", evidence, fixes, ms=rise)


CHECK = Check("host-slowdown", "The same kernels run, with longer gaps", _EXPLANATION, on_time_change=_on_time_change)
