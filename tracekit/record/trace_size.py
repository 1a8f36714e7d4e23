"""How many events the profiler holds, and how many a trace may have.

torch keeps every event in host memory, and gives no count until the profiler has stopped. By then each event takes ten
times as much, so the count must be known before. It is read from the growth of the process's memory, less what an
untraced step takes by itself.
"""

from __future__ import annotations

from tracekit.record import host
from tracekit.record.options import LEAST_EVENTS, MOST_EVENTS

# Measured with shapes and memory, in torch 2.11 and 2.13: 290 to 350 bytes, and then 2,600 to 3,100.
_BYTES_WHILE_TRACING = 300
_BYTES_ONCE_STOPPED = 3000
# The smallest module makes about this many. It is the only bound where the system does not show a process's memory.
_EVENTS_PER_MODULE_CALL = 10
# The ranks of a machine stop their profilers together, and may take this share of its free memory between them.
_SHARE_OF_FREE_MEMORY = 0.5
# Both are chosen. A trace with fewer events than this share of its limit was ended by the job's own growth, which was
# seen only in part. So the next trace allows for this many times as much.
_SHARE_THAT_CONFIRMS = 0.5
_ALLOWANCE_FACTOR = 4


class TraceSize:
    def __init__(self, max_events: int | None) -> None:
        self._max_events = max_events
        self._limit = 0
        self._level = self._highest = 0
        self._rise_in_a_step = 0
        self._allowance = 0

    def begin_step(self) -> None:
        """Notes by how much the untraced step that has just ended rose, and starts to measure the next."""
        self.sample()
        self._rise_in_a_step = self._highest - self._level if self._level else 0
        # Events that filled memory which the job had freed would not show as growth.
        host.release_freed_memory()
        self._level = self._highest = host.private_bytes()

    def sample(self) -> None:
        self._highest = max(self._highest, host.private_bytes())

    def begin_trace(self, ranks_per_host: int) -> None:
        self._level = self._highest = host.private_bytes()  # Starting the profiler has loaded its libraries.
        self._limit = self._max_events or _affordable_events(self._level, host.free_bytes_per_rank(ranks_per_host))

    def is_full(self, module_calls: int) -> bool:
        by_memory = (self._highest - self._level - self._rise_in_a_step - self._allowance) // _BYTES_WHILE_TRACING
        return max(by_memory, module_calls * _EVENTS_PER_MODULE_CALL) > self._limit

    def was_mistaken(self, events: int) -> bool:
        """Tells from a written trace's count whether the job itself had grown, and allows for that if so."""
        if events > _SHARE_THAT_CONFIRMS * self._limit:
            return False
        self._allowance = _ALLOWANCE_FACTOR * max(0, self._highest - self._level)
        return True


def _affordable_events(own_bytes: int, free_bytes: int) -> int:
    """A large job has long steps, so its trace may take as much memory as the job does, if the machine has that."""
    affordable = min(own_bytes, int(_SHARE_OF_FREE_MEMORY * free_bytes)) // _BYTES_ONCE_STOPPED
    return min(max(LEAST_EVENTS, affordable), MOST_EVENTS)
