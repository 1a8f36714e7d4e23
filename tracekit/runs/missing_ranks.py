"""What is missing from a run's input: ranks without a readable capture, and files that are damaged or cut short."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tracekit.device import Device
from tracekit.errors import EmptyFileError, TracekitError, UnrelatedFileError
from tracekit.inputs.by_rank import Inputs
from tracekit.inputs.folders import may_be_a_log, name_without_rank, rank_in_name
from tracekit.parsers.recognition import SIDECAR
from tracekit.parsers.stored.shape import Remark
from tracekit.parsers.trace.reader import OLD_PROFILER
from tracekit.runs.per_rank import CAPTURE_NOT_USED
from tracekit.vocabulary.note import Note, NoteKind

_CAPTURE_SUFFIXES = {".pickle", ".pkl", ".json"}
_RANKS_LISTED = 4

_RANKS_MISSING = NoteKind(
    "There is no capture of {noun} {ranks}< and {more:,} more>. The fullest or slowest rank may be missing.",
    hides_evidence=True,
)
# This puts the names of the files before a note that is about them.
NOTE_ABOUT_FILES = NoteKind("{names:list}: {note}")
# Gates ask whether a capture had a note of these kinds, so a stored analysis lists them, by these names.
REMARKS: dict[Remark, NoteKind] = {"unread_captures": CAPTURE_NOT_USED, "old_profiler": OLD_PROFILER}


@dataclass(frozen=True)
class Coverage:
    """How much of the job the input covers. A gate passes only on what was seen."""

    damaged: tuple[TracekitError, ...]  # These files may have been evidence, and could not be read.
    partial: tuple[Note, ...]  # Each says that a rank or the end of a file is missing.
    logged_ranks: frozenset[int | None]  # Their logs show how they ended. None stands for the whole job.
    remarks: frozenset[NoteKind]  # These are the kinds of note that the captures' files have.


def as_damage(error: TracekitError, inputs: Inputs) -> TracekitError:
    """Turns a file's "unrelated" error into one of damage if the file is named as other ranks' captures are."""
    path = Path(error.path)
    if not isinstance(error, UnrelatedFileError) or rank_in_name(path) is None or path in inputs.captures:
        return error
    if any(name_without_rank(path) == name_without_rank(capture) for capture in inputs.captures):
        return TracekitError(path, error.cause, error.remedy)
    return error


def lost_ranks(errors: Sequence[TracekitError], inputs: Inputs, devices: Sequence[Device]) -> dict[int, TracekitError]:
    """Returns the error of each rank whose captures are all unreadable, provided that some other rank was read."""
    read = {device.rank for device in devices}
    broken = {Path(error.path): error for error in errors if not isinstance(error, UnrelatedFileError)}
    # An empty file has only its name to go by.
    captures = {path: error for path, error in broken.items() if path in inputs.captures or not may_be_a_log(path)}
    ranks = {inputs.captures.get(path, rank_in_name(path)): error for path, error in captures.items()}
    return {rank: error for rank, error in ranks.items() if rank is not None and rank not in read and read}


def notes_on_missing(inputs: Inputs, devices: Sequence[Device], lost: Sequence[int]) -> Iterator[Note]:
    """Yields a note if the ranks' numbers have gaps, or stop short of the number of ranks that the job states."""
    stated = {*lost, *(rank for rank in inputs.captures.values() if rank is not None)}
    present = {*lost, *(device.rank for device in devices if device.rank is not None)}
    # People record rank 0 alone on purpose, and know what they do when they name one rank's files.
    is_one_by_choice = len(stated) == 1 and (stated == {0} or inputs.named.issuperset(inputs.captures))
    if not stated or not present or is_one_by_choice:
        return
    expected = max(max(stated) + 1, *(device.facts.certain.world_size or 0 for device in devices))
    count = expected - sum(rank < expected for rank in present)
    if count:
        first = islice((str(rank) for rank in range(expected) if rank not in present), _RANKS_LISTED)
        yield _RANKS_MISSING(
            noun="rank" if count == 1 else "ranks",
            ranks=", ".join(first),
            more=count - _RANKS_LISTED if count > _RANKS_LISTED else None,
        )


def coverage_of(
    inputs: Inputs,
    devices: Sequence[Device],
    errors: Sequence[TracekitError],
    file_notes: Sequence[tuple[Path | None, Note]],
) -> Coverage:
    """Returns what is known to be missing from the input, and which ranks have a log."""
    partial = [note for note in inputs.notes if note.kind.hides_evidence]
    partial += [
        NOTE_ABOUT_FILES(names=(path.name,), note=note) if path else note
        for path, note in file_notes
        if note.kind.hides_evidence
    ]
    partial += inputs.gate_notes
    partial += _notes_on_unrecorded_ranks(inputs, devices)
    remarks = frozenset(note.kind for _, note in file_notes)
    return Coverage(
        tuple(filter(may_be_evidence, errors)), tuple(partial), frozenset(inputs.ranks_with_an_ending), remarks
    )


def may_be_evidence(error: TracekitError) -> bool:
    """Tells a damaged file from one of another kind, and from the empty logs and markers that jobs leave."""
    if isinstance(error, EmptyFileError):
        return not _CAPTURE_SUFFIXES.isdisjoint(Path(error.path).suffixes)
    return not isinstance(error, UnrelatedFileError)


def _notes_on_unrecorded_ranks(inputs: Inputs, devices: Sequence[Device]) -> Iterator[Note]:
    """Yields a note if a job of several ranks has only rank 0's recording. `tracekit record` records them all."""
    if SIDECAR not in inputs.kinds or inputs.named.issuperset(inputs.captures):
        return
    started = max((one.facts.certain.world_size or one.facts.ranks_per_host or 1 for one in devices), default=1)
    if started > 1 and {device.rank for device in devices} == {0}:
        yield _RANKS_MISSING(noun="rank", ranks="1", more=started - 2 or None)
