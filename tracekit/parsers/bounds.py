"""Limits on the size and the nesting of input. Each is far above any real capture's needs."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tracekit.errors import TracekitError
from tracekit.units import GIB, MIB, parse_bytes

SIZE_VARIABLE = "TRACEKIT_MAX_SIZE"
EVENT_VARIABLE = "TRACEKIT_MAX_EVENT_SIZE"
DEPTH_VARIABLE = "TRACEKIT_MAX_DEPTH"
ENTRIES_VARIABLE = "TRACEKIT_MAX_ENTRIES"
RAISE_SIZE = f"If it is real, raise the limit: {SIZE_VARIABLE}=200GiB"

# Real captures are compressed up to 35 times. The limits themselves are chosen, with a wide margin above real needs.
_MAX_EXPANSION = 250
_MAX_SIZE = 64 * GIB
_SIZE_ALWAYS_ALLOWED = 128 * MIB
# A pickle is held whole, and each of its bytes may become an object.
_PICKLE_SIZE_ALWAYS_ALLOWED = 8 * MIB
# These two are chosen so that reaching them takes seconds. A month's log has a few hundred megabytes.
_MAX_LOG_SIZE = 4 * GIB
_MAX_STREAM_SIZE = 2 * GIB
# A size of a pebibyte or more is damage: no device comes near it, and thousands of them still add up within 64 bits.
IMPOSSIBLE_BYTES = 1 << 50
# A request that failed may be absurd, and is believed up to here, where it still fits a signed 64-bit column.
IMPOSSIBLE_REQUEST = 1 << 62


@dataclass(frozen=True)
class Bounds:
    """The limits on a file's size, on one trace event's size, on nesting, and on an archive's entries."""

    size: int | None = None  # This limits the decompressed bytes. None scales it to the file.
    event_size: int = 16 * MIB
    depth: int = 1000
    entries: int = 20_000  # This is chosen to hold four files for each of 4,096 ranks.

    @classmethod
    def from_environment(cls) -> Bounds:
        """Returns the default limits, with those that the environment sets put in their place."""
        return cls(
            _setting(SIZE_VARIABLE),
            _setting(EVENT_VARIABLE) or cls.event_size,
            _setting(DEPTH_VARIABLE) or cls.depth,
            _setting(ENTRIES_VARIABLE) or cls.entries,
        )

    def size_for(self, stored: int, pickled: bool = False) -> int:
        """Returns the most bytes that a file of `stored` bytes on disk may hold."""
        floor = _PICKLE_SIZE_ALWAYS_ALLOWED if pickled else _SIZE_ALWAYS_ALLOWED
        return self.size or min(_MAX_SIZE, max(floor, _MAX_EXPANSION * stored))

    def log_size_for(self, stored: int) -> int:
        """Returns the most bytes that a log of `stored` bytes on disk may hold."""
        return self.size or min(_MAX_LOG_SIZE, self.size_for(stored))

    @property
    def stream_size(self) -> int:
        """The most bytes that are taken from a stream, whose size cannot be known beforehand."""
        return self.size or _MAX_STREAM_SIZE

    @property
    def download_size(self) -> int:
        """The most bytes that are fetched for one URL."""
        return self.size or _MAX_SIZE


def _setting(variable: str) -> int | None:
    """Returns the number in an environment variable, or None if it is unset or empty."""
    try:
        return parse_bytes(os.environ[variable]) if os.environ.get(variable) else None
    except ValueError as error:
        raise TracekitError(variable, str(error), "Correct the environment variable, or unset it") from error
