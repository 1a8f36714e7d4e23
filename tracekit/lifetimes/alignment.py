"""Matches the allocations of a snapshot with the same allocations in a trace of the same run."""

from __future__ import annotations

import polars as pl

from tracekit.evidence.capture import ALLOC

# For each allocation, known by `born`, this gives its time, its thread and its position in the trace.
TRACE_POSITIONS = pl.Schema(
    {"born": pl.Int64(), "time_ns": pl.Int64(), "thread": pl.UInt32(), "trace_born": pl.Int64()}
)

# The next four are chosen, not measured. This share of the requests must agree, which allows for a few strays.
_AGREEMENT = 0.9
# A request of the trace is tried against only this many at its address, the nearest in time, to keep the search cheap.
_CANDIDATES = 8
# A later candidate wins only with this many times the matches, so that the clock decides between near ties.
_CLEARLY_MORE = 1.01
# Both files convert one clock, each by itself. Further apart than this they are of two runs.
_SAME_RUN_NS = 2_000_000_000
# A smaller time is no date, and cannot be compared between files.
_EPOCH_2017_NS = 1_500_000_000 * 10**9


def own_trace_positions(events: pl.DataFrame) -> pl.DataFrame:
    """Returns the `TRACE_POSITIONS` of a trace's own allocations."""
    return _requests(events).select("born", "time_ns", "thread", trace_born="born")


def snapshot_trace_positions(history: pl.DataFrame, trace: pl.DataFrame) -> pl.DataFrame | None:
    """Returns the `TRACE_POSITIONS` of a snapshot's allocations in a trace, or None if the two do not line up.

    Both record the same addresses in the same order. Steps repeat them, so the clock says which step.
    """
    in_snapshot, in_trace = _requests(history), _requests(trace)
    if in_trace.is_empty():
        return None
    best: pl.DataFrame | None = None
    # The history may cover only part of the trace, so the trace's first, middle and last requests are all sought.
    for anchor in dict.fromkeys((0, in_trace.height // 2, in_trace.height - 1)):
        _, address, _, time_ns, _ = in_trace.row(anchor)
        dated = time_ns > _EPOCH_2017_NS and not in_snapshot["time_ns"].has_nulls()
        distance = (pl.col("time_ns") - time_ns).abs() if dated else pl.lit(0)
        candidates = in_snapshot.with_row_index().filter(pl.col("address").eq_missing(address), distance < _SAME_RUN_NS)
        for index in candidates.sort(distance, -pl.col("born"))["index"].head(_CANDIDATES):
            matched = _match_at_shift(in_snapshot, in_trace, index - anchor)
            if matched is not None and (best is None or matched.height > _CLEARLY_MORE * best.height):
                best = matched
    return best


def _requests(events: pl.DataFrame) -> pl.DataFrame:
    numbered = events.with_columns(born=pl.int_range(pl.len()))
    return numbered.filter(action=ALLOC).select("born", "address", "size", "time_ns", "thread")


def _match_at_shift(in_snapshot: pl.DataFrame, in_trace: pl.DataFrame, shift: int) -> pl.DataFrame | None:
    """Pairs the trace's request n with the snapshot's n + `shift`. Returns those that agree, or None if too few do."""
    in_snapshot, in_trace = in_snapshot[max(shift, 0) :], in_trace[max(-shift, 0) :]
    overlap = min(in_snapshot.height, in_trace.height)
    in_snapshot, in_trace = in_snapshot[:overlap], in_trace[:overlap]
    same = in_snapshot["address"].eq_missing(in_trace["address"]) & (in_snapshot["size"] <= in_trace["size"])
    if same.sum() < _AGREEMENT * overlap:
        return None
    return in_trace.select(born=in_snapshot["born"], time_ns="time_ns", thread="thread", trace_born="born").filter(same)
