"""One run of torch's profiler. It belongs to the thread that started it: stopping it on another crashes the process."""

from __future__ import annotations

import gzip
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, profile

from tracekit.formats import TRACE_CUT
from tracekit.record import cupti
from tracekit.record.folder import atomically
from tracekit.record.guard import quietly
from tracekit.record.other_profilers import OtherProfilers

_LARGEST_EMPTY_TRACE_BYTES = 1 << 20
_FASTEST_COMPRESSION = 1
# Events are counted from the size of their JSON, since asking the profiler for them would copy them all.
_JSON_BYTES_PER_EVENT = 380
# A job that is ending may have left a collective that never finishes, so the wait for its GPU has a limit.
_LAST_WAIT_SECONDS = 2
_POLL_SECONDS = 0.01


class _ThreadEnd:
    """Calls back on the current thread as that ends, which is when Python drops the thread's local values."""

    def __init__(self, then: Callable[[], None]) -> None:
        self.then: Callable[[], None] | None = then
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        # A fork and the interpreter's exit drop every thread's values, on a thread that is not theirs.
        if self.then and threading.get_ident() == self._thread:
            self.then()


class Session:
    def __init__(self, gpu: int | None, stacks: bool, others: OtherProfilers) -> None:
        self.steps = 0
        self.events_written: int | None = None
        self._gpu = gpu
        self._others = others
        self._traces_before = others.traces_begun
        self._thread = threading.get_ident()
        self._thread_values = threading.local()
        activities = [ProfilerActivity.CPU]
        if gpu is not None:
            activities.append(ProfilerActivity.CUDA)
        with quietly():
            self._profiler = profile(
                activities=activities,
                schedule=lambda _: ProfilerAction.RECORD,
                record_shapes=True,
                profile_memory=True,
                # Taking stacks would displace cProfile, which uses the same hook.
                with_stack=stacks and sys.getprofile() is None,
            )

    @property
    def is_on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def was_displaced(self) -> bool:
        """Tells whether the job began a trace on another thread, which threw this one's events away."""
        return self._others.traces_begun != self._traces_before

    def start(self, step_number: int, at_thread_end: Callable[[], None]) -> None:
        self._profiler.step_num = step_number
        with self._as_own_profiler():
            self._profiler.start()
        if threading.current_thread() is not threading.main_thread():
            self._thread_values.end = _ThreadEnd(at_thread_end)

    def next_step(self) -> None:
        with quietly():
            self._profiler.step()

    def mark_as_cut(self) -> None:
        """Notes in the trace that its last step is not whole, so that no step time is taken from it."""
        with torch.autograd.profiler.record_function(TRACE_CUT):
            pass

    def stop(self, job_is_ending: bool, is_last_trace: bool) -> None:
        if thread_end := getattr(self._thread_values, "end", None):
            thread_end.then = None
        ending = cupti.left_attached()
        # After an error in a kernel the wait fails, and the profiler must still be stopped.
        with suppress(RuntimeError):
            self._wait_for_gpu(job_is_ending)
            if is_last_trace and self._gpu is not None and cupti.can_detach():
                ending = cupti.detaching(self._gpu)
        inner = self._profiler.profiler
        # torch would now wait for the GPU without a limit. Its releases ask one or the other attribute.
        inner.use_device, inner.use_cuda = None, False
        with self._as_own_profiler(), ending:
            if self.was_displaced:
                inner._prepare_trace()  # Kineto crashes if it is stopped without a session.
            self._profiler.stop()

    def _wait_for_gpu(self, job_is_ending: bool) -> None:
        if self._gpu is None:
            return
        if not job_is_ending:
            torch.cuda.synchronize(self._gpu)
            return
        deadline = time.monotonic() + _LAST_WAIT_SECONDS
        while not torch.cuda.current_stream(self._gpu).query() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def _as_own_profiler(self) -> Iterator[None]:
        self._others.own_is_starting = True
        try:
            with quietly():
                yield
        finally:
            self._others.own_is_starting = False

    def write(self, path: Path) -> None:
        plain = path.with_name(f".{os.getpid()}.trace.json")
        try:
            with quietly():
                self._profiler.export_chrome_trace(str(plain))
            self.events_written = plain.stat().st_size // _JSON_BYTES_PER_EVENT
            # A job that ends with the step at which tracing began leaves a trace of its exit alone.
            if self.steps or plain.stat().st_size > _LARGEST_EMPTY_TRACE_BYTES or b'"aten::' in plain.read_bytes():
                _compress(plain, path)
        finally:
            plain.unlink(missing_ok=True)


def _compress(plain: Path, path: Path) -> None:
    with (
        atomically(path) as partial,
        plain.open("rb") as source,
        gzip.open(partial, "wb", _FASTEST_COMPRESSION) as target,
    ):
        shutil.copyfileobj(source, target)
