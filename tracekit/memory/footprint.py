"""The few facts about a device's memory that findings and diffs need, small enough to keep for every rank."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from tracekit.evidence.capture import Contents
from tracekit.evidence.stacks import is_model_code
from tracekit.frameworks.predicates import IN_FORWARD, IN_OPTIMIZER, RECORDED, SIZE, has_role, labelled
from tracekit.lifetimes.replay import bytes_of, live_at
from tracekit.memory.composition import Composition, compose
from tracekit.memory.holders import Holder
from tracekit.memory.labelled import Memory
from tracekit.memory.model_size import Weights
from tracekit.memory.models import Model, summarise_models
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.frames import Kind
from tracekit.vocabulary.instants import NEVER
from tracekit.vocabulary.labels import Role

# These limits are chosen to keep a footprint small, since every rank has one.
_SITES_KEPT = 120
_STEPS_KEPT = 50
# People write round bucket sizes, and buckets of one setting are nearly equal. Both figures are chosen.
_ROUND_BYTES = 1_000_000
_SAME_BUCKET_SHARE = 0.9


class BytesByLine(NamedTuple):
    category: str
    file: str  # its name without its folder; empty for an operator, or where nothing is known
    function: str
    line: int
    label: str
    size: int


@dataclass(frozen=True)
class MeasuredBuckets:
    """DeepSpeed's reduction buckets."""

    each: int
    count: int

    @property
    def size(self) -> int:
        return self.each * self.count


@dataclass(frozen=True)
class Footprint:
    """A summary of one device's memory, which outlives its table."""

    composition: Composition  # at the peak
    sites: tuple[BytesByLine, ...]  # the lines that hold most at the peak
    category_peaks: dict[str, int]  # the most of each category at any time
    after_backward: dict[str, int]  # bytes by category as the last backward pass ends
    kept_gradients: int  # the gradients' bytes then, less those that are freed and wait for another stream
    most_gradients: int  # the most bytes of gradients at once, as before ZeRO-1 reduces them
    step_peaks: tuple[int, ...]
    micro_steps: int
    optimizer_steps: int
    buckets: MeasuredBuckets | None
    weights: Weights
    model_files: frozenset[str]
    activity_peaks: dict[Activity, int]  # in the order that the activities first occur
    models: tuple[Model, ...]  # at the failure, or else at the peak
    contents: Contents
    inferred: bool  # no stacks or operators stand behind the categories
    holders: tuple[Holder, ...] = ()  # at the recorder's fullest walk


def take_footprint(memory: Memory) -> Footprint:
    peak, steps, table = memory.lifetimes.peak(), memory.steps, memory.table
    forwards, ends = steps.starts(phases.FORWARD), steps.starts(phases.OPTIMIZER)
    backward_end = ends[-1] - 1 if ends else memory.lifetimes.events.height - 1
    gradients = table.filter(labelled(categories.GRADIENT), ~pl.col("failed"), ~(RECORDED & IN_OPTIMIZER))
    kept = gradients.filter(live_at(backward_end), pl.col("freed") > backward_end)
    return Footprint(
        composition=compose(memory, peak),
        sites=_sites(memory, memory.live(peak)),
        category_peaks=_highs(table.filter(~pl.col("failed"))),
        after_backward=memory.by_category(backward_end),
        kept_gradients=bytes_of(kept),
        most_gradients=min(_highs(gradients).get(categories.GRADIENT, 0), memory.weights.trained_bytes),
        # The first step has no optimizer state yet.
        step_peaks=tuple(
            _peaks_between(memory, *step).get(Activity.TRAINING, 0) for step in pairwise(ends[-_STEPS_KEPT:])
        ),
        # A job that never trains has only its other passes to count.
        micro_steps=sum(memory.activities.at(start) not in OUTSIDE_TRAINING for start in forwards) or len(forwards),
        optimizer_steps=len(ends),
        buckets=_buckets(memory),
        weights=memory.weights,
        model_files=_model_files(memory),
        activity_peaks=_peaks_between(memory, 0, memory.lifetimes.events.height),
        models=summarise_models(memory, peak if steps.fatal_oom is None else steps.fatal_oom),
        contents=memory.capture.contents,
        inferred=steps.inferred_from_lifetimes,
        holders=memory.walked.holders_at_fullest_walk(),
    )


def _peaks_between(memory: Memory, first: int, end: int) -> dict[Activity, int]:
    """Returns the most that each activity had allocated, from the instant `first` up to `end`."""
    peaks: dict[Activity, int] = {}
    for activity, start, stop in memory.activities.extents(end):
        start, stop = max(start, first), min(stop, end)
        if start < stop and activity is not Activity.UNKNOWN:
            peaks[activity] = max(
                peaks.get(activity, 0), int(memory.lifetimes.allocated[start + 1 : stop + 1].top_k(1)[0])
            )
    return peaks


def size_changes(rows: pl.DataFrame) -> pl.LazyFrame:
    """Returns each allocation and release, in order, with its `category`, instant (`at`) and signed `change`."""
    blocks = rows.lazy().select("born", "released", "size", pl.col("category").cast(pl.Categorical))
    gains = blocks.select("category", at="born", change="size")
    losses = blocks.filter(pl.col("released") != NEVER).select("category", at="released", change=-SIZE)
    return pl.concat([losses, gains]).sort("at", maintain_order=True)


def _highs(rows: pl.DataFrame) -> dict[str, int]:
    """Returns the most bytes that each category held at any time."""
    highs = size_changes(rows).group_by("category").agg(pl.col("change").cum_sum().max()).collect()
    return dict(sorted(highs.iter_rows()))


def _sites(memory: Memory, live: pl.DataFrame) -> tuple[BytesByLine, ...]:
    stacks, totals = memory.capture.stacks, dict[tuple[str, str, str, int], tuple[str, int]]()
    by_stack = live.group_by("stack", "category").agg(SIZE.sum()).sort("size", "stack", "category", descending=True)
    for stack, category, size in by_stack.iter_rows():
        frame, label = stacks.site_frames(stack)[0], stacks.site(stack) or ""
        key = (category, frame.file.rpartition("/")[2], frame.name, frame.line) if frame else (category, "", label, 0)
        first_label, earlier = totals.get(key, (label, 0))
        totals[key] = first_label, earlier + size
    sites = [BytesByLine(*key, *found) for key, found in totals.items()]
    return tuple(sorted(sites, key=lambda site: (-site.size, site))[:_SITES_KEPT])


def _buckets(memory: Memory) -> MeasuredBuckets | None:
    """Returns the size of DeepSpeed's largest reduction buckets, and how many were alive at once."""
    config = memory.facts.config
    elements = config.reduce_bucket_size if config else None
    is_bucket_sized = SIZE.is_in([2 * elements, 4 * elements] if elements else []) | (SIZE % _ROUND_BYTES == 0)
    rows = memory.table.filter(
        has_role(Role.BUCKET, Role.BUCKET_OF_A_PASS) | (has_role(Role.RESIDENT_BUFFER) & is_bucket_sized)
    )
    rows = rows.filter(SIZE.max() * _SAME_BUCKET_SHARE < SIZE)
    if not bytes_of(rows):
        return None
    each = min(rows["size"])
    # A bucket that was wanted and refused counts too.
    at_once = _highs(rows.with_columns(released=pl.when("failed").then(NEVER).otherwise("released")))
    return MeasuredBuckets(each, max(1, round(at_once[categories.COMM_BUFFER] / each)))


def _model_files(memory: Memory) -> frozenset[str]:
    """Returns the names of the files whose model code made activations."""
    stacks = memory.capture.stacks
    used = memory.table.filter(IN_FORWARD & labelled(categories.ACTIVATION))["stack"].unique()
    frames = {frame for stack in used for frame in stacks[stack] if frame.kind is Kind.PYTHON}
    return frozenset(frame.file.rpartition("/")[2] for frame in frames if is_model_code(frame))
