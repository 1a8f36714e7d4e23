"""One process's recording: when to write a snapshot, a trace and the sidecar."""

from __future__ import annotations

import atexit
import json
import math
import multiprocessing.util
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tracekit.errors import TracekitError
from tracekit.record import facts, termination
from tracekit.record.attach import harmless, warn
from tracekit.record.folder import atomically, prepare_folder
from tracekit.record.options import Options
from tracekit.record.owners import Holdings, find_holdings
from tracekit.record.step_hooks import StepHooks
from tracekit.record.tracing import Tracer

# A job that catches its errors, such as a search for the batch size, must not spend its time on dumps.
_PROMPT_DUMPS = 3
_SECONDS_BETWEEN_LATER_DUMPS = 60
_LOCK_SECONDS = 20

_active: list[Recorder] = []


class Recorder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._hooks = StepHooks(self._on_step)
        self._tracer = Tracer(options, lambda: self._path("trace.json.gz"))
        self._place = facts.place()
        self._holdings: Holdings | None = None
        self._steps = 0
        self._dumps = 0
        self._saved = False
        self._dumped_at = 0.0
        self._allocations_at_failure: int | None = None

    @property
    def _running(self) -> bool:
        return self in _active and os.getpid() == self._process

    def start(self) -> None:
        _active.append(self)
        with harmless("watch the optimizer"):
            self._hooks.install()
            self._tracer.watch_for_other_profilers(self._give_way)
        with harmless("record CUDA memory"):
            # Not before the job itself starts CUDA: it may fork first, or set CUDA_VISIBLE_DEVICES.
            if torch.backends.cuda.is_built():
                torch.cuda._lazy_call(self._start_history)

    def _start_history(self) -> None:
        with harmless("record CUDA memory"):
            if self in _active:
                # No stacks for frees: taking one while an exception unwinds clears that exception.
                torch.cuda.memory._record_memory_history(
                    context="alloc", stacks="python", max_entries=self._options.max_entries
                )
                torch._C._cuda_attach_out_of_memory_observer(self._on_failure)

    def _on_step(self) -> None:
        if not self._running:
            return
        self._steps += 1
        if self._steps == 1:
            self._place = facts.place()
        if self._tracer.wants_steps:
            with harmless("trace the steps"):
                self._tracer.step(self._steps, self._look)
            if not self._tracer.wants_steps:  # all that a job killed without warning will leave
                self.save("steps")

    def _give_way(self) -> None:
        with harmless("write the trace"):
            self._tracer.stop(self._look)
        if self._steps and self._running:
            self.save("steps")

    def _on_failure(self, device: int, request: int, *_: int) -> None:
        if not self._running:
            return
        self._dumps += 1
        if self._dumps <= _PROMPT_DUMPS or time.monotonic() - self._dumped_at > _SECONDS_BETWEEN_LATER_DUMPS:
            self._holdings = None
            self.save("oom", device, request)
            with harmless("count allocations"):
                self._allocations_at_failure = facts.allocation_count()

    def _look(self) -> None:
        with harmless("find the model's and the optimizer's tensors"):
            self._holdings = find_holdings()

    def save(self, reason: str, device: int | None = None, request: int | None = None) -> None:
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return
        try:
            self._dumped_at, gpu = time.monotonic(), None
            with harmless("write the snapshot"):
                gpu = facts.busiest_gpu() if device is None else device
                # A launcher or a loader's worker imports torch too, and trains nothing.
                if gpu is None and not self._steps:
                    return
                self._place = facts.place(self._place)
                self._warn_of_a_rival()
                if gpu is not None:
                    self._write("snapshot.pickle", lambda file: pickle.dump(torch.cuda.memory._snapshot(), file))
            if self._holdings is None:
                self._look()
            with harmless("write the sidecar"):
                sidecar = facts.sidecar(self._place, reason, gpu, request, self._holdings)
                text = json.dumps(json.loads(json.dumps(sidecar, default=str), object_pairs_hook=_finite))
                self._write("tracekit.json", lambda file: file.write(text.encode()))
        finally:
            self._lock.release()

    def _warn_of_a_rival(self) -> None:
        if not self._saved and self._path("tracekit.json").exists():
            warn(f"another process was recorded as rank {self._place.rank}, and is replaced. Give each its own RANK")
        self._saved = True

    def finish(self, reason: str) -> None:
        if not self._running:
            return
        with harmless("write the trace"):
            self._tracer.stop(self._look)
        # What was saved at a failure that the job never got past shows more than the unwound stack does.
        with harmless("write the snapshot"):
            if self._allocations_at_failure is None or facts.allocation_count() > self._allocations_at_failure:
                self.save(reason)
        if self in _active:
            _active.remove(self)

    def detach(self) -> None:
        with harmless("stop recording"):
            self._hooks.remove()
            self._tracer.stop_watching()
            if torch.cuda.is_initialized():
                torch.cuda.memory._record_memory_history(enabled=None)

    def _path(self, suffix: str) -> Path:
        return Path(self._options.folder, f"rank{self._place.rank}.{suffix}")

    def _write(self, suffix: str, write: Callable[[Any], object]) -> None:
        with atomically(self._path(suffix)) as partial, partial.open("wb") as file:
            write(file)

    def adopt_fork(self) -> None:
        """A child forked before CUDA started may be a rank. One forked later is a loader's worker."""
        if not self._steps and not torch.cuda._is_in_bad_fork():
            self._process, self._lock = os.getpid(), threading.RLock()


def record_this_process(options: Options) -> None:
    recorder = Recorder(options)
    recorder.start()

    def finish_with_multiprocessing(_: object) -> None:
        multiprocessing.util.Finalize(None, recorder.finish, ("exit",), exitpriority=0)

    atexit.register(recorder.finish, "exit")
    # A child of multiprocessing's fork leaves by os._exit(), past atexit.
    multiprocessing.util.register_after_fork(recorder, finish_with_multiprocessing)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=recorder.adopt_fork)
    with harmless("watch for SIGTERM"):
        termination.before_termination(lambda: recorder.finish("sigterm"))


@contextmanager
def record_block(path: Path, steps: int, stacks: bool) -> Iterator[None]:
    if _active:
        raise TracekitError(path, "this process is being recorded already", "Use one recording at a time")
    prepare_folder(path, replacing=facts.place().rank)
    recorder = Recorder(Options(str(path), steps, stacks))
    recorder.start()
    try:
        yield
    finally:
        recorder.finish("exit")
        recorder.detach()


def _finite(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """The Trainer puts infinity in its config, which JSON cannot hold. As text it would break a written config."""
    return {key: value for key, value in pairs if not isinstance(value, float) or math.isfinite(value)}
