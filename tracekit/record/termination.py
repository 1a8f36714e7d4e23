"""Saving on SIGTERM without keeping the process from ending."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from tracekit.record.guard import start_unlisted_thread
from tracekit.record.patches import Patches

# torchrun follows SIGTERM with SIGKILL after 30 seconds.
_SAVE_SECONDS = 20
# A main thread that has not reached the handler by now is taken to be stuck.
_HANDLER_SECONDS = 2
_SIGNALS_PER_READ = 64
_NO_DESCRIPTOR = -1


def before_termination(save: Callable[[], None]) -> None:
    """Has `save` called when SIGTERM arrives, unless the job handles the signal and so exits in the ordinary way."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if os.name == "posix" and on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _Termination(save).install()


class _Termination:
    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._handling = False
        self._current_handler = signal.getsignal
        # Python writes the number of each signal to this pipe as it arrives, even while the main thread is stuck.
        self._arrivals, self._wakeup = os.pipe()

    def install(self) -> None:
        os.set_blocking(self._wakeup, False)
        earlier = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        if earlier != _NO_DESCRIPTOR:  # An event loop needs its own.
            signal.set_wakeup_fd(earlier)
        signal.signal(signal.SIGTERM, self._handle)
        patches = Patches()
        patches.wrap(signal, "signal", self._hide_handler)
        patches.wrap(signal, "getsignal", self._hide_handler)
        os.register_at_fork(after_in_child=self._forget_in_child)
        start_unlisted_thread(self._watch)

    def _is_installed(self) -> bool:
        return bool(self._current_handler(signal.SIGTERM) == self._handle)

    def _hide_handler(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps `signal.signal` and `signal.getsignal`, so that they give the default in place of this handler.

        Scripts install their own only where there is none, or call the earlier one from it.
        """
        handler = call(*args, **kwargs)
        return signal.SIG_DFL if handler == self._handle else handler

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self._is_installed():  # A later handler has called this one, and decides itself when to end.
            return
        self._handling = True
        signal.signal(number, signal.SIG_DFL)
        self._save_and_end()

    def _watch(self) -> None:
        """Saves from another thread if the main one does not reach the handler.

        Python runs handlers between bytecodes, and a rank that is stuck in a collective never reaches the next.
        """
        while received := os.read(self._arrivals, _SIGNALS_PER_READ):
            if signal.SIGTERM in received and self._is_installed():
                time.sleep(_HANDLER_SECONDS)
                if not self._handling:
                    self._save_and_end()

    def _save_and_end(self) -> None:
        try:
            start_unlisted_thread(_end_after_deadline)
            self._save()
        finally:
            _end()

    def _forget_in_child(self) -> None:
        if self._is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        current = signal.set_wakeup_fd(_NO_DESCRIPTOR)
        if current not in (_NO_DESCRIPTOR, self._wakeup):
            signal.set_wakeup_fd(current)


def _end_after_deadline() -> None:
    time.sleep(_SAVE_SECONDS)
    _end()


def _end() -> None:
    """Ends the process by the signal itself, so that its parent sees the status that it expects."""
    # Python's own signal.signal() works only on the main thread. A null handler is the default one.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
    os.kill(os.getpid(), signal.SIGTERM)
