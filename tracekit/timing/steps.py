"""Finds the steps of a trace, and when each starts and ends on the GPU."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import polars as pl

from tracekit.evidence.capture import COLLECTIVE, KERNEL, LAUNCH, OPERATOR, Capture
from tracekit.evidence.spans import (
    BACKWARD_OPERATOR,
    BEFORE_ANY_TIME,
    END,
    NAME,
    NS_PER_MS,
    OPTIMIZER_STEP,
    START,
    disjoint,
    named,
)
from tracekit.formats import TRACE_CUT
from tracekit.timing.ownership import ALLOCATOR_CALL
from tracekit.timing.steady import Window, choose_steady
from tracekit.timing.step_time import CUT_SHORT, LeftOut

logger = logging.getLogger(__name__)

_OVERFLOW_CHECK = r"^aten::(isfinite|isinf|isnan|_amp_foreach_non_finite_check_and_unscale_)$"
# A trace's first kernel that starts this long after its launch stood behind work that is older than the trace.
# It is chosen, at a hundred times the usual delay.
_BACKLOG_NS = 1_000_000


@dataclass(frozen=True, eq=False)
class Steps:
    """The steps of one device. A step ends when its kernels do, so the GPU's steps can lag the host's."""

    every: pl.DataFrame  # All of the host's steps, steady or not.
    kept: list[Window]  # The steady ones, which the figures are means of.
    left_out: list[LeftOut]
    marked: bool  # They are the profiler's own steps, and not the whole trace taken as one.

    @property
    def on_gpu(self) -> pl.DataFrame:
        """The start and end of each steady step on the GPU."""
        return pl.DataFrame([(step.start_ns, step.end_ns) for step in self.kept], ["start_ns", "end_ns"], orient="row")

    @property
    def on_host(self) -> pl.DataFrame:
        """The start and end of each steady step on the host."""
        rows = [(step.start_ns - step.start_lag, step.end_ns - step.end_lag) for step in self.kept]
        return pl.DataFrame(rows, ["start_ns", "end_ns"], orient="row")

    def mean_ms(self, nanoseconds: pl.Expr) -> pl.Expr:
        """Sums nanoseconds into milliseconds per step."""
        return nanoseconds.sum() / NS_PER_MS / len(self.kept)


def find_steps(capture: Capture, device: str) -> Steps | None:
    """Returns the device's steps, or None if no whole one was recorded. A trace that marks none counts as one."""
    marked = profiler_steps(capture.spans)
    every = marked if marked.height else _whole_trace(capture)
    if every.is_empty():
        return None
    windows = _describe_steps(every, capture)
    if marked.height:
        windows = _shift_to_gpu_time(windows, capture.gpu_work.filter(device=device))
    cut = trace_cut_at(capture)
    whole = len(windows) if cut is None else every.filter(cut > END).height
    if not whole:
        return None
    kept, left_out = choose_steady(windows[:whole])
    left_out += [window.left_out(CUT_SHORT) for window in windows[whole:]]
    return Steps(every, kept, left_out, marked=marked.height > 0)


def profiler_steps(spans: pl.DataFrame) -> pl.DataFrame:
    return disjoint(named(spans, r"^ProfilerStep#"))


def trace_cut_at(capture: Capture) -> int | None:
    """Returns when the recorder ended the trace, if that was inside a step."""
    return next(iter(capture.spans.filter(name=TRACE_CUT)["start_ns"]), None)


def _whole_trace(capture: Capture) -> pl.DataFrame:
    """Returns one span that covers the trace, or none if it has no length."""
    everything = pl.concat([table.select("start_ns", "end_ns") for table in (capture.spans, capture.gpu_work)])
    return everything.select(START.min(), END.max(), name=pl.lit("the whole trace")).filter(END > START)


def _shift_to_gpu_time(windows: list[Window], work: pl.DataFrame) -> list[Window]:
    """Moves each edge of a step to when the GPU had finished all that was launched before it."""
    launched = work.filter(pl.col("kind").is_in([KERNEL, COLLECTIVE])).drop_nulls("launch_ns").sort("launch_ns")
    if launched.is_empty():
        return windows
    first_launch, backlog_ends = launched["launch_ns"][0], _end_of_backlog(work, launched)
    finished = pl.concat([pl.Series([BEFORE_ANY_TIME]), launched["end_ns"]]).cum_max()
    edges = pl.Series([edge for window in windows for edge in (window.start_ns, window.end_ns)])
    done = finished.gather(launched["launch_ns"].search_sorted(edges, "left")).to_list()
    moved, previous_end = [], BEFORE_ANY_TIME
    for window, before, within in zip(windows, done[::2], done[1::2], strict=True):
        if window.end_ns <= first_launch:  # Nothing shows what this GPU was doing yet.
            moved.append(window)
            continue
        # Only a step that itself ends late can have begun late. Elsewhere a slow first kernel has another cause.
        held_up = min(backlog_ends, window.start_ns + within - window.end_ns)
        start = max(window.start_ns, before, previous_end, held_up)
        previous_end = max(window.end_ns, within, start + 1)
        lags = start - window.start_ns, previous_end - window.end_ns
        if lags[1]:
            logger.debug("%s ends %.2f ms later on the GPU than on the host", window.name, lags[1] / NS_PER_MS)
        moved.append(window._replace(start_ns=start, end_ns=previous_end, start_lag=lags[0], end_lag=lags[1]))
    return moved


def _end_of_backlog(work: pl.DataFrame, launched: pl.DataFrame) -> int:
    """Returns when the GPU had finished what was launched before the trace began, where there is a sign of any."""
    first_launch, first_start = launched["launch_ns"][0], launched.select(START.min()).item()
    if first_start - first_launch > _BACKLOG_NS:
        return int(first_start)
    older = work.filter(pl.col("launch_ns").is_null() & (first_start >= END))
    return int(older.select(END.max()).item() or BEFORE_ANY_TIME)


def _describe_steps(steps: pl.DataFrame, capture: Capture) -> list[Window]:
    """Notes what ran in each step, so that the steady ones can be told from the others."""
    spans = capture.spans
    calls = spans.select("kind", START).filter(pl.col("kind").is_in([OPERATOR, LAUNCH]))

    def count_in(rows: pl.DataFrame) -> pl.Expr:
        """Counts the rows that start in each step."""
        starts = pl.lit(rows["start_ns"].sort())
        return starts.search_sorted(END) - starts.search_sorted(START)

    def count(pattern: str) -> pl.Expr:
        return count_in(named(spans, pattern))

    def last(pattern: str, edge: str) -> pl.Expr:
        """Gives the latest start or end of a matching span before each step's end."""
        times = pl.lit(pl.concat([pl.Series([BEFORE_ANY_TIME]), named(spans, pattern)[edge].sort()]))
        return times.gather(times.search_sorted(END) - 1)

    rows = steps.select(
        NAME,
        START,
        END,
        trained=count(BACKWARD_OPERATOR) > 0,
        stepped=count(OPTIMIZER_STEP) > 0,
        checked_overflow=count(_OVERFLOW_CHECK) > 0,
        allocator_calls=count(ALLOCATOR_CALL),
        first_of_job=NAME == "ProfilerStep#0",
        ends_with_check=last(_OVERFLOW_CHECK, "start_ns") > pl.max_horizontal(START, last(BACKWARD_OPERATOR, "end_ns")),
        # A kernel whose launch is not in the trace belongs to the step in which it ran.
        is_empty=count_in(calls) + count_in(capture.gpu_work.filter(pl.col("launch_ns").is_null())) == 0,
    )
    return [Window(*row) for row in rows.iter_rows()]
