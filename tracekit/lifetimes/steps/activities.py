"""A device's history as a sequence of activities, such as set-up, training and evaluation."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import polars as pl

from tracekit.evidence.capture import ALLOC, OOM
from tracekit.evidence.stacks import Stacks, call_test, is_model_code, is_user_code
from tracekit.frameworks import registry
from tracekit.lifetimes.replay import Lifetimes
from tracekit.lifetimes.steps.hints import Hint, StackHints
from tracekit.lifetimes.steps.intervals import Steps
from tracekit.vocabulary import phases
from tracekit.vocabulary.activities import Activity, Stretch
from tracekit.vocabulary.frames import NO_STACK, Frame
from tracekit.vocabulary.instants import BEFORE, NEVER

ACTIVITIES = pl.Enum([activity.name for activity in Activity])

_BY_HINT = {Hint.SETUP: Activity.SETUP, Hint.OPTIMIZER: Activity.TRAINING}
# The names of the user's functions seldom mislead. They count only where no backward pass shows otherwise.
_USERS_FUNCTION_NAMES = {
    Activity.EVALUATION: re.compile(r"(?i)(^|_)(eval|valid|test_(step|epoch|loop|model)|predict|infer)|^(val|test)$"),
    Activity.GENERATION: re.compile(r"(?i)(^|_)generat(e|ion)"),
}

# All of these are chosen. Forward passes belong to a later backward pass if it frees this many blocks for each of them.
# Their outputs alone would be fewer.
_MIN_SAVED_PER_PASS = 5
# This many passes from one line are an evaluation loop. Just before a backward pass it takes more, since two are more
# often two views of one batch, as in contrastive training.
_MIN_LOOP, _MIN_LOOP_BEFORE_BACKWARD = 2, 3
# A pass saves nothing for backward if it has made this many blocks, and still holds under this share of them. With
# autograd on, the fixtures' models hold about two in five.
BLOCKS_TO_JUDGE = 20
SAVING_SHARE = 0.2

# These are chosen too. A tensor is growing if it is seen in this many passes, and is larger than before in this share
# of them.
_MIN_GROWING_PASSES = 3
_RISING_SHARE = 0.8
# A cache gains one token's worth in most passes, and its one line of code serves every layer.
_STEADY_SHARE = 0.6
_MIN_CACHE_LAYERS = 2


@dataclass(frozen=True, eq=False)
class Activities:
    """What one device was doing at each instant."""

    stretches: list[Stretch]
    # The activity that a library's call in a stack names. A block older than the history has nothing else to go by.
    by_stack: dict[int, Activity]
    # The stacks that make a larger block in each pass: inside the model, as a key-value cache does, and outside it.
    cache_stacks: list[int]
    collection_stacks: list[int]

    def at(self, instant: int) -> Activity:
        index = bisect_right(self.stretches, instant, key=lambda stretch: stretch.start)
        return self.stretches[index - 1].activity if index else Activity.UNKNOWN

    def extents(self, end: int) -> Iterator[tuple[Activity, int, int]]:
        """Yields each stretch's activity, start and stop, where the last one stops at `end`."""
        stops = [stretch.start for stretch in self.stretches[1:]]
        for stretch, stop in zip(self.stretches, [*stops, end], strict=False):
            yield stretch.activity, stretch.start, stop


def find_activities(lifetimes: Lifetimes, steps: Steps, hints: StackHints, stacks: Stacks) -> Activities:
    """Gives each request the activity that a library's call in its stack names, or else that of its micro-step."""
    named = activities_by_library_call(stacks)
    micro_steps = _MicroSteps(lifetimes, steps, hints, stacks, named)
    by_stack = [named.get(stack) or _BY_HINT.get(hint) for stack, hint in enumerate(hints.hints)]
    by_interval = [
        Activity.SETUP if phase == phases.SETUP else micro_steps.activities.get(micro_step, Activity.UNKNOWN)
        for phase, micro_step in steps.intervals.select("phase", "micro_step").iter_rows()
    ]
    interval = pl.lit(steps.intervals["start"]).search_sorted(pl.col("position"), "right") - 1
    activity = pl.coalesce(as_column(by_stack).gather(pl.col("stack")), as_column(by_interval).gather(interval))
    starts = (
        lifetimes.events.lazy()
        # What a framework makes while it tears a failed job down is no activity of the job's.
        .filter(pl.col("action").is_in([ALLOC, OOM]), pl.col("position") <= (steps.fatal_oom or NEVER))
        .select("position", activity=activity)
        .filter(pl.col("activity").ne_missing(pl.col("activity").shift()))
        .collect()
    )
    stretches = [Stretch(Activity[name], position) for position, name in starts.iter_rows()]
    growing = micro_steps.growing
    caches, collections = (growing.filter(is_cache=is_cache)["stack"].to_list() for is_cache in (True, False))
    return Activities(stretches, named, caches, collections)


def as_column(activities: Iterable[Activity | None]) -> pl.Expr:
    """Returns the activities as a literal column, for `gather`."""
    return pl.lit(pl.Series([activity and activity.name for activity in activities], dtype=ACTIVITIES))


class _MicroSteps:
    """Decides the activity of each micro-step. One with a backward pass is training. The rest need a closer look."""

    def __init__(
        self, lifetimes: Lifetimes, steps: Steps, hints: StackHints, stacks: Stacks, named: dict[int, Activity]
    ) -> None:
        self._training_stacks = [stack for stack, activity in named.items() if activity is Activity.TRAINING]
        self._lifetimes, self._steps, self._hints, self._stacks = lifetimes, steps, hints, stacks
        intervals = steps.intervals
        self._with_backward = set(
            intervals.filter(pl.col("phase").is_in([phases.BACKWARD, phases.OPTIMIZER]))["micro_step"]
        )
        self._forward_starts = dict(intervals.filter(phase=phases.FORWARD).select("micro_step", "start").iter_rows())
        self.activities = dict.fromkeys(self._with_backward, Activity.TRAINING)
        self._longest_in_training = 1
        for has_backward, micro_steps in groupby(self._forward_starts, self._with_backward.__contains__):
            if not has_backward:
                for run in self._split_off_interrupted_training(list(micro_steps)):
                    self.activities |= dict.fromkeys(run, self._activity_of(run))

    def _split_off_interrupted_training(self, run: list[int]) -> list[list[int]]:
        """Splits off the history's last pass if it saves tensors and is called from a new line.

        That may be the first pass of training, cut short before its backward.
        """
        *earlier, last = run
        if not earlier or last != max(self._forward_starts) or self._caller(last) in map(self._caller, earlier):
            return [run]
        saves = self._forward_only_blocks.filter(micro_step=last).height >= BLOCKS_TO_JUDGE
        return [earlier, [last]] if saves and not self._saves_nothing(self._forward_only_blocks, last) else [run]

    def _caller(self, micro_step: int) -> list[Frame]:
        """Returns the user's own frames that called the model."""
        frames = self._stacks[self._first_stack(micro_step)]
        return [frame for frame in frames if is_user_code(frame) and not is_model_code(frame)]

    def _with_steps(self, blocks: pl.DataFrame) -> pl.DataFrame:
        """Adds the micro-step and the phase in which each block was made, and those in which it was freed."""
        intervals = self._steps.intervals

        def at(column: str, instant: str) -> pl.Expr:
            return pl.lit(intervals[column]).gather(
                pl.lit(intervals["start"]).search_sorted(pl.col(instant), "right") - 1
            )

        return blocks.with_columns(
            micro_step=at("micro_step", "born"),
            phase=at("phase", "born"),
            freed_step=at("micro_step", "freed"),
            freed_phase=at("phase", "freed"),
        )

    @cached_property
    def _forward_only_blocks(self) -> pl.DataFrame:
        """The blocks that forward passes made in micro-steps with no backward pass."""
        starts = [start for micro_step, start in self._forward_starts.items() if micro_step not in self._with_backward]
        later = self._lifetimes.allocations.filter(pl.col("born") >= min(starts, default=NEVER))
        return self._with_steps(later).filter(~pl.col("micro_step").is_in(self._with_backward), phase=phases.FORWARD)

    @cached_property
    def growing(self) -> pl.DataFrame:
        """The stacks whose blocks last until the next micro-step, and are larger each time."""
        outside = [stack for stack, hint in enumerate(self._hints.hints) if hint == Hint.NONE]
        own = self._with_steps(
            self._lifetimes.allocations.filter(pl.col("stack").is_in(outside), pl.col("born") != BEFORE)
        )
        in_model = self._forward_only_blocks.filter(~pl.col("stack").is_in(outside))
        blocks = pl.concat([own.with_columns(in_model=False), in_model.with_columns(in_model=True)])
        return _growing_stacks(blocks.filter(pl.col("freed_step") == pl.col("micro_step") + 1))

    def _activity_of(self, run: list[int]) -> Activity:
        """Returns the activity of consecutive forward passes that have no backward pass of their own."""
        blocks = self._forward_only_blocks.filter(pl.col("micro_step").is_between(run[0], run[-1]))
        least_saved = _MIN_SAVED_PER_PASS * len(run)
        if self._steps.inferred_from_lifetimes or blocks.filter(freed_phase=phases.BACKWARD).height >= least_saved:
            self._longest_in_training = max(self._longest_in_training, len(run) + 1)
            return Activity.TRAINING
        if blocks["stack"].is_in(self.growing.filter("is_cache")["stack"].implode()).any():
            return Activity.GENERATION
        first_stacks = Counter(map(self._first_stack, run))
        first_stack, repeats = first_stacks.most_common(1)[0]
        precedes_backward = run[-1] + 1 in self._with_backward
        training_passes = self._with_backward.intersection(self._forward_starts)
        is_training_code = any(self._first_stack(one) in first_stacks for one in training_passes)
        if is_training_code and len(run) <= self._longest_in_training:
            return Activity.TRAINING
        is_loop = repeats >= (_MIN_LOOP_BEFORE_BACKWARD if precedes_backward else _MIN_LOOP)
        if precedes_backward and not is_loop:  # A teacher or a target network runs like this, inside the step.
            return Activity.TRAINING
        if named := activity_by_function_name(self._stacks[first_stack]):
            return named
        return Activity.EVALUATION if is_loop or self._saves_nothing(blocks, run[-1]) else Activity.TRAINING

    def _first_stack(self, micro_step: int) -> int:
        """Returns the stack of a forward pass's first request, which holds the line that called the model."""
        return int(self._lifetimes.events["stack"][self._forward_starts[micro_step]])

    def _saves_nothing(self, blocks: pl.DataFrame, micro_step: int) -> bool:
        """Tells whether a forward pass frees nearly all that it makes as it goes, as it does under no_grad()."""
        made = blocks.filter(micro_step=micro_step)
        # Checkpointing saves little too, and is only ever used to train.
        if made.height < BLOCKS_TO_JUDGE or made["stack"].is_in(self._training_stacks).any():
            return False
        return made.filter(pl.col("freed") > pl.max("born")).height < SAVING_SHARE * made.height


def activities_by_library_call(stacks: Stacks) -> dict[int, Activity]:
    """Returns the activity of each stack that passes through a known call of a library, such as generate()."""
    patterns = registry.patterns()
    # Later entries win: a training step may generate text, and building a model may load something.
    calls = {
        Activity.TRAINING: patterns.training_calls,
        Activity.EVALUATION: patterns.evaluation_calls,
        Activity.LOADING: patterns.loading_calls,
        Activity.SAVING: patterns.saving_calls,
        Activity.GENERATION: patterns.generation_calls,
    }
    found = {stack: activity for activity, pattern in calls.items() for stack in stacks.containing(call_test(pattern))}
    building = stacks.containing(call_test(patterns.setup_calls))
    return found | {
        stack: Activity.SETUP for stack in building if found.get(stack) in (Activity.LOADING, Activity.SAVING)
    }


def activity_by_function_name(frames: Sequence[Frame]) -> Activity | None:
    """Returns the activity that the name of a user's function suggests, such as evaluate(). The innermost wins."""
    for frame in filter(is_user_code, frames):
        for activity, names in _USERS_FUNCTION_NAMES.items():
            if names.search(frame.name):
                return activity
    return None


def _growing_stacks(kept: pl.DataFrame) -> pl.DataFrame:
    """Returns each `stack` whose blocks keep growing, and whether they grow as a cache does (`is_cache`).

    `kept` has the blocks that outlive their micro-step, with their `stack`, `size`, `micro_step` and `in_model`.
    """
    rise = pl.col("size").diff().drop_nulls()
    by_pass = kept.filter(pl.col("stack") != NO_STACK).group_by("stack", "micro_step", maintain_order=True)
    by_stack = by_pass.agg(pl.max("size"), pl.first("in_model"), blocks=pl.len()).group_by("stack")
    return (
        by_stack.agg(
            pl.first("in_model"),
            is_rising=(pl.len() >= _MIN_GROWING_PASSES) & ((rise > 0).mean() >= _RISING_SHARE),
            is_cache=((rise == rise.median()).mean() >= _STEADY_SHARE) & (pl.median("blocks") >= _MIN_CACHE_LAYERS),
        )
        # Inside the model, anything else that grows only follows the length of its batch.
        .filter("is_rising", pl.col("is_cache") | ~pl.col("in_model"))
        .select("stack", is_cache=pl.col("is_cache") & pl.col("in_model"))
    )
