"""The notes that say what a device's captures cannot show, and how to record more."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit.device import Device
from tracekit.findings import no_memory_events
from tracekit.fixes import candidates
from tracekit.fixes.instructions import instruction_for
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.device_tables import DeviceTables
from tracekit.memory.labelled import Memory
from tracekit.timing.measure import has_any_work, timed_devices
from tracekit.timing.steps import trace_cut_at
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.frames import NO_STACK, Kind
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.note import Importance, Note, NoteKind

# Unnamed older memory gets a note from this share of the total. It is chosen: less could not change the advice.
_WORTH_A_NOTE = 0.02

NO_HISTORY = NoteKind("Allocations were not recorded: {fix}.", shown_in_diff=False)
UNJOINED = NoteKind(
    "The trace and the snapshot share no allocations: they are of two runs, or of two stretches of one.",
    Importance.DECISIVE,
)
WRAPPED = NoteKind(
    "The history has probably wrapped: {older:bytes} is older than its first entry. `tracekit record` keeps the start."
)
OLDER_NOT_COUNTED = NoteKind(
    "Memory that was allocated before the capture and never freed is not in it, and is not counted.",
    Importance.DECISIVE,
)
ONLY_STEPS = NoteKind("Only the steps' times and totals of memory were recorded for {device}, with no capture.")
_OLDER_MEMORY = NoteKind(
    "Some memory is older than the capture, and has no name. To name it, record from before the model is built.",
    shown_in_diff=False,
)
_NO_KERNELS = NoteKind(
    "The trace has no kernels, so its time cannot be divided. Add ProfilerActivity.CUDA to its activities."
)
_NO_STEPS = NoteKind("The trace marks no steps, and counts as one. Give the profiler a schedule, and call its step().")
_UNKNOWN_CAPACITY = NoteKind(
    "PyTorch could reach {reach:bytes}. If the GPU is much larger, give the log: it names what held the rest.",
    Importance.DECISIVE,
)
_SPLIT_BY_ASSUMPTION = NoteKind("Older memory is split assuming {assumption}. Give the config to be sure.")
_NO_STACKS = NoteKind(
    "The history has no stacks: phases and categories are inferred from lifetimes and sizes alone.", Importance.DECISIVE
)
_NO_FORWARD = NoteKind("No forward pass was found in the capture.")
_MISSING_EVENTS = NoteKind(
    "Memory events are missing. Totals are the allocator's own, and the categories are approximate.",
    Importance.DECISIVE,
)
_ONLY_FUNCTION_LINES = NoteKind(
    "A trace gives the lines where functions start. Give the log too for the failing line and the free memory."
)
_NO_LINES = NoteKind(
    "The trace has no stacks (with_stack=True). Give the log too for the failing line and the free memory."
)
STOPPED_EARLY = NoteKind(
    "the recorder stopped its search for holders at its limit on {limit}, after {count:plural object}, so some memory "
    "may have no holder, or not its best one",
    Importance.DECISIVE,
    shown_in_diff=False,
)
_CONFIG_OF_ANOTHER_RUN = NoteKind(
    "The DeepSpeed config seems to be of another run, and was not used: {evidence}.", Importance.DECISIVE
)
_NO_WHOLE_STEP = NoteKind(
    "The recorder ended the trace before a step was over, so it gives no step time. If it was at its limit of events, "
    "raise `record --max-events`."
)


def notes_on(device: Device, tables: DeviceTables) -> Iterator[Note]:
    if device.facts.config_mismatch:
        yield _CONFIG_OF_ANOTHER_RUN(evidence=device.facts.config_mismatch)
    if device.lacks_history:
        yield NO_HISTORY(fix=instruction_for(candidates.for_missing_history(device.contents), device.facts).text)
    account = device.oom.account if device.oom else None
    if account and account.capacity is None and account.free is not None and not account.capped:
        yield _UNKNOWN_CAPACITY(reach=account.reserved + account.free)
    if tables.memory and not device.lacks_history:
        yield from _on_history(device, tables.memory)
    if tables.unjoined:
        yield UNJOINED()
    traced = device.time if device.time and device.time.is_traced else None
    if tables.trace and not has_any_work(tables.trace):
        yield no_memory_events.NO_WORK()
    elif (
        tables.trace
        and not (traced or device.failed)
        and device.name in timed_devices(tables.trace)
        and trace_cut_at(tables.trace)
    ):
        yield _NO_WHOLE_STEP()
    if traced and device.steady_time and tables.trace:
        if device.is_gpu and tables.trace.gpu_work.is_empty():
            yield _NO_KERNELS()
        if not device.steady_time.marked:
            yield _NO_STEPS()
        yield from device.steady_time.notes


def _on_history(device: Device, memory: Memory) -> Iterator[Note]:
    oom = device.oom
    moment = oom.moment if oom else device.peak
    if moment and moment.of(categories.BEFORE_CAPTURE) > _WORTH_A_NOTE * moment.size:
        yield _OLDER_MEMORY()
    # Only a block that was allocated while recording has a stack.
    older = memory.lifetimes.allocations.filter(born=BEFORE)
    if (older["stack"] != NO_STACK).any():
        yield WRAPPED(older=bytes_of(older))
    if stopped := next((walk for walk in memory.walked.walks if walk.stopped_by), None):
        yield STOPPED_EARLY(limit=stopped.stopped_by, count=stopped.objects)
    if memory.assumption:
        yield _SPLIT_BY_ASSUMPTION(assumption=memory.assumption)
    if memory.steps.inferred_from_lifetimes and device.is_gpu:
        yield _NO_STACKS()
    elif not memory.steps.starts(phases.FORWARD) and not oom and device.is_gpu:
        yield _NO_FORWARD()
    if memory.lifetimes.has_gaps:
        yield _MISSING_EVENTS()
    if not memory.lifetimes.knows_older and memory.capture.devices()[0] == device.name:
        yield OLDER_NOT_COUNTED()
    if oom and oom.message is None and not memory.capture.contents.running_lines:
        has_python = memory.capture.stacks.has(lambda frame: frame.kind is Kind.PYTHON)
        yield _ONLY_FUNCTION_LINES() if has_python else _NO_LINES()
