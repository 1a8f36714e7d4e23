"""Each collective's time, divided across the ranks into waiting for the last of them, and the transfer itself.

The last rank to join waits for nobody, so the shortest that any rank spent in a collective is its transfer. That
compares only lengths, and holds however far the ranks' clocks differ.
"""

from __future__ import annotations

import polars as pl

from tracekit.evidence.spans import NS_PER_MS
from tracekit.vocabulary import collectives

# The collectives of one kind in one process group make a row of the table.
_SERIES = ["kind", "group"]
# Ranks run a group's collectives in one order. Where they differ in how many a step has, none can be matched.
_CALL = [*_SERIES, "step", "position", "in_step"]


class CollectivesAcrossRanks:
    """Takes one rank at a time. It keeps that rank's few totals, and the shortest length so far of each call."""

    def __init__(self) -> None:
        self._totals: list[pl.DataFrame] = []
        self._shortest: pl.DataFrame | None = None

    def add(self, rank: int | None, device: str, calls: pl.DataFrame) -> None:
        """Adds the rows of `TimedTables.collective_calls`."""
        if calls.is_empty():
            return
        in_step = [*_SERIES, "step"]
        calls = calls.with_columns(position=pl.int_range(pl.len()).over(in_step), in_step=pl.len().over(in_step))
        seen = calls.select(*_CALL, shortest="length", ranks=pl.lit(1, pl.Int64))
        if self._shortest is not None:
            seen = pl.concat([self._shortest, seen]).group_by(_CALL).agg(pl.min("shortest"), pl.sum("ranks"))
        self._shortest = seen
        # The order is kept so that sums of floats come out the same every time.
        totals = calls.group_by(*in_step, "in_step", maintain_order=True).agg(
            pl.first("steps", "group_size"),
            pl.sum("length", "exposed", "beside_compute"),
            *(_sum_if_known(pl.col(name).cast(pl.Float64)) for name in ("size", "bus_size", "on_path")),
        )
        self._totals.append(totals.with_columns(rank=pl.lit(rank, pl.Int64), device=pl.lit(device)))

    def table(self) -> pl.DataFrame:
        """Returns a row for each rank, kind and group, with means per step."""
        if self._shortest is None:
            return pl.DataFrame()
        keys = [*_SERIES, "step", "in_step"]
        transfers = self._shortest.group_by(keys).agg(transfer=pl.sum("shortest"), ranks=pl.min("ranks"))
        # A send and its receive join two ranks, and not the whole group.
        is_matched = (pl.col("ranks") > 1) & (pl.col("kind") != collectives.SEND_RECV)
        totals = pl.concat(self._totals).join(
            transfers.filter(is_matched), on=keys, how="left", nulls_equal=True, maintain_order="left"
        )

        def mean(figure: pl.Expr) -> pl.Expr:
            return _sum_if_known(figure) / pl.first("steps")

        # Steps that only this rank kept are taken to divide as the others do.
        matched = pl.col("length").filter(pl.col("transfer").is_not_null())
        rows = totals.group_by("rank", "device", *_SERIES).agg(
            pl.first("group_size"),
            calls=mean(pl.col("in_step")),
            size=mean(pl.col("size")),
            bus_size=mean(pl.col("bus_size")),
            device_ms=mean(pl.col("length")) / NS_PER_MS,
            overlapped_ms=mean(pl.col("beside_compute")) / NS_PER_MS,
            exposed_ms=mean(pl.col("exposed")) / NS_PER_MS,
            critical_ms=mean(pl.col("on_path")) / NS_PER_MS,
            transfer_share=(pl.sum("transfer") / matched.sum()).fill_nan(None),
            ranks_compared=pl.min("ranks"),
        )
        transfer = pl.col("device_ms") * pl.col("transfer_share")
        moving_ns = pl.coalesce(transfer, "device_ms") * NS_PER_MS
        return rows.with_columns(
            message_bytes=pl.col("size").round(),
            transfer_ms=transfer,
            waiting_ms=pl.col("device_ms") - transfer,
            bus_gb_per_s=pl.when(moving_ns > 0).then(pl.col("bus_size") / moving_ns),
        ).sort("rank", "device", -pl.col("device_ms"), *_SERIES)


def _sum_if_known(figure: pl.Expr) -> pl.Expr:
    return pl.when(figure.is_not_null().all()).then(figure.sum())
