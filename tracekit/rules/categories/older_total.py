"""Memory that a trace knows only as a total, divided by the fixed ratios of model state.

Each layout is accepted only if it fits inside the total. What it leaves over stays `before_capture`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import polars as pl

from tracekit import categories as cat
from tracekit import ds_config as ds
from tracekit import sizing
from tracekit.allocator import CUBLAS_WORKSPACES
from tracekit.capture import Capture
from tracekit.lifetimes import bytes_of
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.older_rest import explain_rest
from tracekit.settings import DDP, DEEPSPEED, Settings
from tracekit.timing.claims import host_optimizer
from tracekit.units import MIB
from tracekit.weights import Weights

RULE = "older.model-state"
WHY = "Part of a trace's opening total, inferred from the gradients seen and the fixed ratios of model state."

# Recorded sizes are rounded up, so a true layout can exceed the total by a little.
_TOLERANCE = 1.01
_ADAM = r"^Optimizer\.step#\w*(Adam|Lamb)"


@dataclass(frozen=True)
class Layout:
    parts: dict[str, int]
    assumption: str | None = None


def split_opening_total(
    table: pl.DataFrame, capture: Capture, settings: Settings, weights: Weights
) -> tuple[pl.DataFrame, str | None]:
    """`table` with its row for the opening total divided, and any assumption that this took."""
    is_total = ~r.RECORDED & r.NEVER_FREED & pl.col("address").is_null() & r.labelled(cat.BEFORE_CAPTURE)
    row = table.filter(is_total)
    if row.height != 1:
        return table, None
    total = row["size"][0]
    if not settings.config and settings.framework == DEEPSPEED and host_optimizer(capture):
        settings = replace(settings, offload_optimizer=True)
    # cuBLAS's workspaces are in the total unless the capture saw them made.
    spaces = (0,) if table.select(r.SAW_FIRST_PASS).item() else _possible_workspaces(capture)
    layouts = (
        _layout(table, capture, settings, total, spaces),
        _bf16_optimizer(table, settings, weights, total - min(spaces)),
        _by_formula(settings, weights, total, spaces),
    )
    layout = next((one for one in layouts if one and 0 < sum(one.parts.values()) <= total * _TOLERANCE), None)
    if not layout:
        return table, None
    scale = min(1, total / sum(layout.parts.values()))
    parts = {category: int(size * scale) for category, size in layout.parts.items() if size > 0}
    rest = total - sum(parts.values())
    for category, size in explain_rest(rest, parts, capture, settings, weights, min(spaces)).items():
        parts[category] = parts.get(category, 0) + size
    rows = [
        row.with_columns(size=pl.lit(size, pl.Int64), category=pl.lit(name), rule=pl.lit(RULE))
        for name, size in parts.items()
    ]
    left = row.with_columns(size=pl.lit(total - sum(parts.values()), pl.Int64)).filter(r.SIZE > 0)
    return pl.concat([*rows, left, table.filter(~is_total)]), layout.assumption


def _layout(
    table: pl.DataFrame, capture: Capture, settings: Settings, total: int, spaces: Sequence[int]
) -> Layout | None:
    def recorded(category: str) -> bool:
        """A few scalars, such as step counts, are made anew in every step."""
        made = bytes_of(table.filter(r.labelled(category) & r.RECORDED & r.NEVER_FREED))
        return made > min(MIB, total // 100)

    uses_adam = capture.spans["name"].unique().cast(pl.String).str.contains(_ADAM).any()
    moments = 2 * (uses_adam and not recorded(cat.OPTIMIZER_STATE))
    if settings.framework != DEEPSPEED:
        # Gradients that outlive backward mirror the trained weights. Under FSDP only their shards do.
        kept = r.labelled(cat.GRADIENT) & r.RECORDED & r.IN_BACKWARD & r.OUTLIVES_PHASE & ~r.INTERRUPTED
        shards = table.filter(r.RECORDED, rule="fsdp.gradient-shard")
        weights = _largest_sum(shards if shards.height else table.filter(kept), "micro_step")
        buckets = weights * (settings.framework == DDP and not recorded(cat.COMM_BUFFER))
        return Layout({cat.PARAMETER: weights, cat.OPTIMIZER_STATE: moments * weights, cat.COMM_BUFFER: buckets})
    if settings.offload_optimizer or settings.offload_param or capture.half_precision is False:
        return None
    # The step reads one fp32 gradient per master weight.
    masters = _largest_sum(table.filter(r.labelled(cat.GRADIENT) & r.IN_OPTIMIZER & r.ENTERS_STEP), "step")
    parts = {cat.MASTER_WEIGHT: masters, cat.OPTIMIZER_STATE: moments * masters}
    if settings.zero_stage != 3:
        ranks = 1 if settings.zero_stage == 0 else settings.world_size or 0
        return Layout(parts | {cat.PARAMETER: masters // 2 * ranks}) if masters else None
    configured = settings.config.reduce_bucket_size if settings.config else None
    if not masters:
        return _zero3_before_first_step(table, capture, settings, total, configured)
    parts |= {cat.PARAMETER: masters // 2, cat.GRADIENT: masters // 2}
    return Layout(parts | {cat.COMM_BUFFER: 2 * configured if configured else _round_bucket(total, parts, 2, spaces)})


def _bf16_optimizer(table: pl.DataFrame, settings: Settings, weights: Weights, room: int) -> Layout | None:
    """Its step makes no gradients, since it keeps them whole in 32 bits. It shards its state at stage 0 too."""
    if settings.zero_stage not in (0, 1) or settings.offload_optimizer or settings.weight_bytes != 2:
        return None
    in_step = table.filter(r.IN_OPTIMIZER & r.RECORDED)
    makes_gradients = bytes_of(in_step.filter(r.labelled(cat.GRADIENT))) > MIB
    if in_step.is_empty() or makes_gradients:
        return None
    parameters = weights.trained_elements or weights.trained_bytes // 2
    parts = sizing.on_gpu(sizing.Plan(parameters, settings.world_size or 1, 1, fp32_gradients=True))
    # Some releases zero the 16-bit gradients in place, and so keep those too.
    if sum(parts.values()) + 2 * parameters <= room * _TOLERANCE:
        parts[cat.GRADIENT] += 2 * parameters
    return Layout(parts)


def _by_formula(settings: Settings, weights: Weights, total: int, spaces: Sequence[int]) -> Layout | None:
    """With offload or fp32 weights the step shows no masters, and the model's size must come from its gradients."""
    config, stage = settings.config, settings.zero_stage
    width = weights.element_bytes() or settings.weight_bytes
    if settings.framework != DEEPSPEED or stage is None or not weights.trained_bytes:
        return None
    layouts = []
    for size, offload_param in product(
        [width] if width else [2, 4], [config.offload_param] if config else [False, True]
    ):
        parameters = weights.trained_elements or weights.trained_bytes // size
        plan = sizing.Plan(parameters, settings.world_size or 1, stage, size, settings.offload_optimizer, offload_param)
        parts = sizing.on_gpu(plan)
        if stage == 3:
            elements = config.reduce_bucket_size if config else None
            parts[cat.COMM_BUFFER] = size * elements if elements else _round_bucket(total, parts, size, spaces)
        else:  # gradients are made anew in each pass, and offload stages them in a buffer that fits the largest
            parts |= {cat.GRADIENT: 0, cat.COMM_BUFFER: weights.largest_bytes * settings.offload_optimizer}
        if not (offload_param and stage != 3) and sum(parts.values()) <= total * _TOLERANCE:
            layouts.append(Layout(parts))

    def misfit(layout: Layout) -> int:
        return min(abs(total - sum(layout.parts.values()) - workspaces) for workspaces in spaces)

    return min(layouts, key=misfit, default=None)


def _possible_workspaces(capture: Capture) -> tuple[int, ...]:
    """torch makes the larger size on Hopper."""
    is_hopper = re.search(r"\bG?H\d+\b", capture.gpu_model or "")
    return tuple(2 * size for size in ([max(CUBLAS_WORKSPACES)] if is_hopper else CUBLAS_WORKSPACES))


def _largest_sum(rows: pl.DataFrame, per: str) -> int:
    return max(rows.group_by(per).agg(r.SIZE.sum())["size"], default=0)


def _round_bucket(total: int, state: dict[str, int], width: int, spaces: Sequence[int]) -> int:
    """The bucket, if what `state` and the workspaces leave is a setting that someone would write, such as 5e8."""
    known = sum(state.values())
    for workspaces in spaces:
        rest = total - known - workspaces
        size = width * int(float(f"{max(rest, 0) / width:.0e}"))
        if size >= 10**7 * width and abs(rest - size) < min(3 * MIB + known // 100, size // 20):
            return size
    return 0


def _zero3_before_first_step(
    table: pl.DataFrame, capture: Capture, settings: Settings, total: int, configured: int | None
) -> Layout | None:
    """A job that has not stepped yet holds 2 + 2 + 4 bytes per element of its shard, and the bucket."""
    first_ever = table.select(r.SAW_FIRST_PASS).item()
    bucket = 2 * (configured or int(ds.DEFAULTS[ds.BUCKET]))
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
