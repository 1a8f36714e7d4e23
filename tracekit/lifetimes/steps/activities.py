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

# All of these are chosen. Passes feed a later backward pass if it frees this many blocks of each: outputs are fewer.
_BLOCKS_OF_A_GRAPH = 5
# So many passes from one place are a loop of their own. Before a backward pass, two are more often a pair of views.
_LOOP, _LOOP_BEFORE_BACKWARD = 2, 3
# A pass saves nothing if it has made this many blocks, and still holds under this share of them. With autograd on,
# the fixtures' models hold about two in five.
BLOCKS_TO_JUDGE = 20
SAVING_SHARE = 0.2


_BY_HINT = {Hint.SETUP: Activity.SETUP, Hint.OPTIMIZER: Activity.TRAINING}


# People's own functions are seldom misnamed. These count only where no backward pass shows otherwise.
_OWN_NAMES = {
    Activity.EVALUATION: re.compile(r"(?i)(^|_)(eval|valid|test_(step|epoch|loop|model)|predict|infer)|^(val|test)$"),
    Activity.GENERATION: re.compile(r"(?i)(^|_)generat(e|ion)"),
}


# All of these are chosen. A tensor must be seen in this many passes, and be larger than before in this share of them.
_LEAST_PASSES = 3
_RISING_SHARE = 0.8
# A cache gains one token's worth in most passes, and its one line of code serves every layer.
_STEADY_SHARE = 0.6
_LEAST_LAYERS = 2


@dataclass(frozen=True, eq=False)
class Activities:
    stretches: list[Stretch]
    # These are by stack. A block that is older than the history has nothing else to go by.
    named: dict[int, Activity]
    caches: list[int]
    collections: list[int]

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
    named = by_libraries(stacks)
    passes = _Passes(lifetimes, steps, hints, stacks, named)
    by_stack = [named.get(stack) or _BY_HINT.get(hint) for stack, hint in enumerate(hints.hints)]
    by_interval = [
        Activity.SETUP if phase == phases.SETUP else passes.activities.get(micro_step, Activity.UNKNOWN)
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
    regrown = passes.regrown
    caches, collections = (regrown.filter(is_cache=is_cache)["stack"].to_list() for is_cache in (True, False))
    return Activities(stretches, named, caches, collections)


def as_column(activities: Iterable[Activity | None]) -> pl.Expr:
    return pl.lit(pl.Series([activity and activity.name for activity in activities], dtype=ACTIVITIES))


class _Passes:
    """Decides the activity of each micro-step. One with a backward pass is training. The rest need a closer look."""

    def __init__(
        self, lifetimes: Lifetimes, steps: Steps, hints: StackHints, stacks: Stacks, named: dict[int, Activity]
    ) -> None:
        self._training_stacks = [stack for stack, activity in named.items() if activity is Activity.TRAINING]
        self._lifetimes, self._steps, self._hints, self._stacks = lifetimes, steps, hints, stacks
        intervals = steps.intervals
        self._trained = set(intervals.filter(pl.col("phase").is_in([phases.BACKWARD, phases.OPTIMIZER]))["micro_step"])
        self._forward = dict(intervals.filter(phase=phases.FORWARD).select("micro_step", "start").iter_rows())
        self.activities = dict.fromkeys(self._trained, Activity.TRAINING)
        self._longest_in_training = 1
        for is_trained, micro_steps in groupby(self._forward, self._trained.__contains__):
            if not is_trained:
                for run in self._apart_from_a_new_call(list(micro_steps)):
                    self.activities |= dict.fromkeys(run, self._activity_of(run))

    def _apart_from_a_new_call(self, run: list[int]) -> list[list[int]]:
        """A last pass that saves, from a new place, may be the first of training, cut short before backward."""
        *earlier, last = run
        if not earlier or last != max(self._forward) or self._caller(last) in map(self._caller, earlier):
            return [run]
        saves = self._untrained_blocks.filter(micro_step=last).height >= BLOCKS_TO_JUDGE
        return [earlier, [last]] if saves and not self._saves_nothing(self._untrained_blocks, last) else [run]

    def _caller(self, micro_step: int) -> list[Frame]:
        """Returns the user's own frames that called the model."""
        frames = self._stacks[self._opening(micro_step)]
        return [frame for frame in frames if is_user_code(frame) and not is_model_code(frame)]

    def _placed(self, blocks: pl.DataFrame) -> pl.DataFrame:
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
    def _untrained_blocks(self) -> pl.DataFrame:
        """The blocks that forward passes made in micro-steps with no backward pass."""
        starts = [start for micro_step, start in self._forward.items() if micro_step not in self._trained]
        later = self._lifetimes.allocations.filter(pl.col("born") >= min(starts, default=NEVER))
        return self._placed(later).filter(~pl.col("micro_step").is_in(self._trained), phase=phases.FORWARD)

    @cached_property
    def regrown(self) -> pl.DataFrame:
        outside = [stack for stack, hint in enumerate(self._hints.hints) if hint == Hint.NONE]
        own = self._placed(self._lifetimes.allocations.filter(pl.col("stack").is_in(outside), pl.col("born") != BEFORE))
        in_model = self._untrained_blocks.filter(~pl.col("stack").is_in(outside))
        blocks = pl.concat([own.with_columns(in_model=False), in_model.with_columns(in_model=True)])
        return regrown_stacks(blocks.filter(pl.col("freed_step") == pl.col("micro_step") + 1))

    def _activity_of(self, run: list[int]) -> Activity:
        """Decides on consecutive forward passes that have no backward pass of their own."""
        blocks = self._untrained_blocks.filter(pl.col("micro_step").is_between(run[0], run[-1]))
        if self._steps.from_rhythm or blocks.filter(freed_phase=phases.BACKWARD).height >= _BLOCKS_OF_A_GRAPH * len(
            run
        ):
            self._longest_in_training = max(self._longest_in_training, len(run) + 1)
            return Activity.TRAINING
        if blocks["stack"].is_in(self.regrown.filter("is_cache")["stack"].implode()).any():
            return Activity.GENERATION
        openings = Counter(map(self._opening, run))
        (opening, repeats), is_followed = openings.most_common(1)[0], run[-1] + 1 in self._trained
        is_training_code = any(self._opening(one) in openings for one in self._trained.intersection(self._forward))
        if is_training_code and len(run) <= self._longest_in_training:
            return Activity.TRAINING
        is_loop = repeats >= (_LOOP_BEFORE_BACKWARD if is_followed else _LOOP)
        if is_followed and not is_loop:  # A teacher or a target network runs like this, inside the step.
            return Activity.TRAINING
        if named := by_own_names(self._stacks[opening]):
            return named
        return Activity.EVALUATION if is_loop or self._saves_nothing(blocks, run[-1]) else Activity.TRAINING

    def _opening(self, micro_step: int) -> int:
        """Returns the stack of a forward pass's first request, which holds the line that called the model."""
        return int(self._lifetimes.events["stack"][self._forward[micro_step]])

    def _saves_nothing(self, blocks: pl.DataFrame, micro_step: int) -> bool:
        made = blocks.filter(micro_step=micro_step)
        # Checkpointing saves little too, and is only ever used to train.
        if made.height < BLOCKS_TO_JUDGE or made["stack"].is_in(self._training_stacks).any():
            return False
        return made.filter(pl.col("freed") > pl.max("born")).height < SAVING_SHARE * made.height


def by_libraries(stacks: Stacks) -> dict[int, Activity]:
    """Returns the activity of each stack that passes through a library's call for one."""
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


def by_own_names(frames: Sequence[Frame]) -> Activity | None:
    """Returns the activity that the innermost of the user's functions with a telling name stands for."""
    for frame in filter(is_user_code, frames):
        for activity, names in _OWN_NAMES.items():
            if names.search(frame.name):
                return activity
    return None


def regrown_stacks(kept: pl.DataFrame) -> pl.DataFrame:
    """Returns each `stack` whose blocks keep growing, and whether they grow as a cache does (`is_cache`).

    `kept` has the blocks that outlive their micro-step, with their `stack`, `size`, `micro_step` and `in_model`.
    """
    rise = pl.col("size").diff().drop_nulls()
    by_pass = kept.filter(pl.col("stack") != NO_STACK).group_by("stack", "micro_step", maintain_order=True)
    by_stack = by_pass.agg(pl.max("size"), pl.first("in_model"), blocks=pl.len()).group_by("stack")
    return (
        by_stack.agg(
            pl.first("in_model"),
            is_rising=(pl.len() >= _LEAST_PASSES) & ((rise > 0).mean() >= _RISING_SHARE),
            is_cache=((rise == rise.median()).mean() >= _STEADY_SHARE) & (pl.median("blocks") >= _LEAST_LAYERS),
        )
        # Inside the model, anything else that grows only follows the length of its batch.
        .filter("is_rising", pl.col("is_cache") | ~pl.col("in_model"))
        .select("stack", is_cache=pl.col("is_cache") & pl.col("in_model"))
    )
