"""torch's out-of-memory message, in each of its wordings, found in a training log."""

from __future__ import annotations

import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tracekit.capture import Log, OomMessage
from tracekit.parsers.source import Source
from tracekit.parsers.text import encoding_of
from tracekit.stacks import Stacks, python_frame
from tracekit.units import parse_bytes

_SIZE = r"(\d{1,20}(?:\.\d+)?(?:bytes|[KMG]iB))"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_RANK = re.compile(r"\[rank(\d{1,9})\]:")
_START = re.compile(r"(CUDA|HIP|XPU) out of memory|Allocation on device")
_TRACEBACK_LINE = re.compile(r'File "([^"]+)", line (\d{1,9}), in (\S+)')
# Terminals and CI wrap the message anywhere, so it is matched with all white space removed.
_WRAPPED_LINES = 12
_TRACEBACK_LINES = 2000
_LINE_CHARACTERS = 1 << 20
_NO_FIGURE = 1 << 63  # torch prints 2^64 bytes for "unknown"


def read_log(path: Path, file: io.BufferedReader[Source]) -> Log:
    text = io.TextIOWrapper(file, encoding_of(file.peek(2)), "replace")
    try:
        lines = iter(lambda: text.readline(_LINE_CHARACTERS), "")
        return Log(path, tuple(dict.fromkeys(_messages(lines))))
    finally:
        text.detach()


def _messages(lines: Iterator[str]) -> Iterator[OomMessage]:
    before: deque[str] = deque(maxlen=_TRACEBACK_LINES)
    ahead = deque(islice(lines, _WRAPPED_LINES))
    while ahead:
        line = ahead.popleft()
        ahead.extend(islice(lines, 1))
        if "out of memory" in line or "Allocation on device" in line:
            line = _COLOUR.sub("", line)
            rank = _rank(line)
            own = [later for later in ahead if _rank(later) in (rank, None)]
            for start in _START.finditer(line):
                text = _RANK.sub("", _COLOUR.sub("", "".join([line[start.end() :], *own])))
                body = re.sub(r"[\s\x00-\x1f]+", "", _START.split(text, maxsplit=1)[0])
                if message := _message(body, "xpu" if start[1] == "XPU" else "cuda", rank, before):
                    yield message
        before.append(line)


def _rank(line: str) -> int | None:
    match = _RANK.search(line)
    return int(match[1]) if match else None


def _message(body: str, backend: str, rank: int | None, before: deque[str]) -> OomMessage | None:
    def size(*patterns: str) -> int | None:
        for pattern in patterns:
            if match := re.search(pattern.replace("#", _SIZE), body):
                return found if (found := parse_bytes(match[1])) < _NO_FIGURE else None
        return None

    request = size(r"^\.Triedtoallocate#", r"^\d+wouldexceed.*?Requested:#")
    if request is None:
        return None
    allocated = size("#isallocatedbyPyTorch", "#alreadyallocated", "Currentlyallocated:#")
    cached = size("#isreservedbyPyTorchbutunallocated", ";#cached")
    reserved = size("#reservedintotal")
    if reserved is not None and allocated is not None:
        cached = max(0, reserved - allocated)
    index = re.search(r"GPU(\d{1,3})[;h]|^(\d{1,3})would", body)
    processes = [(int(pid), parse_bytes(held)) for pid, held in re.findall(rf"Process(\d{{1,9}})has{_SIZE}", body)]
    return OomMessage(
        request=request,
        rank=rank,
        device=f"{backend}:{index[1] or index[2]}" if index else None,
        capacity=size("totalcapaci?tyof#", ";#totalcapacity", "Devicelimit:#"),
        free=size("ofwhich#isfree", ";#free", r"accordingtoCUDA\):#"),
        allowed=size("[.;]#allowed;", r"memoryfraction\):#"),
        allocated=allocated,
        cached=cached,
        this_process=size("thisprocesshas#"),
        other_processes=tuple(process for process in processes if process[1] < _NO_FIGURE),
        traceback=_traceback(before, rank),
    )


def _traceback(before: deque[str], rank: int | None) -> Stacks | None:
    stacks = Stacks()
    frames: list[int] = []
    for line in reversed(before):
        if _rank(line) != rank:
            continue
        if "Traceback (most recent call last)" in line:
            return stacks if stacks.add(frames) else None
        if _START.search(line):
            break
        if match := _TRACEBACK_LINE.search(_COLOUR.sub("", line)):
            frames.append(stacks.add_frame(python_frame(match[3], match[1], int(match[2]))))
    return None
