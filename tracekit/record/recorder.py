"""One process's recording: when to save a snapshot, a trace and the sidecar, and the writing of those files."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import pickle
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
from tracekit.record.folder import (
    SIDECAR,
    SNAPSHOT,
    START,
    TRACE,
    atomically,
    move_aside,
    prepare_folder,
    rank_file,
    recorded_files,
)
from tracekit.record.guard import harmless, warn
from tracekit.record.holders.walk import Failure, last_memory_error, walk
from tracekit.record.limits import Ticker
from tracekit.record.options import RecorderOptions
from tracekit.record.owners import Holdings, find_holdings
from tracekit.record.patches import Patches
from tracekit.record.profiler import Session
from tracekit.record.progress import Event, note
from tracekit.record.sidecar import Occasion
from tracekit.record.step_hooks import StepHooks
from tracekit.record.tracing import Tracer

# A job that catches its errors, such as a search for the batch size, must not spend its time on snapshots.
_FAILURES_ALWAYS_SAVED = 3
_SECONDS_BETWEEN_LATER_FAILURES = 60
# A thread that is stuck while it saves must not keep another from ending the process.
_LOCK_SECONDS = 20
# A job that gets no trace has the start of its history saved after this many steps, or sooner if that would wrap.
_FIRST_STEPS = 20
# The allocator takes longer than this to fill half of a history.
_SECONDS_BETWEEN_COUNTS = 0.2

_active: list[Recorder] = []

# A file's inode and time of change tell whether it is still the one that this process wrote.
_Stamp = tuple[int, int]


class Recorder:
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
        self._place = sidecar.place()
        # Libraries set the launchers' variables for themselves later on.
        self._launcher = sidecar.launcher_of(os.environ)
        self._holdings: Holdings | None = None
        self._walks: dict[str, dict[str, Any]] = {}  # The latest of each occasion is kept.
        self._unsaved: tuple[Occasion, Failure] | None = None  # The last failure, until it is saved.
        self._steps = 0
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
        with harmless("watch the job's steps"):
            self._hooks.install()
            self._tracer.install()
            self._configs.watch(self._patches)
        with harmless("record CUDA memory"):
            # This waits until the job itself starts CUDA: it may fork first, or set CUDA_VISIBLE_DEVICES.
            if torch.backends.cuda.is_built():
                torch.cuda._lazy_call(self._start_history)

    def _start_history(self) -> None:
        with harmless("record CUDA memory"):
            if self in _active:
                note(self._options, Event.BEGAN_WORK)
                # Frees get no stacks, since taking one while an exception unwinds clears that exception.
                torch.cuda.memory._record_memory_history(
                    context="alloc", stacks="python", max_entries=self._options.max_entries
                )
                torch._C._cuda_attach_out_of_memory_observer(self._on_failure)

    def on_step(self) -> None:
        if not self._running:
            return
        self._steps += 1
        if self._steps == 1:
            note(self._options, Event.BEGAN_WORK)
            self._place = sidecar.place()
        if not self._start_is_saved and not self._tracer.is_tracing:
            self._save_start_if_due()
        self._tracer.step(self._steps)
        if not self._tracer.is_over:
            self._ticker.start()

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
        return in_first_step or not self._tracer.is_over

    def _save_snapshot_alone(self) -> None:
        """Saves in the middle of whatever the job is doing, so it makes no CUDA call and touches no tensor."""
        with self._lock:
            if not self._start_is_saved and self._claim_files():
                self._files.write_snapshot(self._place.rank)
            self._start_is_saved = True

    def on_first_optimizer(self) -> None:
        if self._running:
            self._steps, self._holdings = 0, None
            self._tracer.start_over()

    def on_optimizer_built(self) -> None:
        if self._running and not self._steps:
            self._begin_work()

    def _begin_work(self) -> None:
        self._has_begun_work = True
        self._tracer.begin_work()
        self._ticker.start()

    def on_model_call(self) -> None:
        if not self._running:
            return
        if not self._has_begun_work and not torch.utils.data.get_worker_info():
            self._begin_work()
        self._tracer.end_if_full()

    def on_hidden_step(self) -> None:
        note(self._options, Event.STEPS_INSIDE_GRAPH)

    def on_trace(self, session: Session) -> None:
        if self._running and self._claim_files():
            self._find_holdings()
            self._files.write_trace(self._place.rank, session)

    def on_tracing_over(self) -> None:
        # This is all that a job will leave if it is killed without warning.
        if self._running and self._steps and not self._is_at_saved_failure():
            self._save(Occasion("steps"))

    def _is_at_saved_failure(self) -> bool:
        """What was saved at a failure that the job never got past shows more than the unwound stack does."""
        return self._unsaved is None and machine.allocation_count() == self._allocations_at_failure

    def _on_failure(self, gpu_index: int, request_bytes: int, *_: int) -> None:
        if not self._running:
            return
        with harmless("note the error"):
            self._unsaved = Occasion("oom", gpu_index, request_bytes), Failure.now()
        with harmless("save the error"):
            # cuDNN tries one workspace after another, and those failures all show the same memory.
            if machine.allocation_count() == self._allocations_at_failure:
                return
            self._failures += 1
            is_due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_LATER_FAILURES
            if self._failures <= _FAILURES_ALWAYS_SAVED or is_due:
                self._holdings = None
                self._save(Occasion("oom", gpu_index, request_bytes))

    def _find_holdings(self) -> None:
        with harmless("find the model's and the optimizer's tensors"):
            self._holdings = find_holdings()

    def _claim_files(self) -> bool:
        """A helper process that only runs a model has rank 0 too, and must not replace the one that trains."""
        self._place = sidecar.place(self._place)
        trains = self._hooks.has_optimizer and self._steps > 0
        return self._files.claim(self._place.rank, may_replace=trains or self._failures > 0)

    def _save(self, occasion: Occasion) -> None:
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return
        try:
            self._saved_at = time.monotonic()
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
        error = last_memory_error() if self._unsaved and occasion.name != "oom" else None
        if self._unsaved and error is not None:
            occasion, _ = self._unsaved
        peaks = {}
        if occasion.gpu_index is not None:
            self._files.write_snapshot(self._place.rank)
            self._start_is_saved = True
            peaks = self._new_peaks(occasion.gpu_index)
        with harmless("find what holds the memory"):
            self._walk(occasion, error)
        if self._holdings is None:
            self._find_holdings()
        given = self._configs.original_of(self._holdings.engine_document) if self._holdings else None
        walks = [{"occasion": name, **found} for name, found in self._walks.items()]
        text = sidecar.sidecar_text(self._place, occasion, self._holdings, self._launcher, given, peaks, walks)
        self._files.write_sidecar(self._place.rank, text)

    def _walk(self, occasion: Occasion, error: BaseException | None) -> None:
        if occasion.name == "oom":
            failure, self._unsaved = self._unsaved[1] if self._unsaved else None, None
            if error is not None and "oom" in self._walks:
                # A library may have moved its tensors off the GPU as the error passed, as Lightning does.
                self._walks["caught"] = self._walks["oom"]
            self._allocations_at_failure = machine.allocation_count()
            self._walks["oom"] = walk(occasion.device, failure, error)
        elif occasion.gpu_index is not None or not self._walks:
            # SIGTERM may come during backward, whose thread frees saved tensors without waiting for Python.
            self._walks[occasion.name] = walk(occasion.device, follows_graphs=occasion.name != "sigterm")

    def _new_peaks(self, index: int) -> dict[str, int]:
        before = self._peaks_before[index] if self._peaks_before else {}
        return {name: size for name, size in machine.gpu_peaks()[index].items() if size > before.get(name, 0)}

    def finish(self, occasion: str) -> None:
        if not self._running:
            return
        with harmless("write the trace"):
            self._tracer.end_with_job()
        with harmless("write the snapshot"):
            if not self._is_at_saved_failure():
                self._save(Occasion(occasion))
        note(self._options, Event.FINISHED)
        if self in _active:
            _active.remove(self)

    def detach(self) -> None:
        with harmless("stop recording"):
            self._patches.undo()
            if torch.cuda.is_initialized():
                torch.cuda.memory._record_memory_history(enabled=None)

    def after_fork(self) -> None:
        """A child that was forked before any work may be a rank. One that was forked later is a loader's worker."""
        with harmless("follow a fork"):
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
    with harmless("watch for SIGTERM"):
        termination.before_termination(lambda: recorder.finish("sigterm"))


@contextmanager
def record_block(path: Path, steps: int, stacks: bool) -> Iterator[None]:
    """Records inside the block, and then leaves the process as it was."""
    if _active:
        raise TracekitError(path, "this process is being recorded already", "Use one recording at a time")
    prepare_folder(path, sidecar.place().rank)
    recorder = Recorder(RecorderOptions(str(path), steps, stacks))
    recorder.start()
    try:
        yield
    finally:
        recorder.finish("exit")
        recorder.detach()


class RankFiles:
    def __init__(self, options: RecorderOptions) -> None:
        self._options = options
        self._folder = Path(options.folder)
        self._written: dict[Path, _Stamp | None] = {}
        self._whole_history: Path | None = None  # The snapshot on disk, while it begins with the recording.

    def claim(self, rank: int, may_replace: bool) -> bool:
        """Tells whether this process may write the rank's files, and moves those of another process aside if so."""
        foreign = [path for path in recorded_files(self._folder, rank) if self._written.get(path) != _stamp(path)]
        if not foreign:
            return True
        if not may_replace:
            return False
        subfolder = move_aside(foreign, self._folder)
        warn(
            f"an earlier process was recorded as rank {rank}, and its files are now in {subfolder.name}/. "
            "Unless the job was restarted, give each process its own RANK"
        )
        return True

    def write_trace(self, rank: int, session: Session) -> None:
        with self._writing("trace", rank, TRACE) as path:
            session.write(path)

    def write_snapshot(self, rank: int) -> None:
        """Replaces the rank's snapshot, but keeps the last whole one beside the first whose history has wrapped."""
        with self._writing("snapshot", rank, SNAPSHOT) as path, atomically(path) as partial:
            snapshot = torch.cuda.memory._snapshot()
            with partial.open("wb") as file:
                pickle.dump(snapshot, file)
            has_wrapped = any(len(history) >= self._options.max_entries for history in snapshot["device_traces"])
            if has_wrapped and self._whole_history == path:
                with self._writing("start of the history", rank, START) as start:
                    path.rename(start)
            self._whole_history = None if has_wrapped else path

    def write_sidecar(self, rank: int, text: str) -> None:
        with self._writing("sidecar", rank, SIDECAR) as path, atomically(path) as partial:
            partial.write_text(text)

    @contextmanager
    def _writing(self, what: str, rank: int, suffix: str) -> Iterator[Path]:
        path = rank_file(self._folder, rank, suffix)
        with harmless(f"write the {what}"):
            try:
                yield path
            except Exception:
                note(self._options, Event.COULD_NOT_WRITE)
                raise
            self._written[path] = _stamp(path)


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
