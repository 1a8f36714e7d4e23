"""Starts the recorder in a process once that has imported torch. Processes that never do are left alone."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tracekit.record.options import Options


def warn(message: str) -> None:
    print(f"tracekit: warning: {message}", file=sys.stderr)


@contextmanager
def harmless(doing: str) -> Iterator[None]:
    """The recorder's own failure is a warning, never the job's."""
    try:
        yield
    except Exception as error:
        warn(f"could not {doing} ({type(error).__name__}: {error})")


class _Watcher:
    """A finder that finds nothing itself, and calls back when one module has been run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        # Libraries also look for torch without importing it, so the watch ends only when it has run.
        if spec and spec.loader:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    with harmless(f"attach to {name}"):
                        self._then(module)

            loader.exec_module = run_and_tell
        return spec


def when_imported(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))


def when_torch_is_imported() -> None:
    def start(_: ModuleType) -> None:
        from tracekit.record.recorder import record_this_process

        if options:
            record_this_process(options)

    if options := Options.from_environment():
        when_imported("torch", start)
