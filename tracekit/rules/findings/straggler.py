"""One rank keeps the others waiting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.changes import TimeChange
from tracekit.device import Device
from tracekit.ranks import main_devices
from tracekit.rules.findings import exposed_communication, wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m
from tracekit.units import format_ms

_EXPLANATION = """\
Collectives keep ranks in step, so a slow rank's step is no longer than the others'. It shows as the
rank that waits least in them. This is raised when one rank's own work, all but communication, exceeds
the median of the others by a tenth of a step and by more than the spread between steps, and they wait
for most of that difference. Their waiting is then not reported as exposed communication."""

_SHARE = 0.1
_FIXES = {
    m.COMPUTE: "even out the batches, and check that GPU's clocks and temperature (nvidia-smi -q)",
    m.DATA_LOADING: "check that rank's data shard and storage, and raise num_workers",
    m.CPU_OPTIMIZER: "give every rank the same cores: deepspeed --bind_cores_to_rank",
    m.ALLOCATOR: "lower that rank's peak: its allocator is flushing its cache",
}


def _own_work(time: m.Timing) -> m.Timing:
    steps = tuple({part: length for part, length in step.items() if part != m.COMMUNICATION} for step in time.steps)
    return m.Timing(steps, time.by_operator)


def _across(devices: Sequence[Device]) -> Iterator[tuple[Device, Claim]]:
    timed = [(d, time) for d in main_devices(devices) if (time := d.steady_time) and time.marked and not time.from_log]
    timed.sort(key=lambda entry: (_own_work(entry[1]).step, -(entry[0].rank or 0)))
    if len(timed) < 2:
        return
    (usual, usual_time), (slow, slow_time) = timed[(len(timed) - 2) // 2], timed[-1]
    change = TimeChange(usual, slow, _own_work(usual_time), _own_work(slow_time))
    waiting = usual_time.of(m.COMMUNICATION) - slow_time.of(m.COMMUNICATION)
    if not change.worse or change.delta < _SHARE * slow_time.step or waiting < change.delta / 2:
        return
    part, rise = max(change.by_part.items(), key=lambda entry: entry[1])
    evidence = (
        f"it spends {format_ms(rise)} more in {part}: {wording.lengths(change.risers(part), 3, change=True)}",
        f"rank {usual.rank}, the median, waits {format_ms(waiting)} longer in collectives",
    )
    fix = _FIXES.get(part, "look for work that only this rank does, such as logging, and for other load on its host")
    title = f"Rank {slow.rank} keeps the others waiting: {wording.of_step(change.delta, slow_time)}"
    yield slow, Claim("warning", title, evidence, (fix,), ms=change.delta)


CHECK = Check(
    "straggler",
    "One rank keeps the others waiting",
    _EXPLANATION,
    across_devices=_across,
    symptom=exposed_communication.CHECK.code,
)
