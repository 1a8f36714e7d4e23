"""Memory that a trace knows only as a total, divided by the fixed ratios of model state.

Each layout is accepted only if it fits inside the total. What it leaves over stays `before_capture`.
"""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from tracekit import categories as cat
from tracekit.capture import Capture
from tracekit.lifetimes import bytes_of
from tracekit.rules.categories import rule as r
from tracekit.settings import DDP, DEEPSPEED, DEFAULT_BUCKET_ELEMENTS, Settings
from tracekit.units import MIB

RULE = "older.model-state"
WHY = "Part of a trace's opening total, inferred from the gradients seen and the fixed ratios of model state."

# Recorded sizes are rounded up, so a true layout can exceed the total by a little.
_TOLERANCE = 1.01
_ADAM = r"^Optimizer\.step#\w*(Adam|Lamb)"


@dataclass(frozen=True)
class Layout:
    parts: dict[str, int]
    assumption: str | None = None


def split_opening_total(table: pl.DataFrame, capture: Capture, settings: Settings) -> tuple[pl.DataFrame, str | None]:
    """`table` with its row for the opening total divided, and any assumption that this took."""
    is_total = ~r.RECORDED & r.NEVER_FREED & pl.col("address").is_null() & r.labelled(cat.BEFORE_CAPTURE)
    row = table.filter(is_total)
    if row.height != 1:
        return table, None
    total = row["size"][0]
    layout = _layout(table, capture, settings, total)
    if not layout or not 0 < sum(layout.parts.values()) <= total * _TOLERANCE:
        return table, None
    scale = min(1, total / sum(layout.parts.values()))
    parts = {category: int(size * scale) for category, size in layout.parts.items() if size > 0}
    rows = [
        row.with_columns(size=pl.lit(size, pl.Int64), category=pl.lit(name), rule=pl.lit(RULE))
        for name, size in parts.items()
    ]
    rest = row.with_columns(size=pl.lit(total - sum(parts.values()), pl.Int64)).filter(r.SIZE > 0)
    return pl.concat([*rows, rest, table.filter(~is_total)]), layout.assumption


def _layout(table: pl.DataFrame, capture: Capture, settings: Settings, total: int) -> Layout | None:
    def recorded(category: str) -> int:
        return bytes_of(table.filter(r.labelled(category) & r.RECORDED & r.NEVER_FREED))

    uses_adam = capture.spans["name"].unique().cast(pl.String).str.contains(_ADAM).any()
    moments = 2 * (uses_adam and not recorded(cat.OPTIMIZER_STATE))
    if settings.framework != DEEPSPEED:
        # Gradients that outlive backward mirror the trained weights, except FSDP's, which may be narrower.
        kept = r.labelled(cat.GRADIENT) & r.RECORDED & r.IN_BACKWARD & r.OUTLIVES_PHASE & ~r.INTERRUPTED
        weights = _largest_sum(table.filter(kept), "micro_step")
        buckets = weights * (settings.framework == DDP and not recorded(cat.COMM_BUFFER))
        return Layout({cat.PARAMETER: weights, cat.OPTIMIZER_STATE: moments * weights, cat.COMM_BUFFER: buckets})
    if settings.offload_optimizer or settings.offload_param or capture.half_precision is False:
        return None
    # The step reads one fp32 gradient per master weight.
    masters = _largest_sum(table.filter(r.labelled(cat.GRADIENT) & r.IN_OPTIMIZER & r.ENTERS_STEP), "step")
    parts = {cat.MASTER_WEIGHT: masters, cat.OPTIMIZER_STATE: moments * masters}
    if settings.zero_stage != 3:
        return Layout(parts | {cat.PARAMETER: masters // 2 * (settings.world_size or 0)}) if masters else None
    configured = settings.config.reduce_bucket_size if settings.config else None
    if not masters:
        return _zero3_before_first_step(table, capture, settings, total, configured)
    parts |= {cat.PARAMETER: masters // 2, cat.GRADIENT: masters // 2}
    rest = total - sum(parts.values())
    return Layout(parts | {cat.COMM_BUFFER: 2 * configured if configured else _round_bucket(rest)})


def _largest_sum(rows: pl.DataFrame, per: str) -> int:
    return max(rows.group_by(per).agg(r.SIZE.sum())["size"], default=0)


def _round_bucket(rest: int) -> int:
    """The bucket, if what is left is a round setting plus perhaps the two workspaces."""
    for workspaces in (0, 64 * MIB, 2 * 8_519_680):
        size = round(rest - workspaces, -7)
        if size > 0 and abs(rest - workspaces - size) < 3 * MIB:
            return size
    return 0


def _zero3_before_first_step(
    table: pl.DataFrame, capture: Capture, settings: Settings, total: int, configured: int | None
) -> Layout | None:
    """A job that has not stepped yet holds 2 + 2 + 4 bytes per element of its shard, and the bucket."""
    first_ever = table.select(r.SAW_FIRST_PASS).item()
    bucket = 2 * (configured or DEFAULT_BUCKET_ELEMENTS)
    shards = (total - bucket) // 4
    gathered = bytes_of(
        table.filter(
            pl.col("rule").is_in(["zero3.gathered", "zero3.gathered-by-operator"]),
            r.IN_FORWARD,
            pl.col("micro_step") == 0,
        )
    )
    # The shards must at least cover what was gathered from them; with offload they would not.
    if (
        not (first_ever and capture.half_precision and settings.world_size)
        or shards * settings.world_size < 0.9 * gathered
        or not gathered
    ):
        return None
    return Layout(
        {cat.MASTER_WEIGHT: 2 * shards, cat.PARAMETER: shards, cat.GRADIENT: shards, cat.COMM_BUFFER: bucket},
        None if configured else "the default reduce_bucket_size and no offload",
    )
