"""Looks at the job between the recorder's hooks, since a step may run for minutes and call none of them."""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from tracekit.record import compiler
from tracekit.record.guard import harmless
from tracekit.record.patches import Patches

# The profiler can take 2 MB in this time.
_TICK_SECONDS = 0.01
# These modules change the state of the recording.
_BUSY_MODULES = ("tracekit.record.recorder", "tracekit.record.tracing")


class Ticker:
    """Calls `tick` on a thread of its own, for as long as that returns true."""

    def __init__(self, tick: Callable[[], bool]) -> None:
        self._tick = tick
        self._running_in: int | None = None  # A forked child has none of its parent's threads.

    def start(self) -> None:
        if self._running_in != os.getpid():
            self._running_in = os.getpid()
            start_unlisted_thread(self._run)

    def _run(self) -> None:
        with harmless("watch the size of the recording"):
            while self._tick():
                time.sleep(_TICK_SECONDS)
            self._running_in = None


def start_unlisted_thread(run: Callable[[], None]) -> None:
    """A script that joins every thread in `threading.enumerate()` would wait for a listed one for ever."""
    _thread.start_new_thread(run, ())


class Interruption:
    """Lets another thread have `function` run on the main one, between two of its bytecodes.

    Python does that for a signal's handler. No signal is sent, so none of the job's system calls is cut short.
    """

    def __init__(self, function: Callable[[], None], patches: Patches) -> None:
        self._function = compiler.Uncompiled(function, patches)
        self._patches = patches
        self._number: int | None = None
        compiler.skip_own_frame(Interruption._handle, patches)

    def install(self) -> None:
        """Does nothing off the main thread, or on a system that has no spare signals."""
        if self._number or threading.current_thread() is not threading.main_thread() or sys.platform != "linux":
            return
        number = signal.SIGRTMAX - 1
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, self._handle)
            self._number = number
            self._patches.on_undo(lambda: signal.signal(number, signal.SIG_DFL))

    def request(self) -> None:
        if self._number:
            _thread.interrupt_main(self._number)  # type: ignore[arg-type]  # A real-time signal has no name.

    def _handle(self, _: int, frame: FrameType | None) -> None:
        # The recorder must not interrupt itself. The request comes again with the next tick.
        while frame is not None:
            if frame.f_globals.get("__name__") in _BUSY_MODULES:
                return
            frame = frame.f_back
        self._function.call()
