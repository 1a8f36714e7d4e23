"""What a capture cannot show, said in the notes."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit.device import Device
from tracekit.fix_catalogue.wording import worded
from tracekit.fixes import advice
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.device_tables import DeviceTables
from tracekit.memory.labelled import Memory
from tracekit.timing.measure import holds_work, timed_devices
from tracekit.timing.steps import cut_at
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.frames import NO_STACK, Kind
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.notes import on_captures, on_holders, on_inputs, on_time
from tracekit.vocabulary.notes.note import Note

# Unnamed older memory gets a note from this share of the total. It is chosen: less could not change the advice.
_WORTH_A_NOTE = 0.02


def notes_on(device: Device, detail: DeviceTables) -> Iterator[Note]:
    if device.facts.misfit:
        yield on_inputs.CONFIG_OF_ANOTHER_RUN(evidence=device.facts.misfit)
    if device.lacks_history:
        yield on_captures.NO_HISTORY(fix=worded(advice.for_missing_history(device.holds), device.facts))
    account = device.oom.account if device.oom else None
    if account and account.capacity is None and account.free is not None and not account.capped:
        yield on_captures.UNKNOWN_CAPACITY(reach=account.reserved + account.free)
    if detail.memory and not device.lacks_history:
        yield from _on_history(device, detail.memory)
    if detail.unjoined:
        yield on_captures.UNJOINED()
    if detail.trace and not holds_work(detail.trace):
        yield on_time.NO_WORK()
    elif detail.trace and not device.time and device.name in timed_devices(detail.trace) and cut_at(detail.trace):
        yield on_time.NO_WHOLE_STEP()
    if device.steady_time and detail.trace:
        if device.is_gpu and detail.trace.gpu_work.is_empty():
            yield on_captures.NO_KERNELS()
        if not device.steady_time.marked:
            yield on_captures.NO_STEPS()
        yield from device.steady_time.notes


def _on_history(device: Device, memory: Memory) -> Iterator[Note]:
    oom = device.oom
    moment = oom.moment if oom else device.peak
    if moment and moment.of(categories.BEFORE_CAPTURE) > _WORTH_A_NOTE * moment.size:
        yield on_captures.OLDER_MEMORY()
    # Only a block that was allocated while recording has a stack.
    older = memory.lifetimes.allocations.filter(born=BEFORE)
    if (older["stack"] != NO_STACK).any():
        yield on_captures.WRAPPED(older=bytes_of(older))
    if stopped := next((walk for walk in memory.walked.walks if walk.stopped_by), None):
        yield on_holders.STOPPED_EARLY(limit=stopped.stopped_by, count=stopped.objects)
    if memory.assumption:
        yield on_captures.SPLIT_BY_ASSUMPTION(assumption=memory.assumption)
    if memory.steps.from_rhythm and device.is_gpu:
        yield on_captures.NO_STACKS()
    elif not memory.steps.starts(phases.FORWARD) and not oom and device.is_gpu:
        yield on_captures.NO_FORWARD()
    if memory.lifetimes.has_gaps:
        yield on_captures.MISSING_EVENTS()
    if not memory.lifetimes.knows_older and memory.capture.devices()[0] == device.name:
        yield on_captures.OLDER_NOT_COUNTED()
    if oom and oom.message is None and not memory.capture.holds.running_lines:
        has_python = memory.capture.stacks.has(lambda frame: frame.kind is Kind.PYTHON)
        yield on_captures.ONLY_FUNCTION_LINES() if has_python else on_captures.NO_LINES()
