"""Saving on SIGTERM without keeping the process from ending."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

# torchrun follows SIGTERM with SIGKILL after 30 seconds.
_SAVE_SECONDS = 20
_HANDLER_SECONDS = 2


def before_termination(save: Callable[[], None]) -> None:
    """Does nothing where the job handles the signal itself: it will then exit in the ordinary way."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    handled, process = threading.Event(), os.getpid()

    def handle(number: int, _: FrameType | None) -> None:
        if signal.getsignal(number) is not handle:  # called on by a later handler, which decides when to end
            return
        handled.set()
        signal.signal(number, signal.SIG_DFL)
        deadline = threading.Timer(_SAVE_SECONDS, os.kill, (os.getpid(), number))
        deadline.daemon = True
        deadline.start()
        try:
            save()
        finally:
            os.kill(os.getpid(), number)

    def watch(signals: int) -> None:
        """Python runs handlers between bytecodes, and a rank stuck in a collective never reaches the next."""
        while received := os.read(signals, 64):
            if signal.SIGTERM in received and signal.getsignal(signal.SIGTERM) is handle:
                time.sleep(_HANDLER_SECONDS)
                if not handled.is_set():
                    saving = threading.Thread(target=save, daemon=True)
                    saving.start()
                    saving.join(_SAVE_SECONDS)
                    os._exit(128 + signal.SIGTERM)

    def forget_in_child() -> None:
        if os.getpid() != process and signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) not in (-1, writing):
            signal.set_wakeup_fd(current)

    if os.name != "posix":
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (earlier := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(earlier)  # an event loop's
    signal.signal(signal.SIGTERM, handle)
    os.register_at_fork(after_in_child=forget_in_child)
    threading.Thread(target=watch, args=(reading,), name="tracekit-sigterm", daemon=True).start()
