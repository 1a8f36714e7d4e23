"""What a capture cannot show, said in the notes."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.detail import Detail
from tracekit.device import Device
from tracekit.lifetimes import BEFORE, bytes_of
from tracekit.memory import Memory
from tracekit.stacks import NO_STACK, Kind
from tracekit.timing.model import Timing
from tracekit.units import format_bytes

_WORTH_A_NOTE = 0.02


def notes_on(device: Device, detail: Detail) -> Iterator[str]:
    if device.settings.misfit:
        yield f"The DeepSpeed config seems to be of another run, and was not used: {device.settings.misfit}."
    yield from _on_memory(device, detail.memory)
    if detail.unjoined:
        yield "The trace and the snapshot share no allocations: they are of two runs, or of two stretches of one."
    if device.steady_time and detail.trace:
        yield from _on_time(device.steady_time, device.is_gpu and detail.trace.activities.is_empty())


def _on_time(time: Timing, lacks_kernels: bool) -> Iterator[str]:
    if lacks_kernels:
        yield "The trace has no kernels, so its time cannot be divided. Add ProfilerActivity.CUDA to its activities."
    if not time.marked:
        yield "The trace marks no steps, and counts as one. Give the profiler a schedule, and call its step()."


def _on_memory(device: Device, memory: Memory | None) -> Iterator[str]:
    oom = device.oom
    if device.missing_history:
        yield f"Allocations were not recorded: {device.missing_history}."
    if oom and oom.account.capacity is None and oom.account.free is not None and not oom.account.capped:
        reach = format_bytes(oom.account.reserved + oom.account.free)
        yield f"PyTorch could reach {reach}. If the GPU is much larger, give the log: it names what held the rest."
    if memory is None or device.missing_history:
        return
    moment = oom.moment if oom else device.peak
    if moment and moment.of(cat.BEFORE_CAPTURE) > _WORTH_A_NOTE * moment.size:
        yield "before_capture is memory older than the recording. To name it, record from before the model is built."
    # Only a block that was allocated while recording has a stack.
    older = memory.lifetimes.allocations.filter(born=BEFORE)
    if (older["stack"] != NO_STACK).any():
        yield (
            f"The history has probably wrapped: {format_bytes(bytes_of(older))} is older than its first entry. "
            "To see the start, raise max_entries."
        )
    if memory.assumption:
        yield f"Older memory is split assuming {memory.assumption}. Give the config to be sure."
    if memory.steps.from_rhythm and device.name != "cpu":
        yield "The history has no stacks: phases and categories are inferred from lifetimes and sizes alone."
    elif not memory.steps.starts(s.FORWARD) and not oom and device.name != "cpu":
        yield "No forward pass was found in the capture."
    if memory.lifetimes.has_gaps:
        yield "Memory events are missing. Totals are the allocator's own, and the categories are approximate."
    if not memory.lifetimes.knows_older and memory.capture.devices()[0] == device.name:
        yield "Memory that was allocated before the capture and never freed is not in it, and is not counted."
    if oom and oom.message is None and memory.capture.rounded_sizes:
        has_python = memory.capture.stacks.has(lambda frame: frame.kind is Kind.PYTHON)
        lines = (
            "A trace gives the lines where functions start"
            if has_python
            else "The trace has no stacks (with_stack=True)"
        )
        yield f"{lines}. Give the log too for the failing line and the free memory."
