"""The same allocation in a snapshot and in a trace of one run."""

from __future__ import annotations

import polars as pl

from tracekit import capture as c

# Each allocation's place on the timeline that has operators.
PLACES = pl.Schema({"born": pl.Int64(), "time_ns": pl.Int64(), "thread": pl.UInt32(), "trace_born": pl.Int64()})

_AGREEMENT = 0.9
_CANDIDATES = 8
# Both files convert one clock, each by itself. Further apart than this they are of two runs.
_SAME_RUN_NS = 2_000_000_000
_EPOCH_2017_NS = 1_500_000_000 * 10**9


def own_places(events: pl.DataFrame) -> pl.DataFrame:
    return _requests(events).select("born", "time_ns", "thread", trace_born="born")


def join_places(history: pl.DataFrame, trace: pl.DataFrame) -> pl.DataFrame | None:
    """Both record the same addresses in the same order. Steps repeat them, so the clock says which step."""
    ours, theirs = _requests(history), _requests(trace)
    best: tuple[int, pl.DataFrame] | None = None
    for anchor in dict.fromkeys((0, theirs.height // 2, theirs.height - 1)) if theirs.height else ():
        _, address, _, time_ns, _ = theirs.row(anchor)
        dated = time_ns > _EPOCH_2017_NS and not ours["time_ns"].has_nulls()
        distance = (pl.col("time_ns") - time_ns).abs() if dated else pl.lit(0)
        candidates = ours.with_row_index().filter(pl.col("address").eq_missing(address), distance < _SAME_RUN_NS)
        for index in candidates.sort(distance, -pl.col("born"))["index"].head(_CANDIDATES):
            matched = _matched(ours, theirs, index - anchor)
            if matched is not None and (best is None or matched.height > 1.01 * best[0]):
                best = matched.height, matched
    return best[1] if best else None


def _requests(events: pl.DataFrame) -> pl.DataFrame:
    numbered = events.with_columns(born=pl.int_range(pl.len()))
    return numbered.filter(action=c.ALLOC).select("born", "address", "size", "time_ns", "thread")


def _matched(ours: pl.DataFrame, theirs: pl.DataFrame, shift: int) -> pl.DataFrame | None:
    ours, theirs = ours[max(shift, 0) :], theirs[max(-shift, 0) :]
    overlap = min(ours.height, theirs.height)
    ours, theirs = ours[:overlap], theirs[:overlap]
    same = ours["address"].eq_missing(theirs["address"]) & (ours["size"] <= theirs["size"])
    if same.sum() < _AGREEMENT * overlap:
        return None
    return theirs.select(born=ours["born"], time_ns="time_ns", thread="thread", trace_born="born").filter(same)
