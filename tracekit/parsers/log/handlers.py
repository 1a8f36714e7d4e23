"""A table from triggers to the methods that read their lines, and what those methods share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tracekit.units import GIB

_Handler = TypeVar("_Handler", bound=Callable[[Any, re.Match[str]], None])

# About this many records of each kind are kept. It is chosen so that a month's log does not fill the memory.
MAX_KEPT = 5000
# These are groups for patterns. Their lengths are bounded, so that damaged text cannot give an enormous number.
NUMBER = r"(\d{1,9}(?:\.\d{1,20})?)"
COUNT = r"(\d{1,15})"


def gibibytes(text: str) -> int:
    """Converts a printed number of GiB to bytes."""
    return round(float(text) * GIB)


class Handlers:
    """The methods of one class that read log lines. Each is registered by the decorator `on`."""

    def __init__(self) -> None:
        self._by_trigger: dict[str, list[tuple[str, Callable[[Any, re.Match[str]], None]]]] = {}

    @property
    def triggers(self) -> list[str]:
        return list(self._by_trigger)

    def handles(self, trigger: str) -> bool:
        return trigger in self._by_trigger

    def on(self, triggers: str | Iterable[str], pattern: str) -> Callable[[_Handler], _Handler]:
        """Registers a method. A line must hold one of the literal triggers before `pattern` is compiled and tried."""

        def register(handler: _Handler) -> _Handler:
            for trigger in [triggers] if isinstance(triggers, str) else triggers:
                self._by_trigger.setdefault(trigger, []).append((pattern, handler))
            return handler

        return register

    def dispatch(self, owner: object, line: str, triggers: Iterable[str]) -> None:
        """Calls `owner`'s methods that are registered for the triggers, once for each match in the line."""
        for trigger in triggers:
            for pattern, handler in self._by_trigger.get(trigger, ()):
                for match in re.finditer(pattern, line):
                    handler(owner, match)
