"""The stack of each memory event in a trace: the spans that enclose it in time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import IntEnum

import polars as pl

from tracekit.stacks import NO_STACK, Frame, Kind, Stacks, python_frame


class SpanKind(IntEnum):
    PYTHON = 0
    ANNOTATION = 1
    OPERATOR = 2
    TRACKED_OPERATOR = 3
    RUNTIME = 4


_PYTHON_CALL = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
_KEPT_AT_EACH_END = 500  # of a stack; calls whose returns were lost pile up without end
BUILT_IN = "<built-in"
MODULE_PREFIX = "nn.Module: "
# Older releases file annotations under the operator category.
ANNOTATION_NAME = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|(nccl|gloo):|## ")


def attach_stacks(events: pl.DataFrame, spans: pl.DataFrame, names: Sequence[str]) -> tuple[pl.Series, Stacks]:
    """A stack for each row of `events`, which are in time order. `spans` know their names by number."""
    stacks = Stacks()
    found = pl.repeat(NO_STACK, events.height, dtype=pl.UInt32, eager=True)
    # The Python tracer misses the return of some built-in calls, which then seem to last for ever.
    built_in = pl.Series([name.startswith(BUILT_IN) for name in names], dtype=pl.Boolean)
    is_python = pl.col("kind") == SpanKind.PYTHON.value
    python_threads = spans.lazy().filter(is_python).group_by("thread").len().sort("len", "thread").collect()["thread"]
    for (thread,), own in (
        events.select("thread", "time_ns").with_row_index("row").group_by("thread", maintain_order=True)
    ):
        # Autograd's threads have no Python spans: theirs are filed under the thread that waits for them.
        caller = thread if thread in python_threads or python_threads.is_empty() else python_threads[-1]
        relevant = pl.col("thread") == pl.when(is_python).then(caller).otherwise(thread)
        times = pl.lit(own["time_ns"])
        enclosing = (
            spans.lazy()
            .filter(relevant, pl.col("kind") != SpanKind.RUNTIME.value, ~pl.lit(built_in).gather(pl.col("name")))
            .with_columns(
                first=times.search_sorted(pl.col("start_ns"), "left"),
                stop=times.search_sorted(pl.col("end_ns"), "right"),
            )
            .filter(pl.col("stop") > pl.col("first"))
            .sort("start_ns", "end_ns", descending=[False, True], maintain_order=True)
            .collect()
        )
        found.scatter(own["row"], pl.Series(_sweep(enclosing, own.height, names, stacks), dtype=pl.UInt32))
    return found, stacks


def _sweep(spans: pl.DataFrame, count: int, names: Sequence[str], stacks: Stacks) -> list[int]:
    frame_ids = {
        (name, kind): stacks.add_frame(_frame(names[name], SpanKind(kind)))
        for name, kind in spans.select("name", "kind").unique(maintain_order=True).iter_rows()
    }
    upcoming = spans.select("first", "stop", "name", "kind").iter_rows()
    span = next(upcoming, None)
    active: list[tuple[int, int]] = []
    found = []
    for event in range(count):
        active = [entry for entry in active if entry[0] > event]
        while span and span[0] <= event:
            active.append((span[1], frame_ids[span[2:]]))
            span = next(upcoming, None)
        del active[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]
        found.append(stacks.add([frame for _, frame in reversed(active)]))
    return found


def _frame(name: str, kind: SpanKind) -> Frame:
    if kind is SpanKind.PYTHON:
        if name.startswith(MODULE_PREFIX):
            return Frame(Kind.MODULE, name.removeprefix(MODULE_PREFIX))
        if call := _PYTHON_CALL.fullmatch(name):
            return python_frame(call[3], call[1], int(call[2]))
        return Frame(Kind.NATIVE, name)
    if kind is SpanKind.ANNOTATION or ANNOTATION_NAME.match(name):
        # The step's number would make every step's stacks distinct.
        return Frame(Kind.ANNOTATION, "ProfilerStep" if name.startswith("ProfilerStep#") else name)
    return Frame(Kind.OPERATOR, name, tracked=kind is SpanKind.TRACKED_OPERATOR)
