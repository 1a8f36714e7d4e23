"""How the recorder hooks into the job's libraries.

It waits for the job to import them, wraps their functions, and keeps its own code away from torch.compile. Nothing here
imports torch.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tracekit.record.guard import warn_on_failure


class Patches:
    """Changes to the job's libraries, kept in one list so that they can be undone."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Sends calls of `owner.name` to `around`, with the original function as the first argument.

        A release of the library that has no such function is left alone.
        """
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        def restore() -> None:
            # Another library may have wrapped it since, and must not lose its own wrapper.
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

        setattr(owner, name, wrapper)
        self.on_undo(restore)

    def when_imported(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self.on_undo(when_imported(name, then))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def when_imported(name: str, then: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Calls `then` with the module, at once if it is imported already. Returns a function that ends the watch."""
    watcher = _ImportWatcher(name, then)
    if name in sys.modules:
        with warn_on_failure(f"attach to {name}"):
            then(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _ImportWatcher:
    """An entry of `sys.meta_path` that lets a module be imported as usual, and calls back once it has run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then
        self._searching = False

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
                    self.cancel()
                    with warn_on_failure(f"attach to {name}"):
                        self._then(module)

            loader.exec_module = run_and_tell
        return spec

    def cancel(self) -> None:
        # The list is replaced and not edited, since an import on another thread may be going through it.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class Uncompiled:
    """Holds a function, as `call`, that runs as plain Python even when compiled code calls it.

    Importing the compiler takes seconds, so the function is only hidden from it once the job has done that.
    """

    def __init__(self, function: Callable[..., None], patches: Patches) -> None:
        self.call = function
        patches.when_imported("torch._dynamo", self._hide)

    def _hide(self, dynamo: ModuleType) -> None:
        self.call = dynamo.disable(self.call)


def skip_own_frame(function: Callable[..., Any], patches: Patches) -> None:
    """Keeps torch.compile from compiling `function` on its own. It may still inline it, which breaks no graph."""
    patches.when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))


def has_compiled() -> bool:
    """Tells whether torch.compile has done any work in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return any(getattr(utilities, "counters", {}).values())


def graph_may_break() -> bool:
    """Tells whether the compilation under way allows a graph break. Where that cannot be found out, it does not."""
    try:
        translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        forbidden = getattr(sys.modules["torch._dynamo.utils"], "_error_on_graph_break", False)
        return not (translator.one_graph or forbidden)
    except (AttributeError, KeyError):
        return False


def assume_constant_result(function: Callable[[], bool]) -> Callable[[], bool]:
    """Has the compiler call `function` once and keep the answer, as `torch.compiler.assume_constant_result` does.

    That decorator would import the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
