"""Which of a rank's captures is analysed, and what the others and the sidecar add to it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tracekit.device import Device
from tracekit.evidence.capture import ALLOC, OOM, Capture
from tracekit.evidence.sidecar import Sidecar
from tracekit.lifetimes.replay import replay
from tracekit.memory.device_tables import DeviceTables
from tracekit.memory.leaks import find_lasting_growth
from tracekit.runs import caveats
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.note import NoteKind

# A peak that is not this many times another is the same one, give or take the scalars that a job collects.
_CLEARLY_HIGHER = 1.01

_BOTH_ENDS = NoteKind("The history holds the job's first steps and its last, and not those between.")
_PEAK_NOT_KEPT = NoteKind("torch counted a higher peak, of {size:bytes}, in steps that the history no longer holds.")


class Chosen(NamedTuple):
    captures: list[Capture]  # These are at most a snapshot and a trace, in that order.
    other_end: Capture | None  # A recording whose history wrapped has a snapshot of its start, and one of its end.
    sidecar: Sidecar | None
    unused: tuple[str, ...]


def choose_captures(contents: Iterable[Capture | Sidecar]) -> Chosen:
    best: dict[bool, Capture] = {}
    unused, other_snapshot, sidecar = [], None, None
    for content in contents:
        if isinstance(content, Sidecar):
            sidecar = content
            continue
        kind = content.contents.operators
        if kind not in best:
            best[kind] = content
            continue
        loser, best[kind] = _ranked(best[kind], content)
        has_same_name = loser.path.name == best[kind].path.name
        unused.append(str(Path(*loser.path.parts[-2:])) if has_same_name else loser.path.name)
        other_snapshot = None if loser.contents.operators else loser
    captures = [best[kind] for kind in sorted(best)]
    if sidecar and other_snapshot and len(unused) == 1:
        return Chosen(captures, other_snapshot, sidecar, ())
    return Chosen(captures, None, sidecar, tuple(unused))


class _Worth(NamedTuple):
    failed: bool
    has_history: bool
    peak: int
    is_whole: bool
    length: int


def _ranked(*captures: Capture) -> list[Capture]:
    """Puts the better of two captures last: the one that failed, or else the fuller, or else the more whole."""
    worths = [_worth(capture) for capture in captures]
    lower, higher = sorted(worth.peak for worth in worths)
    if higher <= _CLEARLY_HIGHER * lower and worths[0].is_whole != worths[1].is_whole:
        worths = [worth._replace(peak=higher) for worth in worths]
    return [capture for _, capture in sorted(zip(worths, captures, strict=True), key=lambda pair: pair[0])]


def _worth(capture: Capture) -> _Worth:
    actions = capture.events["action"]
    histories = [replay(capture, device) for device in capture.devices()]
    peak = max((history.allocated_at(history.peak()) for history in histories), default=0)
    is_whole = not any(history.allocated_at(BEFORE) for history in histories)
    return _Worth((actions == OOM).any(), (actions == ALLOC).any(), peak, is_whole, len(actions) + capture.spans.height)


def with_other_end(device: Device, other: DeviceTables) -> Device:
    """Adds what only one end of a job shows: how it was set up, or what has piled up since."""
    if other.memory is None:
        return device
    reserved = other.memory.lifetimes.peak_reserved() or 0
    growth = device.growth
    if growth is None and not device.failed and (growth := find_lasting_growth(other.memory)):
        growth = replace(growth, rows=())  # They number the blocks of another table.
    notes = [note for note in device.notes if note.kind not in (caveats.WRAPPED, caveats.UNJOINED)]
    return replace(
        device,
        facts=device.facts.completed_by(other.memory.facts),
        peak_reserved=max(device.peak_reserved or 0, reserved) or None,
        growth=growth,
        notes=(*notes, _BOTH_ENDS()),
    )


def with_sidecar(device: Device, sidecar: Sidecar) -> Device:
    device = replace(device, gpu_model=device.gpu_model or sidecar.gpu_model)
    if device.name != sidecar.device:
        return device
    if device.peak and not device.failed and sidecar.peak > _CLEARLY_HIGHER * device.peak.size:
        device = replace(device, notes=(_PEAK_NOT_KEPT(size=sidecar.peak), *device.notes))
    return device.having_counted(sidecar.peak, sidecar.peak_reserved)
