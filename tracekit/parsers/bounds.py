"""Limits on what a file may ask of the machine. Each is far above any real capture's needs."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tracekit.errors import TracekitError
from tracekit.units import GIB, MIB, parse_bytes

SIZE_VARIABLE = "TRACEKIT_MAX_SIZE"
EVENT_VARIABLE = "TRACEKIT_MAX_EVENT_SIZE"
DEPTH_VARIABLE = "TRACEKIT_MAX_DEPTH"

_MAX_SIZE = 64 * GIB
# Real captures shrink up to 35 times.
_MAX_EXPANSION = 250
_ALWAYS_ALLOWED = 128 * MIB
# A pickle is held whole, and each of its bytes may become an object.
_ALWAYS_UNPICKLED = 8 * MIB


@dataclass(frozen=True)
class Bounds:
    size: int | None = None  # decompressed; None scales it to the file
    event_size: int = 16 * MIB
    depth: int = 1000

    @classmethod
    def from_environment(cls) -> Bounds:
        return cls(
            _setting(SIZE_VARIABLE), _setting(EVENT_VARIABLE) or cls.event_size, _setting(DEPTH_VARIABLE) or cls.depth
        )

    def size_for(self, stored: int, pickled: bool = False) -> int:
        floor = _ALWAYS_UNPICKLED if pickled else _ALWAYS_ALLOWED
        return self.size or min(_MAX_SIZE, max(floor, _MAX_EXPANSION * stored))


def _setting(variable: str) -> int | None:
    try:
        return parse_bytes(os.environ[variable]) if os.environ.get(variable) else None
    except ValueError as error:
        raise TracekitError(variable, str(error), "Correct the environment variable, or unset it") from error
