"""Detaches CUPTI as a trace ends. Left attached, it adds to every kernel launch for the rest of the job."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

# Kineto reads this variable as the profiler stops. torch sets it to 0 where it knows that detaching would crash.
_VARIABLE = "TEARDOWN_CUPTI"
# Before this release, a CUDA graph may crash once CUPTI has been detached, and any job may yet capture one.
_SAFE_WITH_GRAPHS = (12, 6)
_THREADS = Path("/proc/self/task")
# Detaching takes about 10 ms. The limit is for a thread of the job's own that happened to start meanwhile.
_LONGEST_WAIT_SECONDS = 2
_POLL_SECONDS = 0.002


def can_detach() -> bool:
    if torch.version.cuda is None or os.environ.get(_VARIABLE) == "0" or not _THREADS.is_dir():
        return False
    return tuple(map(int, torch.version.cuda.split(".")[:2])) >= _SAFE_WITH_GRAPHS


@contextmanager
def detaching(gpu: int) -> Iterator[None]:
    """Detaches CUPTI as the profiler stops inside the block.

    Kineto does that on a new thread, which waits for the next CUDA call. A job that failed before it made one would
    never exit, so the calls are made here, until that thread has ended.
    """
    before = set(_THREADS.iterdir())
    with _variable("1"):
        yield
    started = set(_THREADS.iterdir()) - before
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    with suppress(RuntimeError):  # After an error in a kernel, every CUDA call fails.
        while any(thread.exists() for thread in started) and time.monotonic() < deadline:
            torch.cuda.synchronize(gpu)
            time.sleep(_POLL_SECONDS)


@contextmanager
def left_attached() -> Iterator[None]:
    with _variable("0"):
        yield


@contextmanager
def _variable(value: str) -> Iterator[None]:
    earlier = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = value
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = earlier
