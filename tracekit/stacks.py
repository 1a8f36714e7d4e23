"""Call stacks, each stored once, and searches over them.

A stack mixes whatever the capture knows about an instant: Python frames, C++ frames, operators,
module calls and annotations. Frames run from the innermost to the outermost.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cached_property, lru_cache
from typing import NamedTuple

NO_STACK = 0


class Kind(Enum):
    PYTHON = "python"
    NATIVE = "native"
    OPERATOR = "operator"
    MODULE = "module"
    ANNOTATION = "annotation"


class Frame(NamedTuple):
    kind: Kind
    name: str
    file: str = ""
    line: int = 0
    # An operator that ran with autograd recording, which backward's own operators do not.
    tracked: bool = False

    def place(self) -> str:
        name = self.file.rsplit("/", 1)[-1]
        return f"{name}:{self.line}" if self.line else name


# Frames that only pass a call on, and so never say what an allocation is for.
_WRAPPER_FILE = re.compile(
    r"(^|/)(deepspeed/(utils/nvtx|accelerator/\w+|comm/\w+)|contextlib|tracekit/record/\w+"
    r"|torch/(utils/_device|utils/_contextlib|_utils|_tensor|_compile|_dynamo/eval_frame|autograd/grad_mode))\.py$"
)
_SAYS_LESS_THAN_ITS_CALLER = ("nn/modules/module.py", "nn/functional.py", "autograd/graph.py", "autograd/__init__.py")
_COMPREHENSIONS = frozenset({"<listcomp>", "<genexpr>", "<dictcomp>"})
_INSTALL_ROOT = re.compile(r"(?s)^.*/(?:site|dist)-packages/")
# By subpackage, since people also name their own folders "torch" and "deepspeed".
_TORCH = (
    r"(^|/)torch/((nn|autograd|optim|distributed|utils|cuda|amp|fx|jit|profiler|ao|backends|_\w+)/"
    r"|(_\w+|functional|storage|serialization|random|overrides|library)\.py)"
)
_DEEPSPEED = r"(^|/)deepspeed/((runtime|utils|ops|comm|accelerator|moe|compile|sequence|linear)/|__init__\.py)"
FRAMEWORK_FILE = re.compile(f"{_TORCH}|{_DEEPSPEED}")
# Traces shorten paths to the import root, so a library shows only by its top-level package.
_LIBRARY_FILE = re.compile(
    r"^site-packages/|/lib/python\d|/Lib/|^<|torchinductor_|^(runpy|threading|contextlib|functools|copy)\.py$"
    r"|^(multiprocessing|concurrent|asyncio|IPython|ipykernel|tornado|traitlets|ray|hydra|click|torchvision|timm"
    r"|transformers|accelerate|peft|trl|diffusers|lightning\w*|pytorch_lightning|megatron|apex|flash_attn)/"
    rf"|{_TORCH}|{_DEEPSPEED}"
)
_PLUMBING_FILE = re.compile(rf"{_TORCH}|deepspeed/runtime/zero/linear\.py|^<")

_AROUND_MODELS = re.compile(rf"{_TORCH}|{_DEEPSPEED}|accelerate/|peft/|lightning|transformers/(?!models/)")


def python_frame(name: str, file: str, line: int) -> Frame:
    """Where an environment lives says nothing about the code, and differs from one machine to the next."""
    return Frame(Kind.PYTHON, name, _INSTALL_ROOT.sub("site-packages/", file.replace("\\", "/"), 1), line)


@lru_cache(maxsize=1 << 14)
def is_user_code(frame: Frame) -> bool:
    notebook_cell = frame.file.startswith(("<ipython-input", "<stdin>", "<string>"))
    return frame.kind is Kind.PYTHON and (notebook_cell or not _LIBRARY_FILE.search(frame.file))


def is_model_code(frame: Frame) -> bool:
    return frame.kind is Kind.PYTHON and frame.name == "forward" and not _AROUND_MODELS.search(frame.file)


@lru_cache(maxsize=1024)
def frame_test(kind: Kind, name: str = ".*", file: str = "") -> Callable[[Frame], bool]:
    """A test for frames whose whole name matches `name` and whose path contains a match of `file`."""
    names, files = re.compile(name, re.DOTALL), re.compile(file)
    return lambda frame: frame.kind is kind and bool(files.search(frame.file) and names.fullmatch(frame.name))


class Stacks:
    """Distinct frames and distinct stacks, both known by number. Parsers fill it; later stages read it."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.stacks: list[tuple[int, ...]] = [()]
        self._passed: dict[Callable[[Frame], bool], set[int]] = {}
        self._frame_ids: dict[Frame, int] = {}
        self._stack_ids: dict[tuple[int, ...], int] = {(): NO_STACK}

    def add_frame(self, frame: Frame) -> int:
        number = self._frame_ids.setdefault(frame, len(self.frames))
        if number == len(self.frames):
            self._passed.clear()
            self.frames.append(frame)
        return number

    def add(self, frame_ids: Iterable[int]) -> int:
        stack = tuple(frame_ids)
        number = self._stack_ids.setdefault(stack, len(self.stacks))
        if number == len(self.stacks):
            self.stacks.append(stack)
        return number

    def __getitem__(self, stack: int) -> list[Frame]:
        return [self.frames[frame] for frame in self.stacks[stack]]

    def frames_of(self, stack: int, test: Callable[[Frame], bool]) -> list[Frame]:
        """Those that pass `test`, innermost first."""
        wanted = self._passing(test)
        return [self.frames[frame] for frame in self.stacks[stack] if frame in wanted]

    def has(self, test: Callable[[Frame], bool]) -> bool:
        return bool(self._passing(test))

    def containing(self, test: Callable[[Frame], bool]) -> list[int]:
        """The stacks with a frame that passes `test`."""
        wanted = self._passing(test)
        if not wanted:
            return []
        return [number for number, stack in enumerate(self.stacks) if not wanted.isdisjoint(stack)]

    def ending_in(self, test: Callable[[Frame], bool]) -> list[int]:
        """The stacks whose innermost Python frame, wrappers aside, passes `test`."""
        wanted = self._passing(test)
        return [number for number, frame in enumerate(self._innermost) if frame in wanted]

    def site(self, stack: int) -> str | None:
        """Where a stack is, in a few words: the library line that ran and the user's line that led there."""
        inner, user = self.site_frames(stack)
        if inner:
            return inner.place() if user is None or user == inner else f"{inner.place()} <- {user.place()}"
        operators = [frame.name for frame in self[stack] if frame.kind is Kind.OPERATOR]
        calls = [name for name in operators if name.startswith("aten::")]
        nodes = [name for name in operators if "::" not in name or name.endswith("AccumulateGrad")]
        return " <- ".join(calls[-1:] + nodes[:1]) or None

    def site_frames(self, stack: int) -> tuple[Frame | None, Frame | None]:
        python = self.frames_of(stack, _is_telling)
        user = next(filter(is_user_code, python), None)
        inner = next(
            (frame for frame in python if not _PLUMBING_FILE.search(frame.file)), python[0] if python else None
        )
        if inner and inner is user and not python[0].file.endswith(_SAYS_LESS_THAN_ITS_CALLER):
            inner = python[0]
        return inner, user

    def _passing(self, test: Callable[[Frame], bool]) -> set[int]:
        if test not in self._passed:
            self._passed[test] = {number for number, frame in enumerate(self.frames) if test(frame)}
        return self._passed[test]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_passed": {}}  # its keys are closures

    @cached_property
    def _innermost(self) -> list[int | None]:
        telling = self._passing(_is_telling)
        return [next((frame for frame in stack if frame in telling), None) for stack in self.stacks]


def _is_telling(frame: Frame) -> bool:
    """A Python frame that is no mere wrapper."""
    return frame.kind is Kind.PYTHON and frame.name not in _COMPREHENSIONS and not _WRAPPER_FILE.search(frame.file)
