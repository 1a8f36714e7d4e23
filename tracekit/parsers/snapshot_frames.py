"""A snapshot's frame lists, turned into shared stacks."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from typing import Any

from tracekit.parsers.text import clean
from tracekit.stacks import NO_STACK, Frame, Kind, Stacks, python_frame

RawFrames = list[dict[str, Any]]

_MAX_FRAMES = 20_000
_NATIVE_FILE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|h|hpp|S|inc)$|\.so(\.\d+){0,4}$|^<(artificial|built-in)>$")
# C++ frames that are operators, renamed as a trace names them so that one rule serves both.
_OPERATORS = (
    (re.compile(r"at::_ops::(\w{1,80}?)(?:_(?:dim_|dtype|[A-Z])\w{0,80})?::call\b"), r"aten::\1"),
    (re.compile(r"torch::autograd::generated::(\w+)::apply\b"), r"\1"),
    (re.compile(r"(torch::autograd::AccumulateGrad)::apply\b"), r"\1"),
    (
        re.compile(r"torch::autograd::Engine::(evaluate_function|thread_main)\b"),
        "autograd::engine::evaluate_function",
    ),
)


class FrameInterner:
    """Finds a frame list's stack by the cheapest test that works.

    torch shares equal frames, so lists compare at the speed of pointers, and training repeats itself,
    so the list that followed the last one before is nearly always the right guess.
    """

    def __init__(self) -> None:
        self.stacks = Stacks()
        self._by_identity: dict[tuple[int, ...], int] = {}
        # Kept alive, or their identities could be reused. A pickle may also name one list again and again.
        self._known_lists: dict[int, tuple[RawFrames, int]] = {}
        self._by_value: dict[tuple[object, object, object], int] = {}
        self._followers: defaultdict[int, deque[tuple[RawFrames, int]]] = defaultdict(lambda: deque(maxlen=3))

    def stacks_of(self, frame_lists: list[RawFrames | None]) -> list[int]:
        found, followers = [], self._followers
        guesses = followers[NO_STACK]
        for frames in frame_lists:
            if not frames:
                found.append(NO_STACK)
                continue
            for guess, stack in guesses:  # noqa: B007  (the loop's last value is its result)
                if guess is frames or guess == frames:
                    break
            else:
                stack = self._stack(frames)
                guesses.appendleft((frames, stack))
            found.append(stack)
            guesses = followers[stack]
        return found

    def _stack(self, frames: RawFrames) -> int:
        if known := self._known_lists.get(id(frames)):
            return known[1]
        if len(frames) > _MAX_FRAMES:
            raise ValueError("a stack is deeper than any program's")
        identities = tuple(map(id, frames))
        stack = self._by_identity.get(identities)
        if stack is None:
            stack = self.stacks.add(map(self._frame, frames))
            if len(self._by_identity) < 20_000:  # old releases share no frames, and would only fill this
                self._by_identity[identities] = stack
                self._known_lists[id(frames)] = frames, stack
        return stack

    def _frame(self, raw: dict[str, Any]) -> int:
        key = (raw.get("name") or "", raw.get("filename") or "", raw.get("line", 0))
        number = self._by_value.get(key)
        if number is None:
            number = self._by_value[key] = self.stacks.add_frame(_parse_frame(*key))
        return number


def _parse_frame(name: str, file: str, line: object) -> Frame:
    name, file = clean(name), clean(file).replace("\\", "/")
    if not _NATIVE_FILE.search(file):
        # torch writes 2^64 - 1 for a line that it does not know.
        return python_frame(name, file, line if isinstance(line, int) and 0 < line < 1 << 31 else 0)
    for pattern, operator in _OPERATORS:
        if match := pattern.match(name):
            return Frame(Kind.OPERATOR, match.expand(operator))
    return Frame(Kind.NATIVE, name, file)
