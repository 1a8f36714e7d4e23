"""Call stacks, each stored once, and searches over them.

A stack mixes whatever the capture knows about an instant: Python frames, C++ frames, operators,
module calls and annotations. Frames run from the innermost to the outermost.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from tracekit.frameworks import registry
from tracekit.vocabulary.frames import NO_STACK, Frame, Kind

# Like a framework's own wrappers, these frames only pass a call on. Stored recordings hold the recorder's.
_WRAPPER_FILE = re.compile(r"(^|/)(contextlib|tracekit/record/\w+)\.py$")
# A line in these files says less than the user's line that called it.
_GENERIC_TORCH_FILES = ("nn/modules/module.py", "nn/functional.py", "autograd/graph.py", "autograd/__init__.py")
COMPREHENSIONS = frozenset({"<listcomp>", "<genexpr>", "<dictcomp>"})
_INSTALL_ROOT = re.compile(r"(?s)^.*/(?:site|dist)-packages/")
# Traces shorten paths to the import root, so a library shows only by its top-level package.
_LIBRARY_FILE = re.compile(
    r"^site-packages/|/lib/python\d|/Lib/|^<|^(runpy|threading|contextlib|functools|copy)\.py$"
    r"|^(multiprocessing|concurrent|asyncio|tornado|traitlets|ray|hydra|click|torchvision|timm"
    r"|megatron|apex|flash_attn)/"
)
_NOTEBOOK_CELLS = ("<ipython-input", "<stdin>", "<string>")


def python_frame(name: str, file: str, line: int) -> Frame:
    """Makes a frame whose path leaves out where packages are installed.

    Where an environment lives says nothing about the code, and differs from one machine to the next.
    """
    return Frame(Kind.PYTHON, name, _INSTALL_ROOT.sub("site-packages/", file.replace("\\", "/"), 1), line)


@lru_cache(maxsize=1 << 14)
def is_user_code(frame: Frame) -> bool:
    """Tells whether a frame is Python code outside every known library."""
    if frame.kind is not Kind.PYTHON:
        return False
    if frame.file.startswith(_NOTEBOOK_CELLS):
        return True
    return not (_LIBRARY_FILE.search(frame.file) or re.search(registry.patterns().library_files, frame.file))


def is_model_code(frame: Frame) -> bool:
    """Tells whether a frame is a forward() of the model itself, and not of a wrapper around it."""
    is_forward = frame.kind is Kind.PYTHON and frame.name == "forward"
    return is_forward and not re.search(registry.patterns().around_model_files, frame.file)


@lru_cache(maxsize=1024)
def frame_test(kind: Kind, name: str = ".*", file: str = "") -> Callable[[Frame], bool]:
    """Returns a test for frames whose whole name matches `name` and whose path contains a match of `file`."""
    names, files = re.compile(name, re.DOTALL), re.compile(file)
    return lambda frame: frame.kind is kind and bool(files.search(frame.file) and names.fullmatch(frame.name))


@lru_cache(maxsize=1024)
def call_test(pattern: str) -> Callable[[Frame], bool]:
    """Returns a test for Python frames whose "path:function" holds a match of `pattern`."""
    calls = re.compile(pattern)
    return lambda frame: frame.kind is Kind.PYTHON and bool(calls.search(frame.call()))


class Stacks:
    """A table of distinct frames and distinct stacks, each known by its index. Stack 0 is the empty one.

    Parsers fill it, and later stages search it.
    """

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.stacks: list[tuple[int, ...]] = [()]
        self._passing_frames: dict[Callable[[Frame], bool], set[int]] = {}
        # Rules ask the same of every device, and many rows share a stack, so these answers are kept.
        self._containing: dict[Callable[[Frame], bool], list[int]] = {}
        self._site_frames: dict[int, tuple[Frame | None, Frame | None]] = {}
        self._innermost: list[int | None] = []
        self._frame_ids: dict[Frame, int] = {}
        self._stack_ids: dict[tuple[int, ...], int] = {(): NO_STACK}

    def add_frame(self, frame: Frame) -> int:
        """Returns the frame's number, and adds it if it is new."""
        number = self._frame_ids.setdefault(frame, len(self.frames))
        if number == len(self.frames):
            self._passing_frames.clear()
            self.frames.append(frame)
        return number

    def add(self, frame_ids: Iterable[int]) -> int:
        """Returns the number of the stack that has these frames, and adds it if it is new."""
        stack = tuple(frame_ids)
        number = self._stack_ids.setdefault(stack, len(self.stacks))
        if number == len(self.stacks):
            self._containing.clear()
            self.stacks.append(stack)
        return number

    def __getitem__(self, stack: int) -> list[Frame]:
        return [self.frames[frame] for frame in self.stacks[stack]]

    def frames_of(self, stack: int, test: Callable[[Frame], bool]) -> list[Frame]:
        """Returns the stack's frames that pass `test`, innermost first."""
        wanted = self._passing(test)
        return [self.frames[frame] for frame in self.stacks[stack] if frame in wanted]

    def has(self, test: Callable[[Frame], bool]) -> bool:
        """Tells whether any frame of any stack passes `test`."""
        return bool(self._passing(test))

    def containing(self, test: Callable[[Frame], bool]) -> list[int]:
        """Returns the stacks with a frame that passes `test`."""
        wanted = self._passing(test)
        if not wanted:
            return []
        if test not in self._containing:
            found = [number for number, stack in enumerate(self.stacks) if not wanted.isdisjoint(stack)]
            self._containing[test] = found
        return self._containing[test].copy()

    def ending_in(self, test: Callable[[Frame], bool]) -> list[int]:
        """Returns the stacks whose innermost Python frame, wrappers aside, passes `test`."""
        wanted = self._passing(test)
        return [number for number, frame in enumerate(self._innermost_frames()) if frame in wanted]

    def site(self, stack: int) -> str | None:
        """Describes a stack in a few words, such as "linear.py:125 <- model.py:24".

        Those are the library's line that ran and the user's line that led there. With no Python frames, operators are
        named instead.
        """
        inner, user = self.site_frames(stack)
        if inner:
            return inner.place() if user is None or user == inner else f"{inner.place()} <- {user.place()}"
        operators = [frame.name for frame in self[stack] if frame.kind is Kind.OPERATOR]
        calls = [name for name in operators if name.startswith("aten::")]
        nodes = [name for name in operators if "::" not in name or name.endswith("AccumulateGrad")]
        return " <- ".join(calls[-1:] + nodes[:1]) or None

    def call(self, stack: int) -> str | None:
        """Returns the file and line of the user's innermost frame outside the model."""
        return next((frame.place() for frame in self.frames_of(stack, is_user_code) if not is_model_code(frame)), None)

    def site_frames(self, stack: int) -> tuple[Frame | None, Frame | None]:
        """Returns the frame that best says what ran, and the innermost frame of the user's own code."""
        if stack not in self._site_frames:
            self._site_frames[stack] = self._find_site_frames(stack)
        return self._site_frames[stack]

    def _find_site_frames(self, stack: int) -> tuple[Frame | None, Frame | None]:
        python = self.frames_of(stack, _is_real_call)
        user = next(filter(is_user_code, python), None)
        inner = next((frame for frame in python if not _is_plumbing(frame)), python[0] if python else None)
        if inner and inner is user and not python[0].file.endswith(_GENERIC_TORCH_FILES):
            inner = python[0]
        return inner, user

    def _passing(self, test: Callable[[Frame], bool]) -> set[int]:
        if test not in self._passing_frames:
            self._passing_frames[test] = {number for number, frame in enumerate(self.frames) if test(frame)}
        return self._passing_frames[test]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_passing_frames": {}, "_containing": {}}  # Their keys cannot be pickled.

    def _innermost_frames(self) -> list[int | None]:
        """Returns each stack's innermost Python frame, wrappers aside."""
        if len(self._innermost) < len(self.stacks):
            real = self._passing(_is_real_call)
            self._innermost = [next((frame for frame in stack if frame in real), None) for stack in self.stacks]
        return self._innermost


def _is_real_call(frame: Frame) -> bool:
    """Tells whether this is a Python frame other than a comprehension or a wrapper that only passes a call on."""
    if frame.kind is not Kind.PYTHON or frame.name in COMPREHENSIONS:
        return False
    return not (_WRAPPER_FILE.search(frame.file) or re.search(registry.patterns().wrapper_files, frame.file))


@lru_cache(maxsize=1 << 14)
def _is_plumbing(frame: Frame) -> bool:
    """Tells whether a frame is generated code or a library's inner machinery, which makes a poor site."""
    is_generated = frame.file.startswith("<") and not frame.file.startswith(_NOTEBOOK_CELLS)
    return is_generated or bool(re.search(registry.patterns().plumbing_files, frame.file))
