"""torch's out-of-memory message, in each of its wordings, found in a training log."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice

from tracekit.logged import ABSURD_REQUEST, OUTSIDE_ALLOCATOR, OomMessage
from tracekit.parsers.log_lines import rank_of, without_prefix
from tracekit.stacks import Stacks, python_frame
from tracekit.units import parse_bytes

_SIZE = r"(\d{1,20}(?:\.\d+)?(?:bytes|[KMG]i?B))"
_START = re.compile(r"(CUDA|HIP|XPU|NPU|MPS backend) ?out ?of ?memory|Allocation ?on ?device")
_HOST = re.compile(r"DefaultCPUAllocator: [\w' ]{1,40}: you tried to allocate (\d{1,19}) bytes")
_OUTSIDE = re.compile(
    r"(CUDA|HIP) error: out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|Cuda failure \d* ?'out of memory'"
)
_ANY_FAILURE = re.compile(f"{_START.pattern}|{_HOST.pattern}|{_OUTSIDE.pattern}")
_RAISED = re.compile(r"Error: ?$")
# torch 2.3 writes the device's index as a raw byte.
_RAW_INDEX = re.compile(r"(?<=GPU )[\x01-\x09\x0b\x0c\x0e\x0f](?= has)")
_BACKENDS = {"XPU": "xpu", "NPU": "npu", "MPS backend": "mps"}
_TRACEBACK_LINE = re.compile(r'File "?([^"]{1,400}?)(?:", line |:)(\d{1,9}), in (?:\w+\.)?([^\s(]+)')  # or IPython's
# Terminals and CI wrap the message anywhere, so it is matched with all white space removed.
_WRAPPED_LINES = 30
_MESSAGE_CHARACTERS = 8000
_TRACEBACK_LINES = 2000
_NO_FIGURE = 1 << 62  # torch prints 2^64 bytes for "unknown"


def oom_messages(lines: Iterator[str]) -> Iterator[OomMessage]:
    before: deque[str] = deque(maxlen=_TRACEBACK_LINES)
    ahead = deque(islice(lines, _WRAPPED_LINES))
    while ahead:
        line = ahead.popleft()
        ahead.extend(islice(lines, 1))
        if ahead and _wraps_in_opening(line, ahead[0]):
            line, ahead[0] = line.rstrip("\n") + ahead[0], ""
        if "memory" in line or "Allocat" in line or "ALLOC_FAILED" in line:
            rank = rank_of(line)
            for start in islice(_START.finditer(line), 64):
                body = _body(line[start.end() : start.end() + _MESSAGE_CHARACTERS], ahead, rank)
                if message := _message(body, _BACKENDS.get(start[1], "cuda"), rank, before):
                    yield message
                elif _RAISED.search(line[max(0, start.start() - 8) : start.start()]):
                    # Cut short by a bug in torch's own formatting, or in a wording that is not known.
                    yield OomMessage(0, rank, traceback=_traceback(before, rank))
            if host := _HOST.search(line):
                yield OomMessage(min(int(host[1]), 1 << 62), rank, "cpu", traceback=_traceback(before, rank))
            elif _OUTSIDE.search(line):
                yield OomMessage(0, rank, form=OUTSIDE_ALLOCATOR, traceback=_traceback(before, rank))
        before.append(line[:2000])


def _wraps_in_opening(line: str, following: str) -> bool:
    end = line[-24:].rstrip("\n")
    seam = end + following[:24]
    start = _START.search(seam) if "memory" in seam or "device" in seam else None
    return start is not None and start.start() < len(end) < start.end()


def _body(text: str, ahead: deque[str], rank: int | None) -> str:
    """A message up to the next one, without white space."""
    for later in ahead:
        if len(text) > _MESSAGE_CHARACTERS or _START.search(text):
            break
        if rank_of(later := later[:_MESSAGE_CHARACTERS]) in (rank, None):
            text += without_prefix(later)
    text = _RAW_INDEX.sub(lambda index: str(ord(index[0])), _START.split(text, maxsplit=1)[0])
    return re.sub(r"[\s\x00-\x1f]+", "", text)


def _message(body: str, backend: str, rank: int | None, before: deque[str]) -> OomMessage | None:
    def size(*patterns: str) -> int | None:
        for pattern in patterns:
            if match := re.search(pattern.replace("#", _SIZE), body):
                # MPS writes GB for GiB.
                found = parse_bytes(re.sub(r"([KMG])B", r"\1iB", match[1]))
                return found if found < _NO_FIGURE else None
        return None

    if body.startswith(".Triedtoallocatemorethan1EB"):
        return OomMessage(0, rank, form=ABSURD_REQUEST, traceback=_traceback(before, rank))
    request = size(r"^\.?Triedtoallocate#", r"^.{0,300}?Requested:#", r"^\(MPS.*?Triedtoallocate#")
    if request is None:
        return None
    allocated = size("#isallocatedbyPyTorch", "#alreadyallocated", "Currentlyallocated:#", "MPSallocated:#")
    cached = size("#isreservedbyPyTorchbutunallocated", ";#cached")
    reserved = size("#reservedintotal")
    if reserved is not None and allocated is not None:
        cached = max(0, reserved - allocated)
    index = re.search(r"[GN]PU(\d{1,3})[;h]|^(\d{1,3})would", body)
    processes = [(int(pid), parse_bytes(held)) for pid, held in re.findall(rf"Process(\d{{1,9}})has{_SIZE}", body)]
    return OomMessage(
        request=request,
        rank=rank,
        device=f"{backend}:{index[1] or index[2]}" if index else "mps:0" if backend == "mps" else None,
        capacity=size("totalcapaci?tyof#", ";#totalcapacity", "Devicelimit:#", "maxallowed:#"),
        free=size("ofwhich#isfree", ";#free", r"accordingtoCUDA\):#"),
        allowed=size("[.;]#allowed;", r"memoryfraction\):#"),
        allocated=allocated,
        cached=cached,
        this_process=size("thisprocesshas#"),
        other_processes=tuple(process for process in processes if process[1] < _NO_FIGURE),
        old_wording="alreadyallocated" in body,
        traceback=_traceback(before, rank),
    )


def _traceback(before: deque[str], rank: int | None) -> Stacks | None:
    stacks = Stacks()
    frames: list[int] = []
    for line in reversed(before):
        if rank_of(line) != rank:
            continue
        if "Traceback (most recent call last)" in line:
            return stacks if stacks.add(frames) else None
        if _ANY_FAILURE.search(line):
            break
        if match := _TRACEBACK_LINE.search(line):
            frames.append(stacks.add_frame(python_frame(match[3], match[1], int(match[2]))))
    return None
