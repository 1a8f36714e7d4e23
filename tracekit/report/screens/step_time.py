"""The table of where a step's time goes."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit.device import Device
from tracekit.findings import host_bound, wording
from tracekit.prose import plural
from tracekit.report.blocks import Row, Table, ms_places
from tracekit.throughput import COUNTED, ESTIMATED, REPORTED, throughput_of
from tracekit.timing.step_time import Timing, UntracedSteps
from tracekit.timing.untraced import STACKS_SLOWDOWN, divide_launch_gaps
from tracekit.units import format_ms
from tracekit.vocabulary import step_parts

# All of these shares are chosen by eye.
_LEAST_SHARE = 0.005  # A part gets a row if it takes more than this share of the step.
_LEAST_BUSY_SHARE = 0.02  # So do copies and collectives that run for this share, even if other work hides them.
_OVERLAPPED_SHARE = 0.005  # They are called overlapped if more than this share of their time is.
_PINNED_SHARE = 0.95  # Copies are called pinned if more than this share of their bytes is.
_PAUSES_SHARE = 0.05  # The mean of the untraced steps is given too if it is this share above the usual one.
_LEAST_WHOLE_RATE = 100
_BASES = {
    REPORTED: "as the job reports",
    COUNTED: "from the trace's shapes",
    ESTIMATED: "estimated from the model's size",
}
_TIMERS = {"fwd": "forward", "bwd": "backward", "step": "optimizer"}


def step_time_table(device: Device, name_device: bool) -> Table:
    time = device.steady_time
    assert time
    where = f" on {device.label()}" if name_device else ""
    if time.untraced and time.only_untraced:
        title = (
            f"A step takes {format_ms(time.step)} with no profiler running ({_untraced_spread(time.untraced)}){where}"
        )
        return Table(_untraced_rows(device, time, time.untraced), title=title)
    rows, places, units = [], ms_places(time.step), iter(["ms"])
    for part, length in sorted(time.breakdown.items(), key=lambda entry: -entry[1]):
        if part == step_parts.UNDIVIDED:  # The title has given it.
            continue
        if length > _LEAST_SHARE * time.step or time.moved(part).busy > _LEAST_BUSY_SHARE * time.step:
            cells = f"{length:.{places}f} {next(units, '  ')}", f"{length / time.step:.1%}"
            rows.append(Row(part_label(time, part), cells, _remark(time, part)))
    for reason in dict.fromkeys(step.reason for step in time.left_out):
        lengths = [step.length for step in time.left_out if step.reason == reason]
        rows.append(Row("left out", (), f"{plural(len(lengths), 'step')} of up to {format_ms(max(lengths))}: {reason}"))
    title = f"A step takes {format_ms(time.step)} ({_spread(time.count, time.totals, time.step)})"
    if time.from_log:
        title += f", according to {time.source}"
    if time.untraced:
        title += f" in the trace, and {format_ms(time.untraced.step)} outside it ({_untraced_spread(time.untraced)})"
        rows += _untraced_rows(device, time, time.untraced)
    if device.nodes:
        title = f"The graph's {plural(len(device.nodes), 'node')} take {format_ms(time.step)}"
    return Table(rows, title=title + where)


def throughput_table(device: Device) -> Table:
    """Returns a row for each rate that is known."""
    found = throughput_of(device)
    if found is None:
        return Table([])
    whose = "all ranks together" if found.counts_all_ranks else "one rank"
    if device.facts.world_size == 1:
        whose = ""
    counted = {"tokens a second": found.tokens, "samples a second": found.samples}
    rows = [Row(label, (_rate(rate),), whose) for label, rate in counted.items() if rate]
    if found.tflops and found.basis:
        share = f"{found.peak_share:.1%} of the GPU's 16-bit peak; " if found.peak_share else ""
        rows.append(Row("TFLOP/s of a GPU", (_rate(found.tflops),), share + _BASES[found.basis]))
    return Table(rows, title="Throughput")


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= _LEAST_WHOLE_RATE else f"{rate:.3g}"


def _spread(count: int, lengths: Sequence[float], usual: float) -> str:
    shortest, longest = (f"{length:,.{ms_places(usual)}f}" for length in (min(lengths), max(lengths)))
    return plural(count, "step") + ("" if shortest == longest else f", from {shortest} to {longest}")


def _untraced_spread(untraced: UntracedSteps) -> str:
    return _spread(untraced.count, untraced.medians, untraced.step)


def _untraced_rows(device: Device, time: Timing, untraced: UntracedSteps) -> list[Row]:
    """Says what the profiler, the recorder and the job's own pauses add to its step."""
    rows, gaps = [], divide_launch_gaps(time)
    if gaps and gaps.profiler > _LEAST_SHARE * time.step:
        remark = f"causes {format_ms(gaps.profiler)} of the idle time"
        if host_bound.bound_by(time) == host_bound.PROFILER:
            remark += f"; only about {format_ms(gaps.own)} is the job's own"
        rows.append(Row("profiler", (), remark))
    if gaps and gaps.stacks > _LEAST_SHARE * time.step:
        rows.append(Row("recorder", (), f"its stacks of allocations add about {format_ms(gaps.stacks)} to every step"))
    elif gaps is None and device.is_gpu:
        added = f"about {STACKS_SLOWDOWN - 1:.0%}"
        rows.append(Row("recorder", (), f"its stacks of allocations add {added} to a step that waits for the host"))
    if untraced.with_pauses > (1 + _PAUSES_SHARE) * untraced.step:
        rows.append(
            Row("with pauses", (), f"a step outside the trace takes {format_ms(untraced.with_pauses)} on average")
        )
    return rows


def part_label(time: Timing, part: str) -> str:
    """Returns a part of a step in words. The parts of a log's step are its timers."""
    if not time.from_log:
        return step_parts.in_words(part)
    on_host = " on the CPU" if (step_parts.CPU_OPTIMIZER, part) in time.by_operator else ""
    return _TIMERS.get(part, part) + on_host


def _remark(time: Timing, part: str) -> str:
    if time.from_log:
        return ""
    return _traffic_remark(time, part) or _idle_causes_remark(time, part) or wording.lengths(time.operators_of(part), 2)


def _idle_causes_remark(time: Timing, part: str) -> str:
    """Divides the part `other` by cause. If most is unexplained, it says what the host was running meanwhile."""
    if part != step_parts.OTHER or not time.idle_by_cause:
        return ""
    causes = sorted(time.other_by_cause.items(), key=lambda entry: -entry[1])
    remark = wording.parts({cause: length for cause, length in causes if length > _LEAST_SHARE * time.step}, 2)
    if causes[0][0] == step_parts.UNEXPLAINED and (where := time.gaps_of(step_parts.UNEXPLAINED)):
        return f"{remark}; the host was in {wording.lengths(where, 1)}"
    return remark


def _traffic_remark(time: Timing, part: str) -> str:
    """Describes a part's copies or collectives, and how much of them other work hides."""
    traffic = time.moved(part)
    if not traffic.count:
        return ""
    overlapped = traffic.busy - traffic.exposed
    hidden = (
        f"{format_ms(overlapped)} more overlaps other work"
        if overlapped > _OVERLAPPED_SHARE * traffic.busy
        else "no overlap"
    )
    if part == step_parts.COMMUNICATION:
        return hidden
    pinned, pageable = (time.moved(part, pinned=one).size / (traffic.size or 1) for one in (True, False))
    memory = f"{pageable:.0%} pageable" if pageable else "pinning unknown"
    if pinned > _PINNED_SHARE:
        memory = "pinned"
    return f"{wording.volume(traffic)} at {wording.rate(traffic)}, {memory}; {hidden}"
