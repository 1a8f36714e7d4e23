"""Takes a snapshot's pickle apart into columns, as plain pieces that a second process can send.

Nothing here may import polars, since this runs while the command is still loading it.
"""

from __future__ import annotations

import io
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import itemgetter, ne
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.errors import UnrelatedFileError
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.snapshot.safe_pickle import HOW_TO_DUMP, load_data
from tracekit.parsers.source import Source

Record = dict[str, Any]
RawFrames = list[dict[str, Any]]
# A frame is its name, its file and its line, as the snapshot has them.
RawStack = tuple[tuple[Any, Any, Any], ...]

# An action's code is its index here.
TORCH_ACTIONS = (
    "alloc",
    "free_requested",
    "free_completed",
    "segment_alloc",
    "segment_map",
    "segment_free",
    "segment_unmap",
    "oom",
)
_CODES = {name: code for code, name in enumerate(TORCH_ACTIONS)}
RELEASE_CODE = _CODES["free_completed"]

_BATCH_ENTRIES = 16384
_MAX_DEVICES = 1024

# These are chosen. The first is twenty times Python's default limit on recursion.
_MAX_FRAMES = 20_000
_GUESSES = 3  # This many of the stacks that last followed a stack are tried first.
# Old releases of torch share no frame objects between stacks, and would fill the cache of identities for nothing.
# The long history of docs/measurements.md, with 747,683 entries, has 199 distinct stacks.
_CACHED_LISTS = 20_000
_NO_FRAMES = 0


class HistoryBatch(NamedTuple):
    """Consecutive entries of one device's history."""

    device: int
    codes: list[int]
    addresses: list[Any]
    sizes: list[Any]
    streams: list[Any]
    times_us: list[Any]
    device_free: list[Any] | None  # Only a failed request has this.
    # These are the numbers of the stacks. A free_completed entry is left out, since its stack is only that of
    # whoever noticed it, and says nothing about the block.
    frame_lists: list[int]


class FinalState(NamedTuple):
    """The last piece: the snapshot without its histories, and the stacks that the batches refer to by number."""

    snapshot: Record
    frame_lists: list[RawStack]


def load_snapshot(path: Path, file: io.BufferedReader[Source], bounds: Bounds) -> Record:
    """Unpickles a snapshot, or raises if the file holds something else."""
    file.raw.limit = bounds.size_for(path.stat().st_size, pickled=True)
    snapshot = load_data(path, file, bounds)
    if isinstance(snapshot, list) and snapshot and isinstance(snapshot[0], dict) and "blocks" in snapshot[0]:
        snapshot = {"segments": snapshot}  # torch.cuda.memory_snapshot() gives only this list.
    if not isinstance(snapshot, dict) or not {"segments", "device_traces"} & snapshot.keys():
        raise UnrelatedFileError(path, "a pickle, but not a memory snapshot", HOW_TO_DUMP)
    return snapshot


def pieces_of(
    snapshot: Record, pickled_bytes: int, keep_in: list[object] | None = None
) -> Iterator[HistoryBatch | FinalState]:
    """Yields the histories batch by batch, and then the final state.

    The entries are taken out of `snapshot`, and so freed as they go unless `keep_in` is given to hold them.
    """
    # A pickle can name one list a million times, and so describe far more than it holds.
    blocks = sum(len(segment["blocks"]) for segment in snapshot.get("segments") or [])
    if blocks > pickled_bytes or len(snapshot.get("device_traces") or []) > _MAX_DEVICES:
        raise ValueError("it lists more blocks or devices than a file of its size can")
    interner = StackInterner()
    for device, history in enumerate(snapshot.get("device_traces") or []):
        for batch in _take_batches(history or []):
            yield _columns(device, batch, interner)
            if keep_in is not None:
                keep_in.append(batch)
    yield FinalState({key: value for key, value in snapshot.items() if key != "device_traces"}, interner.distinct)


def _take_batches(entries: list[Record]) -> Iterator[list[Record]]:
    """Yields batches that stay in the CPU's cache while each column is read, and takes them out of the list."""
    entries.reverse()
    while entries:
        batch = entries[: -_BATCH_ENTRIES - 1 : -1]
        del entries[-_BATCH_ENTRIES:]
        yield batch


def _columns(device: int, entries: list[Record], interner: StackInterner) -> HistoryBatch:
    codes: list[Any] = list(map(_CODES.get, map(itemgetter("action"), entries)))
    if None in codes:  # An action that this release does not know may put anything in its fields.
        entries = [entry for entry, code in zip(entries, codes, strict=True) if code is not None]
        codes = [code for code in codes if code is not None]

    def column(key: str, rows: Iterable[Record] = entries) -> list[Any]:
        return list(map(dict.get, rows, repeat(key)))  # This is twice as fast as a comprehension.

    has_stack = map(ne, codes, repeat(RELEASE_CODE))
    return HistoryBatch(
        device,
        codes,
        column("addr"),
        column("size"),
        column("stream"),
        column("time_us"),
        column("device_free") if _CODES["oom"] in codes else None,
        interner.numbers_of(column("frames", compress(entries, has_stack))),
    )


class StackInterner:
    """Gives each distinct list of frames a number, by the cheapest test that works.

    torch shares equal frame objects, so comparing two lists only compares pointers. And training repeats itself, so the
    list that followed the previous one last time is nearly always the next one again.
    """

    def __init__(self) -> None:
        self._by_value: dict[RawStack, int] = {(): _NO_FRAMES}
        self._by_identity: dict[tuple[int, ...], int] = {}
        # The lists are kept alive, or their identities could be reused. A pickle may also name one again and again.
        self._known_lists: dict[int, tuple[RawFrames, int]] = {}
        self._frames: dict[tuple[Any, Any, Any], tuple[Any, Any, Any]] = {}
        self._successors: defaultdict[int, deque[tuple[RawFrames, int]]] = defaultdict(lambda: deque(maxlen=_GUESSES))

    @property
    def distinct(self) -> list[RawStack]:
        """The lists so far, in the order of their numbers."""
        return list(self._by_value)

    def numbers_of(self, frame_lists: list[RawFrames | None]) -> list[int]:
        """Returns the number of each list. This loop runs for nearly every entry of a history."""
        found, successors = [], self._successors
        guesses = successors[_NO_FRAMES]
        for frames in frame_lists:
            if not frames:
                found.append(_NO_FRAMES)
                continue
            for guess, number in guesses:  # noqa: B007  (the loop's last value is its result)
                if guess is frames or guess == frames:
                    break
            else:
                number = self._look_up(frames)
                guesses.appendleft((frames, number))
            found.append(number)
            guesses = successors[number]
        return found

    def _look_up(self, frames: RawFrames) -> int:
        """Finds a list that was not guessed, by the identities of its frames or else by their values."""
        if known := self._known_lists.get(id(frames)):
            return known[1]
        if len(frames) > _MAX_FRAMES:
            raise ValueError("a stack is deeper than any program's")
        identities = tuple(map(id, frames))
        number = self._by_identity.get(identities)
        if number is None:
            number = self._by_value.setdefault(tuple(map(self._intern_frame, frames)), len(self._by_value))
            if len(self._by_identity) < _CACHED_LISTS:
                self._by_identity[identities] = number
                self._known_lists[id(frames)] = frames, number
        return number

    def _intern_frame(self, raw: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Returns a frame's values as one tuple, which all the lists that hold the frame share."""
        values = (raw.get("name") or "", raw.get("filename") or "", raw.get("line", 0))
        return self._frames.setdefault(values, values)
