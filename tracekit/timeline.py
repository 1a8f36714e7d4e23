"""A device's memory by category, event by event."""

from __future__ import annotations

from collections.abc import Collection

import polars as pl

from tracekit import categories as cat
from tracekit.lifetimes import NEVER
from tracekit.memory import Memory

TOTALS = ("event", "time_ns", "allocated_bytes", "reserved_bytes")


def levels(memory: Memory) -> pl.DataFrame:
    """A row for the moment before the first event (`event` -1) and after each one, with a column per category."""
    lifetimes, rows = memory.lifetimes, memory.table.filter(~pl.col("failed"))
    times = lifetimes.events["time_ns"]
    count = lifetimes.events.height + 1
    columns = {}
    for category in rows["category"].unique():
        own = rows.filter(category=category)
        gains = own.select(at=pl.col("born") + 1, change="size")
        losses = own.filter(pl.col("released") != NEVER).select(at=pl.col("released") + 1, change=-pl.col("size"))
        net = pl.concat([gains, losses]).group_by("at").agg(pl.sum("change"))
        columns[category] = pl.zeros(count, pl.Int64, eager=True).scatter(net["at"], net["change"]).cum_sum()
    frame = {
        "event": pl.int_range(-1, count - 1, eager=True),
        "time_ns": pl.concat([times[:1] if count > 1 else pl.Series([None], dtype=pl.Int64), times]),
        "allocated_bytes": lifetimes.allocated,
        "reserved_bytes": pl.repeat(None, count, dtype=pl.Int64, eager=True)
        if lifetimes.reserved is None
        else lifetimes.reserved,
    }
    columns = _reconciled(columns, lifetimes.allocated)
    return pl.DataFrame(frame | {name: columns[name] for name in in_stacking_order(columns)})


def in_stacking_order(names: Collection[str]) -> list[str]:
    """From the bottom up. A user's own categories lie above `user`."""
    order, above = cat.STACKING_ORDER, cat.STACKING_ORDER.index(cat.USER) + 1
    return [name for name in (*order[:above], *sorted(set(names) - set(order)), *order[above:]) if name in names]


def _reconciled(columns: dict[str, pl.Series], total: pl.Series) -> dict[str, pl.Series]:
    """As `Memory.by_category` does for one instant: the parts sum to the total even where events were lost."""
    excess = sum(columns.values(), -total)
    if (excess < 0).any():
        columns[cat.UNKNOWN] = (-excess).clip(0) + columns.get(cat.UNKNOWN, 0)
    excess = excess.clip(0)
    for names in ([name for name in columns if name in (cat.UNKNOWN, cat.BEFORE_CAPTURE)], list(columns)):
        for _ in names if (excess > 0).any() else ():
            largest = pl.DataFrame({name: columns[name] for name in names}).max_horizontal()
            for name in sorted(names):
                taken = excess.zip_with(excess < largest, largest) * (columns[name] == largest).cast(pl.Int64)
                columns[name], excess = columns[name] - taken, excess - taken
    return columns


def thinned(table: pl.DataFrame, stretches: int, keep: tuple[int, ...] = ()) -> pl.DataFrame:
    """Of each stretch, the rows of its highest and lowest level and of its most reserved: no peak is lost."""
    if table.height <= 3 * stretches:
        return table
    event, level = pl.col("event"), pl.col("allocated_bytes")
    extremes = table.group_by((event + 1) * stretches // table.height).agg(
        high=event.get(level.arg_max()),
        low=event.get(level.arg_min()),
        reserved=event.get(pl.col("reserved_bytes").fill_null(0).arg_max()),
    )
    chosen = pl.concat(
        [extremes["high"], extremes["low"], extremes["reserved"], pl.Series([-1, table.height - 2, *keep])]
    )
    return table.filter(event.is_in(chosen.implode()))
