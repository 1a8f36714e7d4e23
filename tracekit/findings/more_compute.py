"""The kernels themselves take longer."""

from __future__ import annotations

from tracekit.changes.deltas import DevicePair, TimeChange
from tracekit.changes.throughput import samples_ratio
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_evidence, for_speed
from tracekit.vocabulary import categories, step_parts

_EXPLANATION = """\
Raised by `tracekit diff` when more of the step is spent in compute kernels, with the operators that
grew. Larger batches, longer sequences and another attention backend show here, as do checkpointing
and a wider type where `recomputation` and `precision-change` lack their evidence.
Where activations grew too, that finding comes first.

Also raised when a step is longer because it holds more samples or more micro-steps, and is no longer
than they account for."""


def _more_work(time: TimeChange) -> Claim | None:
    before, after = time.before, time.after
    samples = samples_ratio(time)
    ratio = samples or (after.passes / before.passes if before.passes else 0)
    if not time.worse or ratio <= 1 or time.delta > (ratio - 1) * before.step + time.noise:
        return None
    noun = "sample" if samples else "micro-step"
    evidence = f"a {noun} takes {after.step / before.step / ratio:.2f}x as long"
    fix = for_evidence.COMPARE_THROUGHPUT(doubt=None if samples else "the micro-batch shrank")
    return Claim("info", f"A step holds {ratio:.3g}x the {noun}s", (evidence,), (fix,), ms=time.delta)


def _on_change(change: DevicePair) -> Claim | None:
    time, memory = change.time, change.memory
    if time and (claim := _more_work(time)):
        return claim
    if not time or not time.matters(rise := time.rise(step_parts.COMPUTE)):
        return None
    evidence = [wording.lengths(time.slower_operators(step_parts.COMPUTE), change=True)]
    if time.after.kernels:
        evidence.append(f"{time.before.kernels:,.0f} kernels a step before, {time.after.kernels:,.0f} now")
    more_tokens = memory is not None and memory.worse and memory.rise_of_highs(categories.ACTIVATION) > memory.noise
    if time.b.facts.checkpointing and not time.a.facts.checkpointing:
        fix = with_gain(for_speed.CHECKPOINT_FEWER(), min(rise, time.delta))
    elif more_tokens:
        fix = for_evidence.COMPARE_THROUGHPUT()
    else:
        fix = for_speed.CHECK_KERNEL_INPUTS()
    title = f"{'Kernels' if time.b.is_gpu else 'Operators'} take longer ({min(rise / time.delta, 1):.0%} of the change)"
    return Claim("info" if more_tokens else "warning", title, evidence, (fix,), ms=rise)


CHECK = Check("more-compute", "Compute kernels take longer", _EXPLANATION, on_change=_on_change, needs=needs.TRACE)
