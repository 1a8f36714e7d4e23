"""One process's recording: when to save a snapshot, a trace and the sidecar, and the writing of those files."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tracekit.collector import collector_paused
from tracekit.errors import TracekitError
from tracekit.record import machine, sidecar, termination
from tracekit.record.deepspeed_config import GivenConfigs
from tracekit.record.folder import prepare_folder
from tracekit.record.guard import warn_on_failure
from tracekit.record.holders.walk import Failure, last_memory_error, walk
from tracekit.record.limits import Ticker
from tracekit.record.options import RecorderOptions
from tracekit.record.owners import Owners, find_owners
from tracekit.record.patches import Patches
from tracekit.record.profiler import ProfilerSession, another_profiler_is_running
from tracekit.record.progress import Progress, report_progress
from tracekit.record.rank_files import RankFiles
from tracekit.record.sidecar import Occasion
from tracekit.record.step_hooks import StepHooks
from tracekit.record.step_log import StepLog
from tracekit.record.tracing import Tracer

# A job that catches its errors, such as a search for the batch size, must not spend its time on snapshots.
_FAILURES_ALWAYS_SAVED = 3
_SECONDS_BETWEEN_LATER_FAILURES = 60
# A thread that is stuck while it saves must not keep another from ending the process.
_LOCK_SECONDS = 20
# A job that gets no trace has the start of its history saved after this many steps, or sooner if that would wrap.
_FIRST_STEPS = 20
# During the first step the history's length is checked this often. Filling half of it takes the allocator longer.
_SECONDS_BETWEEN_COUNTS = 0.2

_active: list[Recorder] = []


class Recorder:
    """Hears of the job's steps, its out-of-memory errors and its end, and saves the files that each calls for."""

    def __init__(self, options: RecorderOptions) -> None:
        self._options = options
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._patches = Patches()
        self._hooks = StepHooks(self, self._patches)
        self._tracer = Tracer(options, self, self._hooks.module_calls, self._patches)
        self._ticker = Ticker(self._tick)
        self._configs = GivenConfigs()
        self._files = RankFiles(options)
        self._step_log = StepLog(self._files, self._claim_rank)
        self._rank_info = sidecar.find_rank()
        # Libraries set the launchers' variables for themselves later on.
        self._launcher = sidecar.launcher_of(os.environ)
        self._owners: Owners | None = None
        self._walks: dict[str, dict[str, Any]] = {}  # The latest of each occasion is kept.
        self._unsaved_failure: tuple[Occasion, Failure] | None = None  # The last failure, until it is saved.
        self._steps = 0
        self._module_calls = 0  # There had been so many when the last step ended.
        self._failures = 0
        self._saved_at = 0.0
        self._allocations_at_failure: int | None = None
        self._has_begun_work = False
        self._start_is_saved = False
        self._counted_at = 0.0
        # A notebook may have used the GPU before, and torch's counters go back to then.
        self._entries_before = machine.history_entries()
        self._peaks_before = machine.gpu_peaks()

    @property
    def _running(self) -> bool:
        return self in _active and os.getpid() == self._process

    def start(self) -> None:
        _active.append(self)
        with warn_on_failure("watch the job's steps"):
            self._hooks.install()
            self._tracer.install()
            self._configs.watch(self._patches)
        with warn_on_failure("record CUDA memory"):
            # This waits until the job itself starts CUDA: it may fork first, or set CUDA_VISIBLE_DEVICES.
            if torch.backends.cuda.is_built():
                torch.cuda._lazy_call(self._start_history)

    def _start_history(self) -> None:
        with warn_on_failure("record CUDA memory"):
            if self in _active:
                report_progress(self._options, Progress.BEGAN_WORK)
                # Frees get no stacks, since taking one while an exception unwinds clears that exception.
                torch.cuda.memory._record_memory_history(
                    context="alloc", stacks="python", max_entries=self._options.max_entries
                )
                torch._C._cuda_attach_out_of_memory_observer(self._on_failure)

    def on_step(self) -> None:
        if not self._running:
            return
        self._steps += 1
        self._note_if_slowed()
        calls_before, self._module_calls = self._module_calls, self._hooks.module_calls.count
        self._step_log.end_step(self._steps, self._module_calls - calls_before)
        if self._steps == 1:
            report_progress(self._options, Progress.BEGAN_WORK)
            self._rank_info = sidecar.find_rank()
        if not self._start_is_saved and not self._tracer.is_tracing:
            self._save_start_if_due()
        self._tracer.step(self._steps)
        self._note_if_slowed()
        if self._tracer.is_at_work:
            self._ticker.start()

    def _note_if_slowed(self) -> None:
        """Is called as each step begins and ends, since a profiler may run for only a part of one."""
        if self._tracer.is_at_work or another_profiler_is_running():
            self._step_log.mark_as_slowed()

    def _save_start_if_due(self) -> None:
        """Saves set-up and the first steps while the history has them, and before a trace, which saving would stall."""
        entries = machine.history_entries() - self._entries_before
        after_a_trace = entries * (self._steps + self._options.steps + 1) / self._steps
        if entries and (self._steps >= _FIRST_STEPS or after_a_trace >= self._options.max_entries):
            self._save(Occasion("steps"))

    def _tick(self) -> bool:
        """Runs on the ticker's thread, and tells whether there is more to watch."""
        if not self._running:
            return False
        self._tracer.tick()
        in_first_step = not (self._steps or self._start_is_saved)
        if in_first_step and time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._counted_at = time.monotonic()
            # One step with many micro-batches can wrap the history by itself.
            if machine.history_entries() - self._entries_before >= self._options.max_entries / 2:
                self._save_snapshot_alone()
        return in_first_step or self._tracer.is_at_work

    def _save_snapshot_alone(self) -> None:
        """Saves in the middle of whatever the job is doing, so it makes no CUDA call and touches no tensor."""
        with self._lock:
            if not self._start_is_saved and self._claim_files():
                self._files.write_snapshot(self._rank_info.rank)
            self._start_is_saved = True

    def on_first_optimizer(self) -> None:
        if self._running:
            self._steps, self._owners = 0, None
            self._step_log.start_over()
            self._tracer.start_over()

    def on_optimizer_built(self) -> None:
        if self._running and not self._steps:
            self._begin_work()

    def _begin_work(self) -> None:
        self._has_begun_work = True
        self._tracer.begin_work()
        self._ticker.start()

    def on_model_call(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._running:
            return
        if not self._has_begun_work and not torch.utils.data.get_worker_info():
            self._begin_work()
        # In a job that trains, a pass without gradients is an evaluation's or a teacher's.
        if torch.is_grad_enabled() or not self._hooks.has_optimizer:
            self._step_log.add_call(model, args, kwargs)
        self._tracer.end_if_full()

    def on_step_inside_graph(self) -> None:
        report_progress(self._options, Progress.STEPS_INSIDE_GRAPH)

    def on_trace(self, session: ProfilerSession) -> None:
        self._step_log.mark_as_slowed()
        if self._running and self._claim_files():
            self._find_owners()
            self._files.write_trace(self._rank_info.rank, session)

    def on_tracing_over(self) -> None:
        # This is all that a job will leave if it is killed without warning.
        if self._running and self._steps and not self._is_at_saved_failure():
            self._save(Occasion("steps"))

    def _is_at_saved_failure(self) -> bool:
        """Tells whether the job has allocated nothing since a failure that was saved.

        Those files show more than new ones would, since the error has unwound the stack.
        """
        return self._unsaved_failure is None and machine.allocation_count() == self._allocations_at_failure

    def _on_failure(self, gpu_index: int, request_bytes: int, *_: int) -> None:
        """The allocator calls this when a request fails, before it raises the out-of-memory error."""
        if not self._running:
            return
        with warn_on_failure("note the error"):
            self._unsaved_failure = Occasion("oom", gpu_index, request_bytes), Failure.now()
        with warn_on_failure("save the error"):
            # cuDNN tries one workspace after another, and those failures all show the same memory.
            if machine.allocation_count() == self._allocations_at_failure:
                return
            self._failures += 1
            is_due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_LATER_FAILURES
            if self._failures <= _FAILURES_ALWAYS_SAVED or is_due:
                self._owners = None
                self._save(Occasion("oom", gpu_index, request_bytes))

    def _find_owners(self) -> None:
        with warn_on_failure("find the model's and the optimizer's tensors"):
            self._owners = find_owners()

    def _claim_files(self) -> bool:
        """Tells whether this process may write its rank's files.

        A helper process that only runs a model has rank 0 too, and must not replace the one that trains.
        """
        self._rank_info = sidecar.find_rank(self._rank_info)
        trains = self._hooks.has_optimizer and self._steps > 0
        return self._files.claim(self._rank_info.rank, may_replace=trains or self._failures > 0)

    def _claim_rank(self) -> int | None:
        return self._rank_info.rank if self._claim_files() else None

    def _save(self, occasion: Occasion) -> None:
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return
        try:
            self._saved_at = time.monotonic()
            self._step_log.mark_as_slowed()
            if occasion.gpu_index is None:
                occasion = replace(occasion, gpu_index=machine.busiest_gpu())
            # A launcher or a loader's worker imports torch too, and does no work of its own.
            has_worked = occasion.gpu_index is not None or self._steps > 0
            if has_worked and self._claim_files():
                with collector_paused():
                    self._write(occasion)
        finally:
            self._lock.release()

    def _write(self, occasion: Occasion) -> None:
        # The failure that ends a job may have come too soon after caught ones to be saved.
        error = last_memory_error() if self._unsaved_failure and occasion.name != "oom" else None
        if self._unsaved_failure and error is not None:
            occasion, _ = self._unsaved_failure
        peaks = {}
        if occasion.gpu_index is not None:
            self._files.write_snapshot(self._rank_info.rank)
            self._start_is_saved = True
            peaks = self._new_peaks(occasion.gpu_index)
        with warn_on_failure("find what holds the memory"):
            self._walk(occasion, error)
        if self._owners is None:
            self._find_owners()
        given = self._configs.original_of(self._owners.engine_config_object) if self._owners else None
        walks = [{"occasion": name, **found} for name, found in self._walks.items()]
        text = sidecar.sidecar_text(self._rank_info, occasion, self._owners, self._launcher, given, peaks, walks)
        self._files.write_sidecar(self._rank_info.rank, text)
        self._step_log.save(self._rank_info.rank)

    def _walk(self, occasion: Occasion, error: BaseException | None) -> None:
        if occasion.name == "oom":
            failure = self._unsaved_failure[1] if self._unsaved_failure else None
            self._unsaved_failure = None
            if error is not None and "oom" in self._walks:
                # A library may have moved its tensors off the GPU as the error passed, as Lightning does.
                self._walks["caught"] = self._walks["oom"]
            self._allocations_at_failure = machine.allocation_count()
            self._walks["oom"] = walk(occasion.device, failure, error)
        # Without a GPU the trace is the only history, so the walk that counts is the one at the latest trace's end.
        elif occasion.gpu_index is not None or occasion.name == "steps" or not self._walks:
            # SIGTERM may come during backward, whose thread frees saved tensors without waiting for Python.
            self._walks[occasion.name] = walk(occasion.device, follows_graphs=occasion.name != "sigterm")

    def _new_peaks(self, index: int) -> dict[str, int]:
        """Returns those of the GPU's peaks that were reached during this recording."""
        before = self._peaks_before[index] if self._peaks_before else {}
        return {name: size for name, size in machine.gpu_peaks()[index].items() if size > before.get(name, 0)}

    def finish(self, occasion: str) -> None:
        if not self._running:
            return
        with warn_on_failure("write the trace"):
            self._tracer.end_with_job()
        with warn_on_failure("write the snapshot"):
            if not self._is_at_saved_failure():
                self._save(Occasion(occasion))
        report_progress(self._options, Progress.FINISHED)
        if self in _active:
            _active.remove(self)

    def detach(self) -> None:
        with warn_on_failure("stop recording"):
            self._patches.undo()
            if torch.cuda.is_initialized():
                torch.cuda.memory._record_memory_history(enabled=None)

    def after_fork(self) -> None:
        """Goes on in a child that was forked before any work, and may be a rank. A later one is a loader's worker."""
        with warn_on_failure("follow a fork"):
            self._tracer.forget_in_child()
            if not self._steps and not torch.cuda._is_in_bad_fork():
                self._process, self._lock = os.getpid(), threading.RLock()


def record_this_process(options: RecorderOptions) -> None:
    """Records from now until the process ends."""
    recorder = Recorder(options)
    recorder.start()

    def finish_with_multiprocessing(_: object) -> None:
        multiprocessing.util.Finalize(None, recorder.finish, ("exit",), exitpriority=0)

    atexit.register(recorder.finish, "exit")
    # A child of multiprocessing's fork leaves by os._exit(), which skips atexit.
    multiprocessing.util.register_after_fork(recorder, finish_with_multiprocessing)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=recorder.after_fork)
    with warn_on_failure("watch for SIGTERM"):
        termination.before_termination(lambda: recorder.finish("sigterm"))


@contextmanager
def record_block(options: RecorderOptions) -> Iterator[None]:
    """Records inside the block, and then leaves the process as it was."""
    path = Path(options.folder)
    if _active:
        raise TracekitError(path, "this process is being recorded already", "Use one recording at a time")
    prepare_folder(path, sidecar.find_rank().rank)
    recorder = Recorder(options)
    recorder.start()
    try:
        yield
    finally:
        recorder.finish("exit")
        recorder.detach()
