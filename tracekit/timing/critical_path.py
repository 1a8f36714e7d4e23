"""The chain of work that decides how long a step takes. Whatever is off it is hidden, and shortening that wins nothing.

The path is walked back from the end of the step. A kernel waited for the latest of three things: its launch, the work
before it on its stream, or an event on another stream. The host runs back to its last wait for the GPU.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

import polars as pl

from tracekit.evidence.capture import LAUNCH, Capture
from tracekit.evidence.spans import BEFORE_ANY_TIME, END, LENGTH, START, divide, named, within
from tracekit.timing.idle import LAUNCH_LATENCY_NS, SYNCHRONISE
from tracekit.timing.ownership import BETWEEN_OPERATORS, PART_OF_KIND, TimeOwners
from tracekit.vocabulary import step_parts

BETWEEN_KERNELS = "(between kernels)"
# Besides the explicit waits, a copy can block until it is done, and a free until the device is idle.
_MAY_BLOCK = rf"{SYNCHRONISE}|^(cuda|cu|hip)(Memcpy|Free$)"
# A launch that takes this long is waiting for room in the GPU's queue. It is chosen, at a hundred times the usual.
_FULL_QUEUE_NS = 1_000_000
_LINKS = pl.Schema({"start_ns": pl.Int64(), "end_ns": pl.Int64(), "work_row": pl.UInt32(), "running": pl.Boolean()})
# A stretch of the path: its edges, its row of the GPU's work or None on the host, and whether that work had started.
_Link = tuple[int, int, int | None, bool]


class CriticalPath:
    """The critical path of one device, which `links` gives as bare stretches and `pieces` with their names."""

    def __init__(self, capture: Capture, owners: TimeOwners) -> None:
        self._owners = owners
        work = _with_predecessors(owners.gpu_work.drop_nulls("stream"))
        self._rows, self._starts, self._ends, self._launches, self._predecessors = (
            work[name].to_list() for name in ("work_row", "start_ns", "end_ns", "ready_ns", "predecessor")
        )
        waits = pl.concat([named(capture.spans, _MAY_BLOCK), _launches_blocked_by_queue(capture, work)])
        waits = waits.filter(pl.col("thread").is_in(owners.driving_threads))
        last_done = pl.lit(work["end_ns"]).search_sorted(END, "right").cast(pl.Int64) - 1
        waits = waits.select(START, END, awaited=last_done, is_copy=pl.col("name").cast(pl.String).str.contains("cpy"))
        # A call waited only if work ended while it ran. A copy's call waits for its own copy, or for nothing.
        self._waits = sorted(
            (end, awaited)
            for start, end, awaited, is_copy in waits.iter_rows()
            if awaited >= 0 and self._ends[awaited] > start and (not is_copy or self._launches[awaited] == start)
        )

    def links(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Returns stretches that cover the steps exactly.

        One on the GPU has the `work_row` that is `running` in it, or is about to. One on the host has none.
        """
        found = [link for start, end in steps.iter_rows() for link in self._walk(start, end) if link[1] > link[0]]
        return pl.DataFrame(found, _LINKS, orient="row").sort("start_ns")

    def _walk(self, first: int, now: int) -> Iterator[_Link]:
        """Walks back through one step, from its end, `now`, to its start, `first`."""
        last = bisect_right(self._ends, now) - 1
        current = last if last >= 0 and self._ends[last] == now else None
        while now > first:
            if current is None:
                current = self._last_awaited(now)
                since = first if current is None else max(first, self._ends[current])
                yield since, now, None, False
                now = since
                continue
            start, previous = max(first, min(now, self._starts[current])), self._predecessors[current]
            ready = self._launches[current] if previous is None else self._ends[previous]
            # Work with neither a launch nor a predecessor waited for something that the trace does not show.
            ready = first if ready is None else max(first, min(start, ready))
            yield start, now, self._rows[current], True
            yield ready, start, self._rows[current], False
            now, current = ready, previous

    def _last_awaited(self, now: int) -> int | None:
        """Returns the work that the host last waited for, before `now`."""
        index = bisect_right(self._waits, (now, len(self._ends))) - 1
        while index >= 0 and self._ends[self._waits[index][1]] >= now:
            index -= 1
        return self._waits[index][1] if index >= 0 else None

    def pieces(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Returns the path with each piece's `part`, `operator`, where it `runs_on`, and when it was `issued_ns`.

        A piece in which a kernel, a copy or a collective runs has its `work_row`.
        """
        links, owners, running = self.links(steps), self._owners, pl.col("running")
        work = owners.gpu_work.select("work_row", "kind", "operator", "stream", "launch_ns")
        part = pl.col("kind").cast(pl.String).replace_strict(PART_OF_KIND, default=step_parts.OTHER)
        on_gpu = links.join(work, on="work_row").select(
            START,
            END,
            part=pl.when(running).then(part).otherwise(pl.lit(step_parts.OTHER)),
            operator=pl.when(running).then("operator").otherwise(pl.lit(BETWEEN_KERNELS)),
            runs_on=pl.format("stream {}", "stream"),
            issued_ns=pl.when(running).then("launch_ns"),
            work_row=pl.when(running).then("work_row"),
        )
        on_host = divide(links.filter(pl.col("work_row").is_null()).select(START, END), owners.host_claims).select(
            START,
            END,
            pl.col("part").cast(pl.String).fill_null(step_parts.OTHER),
            pl.col("operator").cast(pl.String).fill_null(BETWEEN_OPERATORS),
            runs_on=pl.when(within(owners.backward, START)).then(pl.lit("autograd thread")).otherwise(pl.lit("host")),
            issued_ns=START + (END - START) // 2,
            work_row="work_row",
        )
        return pl.concat([on_gpu, on_host]).sort("start_ns")


def _launches_blocked_by_queue(capture: Capture, work: pl.DataFrame) -> pl.DataFrame:
    """Returns the launches that waited for room in the GPU's queue.

    A launch that loads its kernel is long too, but its work then starts at once.
    """
    queued = work.filter(START - pl.col("launched_ns") > _FULL_QUEUE_NS)["launch_ns"]
    return capture.spans.filter(LENGTH > _FULL_QUEUE_NS, START.is_in(queued.implode()), kind=LAUNCH)


def _with_predecessors(work: pl.DataFrame) -> pl.DataFrame:
    """Sorts work by its end, and gives each row the row that it waited for, or null if that was its launch."""
    # A launch that blocks has handed its work over long before it returns.
    ready = pl.when(pl.col("launched_ns") <= START).then("launched_ns").otherwise("launch_ns")
    work = work.sort("end_ns", "start_ns").with_columns(index=pl.int_range(pl.len()), ready_ns=ready)
    ends, index = pl.lit(work["end_ns"]), pl.col("index")
    anywhere = pl.min_horizontal(ends.search_sorted(START, "right").cast(pl.Int64), index) - 1
    work = work.with_columns(on_stream=index.shift().over("stream"), anywhere=pl.when(anywhere >= 0).then(anywhere))
    launched = pl.col("ready_ns").fill_null(BEFORE_ANY_TIME)
    stream_free = ends.gather(pl.col("on_stream")).fill_null(BEFORE_ANY_TIME)
    could_start = pl.max_horizontal(launched, stream_free)
    # A trace seldom says which event a stream waits for. Work that starts late, once other work ends, waited for that.
    waited_for_event = (START - could_start > LAUNCH_LATENCY_NS) & (ends.gather(pl.col("anywhere")) > could_start)
    return work.with_columns(
        predecessor=pl.when(waited_for_event).then("anywhere").when(stream_free >= launched).then("on_stream")
    )
