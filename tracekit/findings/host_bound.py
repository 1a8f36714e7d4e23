"""The GPU runs dry, because the host cannot launch kernels as fast as they finish."""

from __future__ import annotations

from tracekit.device import Device
from tracekit.evidence.job import JobFacts
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.timing.measure import PROFILER_MS_IN_DETAIL
from tracekit.timing.step_time import Timing
from tracekit.timing.untraced import divide_launch_gaps
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

HOST, PROFILER = "host", "profiler"

_TITLE = "The GPU waits for the host to launch kernels"
# The finding is raised from this share of a step and this many kernels. Both are chosen.
_SHARE_OF_STEP = 0.3
_LEAST_KERNELS = 20

_EXPLANATION = f"""\
Each kernel is followed back to its launch. Where the GPU has nothing queued while the host is busy with
operators, or with the Python between them, the step waits for the host. One run raises this when that
is {_SHARE_OF_STEP:.0%} of a step of at least {_LEAST_KERNELS} kernels. A faster GPU would not help; fewer and larger
kernels do.

The profiler itself slows the host: by about {PROFILER_MS_IN_DETAIL * 1000:g} microseconds an operator with shapes
and memory, and by far more with stacks. `tracekit record` times the untraced steps too, and what the
traced ones take longer is not counted. Without such steps, where the profiler could account for the
gaps, the finding is only a remark, and first asks for a step timed without the profiler."""

# The profiler's cost is mentioned, and a fused optimizer advised, from this share of the gaps. It is chosen.
_WORTH_NAMING = 0.15


def _profilers_part(time: Timing, gaps: float) -> str | None:
    if time.with_stacks:
        return "the trace has stacks, which slow Python severalfold: the profiler may be the whole cause"
    if time.profiler_cost > _WORTH_NAMING * gaps:
        return f"the profiler itself may cause {format_ms(min(gaps, time.profiler_cost))} of it (estimated)"
    return None


def _fixes(time: Timing, gaps: float, real: float, facts: JobFacts) -> list[Fix]:
    """Of the traced `gaps`, only the `real` part is there to be won in the job itself."""
    fixes = [with_gain(for_speed.FEWER_LAUNCHES(), real), for_speed.LARGER_KERNELS()]
    if facts.zero_stage == 3:
        fixes.insert(0, for_speed.FEWER_GATHERS())
    if time.launch_gaps_in_optimizer > _WORTH_NAMING * gaps:
        position = 0 if time.launch_gaps_in_optimizer > gaps / 2 else 1
        fixes.insert(position, with_gain(for_speed.FUSE_THE_OPTIMIZER(), time.launch_gaps_in_optimizer * real / gaps))
    return fixes


def _has_long_gaps(time: Timing) -> bool:
    return time.kernels >= _LEAST_KERNELS and time.other_by_cause[step_parts.LAUNCH] > _SHARE_OF_STEP * time.step


def bound_by(time: Timing) -> str | None:
    """Says whether a trace's long launch gaps are the `HOST`'s or the `PROFILER`'s, where untraced steps tell."""
    if not _has_long_gaps(time) or (gaps := divide_launch_gaps(time)) is None:
        return None
    if gaps.own > _SHARE_OF_STEP * gaps.own_step:
        return HOST
    return PROFILER if gaps.profiler > gaps.own else None


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or not _has_long_gaps(time):
        return None
    gaps, compute = time.other_by_cause[step_parts.LAUNCH], time.of(step_parts.COMPUTE)
    evidence = [
        f"{time.kernels:,.0f} kernels a step run for {format_ms(compute)} in all, and the GPU runs dry between them",
        f"meanwhile the host is in {wording.lengths(time.gaps_of(step_parts.LAUNCH), 3)}",
    ]
    if time.launch_gaps_by_line:
        evidence.append(f"by line: {wording.lengths(time.launch_gaps_by_line, 2)}")
    if divided := divide_launch_gaps(time):
        if bound_by(time) != HOST:
            return None
        title = f"{_TITLE}: about {format_ms(divided.own)} of a {format_ms(divided.own_step)} step"
        evidence.append(
            f"steps timed outside the trace confirm it. The trace shows {format_ms(gaps)}, of which the profiler adds "
            f"{format_ms(divided.profiler)} and the recorder about {format_ms(divided.stacks)}"
        )
        return Claim("warning", title, evidence, _fixes(time, gaps, divided.own, device.facts), ms=gaps)
    doubts = tuple(filter(None, [_profilers_part(time, gaps)]))
    evidence += doubts
    title = f"{_TITLE}: {wording.of_step(gaps, time)}"
    fixes = _fixes(time, gaps, 0 if time.with_stacks else max(0, gaps - time.profiler_cost), device.facts)
    if time.with_stacks or gaps - time.profiler_cost <= _SHARE_OF_STEP * (time.step - time.profiler_cost):
        check = for_speed.TIME_WITHOUT_PROFILER(length=time.step - gaps)
        return Claim(
            "info", f"{title}, perhaps only under the profiler", evidence, (check, *fixes), ms=gaps, doubts=doubts
        )
    # A trace without steps may be mostly warm-up.
    return Claim("warning" if time.marked else "info", title, evidence, fixes, ms=gaps, doubts=doubts)


CHECK = Check("host-bound", _TITLE, _EXPLANATION, on_device=_on_device, needs=needs.TRACE)
