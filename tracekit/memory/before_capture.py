"""Guesses what the memory that was allocated before a trace began is made of.

A trace gives those bytes only as one total. Weights, gradients and optimizer state stand in fixed ratios, so the
gradients that the trace does see suggest a layout. A layout is accepted only if it fits inside the total, and what
nothing explains stays `before_capture`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import polars as pl

from tracekit.allocator.sizes import CUBLAS_WORKSPACES
from tracekit.evidence.capture import Capture
from tracekit.evidence.job import JobFacts
from tracekit.evidence.spans import named
from tracekit.frameworks.deepspeed import config_keys, sizing
from tracekit.frameworks.predicates import (
    ENTERS_STEP,
    IN_BACKWARD,
    IN_FORWARD,
    IN_OPTIMIZER,
    INTERRUPTED,
    NEVER_FREED,
    OUTLIVES_PHASE,
    RECORDED,
    SAW_FIRST_PASS,
    SIZE,
    has_role,
    label_columns,
    labelled,
)
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.model_size import Weights
from tracekit.scenario import Scenario
from tracekit.units import MIB
from tracekit.vocabulary import categories
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.labels import Basis, Label, Role, Scaling
from tracekit.vocabulary.optimizers import ADAM_MOMENTS

RULE = "older.model-state"
WHY = "Part of a trace's opening total, inferred from the gradients seen and the fixed ratios of model state."

# All of these thresholds are chosen, not measured.
# Recorded sizes are rounded up, so a true layout can exceed the total by a little.
_TOLERANCE = 1.01
# What a step makes anew is only scalars up to this size, or up to the total divided by this if that is less.
_SCALARS_BYTES = MIB
_SCALARS_DIVISOR = 100
# What is left over is taken for a bucket only from this many elements on, since small round numbers lie close together.
_MIN_BUCKET_ELEMENTS = 10**7
# It may miss the round size by the rounding of blocks and a part of the state, but by only a part of the bucket.
_BUCKET_SLACK_BYTES = 3 * MIB
_STATE_SLACK_DIVISOR = 100
_BUCKET_SLACK_DIVISOR = 20
# The shards of all ranks must cover this share of the gathered blocks, which are rounded up.
_COVERED_SHARE = 0.9

_ADAM = r"^Optimizer\.step#\w*(Adam|Lamb)"
_ONE_MOMENT = r"^Optimizer\.step#\w*(SGD|Lion|RMSprop|Adagrad|Muon)"

# What a layout leaves over is a difference of rounded sizes, so it matches only roughly. These tolerances are chosen.
# It may miss two workspaces by the size of one divided by this.
_WORKSPACE_TOLERANCE_DIVISOR = 4
# It may miss any other size by a tenth of that size, plus 2 MiB.
_TOLERANCE_DIVISOR = 10
_TOLERANCE_BYTES = 2 * MIB


@dataclass(frozen=True)
class _Layout:
    """One way to divide the total: bytes by category, and any setting that had to be assumed for it."""

    parts: dict[str, int]
    assumption: str | None = None


def split_before_capture(
    table: pl.DataFrame, capture: Capture, facts: JobFacts, weights: Weights
) -> tuple[pl.DataFrame, str | None]:
    """Returns `table` with its one row for the bytes older than the trace divided by category, and any assumption."""
    is_total = ~RECORDED & NEVER_FREED & pl.col("address").is_null() & labelled(categories.BEFORE_CAPTURE)
    row = table.filter(is_total)
    if row.height != 1:
        return table, None
    total = row["size"][0]
    # cuBLAS's workspaces are in the total unless the capture saw them made.
    workspace_totals = (0,) if table.select(SAW_FIRST_PASS).item() else _possible_workspaces(capture)
    layouts = (
        _from_gradients(table, capture, facts, total, workspace_totals),
        _bf16_optimizer(table, facts, weights, total - min(workspace_totals)),
        _by_formula(facts, weights, total, workspace_totals),
    )
    layout = next((one for one in layouts if one and 0 < sum(one.parts.values()) <= total * _TOLERANCE), None)
    if not layout:
        return table, None
    scale = min(1, total / sum(layout.parts.values()))
    parts = {category: int(size * scale) for category, size in layout.parts.items() if size > 0}
    rest = total - sum(parts.values())
    for category, size in _explain_rest(rest, parts, capture, facts, weights, min(workspace_totals)).items():
        parts[category] = parts.get(category, 0) + size
    rows = [
        row.with_columns(size=pl.lit(size, pl.Int64), **label_columns(_label(name, facts)))
        for name, size in parts.items()
    ]
    left = row.with_columns(size=pl.lit(total - sum(parts.values()), pl.Int64)).filter(SIZE > 0)
    return pl.concat([*rows, left, table.filter(~is_total)]), layout.assumption


def _label(category: str, facts: JobFacts) -> Label:
    if category != categories.COMM_BUFFER:
        return Label(RULE, category, basis=Basis.PATTERN)
    # Of the buffers that stay between steps, only ZeRO-3's is sized by a setting.
    role = Role.BUCKET if facts.zero_stage == 3 else Role.PLAIN
    return Label(RULE, category, role, Scaling.BUCKETS, Basis.PATTERN)


def _from_gradients(
    table: pl.DataFrame, capture: Capture, facts: JobFacts, total: int, workspace_totals: Sequence[int]
) -> _Layout | None:
    """Sizes the model state from the gradients that the trace saw made."""

    def recorded(category: str) -> bool:
        """Tells whether the trace saw a category made, beyond scalars such as step counts that each step renews."""
        made = bytes_of(table.filter(labelled(category) & RECORDED & NEVER_FREED))
        return made > min(_SCALARS_BYTES, total // _SCALARS_DIVISOR)

    uses_adam = capture.spans["name"].unique().cast(pl.String).str.contains(_ADAM).any()
    moments = ADAM_MOMENTS if uses_adam and not recorded(categories.OPTIMIZER_STATE) else 0
    if facts.strategy != DEEPSPEED:
        # Gradients that outlive backward mirror the trained weights. Under FSDP only their shards do.
        kept = labelled(categories.GRADIENT) & RECORDED & IN_BACKWARD & OUTLIVES_PHASE & ~INTERRUPTED
        shards = table.filter(RECORDED, has_role(Role.GRADIENT_SHARD))
        weights = _largest_sum(shards if shards.height else table.filter(kept), "micro_step")
        buckets = weights if facts.state_model.has_whole_buckets and not recorded(categories.COMM_BUFFER) else 0
        return _Layout(
            {
                categories.PARAMETER: weights,
                categories.OPTIMIZER_STATE: moments * weights,
                categories.COMM_BUFFER: buckets,
            }
        )
    return _deepspeed_layout(table, capture, facts, total, workspace_totals, moments)


def _deepspeed_layout(
    table: pl.DataFrame, capture: Capture, facts: JobFacts, total: int, workspace_totals: Sequence[int], moments: int
) -> _Layout | None:
    """Sizes the state of a 16-bit job without offload from its fp32 master weights, each with `moments` moments."""
    if facts.offload_optimizer or facts.offload_param or capture.half_precision is False:
        return None
    # The step reads one fp32 gradient per master weight.
    masters = _largest_sum(table.filter(labelled(categories.GRADIENT) & IN_OPTIMIZER & ENTERS_STEP), "step")
    parts = {categories.MASTER_WEIGHT: masters, categories.OPTIMIZER_STATE: moments * masters}
    if facts.zero_stage != 3:
        ranks = 1 if facts.zero_stage == 0 else facts.world_size or 0
        return _Layout(parts | {categories.PARAMETER: masters // 2 * ranks}) if masters else None
    configured = facts.config.reduce_bucket_size if facts.config else None
    if not masters:
        return _zero3_before_first_step(table, capture, facts, total, configured)
    parts |= {categories.PARAMETER: masters // 2, categories.GRADIENT: masters // 2}
    return _Layout(
        parts
        | {categories.COMM_BUFFER: 2 * configured if configured else _round_bucket(total, parts, 2, workspace_totals)}
    )


def _bf16_optimizer(table: pl.DataFrame, facts: JobFacts, weights: Weights, room: int) -> _Layout | None:
    """Sizes the state of DeepSpeed's BF16 optimizer.

    Its step makes no gradients, since it keeps them whole in 32 bits. It shards its state at stage 0 too.
    """
    if facts.zero_stage not in (0, 1) or facts.offload_optimizer or facts.weight_bytes != 2:
        return None
    in_step = table.filter(IN_OPTIMIZER & RECORDED)
    makes_gradients = bytes_of(in_step.filter(labelled(categories.GRADIENT))) > _SCALARS_BYTES
    if in_step.is_empty() or makes_gradients:
        return None
    parameters = weights.trained_elements or weights.trained_bytes // 2
    parts = sizing.on_gpu(
        Scenario(parameters=parameters, world_size=facts.world_size or 1, zero_stage=1, fp32_gradients=True)
    )
    # Some releases zero the 16-bit gradients in place, and so keep those too.
    if sum(parts.values()) + 2 * parameters <= room * _TOLERANCE:
        parts[categories.GRADIENT] += 2 * parameters
    return _Layout(parts)


def _by_formula(facts: JobFacts, weights: Weights, total: int, workspace_totals: Sequence[int]) -> _Layout | None:
    """Returns the layout by DeepSpeed's formulas that fits the total best.

    With offload or fp32 weights the step shows no masters, and the model's size must come from its gradients.
    """
    config, stage = facts.config, facts.zero_stage
    width = weights.element_bytes() or facts.weight_bytes
    if facts.strategy != DEEPSPEED or stage is None or not weights.trained_bytes:
        return None
    is_offloaded = bool(facts.offload_optimizer)
    layouts = []
    for size, offload_param in product(
        [width] if width else [2, 4], [config.offload_param] if config else [False, True]
    ):
        parameters = weights.trained_elements or weights.trained_bytes // size
        job = Scenario(
            parameters=parameters,
            weight_bytes=size,
            world_size=facts.world_size or 1,
            zero_stage=stage,
            offload_optimizer=is_offloaded,
            offload_param=offload_param,
        )
        parts = sizing.on_gpu(job)
        if stage == 3:
            elements = config.reduce_bucket_size if config else None
            parts[categories.COMM_BUFFER] = (
                size * elements if elements else _round_bucket(total, parts, size, workspace_totals)
            )
        else:  # gradients are made anew in each pass, and offload stages them in a buffer that fits the largest
            parts |= {
                categories.GRADIENT: 0,
                categories.COMM_BUFFER: weights.largest_bytes if is_offloaded else 0,
            }
        if not (offload_param and stage != 3) and sum(parts.values()) <= total * _TOLERANCE:
            layouts.append(_Layout(parts))

    def unexplained(layout: _Layout) -> int:
        return min(abs(total - sum(layout.parts.values()) - workspaces) for workspaces in workspace_totals)

    return min(layouts, key=unexplained, default=None)


def _possible_workspaces(capture: Capture) -> tuple[int, ...]:
    """Returns what cuBLAS's two workspaces may take together. torch makes the larger size on Hopper."""
    is_hopper = re.search(r"\bG?H\d+\b", capture.gpu_model or "")
    return tuple(2 * size for size in ([max(CUBLAS_WORKSPACES)] if is_hopper else CUBLAS_WORKSPACES))


def _largest_sum(rows: pl.DataFrame, per: str) -> int:
    return max(rows.group_by(per).agg(SIZE.sum())["size"], default=0)


def _round_bucket(total: int, state: dict[str, int], width: int, workspace_totals: Sequence[int]) -> int:
    """Returns the bytes that `state` and the workspaces leave, if they are a round bucket size such as 5e8, else 0."""
    known = sum(state.values())
    for workspaces in workspace_totals:
        rest = total - known - workspaces
        size = width * int(float(f"{max(rest, 0) / width:.0e}"))
        slack = min(_BUCKET_SLACK_BYTES + known // _STATE_SLACK_DIVISOR, size // _BUCKET_SLACK_DIVISOR)
        if size >= _MIN_BUCKET_ELEMENTS * width and abs(rest - size) < slack:
            return size
    return 0


def _zero3_before_first_step(
    table: pl.DataFrame, capture: Capture, facts: JobFacts, total: int, configured: int | None
) -> _Layout | None:
    """Sizes a job that has not stepped yet: it holds 2 + 2 + 4 bytes per element of its shard, and the bucket."""
    first_ever = table.select(SAW_FIRST_PASS).item()
    bucket = 2 * (configured or int(config_keys.DEFAULTS[config_keys.BUCKET]))
    shards = (total - bucket) // 4
    gathered = bytes_of(
        table.filter(
            labelled(categories.PARAMETER_GATHERED) & ~has_role(Role.GATHER_BUFFER),
            IN_FORWARD,
            pl.col("micro_step") == 0,
        )
    )
    # The shards must at least cover what was gathered from them; with offload they would not.
    if (
        not (first_ever and capture.half_precision and facts.world_size)
        or shards * facts.world_size < _COVERED_SHARE * gathered
        or not gathered
    ):
        return None
    return _Layout(
        {
            categories.MASTER_WEIGHT: 2 * shards,
            categories.PARAMETER: shards,
            categories.GRADIENT: shards,
            categories.COMM_BUFFER: bucket,
        },
        None if configured else "the default reduce_bucket_size and no offload",
    )


def _explain_rest(
    rest: int, state: dict[str, int], capture: Capture, facts: JobFacts, weights: Weights, workspaces: int
) -> dict[str, int]:
    """Returns the categories of the `rest` that a layout leaves over, as far as its size suggests any.

    It may be cuBLAS's workspaces, a momentum buffer, fp32 gradients or frozen weights. `workspaces` is the least that
    cuBLAS's must take, or 0 if the trace saw them made.
    """
    if workspaces and (exact := _only_workspaces(rest)):
        return {categories.WORKSPACE: exact}
    if rest <= workspaces:  # the state was sized from blocks that are rounded up, and may have taken a part
        return {categories.WORKSPACE: rest} if rest > workspaces / 2 else {}
    rest -= workspaces
    found = {categories.WORKSPACE: workspaces}
    stepped = state.get(categories.MASTER_WEIGHT) or state.get(categories.PARAMETER, 0)
    has_moment = categories.OPTIMIZER_STATE not in state and named(capture.spans, _ONE_MOMENT).height
    config = facts.config
    accumulates_in_fp32 = config and config.stage in (0, 1) and config.get(config_keys.ACCUMULATION_TYPE) == "fp32"
    if has_moment and _is_about(rest, stepped):
        found[categories.OPTIMIZER_STATE] = min(rest, stepped)
    elif accumulates_in_fp32 and _is_about(rest, 4 * weights.trained_elements):
        found[categories.GRADIENT] = min(rest, 4 * weights.trained_elements)
    elif not facts.offload_param:
        # Quantised weights take less than their shapes say.
        found[categories.PARAMETER] = min(rest, _frozen_bytes(capture, facts, weights))
    return {category: size for category, size in found.items() if size}


def _only_workspaces(rest: int) -> int:
    """Returns the bytes of two workspaces, forward's and backward's, if `rest` is about that, and else 0."""
    for size in CUBLAS_WORKSPACES:
        if abs(rest - 2 * size) < size / _WORKSPACE_TOLERANCE_DIVISOR:
            return min(rest, 2 * size)
    return 0


def _is_about(rest: int, size: int) -> bool:
    return abs(rest - size) < size / _TOLERANCE_DIVISOR + _TOLERANCE_BYTES


def _frozen_bytes(capture: Capture, facts: JobFacts, weights: Weights) -> int:
    width = facts.weight_bytes or (2 if capture.half_precision else 4)
    if facts.shards_weights:
        return width * weights.frozen_elements // facts.world_size if facts.world_size else 0
    return width * weights.frozen_elements
