"""The few facts about a device's memory that findings and diffs need, small enough to keep for every rank."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.lifetimes import NEVER, bytes_of, live_at
from tracekit.memory import Memory
from tracekit.oom.cause import Composition, compose
from tracekit.rules.categories import older_total
from tracekit.rules.categories import rule as r
from tracekit.stacks import Kind, is_model_code
from tracekit.weights import Weights

BUCKET_RULES = ("zero.bucket", "zero3.bucket", "zero.bucket-by-order", "zero.bucket-by-size", "older.bucket")
_SITES_KEPT = 120
_STEPS_KEPT = 50


class SiteBytes(NamedTuple):
    category: str
    file: str  # its name without its folder; empty for an operator, or where nothing is known
    function: str
    line: int
    label: str
    size: int


@dataclass(frozen=True)
class Buckets:
    """DeepSpeed's reduction buckets."""

    each: int
    count: int

    @property
    def size(self) -> int:
        return self.each * self.count


@dataclass(frozen=True)
class Footprint:
    composition: Composition  # of the peak
    sites: tuple[SiteBytes, ...]  # likewise; the largest
    highs: dict[str, int]  # the most of each category at any time
    after_backward: dict[str, int]  # as the last backward pass ends
    kept_gradients: int  # of those, without the ones that only wait for another stream to be done with them
    most_gradients: int  # whole ones, before ZeRO-1 reduces them
    step_peaks: tuple[int, ...]
    micro_steps: int
    optimizer_steps: int
    buckets: Buckets | None
    weights: Weights
    model_files: frozenset[str]
    rounded_sizes: bool
    inferred: bool  # no stacks or operators stand behind the categories


def take_footprint(memory: Memory) -> Footprint:
    peak, steps, table = memory.lifetimes.peak(), memory.steps, memory.table
    forwards, ends = steps.starts(s.FORWARD), steps.starts(s.OPTIMIZER)
    levels = memory.lifetimes.allocated
    backward_end = ends[-1] - 1 if ends else memory.lifetimes.events.height - 1
    gradients = table.filter(r.labelled(cat.GRADIENT), ~pl.col("failed"), ~(r.RECORDED & r.IN_OPTIMIZER))
    kept = gradients.filter(live_at(backward_end), pl.col("freed") > backward_end)
    return Footprint(
        composition=compose(memory, peak),
        sites=_sites(memory, memory.live(peak)),
        highs=_highs(table.filter(~pl.col("failed"))),
        after_backward=memory.by_category(backward_end),
        kept_gradients=bytes_of(kept),
        most_gradients=min(_highs(gradients).get(cat.GRADIENT, 0), memory.weights.trained_bytes),
        # The first step has no optimizer state yet.
        step_peaks=tuple(int(levels[a + 1 : b + 1].top_k(1).sum()) for a, b in pairwise(ends[-_STEPS_KEPT:])),
        micro_steps=len(forwards),
        optimizer_steps=len(ends),
        buckets=_buckets(memory),
        weights=memory.weights,
        model_files=_model_files(memory),
        rounded_sizes=memory.capture.rounded_sizes,
        inferred=steps.from_rhythm,
    )


def changes(rows: pl.DataFrame) -> pl.LazyFrame:
    """Each gain and loss of bytes, in order."""
    blocks = rows.lazy().select("born", "released", "size", pl.col("category").cast(pl.Categorical))
    gains = blocks.select("category", at="born", change="size")
    losses = blocks.filter(pl.col("released") != NEVER).select("category", at="released", change=-r.SIZE)
    return pl.concat([losses, gains]).sort("at", maintain_order=True)


def _highs(rows: pl.DataFrame) -> dict[str, int]:
    highs = changes(rows).group_by("category").agg(pl.col("change").cum_sum().max()).collect()
    return dict(sorted(highs.iter_rows()))


def _sites(memory: Memory, live: pl.DataFrame) -> tuple[SiteBytes, ...]:
    stacks, totals = memory.capture.stacks, dict[tuple[str, str, str, int], tuple[str, int]]()
    by_stack = live.group_by("stack", "category").agg(r.SIZE.sum()).sort("size", "stack", "category", descending=True)
    for stack, category, size in by_stack.iter_rows():
        frame, label = stacks.site_frames(stack)[0], stacks.site(stack) or ""
        key = (category, frame.file.rpartition("/")[2], frame.name, frame.line) if frame else (category, "", label, 0)
        first_label, earlier = totals.get(key, (label, 0))
        totals[key] = first_label, earlier + size
    sites = [SiteBytes(*key, *found) for key, found in totals.items()]
    return tuple(sorted(sites, key=lambda site: (-site.size, site))[:_SITES_KEPT])


def _buckets(memory: Memory) -> Buckets | None:
    rule, config = pl.col("rule"), memory.settings.config
    rows = memory.table.filter(r.labelled(cat.COMM_BUFFER))
    elements = config.reduce_bucket_size if config else None
    as_set = r.SIZE.is_in([2 * elements, 4 * elements] if elements else []) | (r.SIZE % 1_000_000 == 0)
    inferred = (rule == older_total.RULE) & (memory.settings.zero_stage == 3)
    rows = rows.filter(
        rule.is_in(BUCKET_RULES) | inferred | (rule.is_in(["deepspeed.resident-buffer", "owned.comm_buffer"]) & as_set)
    )
    rows = rows.filter(r.SIZE.max() * 0.9 < r.SIZE)
    if not bytes_of(rows):
        return None
    each = min(rows["size"])
    # A bucket that was wanted and refused counts too.
    at_once = _highs(rows.with_columns(released=pl.when("failed").then(NEVER).otherwise("released")))
    return Buckets(each, max(1, round(at_once[cat.COMM_BUFFER] / each)))


def _model_files(memory: Memory) -> frozenset[str]:
    stacks = memory.capture.stacks
    used = memory.table.filter(r.IN_FORWARD & r.labelled(cat.ACTIVATION))["stack"].unique()
    frames = {frame for stack in used for frame in stacks[stack] if frame.kind is Kind.PYTHON}
    return frozenset(frame.file.rpartition("/")[2] for frame in frames if is_model_code(frame))
