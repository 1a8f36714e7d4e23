"""Keeps a recording within its limits, even in a step that runs for minutes and calls none of the recorder's hooks.

A thread of the recorder's measures the trace as it grows, and has the main thread end it once it is full.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from tracekit.record import machine
from tracekit.record.guard import start_unlisted_thread, warn_on_failure
from tracekit.record.options import LEAST_EVENTS, MOST_EVENTS
from tracekit.record.patches import Patches, Uncompiled, skip_own_frame

# An event's host memory, measured with shapes and memory in torch 2.11 and 2.13: 290 to 350 bytes, then 2,600 to 3,100.
_BYTES_WHILE_TRACING = 300
_BYTES_ONCE_STOPPED = 3000
# The smallest module makes about this many. It is the only estimate where the system does not show a process's memory.
_EVENTS_PER_MODULE_CALL = 10
# The ranks of a machine stop their profilers together, and may take this share of its free memory between them.
_SHARE_OF_FREE_MEMORY = 0.5
# If a trace that seemed full has less than this share of its limit, the job's own growth was taken for events. Only
# part of that growth had been seen, so the next trace discounts this many times as much. Neither figure is measured.
_SHARE_THAT_CONFIRMS = 0.5
_ALLOWANCE_FACTOR = 4

# The trace can grow by 2 MB between two ticks.
_TICK_SECONDS = 0.01
# These modules change the state of the recording, so the trace may not be ended while one of them is running.
_UNINTERRUPTIBLE_MODULES = ("tracekit.record.recorder", "tracekit.record.tracing")


class TraceBudget:
    """Estimates how many events the profiler holds, and decides how many a trace may have.

    torch keeps every event in host memory, and gives no count until the profiler has stopped. By then each event takes
    ten times as much, so the count must be known before. It is read from the growth of the process's memory, less what
    an untraced step takes by itself.
    """

    def __init__(self, max_events: int | None) -> None:
        self._max_events = max_events
        self._limit = 0
        self._baseline = self._highest = 0
        self._rise_in_a_step = 0
        self._allowance = 0

    def begin_step(self) -> None:
        """Notes how far host memory rose in the untraced step that has just ended, and starts to measure the next."""
        self.sample()
        self._rise_in_a_step = self._highest - self._baseline if self._baseline else 0
        # Events that filled memory which the job had freed would not show as growth.
        machine.release_freed_memory()
        self._baseline = self._highest = machine.private_bytes()

    def sample(self) -> None:
        self._highest = max(self._highest, machine.private_bytes())

    def begin_trace(self, ranks_per_host: int) -> None:
        self._baseline = self._highest = machine.private_bytes()  # Starting the profiler has loaded its libraries.
        if self._max_events:
            self._limit = self._max_events
        else:
            self._limit = _affordable_events(self._baseline, machine.free_bytes_per_rank(ranks_per_host))

    def is_full(self, module_calls: int) -> bool:
        by_memory = (self._highest - self._baseline - self._rise_in_a_step - self._allowance) // _BYTES_WHILE_TRACING
        return max(by_memory, module_calls * _EVENTS_PER_MODULE_CALL) > self._limit

    def correct_overestimate(self, events: int) -> bool:
        """Tells whether a trace that seemed full had far fewer `events`, because it was the job that had grown.

        If so, the next trace's estimate allows for that growth.
        """
        if events > _SHARE_THAT_CONFIRMS * self._limit:
            return False
        self._allowance = _ALLOWANCE_FACTOR * max(0, self._highest - self._baseline)
        return True


def _affordable_events(own_bytes: int, free_bytes: int) -> int:
    """Returns the default limit on a trace's events.

    A large job has long steps, so its trace may take as much memory as the job does, if the machine has that.
    """
    affordable = min(own_bytes, int(_SHARE_OF_FREE_MEMORY * free_bytes)) // _BYTES_ONCE_STOPPED
    return min(max(LEAST_EVENTS, affordable), MOST_EVENTS)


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
        with warn_on_failure("watch the size of the recording"):
            while self._tick():
                time.sleep(_TICK_SECONDS)
            self._running_in = None


class MainThreadCall:
    """Lets another thread have `function` run on the main one, between two of its bytecodes.

    Python does that for a signal's handler. No signal is sent, so none of the job's system calls is cut short.
    """

    def __init__(self, function: Callable[[], None], patches: Patches) -> None:
        self._function = Uncompiled(function, patches)
        self._patches = patches
        self._number: int | None = None
        skip_own_frame(MainThreadCall._handle, patches)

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
            if frame.f_globals.get("__name__") in _UNINTERRUPTIBLE_MODULES:
                return
            frame = frame.f_back
        self._function.call()
