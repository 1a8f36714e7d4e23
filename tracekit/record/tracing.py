"""A profiler trace of a few steps, begun once they have become steady."""

from __future__ import annotations

import functools
import gzip
import os
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, profile

from tracekit.record import facts
from tracekit.record.folder import atomically
from tracekit.record.options import Options

_STEADY = 1.25  # the most by which neighbouring steps may differ
_LATEST_START = 10
_EMPTY_TRACE = 1 << 20  # bytes, at the most


class Tracer:
    def __init__(self, options: Options, path: Callable[[], Path]) -> None:
        self.wants_steps = options.steps > 0
        self._options, self._path = options, path
        self._profiler: profile | None = None
        self._ends: list[float] = []
        self._traced = 0
        self._starting = False
        self._restore: Callable[[], None] = lambda: None

    def watch_for_other_profilers(self, give_way: Callable[[], None]) -> None:
        """torch allows one profiler at a time, and the script's own comes first."""
        target, tracer = torch.autograd.profiler.profile, self
        prepare = target._prepare_trace

        @functools.wraps(prepare)
        def prepare_alone(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not tracer._starting and tracer.wants_steps:
                give_way()
            return prepare(self, *args, **kwargs)

        setattr(target, "_prepare_trace", prepare_alone)  # noqa: B010  (mypy forbids assigning to a method)
        self._restore = lambda: setattr(target, "_prepare_trace", prepare)

    def stop_watching(self) -> None:
        self._restore()

    def step(self, number: int, before_stopping: Callable[[], None]) -> None:
        if self._profiler is None:
            self._ends.append(time.perf_counter())
            if self._is_steady():
                self._start(number)
            return
        self._traced += 1
        if self._traced < self._options.steps:
            self._profiler.step()
        else:
            self.stop(before_stopping)

    def _is_steady(self) -> bool:
        if facts.busiest_gpu() is None:  # the trace is then the only record of memory, and must not be missed
            return True
        lengths = [later - earlier for earlier, later in zip(self._ends[-3:], self._ends[-3:][1:], strict=False)]
        return len(self._ends) >= _LATEST_START or (len(lengths) == 2 and max(lengths) <= _STEADY * min(lengths))

    def _start(self, number: int) -> None:
        self.wants_steps = False  # unless all goes well
        if torch.autograd._profiler_enabled():
            return
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (facts.busiest_gpu() is not None)
        profiler = profile(
            activities=activities,
            schedule=lambda _: ProfilerAction.RECORD,
            record_shapes=True,
            profile_memory=True,
            with_stack=self._options.stacks,
        )
        profiler.step_num, self._starting = number, True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                profiler.start()
        finally:
            self._starting = False
        self._profiler, self.wants_steps = profiler, True

    def stop(self, before_writing: Callable[[], None]) -> None:
        profiler, self._profiler, self.wants_steps = self._profiler, None, False
        if profiler is None:
            return
        # Left attached, CUPTI slows every later launch. torch itself sets this to 0 where that is unsafe.
        os.environ.setdefault("TEARDOWN_CUPTI", "1")
        profiler.stop()
        before_writing()
        plain = self._path().with_name(f".{os.getpid()}.trace.json")
        try:
            profiler.export_chrome_trace(str(plain))
            # A job that ends with the step at which tracing began leaves a trace of its exit alone.
            if self._traced or plain.stat().st_size > _EMPTY_TRACE or b'"aten::' in plain.read_bytes():
                self._compress(plain)
        finally:
            plain.unlink(missing_ok=True)

    def _compress(self, plain: Path) -> None:
        with atomically(self._path()) as partial, plain.open("rb") as source, gzip.open(partial, "wb", 1) as target:
            shutil.copyfileobj(source, target)
