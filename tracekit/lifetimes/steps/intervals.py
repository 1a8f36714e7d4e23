"""A device's history cut into phases, micro-steps and optimizer steps. Annotations help but are not needed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import polars as pl

from tracekit.evidence.capture import ALLOC, FREE, OOM
from tracekit.lifetimes.replay import Lifetimes, bytes_of
from tracekit.lifetimes.steps.from_lifetimes import passes_from_lifetimes
from tracekit.lifetimes.steps.from_stacks import PassExtent, passes_from_hints
from tracekit.lifetimes.steps.hints import Hint, StackHints
from tracekit.units import MIB
from tracekit.vocabulary import phases
from tracekit.vocabulary.instants import BEFORE

# One row per phase, which lasts until the next row's start. Numbers count from 0 within the capture.
INTERVALS = pl.Schema(
    {
        "start": pl.Int64(),
        "phase": pl.Enum(phases.PHASES),
        "micro_step": pl.Int64(),  # forward passes begun so far, less one
        "step": pl.Int64(),  # optimizer steps finished before this micro-step
    }
)
# Both thresholds are chosen, not measured.
# A history began on an empty device if less than this share of its peak is older.
_EMPTY_SHARE = 0.01
# A history also begins in set-up if one of this many first requests has such a stack. A later one may build a second
# model.
_FIRST_REQUESTS = 100

# An `except` block makes no larger tensor. This is chosen, well above scalars and the scratch of a check on indices.
_MAX_HANDLER_BYTES = MIB


@dataclass(frozen=True, eq=False)
class Steps:
    """The phases and steps of one device's history. `intervals` is a table of `INTERVALS`."""

    intervals: pl.DataFrame
    # The instants just before an Optimizer.step() began, where the capture marks them.
    step_entries: list[int]
    # The failed request that ended the job, if one did.
    fatal_oom: int | None
    # The history has no stacks, so the passes were inferred from lifetimes.
    inferred_from_lifetimes: bool

    def at(self, instant: int) -> tuple[str, int, int]:
        """Returns the phase, the micro-step and the step of an instant."""
        row = self.intervals.row(max(0, self.intervals["start"].search_sorted(instant, "right") - 1))
        return row[1], row[2], row[3]

    def starts(self, phase: str) -> list[int]:
        """Returns where each stretch of `phase` starts, without an optimizer step in which the capture began."""
        starts = self.intervals.filter(pl.col("phase") == phase)["start"].to_list()
        return [start for start in starts if start != BEFORE or phase != phases.OPTIMIZER]


def find_steps(lifetimes: Lifetimes, hints: StackHints, spans: pl.DataFrame) -> Steps:
    """Finds the passes, and then the optimizer steps between them."""
    events = lifetimes.events.filter(pl.col("action").is_in([ALLOC, FREE, OOM])).select(
        "position",
        "stack",
        request=pl.col("action") != FREE,
        hint=pl.lit(pl.Series(hints.hints, dtype=pl.UInt8)).gather(pl.col("stack")),
    )
    entries, exits = _optimizer_spans(lifetimes.events, spans)
    hinted = events.filter("request")["hint"]
    # With context="state", only the blocks alive at the end have stacks, and the events have none.
    inferred_from_lifetimes = not (hinted == Hint.FORWARD.value).any() and not (events["stack"] > 0).any()
    passes = (
        passes_from_lifetimes(lifetimes, entries, exits)
        if inferred_from_lifetimes
        else passes_from_hints(events, hints, lifetimes)
    )
    optimizer_marks = sorted([*events.filter(pl.col("hint") == Hint.OPTIMIZER.value)["position"], *exits])
    fatal_oom = _fatal_oom(lifetimes.events, passes)
    opening = _opening_phase(lifetimes, hinted)
    end = lifetimes.events.height if fatal_oom is None else fatal_oom + 1
    if fatal_oom is not None and (failed := events.filter(position=fatal_oom))["hint"][0] == Hint.NONE.value:
        passes = _with_failed_request(passes, optimizer_marks, fatal_oom, hints.has_python and failed["stack"][0] > 0)
    return Steps(_intervals(passes, optimizer_marks, opening, end), entries, fatal_oom, inferred_from_lifetimes)


def _opening_phase(lifetimes: Lifetimes, request_hints: pl.Series) -> str:
    """Decides whether the history begins in set-up, or in a job that is already training."""
    older = bytes_of(lifetimes.allocations.filter(pl.col("born") == BEFORE))
    began_empty = lifetimes.knows_older and older < _EMPTY_SHARE * lifetimes.allocated_at(lifetimes.peak())
    if began_empty or (request_hints == Hint.SETUP.value).head(_FIRST_REQUESTS).any():
        return phases.SETUP
    return phases.BETWEEN


def _optimizer_spans(events: pl.DataFrame, spans: pl.DataFrame) -> tuple[list[int], list[int]]:
    """Returns the last event before each annotated optimizer step began, and the last before it ended."""
    if events["time_ns"].has_nulls() or events.is_empty():
        return [], []
    times = events["time_ns"].cum_max()
    steps = spans.filter(
        pl.col("name").cast(pl.String).str.starts_with("Optimizer.step#") & (pl.col("end_ns") >= times[0])
    )
    entries, exits = (times.search_sorted(steps[edge], "right").cast(pl.Int64) - 1 for edge in ("start_ns", "end_ns"))
    return sorted(entries), sorted(exits)


def _fatal_oom(events: pl.DataFrame, passes: list[PassExtent]) -> int | None:
    """Returns the position of the last failed request, unless the job trained on after it."""
    failures = events.filter(pl.col("action") == OOM)["position"]
    if failures.is_empty():
        return None
    last: int = failures[-1]
    if not passes:
        return last
    later = events.filter(pl.col("position").is_between(last, passes[-1].last_request), action=ALLOC)
    # Code that catches the error only to explain it may make a few small tensors before it raises it again.
    trained_on = passes[-1].start > last or (later["size"] > _MAX_HANDLER_BYTES).any()
    return None if later.height and trained_on else last


def _with_failed_request(
    passes: list[PassExtent], optimizer_marks: list[int], failure: int, has_stack: bool
) -> list[PassExtent]:
    """Gives a failed request, which may have no stack, to the phase that was running.

    That may add a mark to `optimizer_marks`.
    """
    # The job's own thread waits while backward runs, so a request with that thread's stack comes after it.
    if passes and passes[-1].backward and has_stack:
        return passes
    if passes and not any(passes[-1].end <= mark <= failure for mark in optimizer_marks):
        return [*passes[:-1], passes[-1]._replace(end=failure + 1)]
    if optimizer_marks and not has_stack:
        optimizer_marks.append(failure)
        optimizer_marks.sort()
    return passes


def _intervals(passes: list[PassExtent], optimizer_marks: list[int], opening: str, end: int) -> pl.DataFrame:
    """Returns the table of `INTERVALS`. `optimizer_marks` are positions known to lie in an optimizer's work."""
    rows = [(BEFORE, opening, -1, 0)]
    micro_step, step = -1, 0
    if opening == phases.BETWEEN:  # a history that begins inside an optimizer step
        first = passes[0].start if passes else end
        if marks := optimizer_marks[: bisect_left(optimizer_marks, first)]:
            rows = [(BEFORE, phases.OPTIMIZER, -1, 0), (marks[-1] + 1, phases.BETWEEN, -1, 0)]
    for index, current in enumerate(passes):
        if current.start >= end:
            break
        if not current.backward or index == 0:
            micro_step += 1
        rows.append((current.start, phases.BACKWARD if current.backward else phases.FORWARD, micro_step, step))
        gap_end = min(passes[index + 1].start if index + 1 < len(passes) else end, end)
        marks = optimizer_marks[
            bisect_left(optimizer_marks, current.end - 1) : bisect_right(optimizer_marks, gap_end - 1)
        ]
        if current.backward and marks:
            rows.append((current.end, phases.OPTIMIZER, micro_step, step))
            rows.append((max(current.end, marks[-1] + 1), phases.BETWEEN, micro_step, step))
            step += 1
        elif current.end < gap_end:
            rows.append((current.end, phases.BETWEEN, micro_step, step))
    rows = [row for row in rows if row[0] < end or row[0] == BEFORE]
    # What follows a fatal failure is the stack unwinding, not the phase that it interrupted.
    rows.append((end, phases.BETWEEN, micro_step, step))
    return pl.DataFrame(rows, schema=INTERVALS, orient="row")
