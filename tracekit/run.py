"""One run: its captures, logs and config brought together, device by device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from tracekit import capture as c
from tracekit.device import Device
from tracekit.growth import find_lasting_growth
from tracekit.inputs import Inputs
from tracekit.limits import notes_on
from tracekit.memory import Memory, build_memory
from tracekit.oom import verdict_from_capture, verdict_from_message
from tracekit.rules.categories.rule import CategoryRule
from tracekit.rules.findings import raise_findings
from tracekit.rules.findings.finding import Raised
from tracekit.settings import settings_from_config
from tracekit.units import listed

_Key = tuple[int | None, str]


@dataclass(frozen=True, eq=False)
class Run:
    devices: list[Device]
    findings: list[Raised]
    notes: list[str]
    files: list[Path]


def analyse_run(inputs: Inputs, rules: Sequence[CategoryRule]) -> Run:
    notes = list(inputs.notes)
    several = len(inputs.captures) > 1
    notes += [f"{one.path.name}: {note}" if several else note for one in inputs.captures for note in one.notes]
    devices, used = [], set()
    for (rank, name), captures in _by_device(inputs.captures).items():
        capture = _best(captures, name)
        # A trace that lost its GPU to the snapshot beside it is not kept for the host's few tensors.
        if name != "cpu" or capture.path in used or capture.devices() in ([], ["cpu"]):
            devices.append(_device(rank, name, capture, inputs, rules))
            used.add(capture.path)
    if unused := [capture.path.name for capture in inputs.captures if capture.path not in used]:
        notes.append(f"Another capture shows more of the same device than {listed(unused)}, and was used instead.")
    devices = _with_logged_failures(devices, inputs, notes)
    devices.sort(key=_importance)
    notes += [note for device in devices for note in notes_on(device)]
    for rule in rules:
        if not any((device.memory.table["rule"] == rule.name).any() for device in devices if device.memory):
            notes.append(f"The rule {rule.name} matched no allocation.")
    return Run(devices, raise_findings(devices), list(dict.fromkeys(notes)), inputs.files)


def _by_device(captures: Sequence[c.Capture]) -> dict[_Key, list[c.Capture]]:
    found: defaultdict[_Key, list[c.Capture]] = defaultdict(list)
    # A trace from a job of one process gives no rank; beside that job's snapshot it takes the snapshot's.
    ranks = {rank for capture in captures if (rank := _rank(capture)) is not None}
    for capture in captures:
        rank = _rank(capture)
        if rank is None and len(ranks) == 1:
            rank = next(iter(ranks))
        for name in capture.devices() or [_likely_device(capture, captures, rank)]:
            found[rank, name].append(capture)
    return found


def _rank(capture: c.Capture) -> int | None:
    """As given, else the index of the GPU on which a snapshot holds most."""
    if capture.rank is not None or capture.rounded_sizes:
        return capture.rank
    sizes = capture.segments if capture.segments.height else capture.events
    busiest = sizes.group_by("device").agg(pl.col("size").cast(pl.Float64).sum()).cast({"device": pl.String})
    return int(busiest.sort("size", "device")["device"][-1].partition(":")[2]) if busiest.height else None


def _likely_device(capture: c.Capture, captures: Sequence[c.Capture], rank: int | None) -> str:
    """The device to report for a capture with no memory in it."""
    beside = [name for other in captures if _rank(other) == rank for name in other.devices() if name != "cpu"]
    return beside[0] if beside else capture.main_device


def _best(captures: Sequence[c.Capture], device: str) -> c.Capture:
    """The capture that saw the failure, else the one that knows most, with the facts that the others add."""

    def worth(capture: c.Capture) -> tuple[bool, bool, bool, int]:
        actions = capture.events.filter(pl.col("device") == device)["action"]
        return (
            (actions == c.OOM).any(),
            (actions == c.ALLOC).any(),
            not capture.segments.is_empty(),
            len(actions),
        )

    best = max(captures, key=worth) if len(captures) > 1 else captures[0]
    for other in captures:
        best = replace(
            best,
            capacities=other.capacities | best.capacities,
            world_size=best.world_size or other.world_size,
            expandable_segments=other.expandable_segments
            if best.expandable_segments is None
            else best.expandable_segments,
        )
    return best


def _device(rank: int | None, name: str, capture: c.Capture, inputs: Inputs, rules: Sequence[CategoryRule]) -> Device:
    if name not in capture.devices():
        return Device(rank, name, settings_from_config(inputs.config), missing_history=capture.missing_history)
    memory = build_memory(capture, name, inputs.config, rules)
    lifetimes = memory.lifetimes
    messages = [message for message in inputs.messages if message.device in (name, None)]
    # The figures decide which message is about this failure; the rank only breaks a tie.
    oom = verdict_from_capture(memory, sorted(messages, key=lambda message: message.rank == rank))
    return Device(
        rank=rank,
        name=name,
        settings=memory.settings,
        memory=memory,
        peak=memory.moment(lifetimes.peak()),
        peak_reserved=None if lifetimes.reserved is None else int(lifetimes.reserved.top_k(1)[0]),
        oom=oom,
        growth=oom.growth if oom and not oom.survived else find_lasting_growth(memory),
        missing_history=capture.missing_history,
    )


def _with_logged_failures(devices: list[Device], inputs: Inputs, notes: list[str]) -> list[Device]:
    """Adds the failures that only a log knows of: on other ranks, or after the capture ended."""
    devices = list(devices)
    for message in _last_per_device(inputs.messages):
        gpus = [index for index, device in enumerate(devices) if device.name != "cpu" and _may_be(device, message)]
        if not gpus:
            settings = settings_from_config(inputs.config)
            devices.append(
                Device(message.rank, message.device or "cuda:0", settings, oom=verdict_from_message(message))
            )
        elif not any(devices[index].oom for index in gpus):
            device = devices[gpus[0]]
            devices[gpus[0]] = replace(device, oom=verdict_from_message(message, _dump_of(device)))
            notes.append(
                "The log's out-of-memory error is not in the capture, which ended before it or is of another run."
            )
        elif not any(oom.message for index in gpus if (oom := devices[index].oom)):
            notes.append("The log's out-of-memory message does not match the capture's failure, and was not used.")
    return devices


def _dump_of(device: Device) -> Memory | None:
    return device.memory if device.memory and not device.memory.capture.segments.is_empty() else None


def _may_be(device: Device, message: c.OomMessage) -> bool:
    if device.oom and device.oom.message == message:
        return True
    same_rank = message.rank is None or device.rank is None or message.rank == device.rank
    return same_rank and (message.device in (device.name, None) or device.memory is None)


def _last_per_device(messages: Sequence[c.OomMessage]) -> Iterator[c.OomMessage]:
    yield from {(message.rank, message.device): message for message in messages}.values()


def _importance(device: Device) -> tuple[bool, bool, bool, int, int, str]:
    fatal = device.oom is not None and not device.oom.survived
    peak = device.peak.size if device.peak else 0
    return not fatal, device.oom is None, device.name == "cpu", -peak, device.rank or 0, device.name
