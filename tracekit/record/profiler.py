"""Runs torch's profiler without harm to the job.

The profiler cannot be started or stopped everywhere, and must give way to one that the job starts. Once it is done,
CUPTI is detached, which would otherwise slow every kernel launch for the rest of the job.
"""

from __future__ import annotations

import gzip
import os
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy
from torch.profiler import ProfilerAction, ProfilerActivity, profile

from tracekit.formats import TRACE_CUT
from tracekit.record.folder import atomically
from tracekit.record.guard import ignoring_own_warnings
from tracekit.record.patches import Patches

_LARGEST_EMPTY_TRACE_BYTES = 1 << 20
_FASTEST_COMPRESSION = 1
# Events are counted from the size of their JSON, since asking the profiler for them would copy them all.
_JSON_BYTES_PER_EVENT = 380
# A job that is ending may have left a collective that never finishes, so the wait for its GPU has a limit.
_GPU_WAIT_AT_EXIT_SECONDS = 2
_GPU_POLL_SECONDS = 0.01

_NO_BACKWARD_PASS = -1

# Nsight Systems, Nsight Compute and rocprof set one of these, and need the GPU's tracing interface for themselves.
_OUTSIDE_PROFILER_VARIABLES = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "ROCP_TOOL_LIBRARIES",
)

# Kineto reads this variable as the profiler stops. torch sets it to 0 where it knows that detaching would crash.
_TEARDOWN_VARIABLE = "TEARDOWN_CUPTI"
# Before this release, a CUDA graph may crash once CUPTI has been detached, and any job may yet capture one.
_CUDA_SAFE_TO_DETACH = (12, 6)
_THREADS = Path("/proc/self/task")
# Detaching takes about 10 ms. The limit is for a thread of the job's own that happened to start meanwhile.
_DETACH_WAIT_SECONDS = 2
_DETACH_POLL_SECONDS = 0.002


def in_backward() -> bool:
    """Tells whether this thread is in backward, where autograd undoes a profiler's start or stop after each node."""
    return bool(torch._C._current_graph_task_id() != _NO_BACKWARD_PASS)


def in_graph_capture() -> bool:
    """Tells whether a CUDA graph is being captured. No kernel runs then, and waiting for the GPU fails the capture."""
    try:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # After an error in a kernel, every CUDA call fails.
        return False


def in_program_tracing() -> bool:
    """Tells whether torch.jit.trace, torch.export or the like is tracing, which would record the profiler's ops."""
    return bool(torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack())


def another_profiler_is_running() -> bool:
    on_this_thread = torch.autograd._profiler_enabled()
    on_any_thread = getattr(profiler, "_is_profiler_enabled", False)
    return bool(on_this_thread or on_any_thread or any(name in os.environ for name in _OUTSIDE_PROFILER_VARIABLES))


class OtherProfilers:
    """Calls `give_way` just before the job starts a profiler, since torch allows only one at a time."""

    def __init__(self, give_way: Callable[[], None]) -> None:
        # All threads share one Kineto session, which each of the job's traces takes over.
        self.traces_begun = 0
        self.own_is_starting = False
        self._open_traces: weakref.WeakSet[object] = weakref.WeakSet()
        self._give_way = give_way

    @property
    def trace_is_open(self) -> bool:
        return bool(self._open_traces)

    def watch(self, patches: Patches) -> None:
        # torch.profiler.profile comes through these two as well.
        patches.wrap(profiler.profile, "_prepare_trace", self._prepare_trace)
        patches.wrap(profiler.profile, "__exit__", self._end_trace)
        for kind in (profiler.emit_nvtx, profiler.emit_itt, profiler_legacy.profile):
            patches.wrap(kind, "__enter__", self._enter)

    def _prepare_trace(self, prepare: Callable[..., Any], other: object, /, *args: Any, **kwargs: Any) -> Any:
        if not self.own_is_starting:
            self._give_way()
            self.traces_begun += 1
            self._open_traces.add(other)
        return prepare(other, *args, **kwargs)

    def _end_trace(self, end: Callable[..., Any], other: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(other, *args, **kwargs)
        finally:
            self._open_traces.discard(other)

    def _enter(self, enter: Callable[..., Any], other: object) -> Any:
        if getattr(other, "enabled", True):
            self._give_way()
        return enter(other)


class _ThreadEnd:
    """Calls back on the current thread as that ends, which is when Python drops the thread's local values."""

    def __init__(self, then: Callable[[], None]) -> None:
        self.then: Callable[[], None] | None = then
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        # A fork and the interpreter's exit drop every thread's values, on a thread that is not theirs.
        if self.then and threading.get_ident() == self._thread:
            self.then()


class ProfilerSession:
    """One run of torch's profiler. Only the thread that started it may stop it, or the process crashes."""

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
        with ignoring_own_warnings():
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
    def was_taken_over(self) -> bool:
        """Tells whether the job began a trace on another thread, which threw this one's events away."""
        return self._others.traces_begun != self._traces_before

    def start(self, step_number: int, at_thread_end: Callable[[], None]) -> None:
        self._profiler.step_num = step_number
        with self._as_own_profiler():
            self._profiler.start()
        if threading.current_thread() is not threading.main_thread():
            self._thread_values.end = _ThreadEnd(at_thread_end)

    def next_step(self) -> None:
        with ignoring_own_warnings():
            self._profiler.step()

    def mark_as_cut(self) -> None:
        """Notes in the trace that its last step is not whole, so that no step time is taken from it."""
        with torch.autograd.profiler.record_function(TRACE_CUT):
            pass

    def stop(self, job_is_ending: bool, is_last_trace: bool) -> None:
        if thread_end := getattr(self._thread_values, "end", None):
            thread_end.then = None
        ending = _teardown_set_to("0")  # This leaves CUPTI attached.
        # After an error in a kernel the wait fails, and the profiler must still be stopped.
        with suppress(RuntimeError):
            self._wait_for_gpu(job_is_ending)
            if is_last_trace and self._gpu is not None and can_detach_cupti():
                ending = detaching_cupti(self._gpu)
        inner = self._profiler.profiler
        # torch would now wait for the GPU without a limit. Which of the two it reads depends on its release.
        inner.use_device, inner.use_cuda = None, False
        with self._as_own_profiler(), ending:
            if self.was_taken_over:
                inner._prepare_trace()  # Kineto crashes if it is stopped without a session.
            self._profiler.stop()

    def _wait_for_gpu(self, job_is_ending: bool) -> None:
        if self._gpu is None:
            return
        if not job_is_ending:
            torch.cuda.synchronize(self._gpu)
            return
        deadline = time.monotonic() + _GPU_WAIT_AT_EXIT_SECONDS
        while not torch.cuda.current_stream(self._gpu).query() and time.monotonic() < deadline:
            time.sleep(_GPU_POLL_SECONDS)

    @contextmanager
    def _as_own_profiler(self) -> Iterator[None]:
        """Keeps `OtherProfilers` from taking the calls inside the block for the job's."""
        self._others.own_is_starting = True
        try:
            with ignoring_own_warnings():
                yield
        finally:
            self._others.own_is_starting = False

    def write(self, path: Path) -> None:
        plain = path.with_name(f".{os.getpid()}.trace.json")
        try:
            with ignoring_own_warnings():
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


def can_detach_cupti() -> bool:
    if torch.version.cuda is None or os.environ.get(_TEARDOWN_VARIABLE) == "0" or not _THREADS.is_dir():
        return False
    return tuple(map(int, torch.version.cuda.split(".")[:2])) >= _CUDA_SAFE_TO_DETACH


@contextmanager
def detaching_cupti(gpu: int) -> Iterator[None]:
    """Detaches CUPTI as the profiler stops inside the block.

    Kineto does that on a new thread, which waits for the next CUDA call. A job that failed before it made one would
    never exit, so the calls are made here, until that thread has ended.
    """
    before = set(_THREADS.iterdir())
    with _teardown_set_to("1"):
        yield
    started = set(_THREADS.iterdir()) - before
    deadline = time.monotonic() + _DETACH_WAIT_SECONDS
    with suppress(RuntimeError):  # After an error in a kernel, every CUDA call fails.
        while any(thread.exists() for thread in started) and time.monotonic() < deadline:
            torch.cuda.synchronize(gpu)
            time.sleep(_DETACH_POLL_SECONDS)


@contextmanager
def _teardown_set_to(value: str) -> Iterator[None]:
    earlier = os.environ.get(_TEARDOWN_VARIABLE)
    os.environ[_TEARDOWN_VARIABLE] = value
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[_TEARDOWN_VARIABLE]
        else:
            os.environ[_TEARDOWN_VARIABLE] = earlier
