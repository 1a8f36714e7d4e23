"""The call stacks of a trace: the spans that enclose each memory event, and the table of Python calls."""

from __future__ import annotations

import re
from collections.abc import Sequence

import polars as pl

from tracekit.evidence.capture import PYTHON_CALLS
from tracekit.evidence.stacks import Stacks, is_user_code, python_frame
from tracekit.frameworks import registry
from tracekit.parsers.trace.tables import SpanKind
from tracekit.vocabulary.frames import NO_STACK, Frame, Kind

_PYTHON_CALL = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
# Calls whose returns were lost pile up without end, so the middle of a stack is dropped. The number is chosen:
# the two ends together are as deep as Python recurses by default.
_KEPT_AT_EACH_END = 500
_STANDARD_FILES = r"^<(?!ipython|stdin|string)|(^|/)(contextlib|functools|typing|runpy|tracekit/record/\w+)\.py$"
BUILT_IN_PREFIX = "<built-in"
MODULE_PREFIX = "nn.Module: "
# Older releases file annotations under the operator category.
ANNOTATION_NAME = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|(nccl|gloo):|## ")


def attach_stacks(events: pl.DataFrame, spans: pl.DataFrame, names: Sequence[str]) -> tuple[pl.Series, Stacks]:
    """Returns the stack number of each row of `events`, and the table of those stacks.

    `events` are in time order. The `name` of a span is an index into `names`.
    """
    stacks = Stacks()
    found = pl.repeat(NO_STACK, events.height, dtype=pl.UInt32, eager=True)
    # The Python tracer misses the return of some built-in calls, which then seem to last for ever.
    built_in = pl.Series([name.startswith(BUILT_IN_PREFIX) for name in names], dtype=pl.Boolean)
    is_python = pl.col("kind") == SpanKind.PYTHON.value
    python_threads = spans.lazy().filter(is_python).group_by("thread").len().sort("len", "thread").collect()["thread"]
    for (thread,), own in (
        events.select("thread", "time_ns").with_row_index("row").group_by("thread", maintain_order=True)
    ):
        # Autograd's threads have no Python spans of their own: theirs are filed under the thread that waits for them.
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
            .collect(engine="in-memory")
        )
        found.scatter(own["row"], pl.Series(_stacks_of_thread(enclosing, own.height, names, stacks), dtype=pl.UInt32))
    return found, stacks


def python_calls(spans: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Returns the table of `PYTHON_CALLS`: those of the busiest thread, without wrappers and library plumbing.

    The profiler files the calls of autograd's threads under the thread that waits for them, so these are included.
    """
    is_python = pl.col("kind") == SpanKind.PYTHON.value
    calls = spans.lazy().filter(is_python)
    threads = calls.group_by("thread").len().sort("len", "thread").collect()["thread"]
    if threads.is_empty():
        return PYTHON_CALLS.to_frame()
    patterns = registry.patterns()
    only_passes_on = re.compile(rf"{patterns.wrapper_files}|{patterns.plumbing_files}|{_STANDARD_FILES}")
    frames = {number: _frame(name, SpanKind.PYTHON) for number, name in enumerate(names) if "): " in name}
    rows = [
        (number, f"{frame.name} ({frame.place()})", frame.file, is_user_code(frame))
        for number, frame in frames.items()
        if frame.kind is Kind.PYTHON and not only_passes_on.search(frame.file)
    ]
    schema = {"name": pl.UInt32(), **{name: PYTHON_CALLS[name] for name in ("place", "file", "by_user")}}
    described = pl.DataFrame(rows, schema, orient="row")
    calls = calls.filter(pl.col("name").is_in(described["name"].implode()), thread=threads[-1])
    return calls.select("name", "start_ns", "end_ns").join(described.lazy(), on="name").select(*PYTHON_CALLS).collect()


def _stacks_of_thread(spans: pl.DataFrame, count: int, names: Sequence[str], stacks: Stacks) -> list[int]:
    """Returns the stack of each of one thread's `count` events, in one pass over the spans that enclose any."""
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
    """Returns the frame that a span stands for."""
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
