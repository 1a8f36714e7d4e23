"""The kernels themselves take longer."""

from __future__ import annotations

from tracekit import categories as cat
from tracekit.changes import Change, TimeChange
from tracekit.changes.throughput import samples_ratio
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m

_EXPLANATION = """\
Raised by `tracekit diff` when more of the step is spent in compute kernels, with the operators that
grew. Larger batches, longer sequences, recomputation under checkpointing, a wider dtype and another
attention backend all show here. Where activations grew too, that finding comes first.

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
    fix = "compare by samples per second: each step does more work" + ", unless the micro-batch shrank" * (not samples)
    return Claim("info", f"A step holds {ratio:.3g}x the {noun}s", (evidence,), (fix,), ms=time.delta)


def _on_change(change: Change) -> Claim | None:
    time, memory = change.time, change.memory
    if time and (claim := _more_work(time)):
        return claim
    if not time or not time.matters(rise := time.rise(m.COMPUTE)):
        return None
    evidence = [wording.lengths(time.risers(m.COMPUTE), change=True)]
    evidence += [f"{time.before.kernels:,.0f} kernels a step before, {time.after.kernels:,.0f} now"] * bool(
        time.after.kernels
    )
    more_tokens = memory is not None and memory.worse and memory.rise(cat.ACTIVATION) > memory.noise
    if time.b.settings.checkpointing and not time.a.settings.checkpointing:
        fix = "checkpoint fewer layers: each one's forward pass now runs twice"
    elif more_tokens:
        fix = "compare by samples per second: each step does more work"
    else:
        fix = "check the batch size, sequence length, dtype and attention backend behind those operators"
    title = f"{'Kernels' if time.b.is_gpu else 'Operators'} take longer ({min(rise / time.delta, 1):.0%} of the change)"
    return Claim("info" if more_tokens else "warning", title, tuple(evidence), (fix,), ms=rise)


CHECK = Check("more-compute", "Compute kernels take longer", _EXPLANATION, on_change=_on_change)
