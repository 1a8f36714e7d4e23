"""Finds the forward and backward passes from the phases that a history's stacks show."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import polars as pl

from tracekit.lifetimes.replay import Lifetimes
from tracekit.lifetimes.steps.hints import Hint, StackHints
from tracekit.vocabulary.frames import NO_STACK

# A new pass begins when one of the sites of this many first allocations is used again. The count is chosen to reach
# past what only the very first pass allocates.
_FIRST_SITES = 16
# Operators say less than Python stacks, so this many of them must recur in a row. It is chosen too.
_RECURRING_OPERATORS = 8


class PassExtent(NamedTuple):
    """The positions that one forward or backward pass spans."""

    backward: bool
    start: int
    end: int  # the first position after it
    last_request: int


def passes_from_hints(events: pl.DataFrame, hints: StackHints, lifetimes: Lifetimes) -> list[PassExtent]:
    """Finds the forward and backward passes, in order.

    `events` has position, stack, hint, and whether each is a request or a free.
    """
    passes: list[PassExtent] = []
    for run in _find_runs(events):
        previous = passes[-1] if passes else None
        if not run.backward:
            passes += _split_repeats(run, events, hints)
            continue
        if previous and not previous.backward:
            # Forward takes in the loss, and whatever else lies between the model's call and backward.
            passes[-1] = previous._replace(end=run.start)
        elif (start := _unmarked_forward_start(run, previous, events, lifetimes)) is not None:
            passes.append(PassExtent(False, start, run.start, run.start - 1))
        passes.append(run)
    return passes


def _find_runs(events: pl.DataFrame) -> list[PassExtent]:
    """Finds the unbroken runs of events whose stacks say forward, or backward.

    Requests open a run. Frees only prolong one, since a stray free can come from any thread.
    """
    hint = pl.col("hint").replace(Hint.RECOMPUTE.value, Hint.BACKWARD.value)
    marked = (
        events.with_columns(hint)
        # A free with no stack passes for backward's, but only until the job's own thread makes a request.
        .filter((pl.col("stack") != NO_STACK) | pl.col("request") | _has_latest_requests_hint())
        .filter(pl.col("hint").is_in([Hint.FORWARD.value, Hint.BACKWARD.value, Hint.OPTIMIZER.value]))
        .filter(pl.col("request") | (pl.col("hint") == Hint.OPTIMIZER.value) | _has_latest_requests_hint())
    )
    # zero_grad() may run between a forward pass and its backward, and ends neither.
    last_pass = pl.when(pl.col("hint") != Hint.OPTIMIZER.value).then("hint").forward_fill()
    runs = (
        marked.filter((pl.col("hint") != Hint.OPTIMIZER.value) | (last_pass == Hint.BACKWARD.value))
        .group_by(pl.col("hint").rle_id().alias("run"), maintain_order=True)
        .agg(
            pl.col("hint").first(),
            start=pl.col("position").filter("request").first(),
            end=pl.col("position").last() + 1,
            last_request=pl.col("position").filter("request").last(),
        )
        .filter((pl.col("hint") != Hint.OPTIMIZER.value) & pl.col("start").is_not_null())
    )
    return [PassExtent(hint == Hint.BACKWARD, *extent) for _, hint, *extent in runs.iter_rows()]


def _has_latest_requests_hint() -> pl.Expr:
    """Tells whether an event has the hint of the latest request."""
    return pl.col("hint") == pl.when(pl.col("request")).then("hint").forward_fill()


def _split_repeats(run: PassExtent, events: pl.DataFrame, hints: StackHints) -> list[PassExtent]:
    """Tells apart forward passes with no backward between them, as in evaluation."""
    first, stop = events["position"].search_sorted(pl.Series([run.start, run.end]))
    if hints.has_python:
        inside = events[first:stop]
        # Nearly every run is one call of the model, and needs no walk.
        starts = [] if (inside["hint"] == Hint.FORWARD.value).all() else _later_starts_by_stacks(inside, hints)
    else:
        starts = _later_starts_by_operators(events[:stop].filter("request"), run.start)
    # Each pass ends with the last forward event before the next one starts.
    marked = events[first:stop].filter(pl.col("hint") == Hint.FORWARD.value)["position"] if starts else pl.Series()
    ends = [marked[marked.search_sorted(start) - 1] + 1 for start in starts]
    return [
        PassExtent(False, start, end, min(end - 1, run.last_request))
        for start, end in zip([run.start, *starts], [*ends, run.end], strict=True)
    ]


def _later_starts_by_stacks(events: pl.DataFrame, hints: StackHints) -> list[int]:
    """Finds where later passes begin: control has been back with the caller, and the model starts as it did before."""
    starts = []
    first_sites: list[tuple[int, ...]] = []
    returns: list[tuple[int, tuple[int, ...]]] = []
    returned = False
    for position, stack, request in events.select("position", "stack", "request").iter_rows():
        site = hints.frames_in_model[stack]
        if site is None:
            returned = True
        elif request:
            if returned:
                returns.append((position, site))
            if returned and site in first_sites:
                starts.append(position)
                first_sites = []
            if len(first_sites) < _FIRST_SITES:
                first_sites.append(site)
            returned = False
    if starts or events["position"][0] > _FIRST_SITES:
        return starts
    # A history that has wrapped begins in the middle of a pass, so passes begin at the first site that recurs.
    counts = Counter(site for _, site in returns)
    recurring = next((site for site, count in counts.items() if count > 1), None)
    return [position for position, site in returns if site == recurring]


def _later_starts_by_operators(requests: pl.DataFrame, start: int) -> list[int]:
    """Finds where later passes begin: the request before the first pass and its first requests all recur."""
    first = requests["position"].search_sorted(start)
    if first == 0:
        return []
    requests = requests[first - 1 :]
    same = [
        pl.col("stack").shift(1 - offset) == stack
        for offset, stack in enumerate(requests["stack"][:_RECURRING_OPERATORS])
    ]
    return requests.filter(*same, pl.col("position") > start)["position"].to_list()


def _unmarked_forward_start(
    backward: PassExtent, previous: PassExtent | None, events: pl.DataFrame, lifetimes: Lifetimes
) -> int | None:
    """Returns where the forward pass before `backward` starts, if no stack marks one.

    A model written without modules shows its forward pass only by what backward frees.
    """
    gap_start = previous.end if previous else 0
    saved = lifetimes.allocations.filter(
        pl.col("born").is_between(gap_start, backward.start, closed="left"),
        pl.col("freed").is_between(backward.start, backward.end),
    )
    unmarked = events.filter(pl.col("position").is_in(saved["born"].implode()), pl.col("hint") == Hint.NONE.value)
    return unmarked["position"].first() if unmarked.height else None  # type: ignore[return-value]
