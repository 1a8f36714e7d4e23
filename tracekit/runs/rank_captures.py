"""Which of a rank's captures is analysed, and what the others, the sidecar and the step file add to it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tracekit.device import Device
from tracekit.evidence.capture import ALLOC, OOM, Capture
from tracekit.evidence.recorded_steps import RecordedSteps
from tracekit.evidence.sidecar import Sidecar
from tracekit.lifetimes.replay import replay
from tracekit.memory.device_tables import DeviceTables
from tracekit.memory.leaks import find_lasting_growth
from tracekit.runs import caveats
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.note import Importance, NoteKind

# A peak that is not this many times another is the same one, give or take the scalars that a job collects.
_CLEARLY_HIGHER = 1.01

_BOTH_ENDS = NoteKind(
    "The history holds the job's first steps and its last, and not those between.", Importance.ROUTINE
)
_PEAK_NOT_KEPT = NoteKind(
    "torch counted a higher peak, of {size:bytes}, in steps that the history no longer holds.", Importance.DECISIVE
)


class ChosenCaptures(NamedTuple):
    captures: list[Capture]  # These are at most a snapshot and a trace, in that order.
    # A recording whose history wrapped has a snapshot of its start and one of its end. This is the one not chosen.
    other_snapshot: Capture | None
    sidecar: Sidecar | None
    steps: RecordedSteps | None
    unused: tuple[str, ...]  # These are the names of the captures that were passed over.


def choose_captures(contents: Iterable[Capture | Sidecar | RecordedSteps]) -> ChosenCaptures:
    """Picks a rank's best snapshot and its best trace."""
    best: dict[bool, Capture] = {}
    unused, runner_up, sidecar, steps = [], None, None, None
    for content in contents:
        if isinstance(content, Sidecar):
            sidecar = content
            continue
        if isinstance(content, RecordedSteps):
            steps = content
            continue
        is_trace = content.contents.operators
        if is_trace not in best:
            best[is_trace] = content
            continue
        loser, best[is_trace] = _worse_and_better(best[is_trace], content)
        has_same_name = loser.path.name == best[is_trace].path.name
        unused.append(str(Path(*loser.path.parts[-2:])) if has_same_name else loser.path.name)
        runner_up = None if loser.contents.operators else loser
    captures = [best[is_trace] for is_trace in sorted(best)]
    if sidecar and runner_up and len(unused) == 1:
        return ChosenCaptures(captures, runner_up, sidecar, steps, ())
    return ChosenCaptures(captures, None, sidecar, steps, tuple(unused))


class _Usefulness(NamedTuple):
    """What makes a capture the better one, in order of precedence."""

    failed: bool
    has_history: bool
    peak: int
    is_whole: bool  # No memory is older than its history.
    length: int


def _worse_and_better(*captures: Capture) -> list[Capture]:
    """Sorts two captures by `_Usefulness`. Between nearly equal peaks, a whole history decides."""
    scores = [_usefulness(capture) for capture in captures]
    lower, higher = sorted(score.peak for score in scores)
    if higher <= _CLEARLY_HIGHER * lower and scores[0].is_whole != scores[1].is_whole:
        scores = [score._replace(peak=higher) for score in scores]
    return [capture for _, capture in sorted(zip(scores, captures, strict=True), key=lambda pair: pair[0])]


def _usefulness(capture: Capture) -> _Usefulness:
    actions = capture.events["action"]
    histories = [replay(capture, device) for device in capture.devices()]
    peak = max((history.allocated_at(history.peak()) for history in histories), default=0)
    is_whole = not any(history.allocated_at(BEFORE) for history in histories)
    length = len(actions) + capture.spans.height
    return _Usefulness((actions == OOM).any(), (actions == ALLOC).any(), peak, is_whole, length)


def with_other_snapshot(device: Device, other: DeviceTables) -> Device:
    """Adds what only the job's other end shows: how it was set up, or what has piled up since."""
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
    """Adds what the recorder noted beside the captures: the GPU's model, and torch's own peak counters."""
    device = replace(device, gpu_model=device.gpu_model or sidecar.gpu_model)
    if device.name != sidecar.device:
        return device
    if device.peak and not device.failed and sidecar.peak > _CLEARLY_HIGHER * device.peak.size:
        device = replace(device, notes=(_PEAK_NOT_KEPT(size=sidecar.peak), *device.notes))
    return device.with_counted_peaks(sidecar.peak, sidecar.peak_reserved)
