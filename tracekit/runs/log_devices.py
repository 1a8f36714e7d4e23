"""What logs add to the devices that captures gave, and the devices that only a log knows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from tracekit.device import Device
from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import FailureForm, Log, OomMessage, Reading
from tracekit.evidence.series import Series, mean_of
from tracekit.frameworks.deepspeed import sizing
from tracekit.inputs.logs import with_root_cause_only
from tracekit.memory.job_facts import facts_from_log
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import growth_in_readings
from tracekit.oom.from_log import verdict_from_message, with_pinning_on_host
from tracekit.timing.from_series import timing_of
from tracekit.timing.step_time import Timing
from tracekit.vocabulary import categories
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.note import Importance, Note, NoteKind

_STEP_NUMBER = re.compile(r"(?i)(step|iter|iteration|batch|epoch)[ =:#_]*\d+")

_SPILLED = NoteKind(
    "PyTorch had allocated more than the GPU holds: the driver probably spilled into host memory.", Importance.DECISIVE
)
_FAILURE_NOT_CAPTURED = NoteKind(
    "The log's out-of-memory error is not in the capture, which ended before it or is of another run.",
    Importance.DECISIVE,
)
_MESSAGE_UNUSED = NoteKind("The log's out-of-memory message does not match the capture's failure, and was not used.")
_PEAK_FROM_LOG = NoteKind(
    "The peak is the log's highest reading. Record a snapshot to see what it is made of.", Importance.ROUTINE
)
_LOGS_MERGED = NoteKind("The logs {names:list} were read as one run.", Importance.ROUTINE)
_SETUP_READINGS_ONLY = NoteKind(
    "The log's memory readings all come from set-up, so its peak is only the least that training can have needed.",
    Importance.ROUTINE,
)
_SETUP_WENT_HIGHER = NoteKind("Set-up reached {size:bytes}, which is more than any reading from training.")


def with_logs(devices: Sequence[Device], logs: Sequence[Log], facts: JobFacts, notes: list[Note]) -> list[Device]:
    """Returns the devices with what the logs add, and any that only a log knows. It appends to `notes`."""
    devices = list(devices)
    logs = with_root_cause_only(logs, bool(devices), facts_from_log(facts), notes)
    for message in _failures(logs):
        _add_failure(devices, message, facts, notes)
    if len({log.path.with_suffix("") for log in logs if log.rank is None}) > 1:
        notes.append(_LOGS_MERGED(names=tuple(log.path.name for log in logs if log.rank is None)))
    for rank in dict.fromkeys(log.rank for log in logs):
        log = _merged([log for log in logs if log.rank == rank])
        index = _device_for_log(devices, rank)
        if index is None:
            index = len(devices)
            devices.append(Device(rank, "cuda:0", facts_from_log(facts)))
        devices[index] = _with_log(devices[index], log)
    return devices


def _failures(logs: Sequence[Log]) -> list[OomMessage]:
    """Returns each device's last failure. Of several messages about one failure, the most complete counts."""
    last: dict[tuple[int | None, str | None], OomMessage] = {}
    for message in (with_pinning_on_host(message) for log in logs for message in log.messages):
        earlier = last.get((message.rank, message.device))
        if earlier is None or earlier.survived or _completeness(message) >= _completeness(earlier):
            last[message.rank, message.device] = message
    # A library's bare error often follows the allocator's own, and a launcher repeats it with no rank.
    ranks_with_figures = {message.rank for message in last.values() if message.allocated and not message.survived}
    if any(message.form is not FailureForm.BUS_ERROR and not message.survived for message in last.values()):
        last = {key: message for key, message in last.items() if message.form is not FailureForm.BUS_ERROR}
    pinned = any(message.form is FailureForm.PINNED_MEMORY for message in last.values())
    return [
        message
        for message in last.values()
        if message.allocated
        or message.device == "cpu"
        or not (
            message.rank in ranks_with_figures
            or (message.rank is None and ranks_with_figures)
            or (pinned and message.library == "CUDA")
        )
    ]


def _completeness(message: OomMessage) -> tuple[bool, ...]:
    has_figures = message.request > 0 or bool(message.details)
    return (
        message.allocated is not None,
        has_figures,
        message.form is not FailureForm.BUS_ERROR,
        message.traceback is not None,
    )


def _add_failure(devices: list[Device], message: OomMessage, facts: JobFacts, notes: list[Note]) -> None:
    """Gives the message's verdict to its device, or to a new one. A capture's own verdict is kept."""
    if message.capacity and (message.allocated or 0) > message.capacity and message.accelerator != "mps":
        notes.append(_SPILLED())
    matching = [index for index, device in enumerate(devices) if _may_be_about(device, message)]
    if not matching:
        verdict = verdict_from_message(message, facts)
        name = message.device or "cuda:0"
        devices.append(
            Device(message.rank, name, facts_from_log(facts, message), oom=verdict, capacity=message.capacity)
        )
    elif not any(devices[index].oom for index in matching):
        devices[matching[0]] = replace(devices[matching[0]], oom=verdict_from_message(message, facts))
        if devices[matching[0]].peak:
            notes.append(_FAILURE_NOT_CAPTURED())
    elif not any(oom.message for index in matching if (oom := devices[index].oom)):
        notes.append(_MESSAGE_UNUSED())


def _may_be_about(device: Device, message: OomMessage) -> bool:
    if None not in (message.rank, device.rank) and message.rank != device.rank:
        return False
    if not device.is_gpu or message.device == "cpu":
        return message.device == device.name
    return message.device in (device.name, None) or (device.peak is None and device.oom is None)


def _device_for_log(devices: Sequence[Device], rank: int | None) -> int | None:
    """Returns the index of the device that a rank's log describes, if there is one.

    A log that names no rank is the whole job's, in which only the first rank reports its memory.
    """
    matching = [index for index, device in enumerate(devices) if rank is None or device.rank in (rank, None)]

    def preference(index: int) -> tuple[bool, int, int]:
        device = devices[index]
        return not device.is_gpu, device.rank or 0, -(device.peak.size if device.peak else 0)

    return min(matching, key=preference, default=None)


def _merged(logs: Sequence[Log]) -> Log:
    """Of several logs of one run, takes each figure from the one in which it is worst."""
    timed = max(logs, key=_timing_order)
    fullest = max(logs, key=lambda log: (log.reserved or 0, log.capacity or 0))
    by_source: dict[str, Series] = {}
    for log in (timed, *logs):
        for series in log.series:
            by_source.setdefault(series.source, series)
    return replace(
        timed,
        messages=(),
        series=tuple(by_source.values()),
        readings=max((log.readings for log in logs), key=_readings_order),
        has_gap=any(log.has_gap for log in logs),
        samples_per_second=max((log.samples_per_second for log in logs), key=len),
        rates=max((log.rates for log in logs), key=len),
        overflows=max(log.overflows for log in logs),
        retries=max((log.retries for log in logs if log.retries), key=lambda retries: retries.count, default=None),
        reserved=fullest.reserved,
        capacity=fullest.capacity,
        error=next((log.error for log in logs if log.error), None),
        processes=max((log.processes for log in logs), key=len),
        kill=max((log.kill for log in logs if log.kill), key=lambda kill: kill.proof is not None, default=None),
    )


def _timing_order(log: Log) -> tuple[bool, float]:
    """Orders logs by their step times: timers beat a progress bar, and then the slower wins."""
    rows = next((series.timed for series in log.series if len(series.timed)), None)
    if rows is None:
        return False, 0
    return rows["forward_ms"].is_not_null().any(), rows.select(mean_of("step_ms")).item()


def _readings_order(readings: Sequence[Reading]) -> tuple[bool, int, int]:
    """Orders logs by their readings: those from training beat those from set-up, and then the higher wins."""
    in_training = [reading for reading in readings if not reading.in_setup]
    return bool(in_training), max((reading.peak for reading in in_training or readings), default=0), len(readings)


def _with_log(device: Device, log: Log) -> Device:
    log = _merged([device.log, log]) if device.log else log
    logged_time = _timing(log, device.facts) or device.logged_time
    time = device.time or logged_time
    # Timers divide a step, which the recorder's clock alone does not.
    if time and time.only_untraced and logged_time and logged_time.by_timer:
        time = replace(logged_time, untraced=time.untraced)
    series = tuple(dict.fromkeys((*device.series, *log.series)))
    device = replace(device, time=time, logged_time=logged_time, series=series)
    if log.readings and device.is_gpu:
        peak, reserved = max(one.peak for one in log.readings), max(one.reserved or 0 for one in log.readings)
        device = device.with_counted_peaks(peak, reserved)
    # A reading from set-up says less than the failure after it.
    shows_a_peak = any(not (one.in_setup and device.failed) for one in log.readings)
    if device.peak is None and shows_a_peak and device.is_gpu:
        device = _with_peak(device, log.readings)
    if device.growth and device.oom and device.oom.message and not device.oom.composition:
        device = replace(device, oom=verdict_from_message(device.oom.message, device.facts, device.growth))
    return replace(device, log=replace(log, readings=[]))


def _with_peak(device: Device, readings: Sequence[Reading]) -> Device:
    """Takes the highest reading for the peak. One from set-up is taken only if there is no other, and says so."""
    in_training = [reading for reading in readings if not reading.in_setup]
    highest = max(in_training or readings, key=lambda reading: reading.peak)
    reserved = max(reading.reserved or 0 for reading in in_training or readings)
    inferred = _inferred_state(device, highest.peak)
    by_category = inferred | {categories.UNKNOWN: highest.peak - sum(inferred.values())}
    peak = Moment(
        size=highest.peak,
        by_category={name: size for name, size in sorted(by_category.items(), key=lambda part: -part[1]) if size},
        inferred=inferred,
        inferred_without_stack=inferred,
        activity=Activity.UNKNOWN if in_training else Activity.SETUP,
        when=f"in the log (at {highest.label})",
    )
    notes = [_PEAK_FROM_LOG() if in_training else _SETUP_READINGS_ONLY()]
    if (most := max(reading.peak for reading in readings)) > highest.peak:
        notes.append(_SETUP_WENT_HIGHER(size=most))
    return replace(
        device,
        peak=peak,
        peak_reserved=max(reserved, highest.peak) if reserved else None,
        growth=growth_in_readings([_without_step_number(reading) for reading in in_training]) if in_training else None,
        notes=(*device.notes, *notes),
    )


def _without_step_number(reading: Reading) -> Reading:
    """Drops the number from a label, since "step 1" and "step 2" are the same point of the loop."""
    return replace(reading, label=_STEP_NUMBER.sub(r"\1", reading.label))


def _inferred_state(device: Device, peak: int) -> dict[str, int]:
    """Returns the model state and buckets that the config says are always there, if they fit under the peak."""
    state = sizing.on_gpu(device.expected_state.scenario) if device.expected_state else {}
    if device.facts.zero_stage != 3:
        state.pop(categories.GRADIENT, None)
    if device.buckets:
        state[categories.COMM_BUFFER] = device.buckets.size
    return {name: size for name, size in state.items() if size} if sum(state.values()) <= peak else {}


def _timing(log: Log, facts: JobFacts) -> Timing | None:
    timings = (timing_of(series, log.skipped_ms, bool(facts.offload_optimizer)) for series in log.series)
    return next(filter(None, timings), None)
