"""Reads the calls in progress and their variables, without changing them or keeping them alive."""

from __future__ import annotations

import dis
import inspect
import sys
import sysconfig
import threading
from collections.abc import Container, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import NamedTuple

_OWN_FOLDER = str(Path(__file__).parents[2] / "_")[:-1]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INTERACTIVE_FILES = ("<ipython-input", "<stdin>", "<string>", "<python-input")
# A frame's own dictionary of locals is referred to by the frame, by `variables_of`, and by getrefcount's argument.
_UNSHARED_REFCOUNT = 3
# Before Python 3.13, reading a frame's variables rewrites a dictionary that the frame keeps and locals() returns.
_FRAMES_KEEP_A_COPY = sys.version_info < (3, 13)
_CALL_OPCODES = ("CALL", "CALL_FUNCTION")
# These instructions only read what locals() gave, as in `f(**locals())`, `"x" in locals()` and `locals().get("x")`.
_READ_ONLY_OPCODES = (
    "DICT_MERGE",
    "DICT_UPDATE",
    "CONTAINS_OP",
    "LOAD_METHOD",
    "LOAD_ATTR",
    "BINARY_OP",
    "BINARY_MODULO",
)


class Call(NamedTuple):
    """A stack frame, with its line and a copy of its variables."""

    frame: FrameType
    line: int
    variables: dict[str, object]

    @property
    def file(self) -> str:
        return self.frame.f_code.co_filename

    @property
    def function(self) -> str:
        return self.frame.f_code.co_name

    @property
    def is_top_level(self) -> bool:
        return self.function == "<module>"


@cache
def is_users_file(file: str) -> bool:
    """Tells whether a file is the user's own code, and not a library's or generated."""
    if file.startswith("<"):
        return file.startswith(_INTERACTIVE_FILES)
    if "site-packages" in file or "dist-packages" in file or file.startswith((_STANDARD_LIBRARY, _OWN_FOLDER)):
        return False
    # The compiler writes the code that it generates to a folder of this name.
    return "torchinductor_" not in file and not file.startswith(_installed_elsewhere())


@cache
def _installed_elsewhere() -> tuple[str, ...]:
    """Returns the folders on the path that pip has installed into, as with its --target."""
    folders = [Path(entry) for entry in sys.path[1:] if type(entry) is str and entry]
    return tuple(str(folder / "_")[:-1] for folder in folders if any(folder.glob("*.dist-info")))


def variables_of(frame: FrameType, is_being_traced: bool = False, held: Container[int] = ()) -> dict[str, object]:
    """Returns a copy of a frame's variables.

    Before Python 3.13 the frame keeps a copy too, which would hold a tensor after the job has deleted it. That copy
    is emptied unless the job is using it: through locals(), or in a debugger, which writes it back to the variables.
    `held` has the ids of the objects that the walk itself refers to.
    """
    code = frame.f_code
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    if is_function and _FRAMES_KEEP_A_COPY and _may_keep_its_locals(code):
        return {}  # After `settings = locals()`, reading would add every later variable to the job's settings.
    found = frame.f_locals
    if not is_function:
        return dict(found) if type(found) is dict else {}  # The body of a class may run in a mapping of the user's.
    variables = dict(found)
    # A debugger may stop this frame's thread at any moment, and write an emptied copy back.
    is_being_traced = is_being_traced or type(frame.f_trace) is FunctionType or type(frame.f_trace) is MethodType
    if (
        type(found) is dict
        and sys.getrefcount(found) <= _UNSHARED_REFCOUNT + (id(found) in held)
        and not is_being_traced
    ):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            found.pop(name, None)
    return variables


def _may_keep_its_locals(code: CodeType) -> bool:
    """Tells whether a function calls locals() and may store the result."""
    steps = dis.get_instructions(code) if "locals" in code.co_names else iter(())
    for step in steps:
        if step.opname == "LOAD_GLOBAL" and step.argval == "locals":
            next((later for later in steps if later.opname in _CALL_OPCODES), None)
            if next(steps, step).opname not in _READ_ONLY_OPCODES:
                return True
    return False


def running_calls() -> dict[int, list[Call]]:
    """Returns each thread's calls, outermost first and without tracekit's own. The current thread comes first."""
    innermost = sys._current_frames()
    threads = {threading.get_ident(): _calls_from(innermost.pop(threading.get_ident()))}
    return threads | {thread: _calls_from(frame) for thread, frame in innermost.items()}


def _calls_from(frame: FrameType | None) -> list[Call]:
    calls: list[Call] = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OWN_FOLDER):
            is_being_traced = bool(calls) and _is_traced_by(frame, calls[-1])
            calls.append(Call(frame, frame.f_lineno or 0, variables_of(frame, is_being_traced)))
        frame = frame.f_back
    return calls[::-1]


def _is_traced_by(frame: FrameType, callee: Call) -> bool:
    """Tells whether `callee` is a trace or profile function: it has `frame` by name or first among its `*args`."""
    values = callee.variables.values()
    return any(value is frame or (type(value) is tuple and value and value[0] is frame) for value in values)


def unwound_frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Yields the frames that an error passed through, outermost first, each with its line."""
    entry = vars(BaseException)["__traceback__"].__get__(error)
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
            yield entry.tb_frame, entry.tb_lineno or 0
        entry = entry.tb_next


def unwound_calls(error: BaseException) -> list[Call]:
    """Returns the calls that an error ended. Its traceback keeps their variables."""
    return [Call(frame, line, variables_of(frame)) for frame, line in unwound_frames(error)]
