"""The table that category rules read: each allocation's lifetime, with the phases and operator calls around it."""

from __future__ import annotations

import polars as pl

from tracekit.evidence.capture import ALLOC, FREE, OOM
from tracekit.evidence.spans import tensor_calls
from tracekit.lifetimes.replay import LIFETIMES, Lifetimes
from tracekit.lifetimes.steps.activities import Activities, as_column
from tracekit.lifetimes.steps.hints import Hint, StackHints
from tracekit.lifetimes.steps.intervals import Steps
from tracekit.vocabulary import phases
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import NO_STACK
from tracekit.vocabulary.instants import BEFORE, NEVER

_PHASE_OF_HINT = {
    Hint.NONE: phases.SETUP,
    Hint.SETUP: phases.SETUP,
    Hint.FORWARD: phases.FORWARD,
    Hint.BACKWARD: phases.BACKWARD,
    Hint.RECOMPUTE: phases.BACKWARD,
    Hint.OPTIMIZER: phases.OPTIMIZER,
}
# A pass that starts within this many events is taken to be under way as the capture begins. It is chosen to leave
# room for a batch's few tensors, and none for building a model.
_FIRST_EVENTS = 8
# These operators only describe a tensor, and so say nothing about what their neighbours are for.
_VIEWS = r"^aten::(view|view_as|narrow|slice|as_strided|detach_?|alias|reshape|flatten|chunk|split|record_stream)$"
_OPERATOR_COLUMNS = ("operator", "previous_operator", "next_operator", "next_work")


def feature_table(
    lifetimes: Lifetimes, steps: Steps, hints: StackHints, activities: Activities, spans: pl.DataFrame
) -> pl.DataFrame:
    """Returns a row for each allocation and each failed request, with the columns of `LIFETIMES` and these:

    row                     its index, in the order of allocation
    failed                  it is a request that ran out of memory, which needs a category too
    phase                   the phase in which it was made, or for an older block the one that its stack shows
    phase_start, phase_end  the instants at which that phase began and ended
    micro_step, step        those in which it was made
    activity                the activity in which it was made
    freed_phase             the phase in which it was freed, if it was
    passes_seen             the forward passes that began while it lived
    steps_seen              how far the number of the step rose while it lived
    enters_step             it was alive when an annotated optimizer step began
    recomputed              checkpointing made it, by running a layer again inside backward
    regrown_cache           its stack makes a larger block in each pass, as a key-value cache does
    regrown_collection      likewise outside the model, as when results are concatenated
    freed_in_opening_step   the capture begins in mid-step, and it was freed before that step's backward ended
    interrupted             a fatal out-of-memory error cut its phase short
    after_model             it was made after the model's last request of its micro-step

    `_calls_of_allocations` adds the operators around it.
    """
    born, freed, stack = pl.col("born"), pl.col("freed"), pl.col("stack")
    rows = pl.concat([lifetimes.allocations.with_columns(failed=False), _failed_requests(lifetimes)])
    end = steps.intervals["start"][-1]
    intervals = steps.intervals.with_columns(end=pl.col("start").shift(-1, fill_value=NEVER))

    def interval(column: str, instant: str) -> pl.Expr:
        """Looks up a column of the interval in which each block was "born" or "freed"."""
        return pl.lit(intervals[column]).gather(pl.col(f"{instant}_in"))

    def per_stack(values: pl.Series) -> pl.Expr:
        return pl.lit(values).gather(stack)

    hint = per_stack(pl.Series(hints.hints, dtype=pl.UInt8))
    # A wrapped history's surviving blocks have lost their events but not their stacks.
    phase_by_stack = per_stack(pl.Series([_PHASE_OF_HINT[hint] for hint in hints.hints], dtype=pl.Enum(phases.PHASES)))
    entries = pl.lit(pl.Series(steps.step_entries, dtype=pl.Int64))
    recorded = born != BEFORE
    named = as_column(map(activities.by_stack.get, range(len(hints.hints))))
    last_model_request = born.filter(hint == Hint.FORWARD.value).max().over("micro_step")
    return (
        rows.lazy()
        .sort("born", maintain_order=True)
        .with_row_index("row")
        # Frees after a fatal failure come from the stack unwinding, and say nothing about the block.
        .with_columns(
            freed=pl.when(freed >= end).then(NEVER).otherwise(freed),
            free_stack=pl.when(freed >= end).then(NO_STACK).otherwise("free_stack"),
        )
        .with_columns(
            born_in=pl.lit(intervals["start"]).search_sorted(born, "right") - 1,
            freed_in=pl.lit(intervals["start"]).search_sorted(freed, "right") - 1,
        )
        .with_columns(
            phase=pl.when(recorded).then(interval("phase", "born")).when(stack != NO_STACK).then(phase_by_stack),
            phase_start=interval("start", "born"),
            phase_end=pl.when(recorded).then(interval("end", "born")).otherwise(BEFORE),
            micro_step=interval("micro_step", "born"),
            step=interval("step", "born"),
            freed_phase=pl.when(freed != NEVER).then(interval("phase", "freed")),
            passes_seen=interval("micro_step", "freed") - interval("micro_step", "born"),
            steps_seen=interval("step", "freed") - interval("step", "born"),
            activity=pl.when(recorded).then(_activity_at(activities, born)).otherwise(named.gather(stack)),
            regrown_cache=stack.is_in(activities.cache_stacks),
            regrown_collection=stack.is_in(activities.collection_stacks),
            recomputed=hint == Hint.RECOMPUTE.value,
            enters_step=entries.search_sorted(freed, "left") > entries.search_sorted(born, "left"),
            freed_in_opening_step=freed < _opening_step_end(steps),
        )
        .with_columns(
            interrupted=recorded & (pl.col("phase_end") == end) & (steps.fatal_oom is not None),
            after_model=born > last_model_request,
        )
        .drop("born_in", "freed_in")
        .join(_calls_of_allocations(lifetimes.events, spans).lazy(), on="born", how="left", maintain_order="left")
        .collect()
    )


def _activity_at(activities: Activities, instant: pl.Expr) -> pl.Expr:
    starts = pl.Series([stretch.start for stretch in activities.stretches], dtype=pl.Int64)
    names = as_column([Activity.UNKNOWN, *(stretch.activity for stretch in activities.stretches)])
    return names.gather(pl.lit(starts).search_sorted(instant, "right"))


def _failed_requests(lifetimes: Lifetimes) -> pl.DataFrame:
    """Returns each failed request as an allocation that never holds memory."""
    failures = lifetimes.events.filter(pl.col("action") == OOM).select(
        "address",
        "size",
        "stream",
        born="position",
        freed=pl.lit(NEVER),
        released="position",
        stack="stack",
        free_stack=pl.lit(NO_STACK),
    )
    return failures.cast(LIFETIMES).with_columns(failed=True)


def _opening_step_end(steps: Steps) -> int:
    """Returns where the first backward pass ends if the capture begins with a pass under way, or else `BEFORE`."""
    rows = steps.intervals.with_columns(end=pl.col("start").shift(-1))
    backward = rows.filter((pl.col("phase") == phases.BACKWARD) & (pl.col("micro_step") == 0))
    return backward["end"][0] if backward.height and rows["start"][1] < _FIRST_EVENTS else BEFORE


def _calls_of_allocations(events: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """Returns these columns for each allocation or failed request, by position (`born`):

    call                a number shared by the allocations of one call
    operator            the outermost tensor operator running, if known
    previous_operator   the call before it on its thread
    next_operator       the call after it
    next_work           the next call on its thread that is more than a view

    Without Python stacks, the neighbouring calls identify a framework's buffers: an `aten::empty` just before an
    all-gather is that collective's output.
    """
    requests = events.filter(pl.col("action").is_in([ALLOC, OOM])).select("thread", "time_ns", "stack", born="position")
    calls = _outermost_calls(spans)
    if calls.is_empty():
        # With no operators, back-to-back allocations from one stack are taken for one call.
        unknown = pl.lit(None, dtype=pl.String)
        blocks = events.filter(pl.col("action").is_in([ALLOC, FREE, OOM]))
        run = pl.struct("stack", pl.col("action") == FREE).rle_id().cast(pl.Int64)
        return (
            blocks.with_columns(call=run)
            .filter(pl.col("action") != FREE)
            .select("call", born="position", **dict.fromkeys(_OPERATOR_COLUMNS, unknown))
        )
    # A request outside every call gets a negative number of its own.
    inside = pl.col("time_ns") <= pl.col("end_ns")
    return requests.join_asof(
        calls, left_on="time_ns", right_on="start_ns", by="thread", check_sortedness=False
    ).select(
        pl.when(inside).then("call").otherwise(-1 - pl.col("born")).alias("call"),
        "born",
        pl.when(inside).then(pl.col(_OPERATOR_COLUMNS)),
    )


def _outermost_calls(spans: pl.DataFrame) -> pl.DataFrame:
    """Numbers the outermost tensor operators, and names the neighbours of each on its thread."""
    operator = pl.col("operator")
    work = pl.when(~operator.str.contains(_VIEWS)).then(operator)
    return (
        tensor_calls(spans)
        .select("thread", "start_ns", "end_ns", operator=pl.col("name").cast(pl.String))
        .with_columns(
            call=pl.int_range(pl.len()),
            previous_operator=operator.shift().over("thread"),
            next_operator=operator.shift(-1).over("thread"),
            next_work=work.shift(-1).backward_fill().over("thread"),
        )
    )
