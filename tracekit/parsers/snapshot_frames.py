"""A snapshot's frame lists, turned into shared stacks."""

from __future__ import annotations

import re
from typing import Any

from tracekit.parsers.text import clean
from tracekit.stacks import NO_STACK, Frame, Kind, Stacks

RawFrames = list[dict[str, Any]]

_NATIVE_FILE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|h|hpp|S|inc)$|\.so(\.\d+)*$|^<(artificial|built-in)>$")
# C++ frames that are operators, renamed as a trace names them so that one rule serves both.
_OPERATORS = (
    (re.compile(r"at::_ops::(\w+?)(?:_(?:dim_|dtype|[A-Z])\w*)?::call\b"), r"aten::\1"),
    (re.compile(r"torch::autograd::generated::(\w+)::apply\b"), r"\1"),
    (re.compile(r"(torch::autograd::AccumulateGrad)::apply\b"), r"\1"),
    (
        re.compile(r"torch::autograd::Engine::(evaluate_function|thread_main)\b"),
        "autograd::engine::evaluate_function",
    ),
)


class FrameInterner:
    """Finds a frame list's stack by the cheapest test that works: the last list, identities, then values."""

    def __init__(self) -> None:
        self.stacks = Stacks()
        self._last: RawFrames | None = None
        self._last_stack = NO_STACK
        self._by_identity: dict[tuple[int, ...], int] = {}
        self._kept_alive: list[RawFrames] = []  # or their identities could be reused
        self._by_value: dict[tuple[object, object, object], int] = {}

    def stack(self, frames: RawFrames | None) -> int:
        if not frames:
            return NO_STACK
        if frames == self._last:
            return self._last_stack
        identities = tuple(map(id, frames))
        stack = self._by_identity.get(identities)
        if stack is None:
            stack = self.stacks.add(map(self._frame, frames))
            if len(self._by_identity) < 20_000:  # old releases share no frames, and would only fill this
                self._by_identity[identities] = stack
                self._kept_alive.append(frames)
        self._last, self._last_stack = frames, stack
        return stack

    def _frame(self, raw: dict[str, Any]) -> int:
        key = (raw.get("name", ""), raw.get("filename", ""), raw.get("line", 0))
        number = self._by_value.get(key)
        if number is None:
            number = self._by_value[key] = self.stacks.add_frame(_parse_frame(*key))
        return number


def _parse_frame(name: str, file: str, line: object) -> Frame:
    name, file = clean(name), clean(file).replace("\\", "/")
    if not _NATIVE_FILE.search(file):
        # torch writes 2^64 - 1 for a line that it does not know.
        return Frame(Kind.PYTHON, name, file, line if isinstance(line, int) and 0 < line < 1 << 31 else 0)
    for pattern, operator in _OPERATORS:
        if match := pattern.match(name):
            return Frame(Kind.OPERATOR, match.expand(operator))
    return Frame(Kind.NATIVE, name, file)
