"""What a search for culprits looks at: a capture at its failure, or else only a log's traceback."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from tracekit.evidence.job import JobFacts, Shapes
from tracekit.evidence.stacks import call_test, is_model_code, is_user_code
from tracekit.evidence.walk import Failure, Walk
from tracekit.frameworks import registry
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.sizing import USUAL_WEIGHT_BYTES
from tracekit.frameworks.predicates import HAS_STACK, IN_BACKWARD, IN_FORWARD, SIZE, labelled, scales_with
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.graphs import used_by_backward
from tracekit.memory.holders import LEAST_PASSES
from tracekit.memory.labelled import Memory, Moment
from tracekit.memory.leaks import Growth
from tracekit.memory.models import BuiltModel, find_models
from tracekit.oom.accounting import Account
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.request import Request, request_of
from tracekit.units import GIB, MIB
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.labels import Scaling

_TELLING_LINES = 2
_PASSES = (Activity.TRAINING, Activity.EVALUATION)
# The recorder notes a failure as soon as it gets Python's lock, and torch's clock is only near Python's.
_SAME_TIME_NS = 250_000_000
_BUCKET_SHARE = 0.3  # This is chosen. From here a snapshot would weigh the bucket above the model's state.
_BITS_IN_A_BYTE = 8
# torch's message gives the segment, which is a multiple of this, to two decimals of its unit.
_SEGMENT_STEP = 2 * MIB
_GIB_ROUNDING = 0.005 * GIB


@dataclass(frozen=True, eq=False)
class Scene:
    """A device's memory at the failed request."""

    memory: Memory
    instant: int
    account: Account
    moment: Moment
    growth: Growth | None

    @cached_property
    def walk(self) -> Walk | None:
        """The recorder's walk at a failure, if it names most of what was alive at this one."""
        walked = self.memory.walked
        if not walked.walks or walked.walks[0].failure is None:
            return None
        live = self.memory.live(self.instant)
        # cuBLAS's workspaces, and the gradients that flow through backward, are no Python object's.
        nameable = live.filter(~labelled(categories.WORKSPACE, categories.ACTIVATION_GRADIENT))
        request = self.account.request if self._is_about_this(walked.walks[0].failure) else 0
        return walked.walks[0] if 2 * bytes_of(walked.named(live)) + request >= bytes_of(nameable) else None

    def _is_about_this(self, failure: Failure) -> bool:
        """Tells whether the recorder noted a failure at this instant, give or take the difference between clocks."""
        failed_at = self.memory.lifetimes.events["time_ns"][self.instant]
        return failed_at is not None and abs(failure.time_ns - failed_at) < _SAME_TIME_NS

    @cached_property
    def failure(self) -> Failure | None:
        """What the job was doing, unless the walk was made at an earlier failure, which the job caught."""
        failure = self.walk.failure if self.walk else None
        return failure if failure and self._is_about_this(failure) else None

    @cached_property
    def named(self) -> pl.DataFrame:
        """The live blocks that a walk met, with what it said of them."""
        return self.memory.walked.named(self.memory.live(self.instant))

    @cached_property
    def request(self) -> Request | None:
        if not (self.walk and self.failure):
            return None
        request = request_of(self.walk, self.failure, self.account.request)
        firsts = {operand.shape[0] for operand in request.inputs if operand.shape}
        # What a pass makes of the weights, as when it widens quantised ones, is the same for any batch.
        follows_batch = 2 * bytes_of(self.rows.filter(scales_with(Scaling.BATCH))) >= self.pass_bytes
        return replace(request, batch=firsts.pop()) if len(firsts) == 1 and follows_batch else request

    @property
    def activity(self) -> Activity:
        """What the job was doing. The live process knows better than the history whether a pass is trained on."""
        activity, failure = self.moment.activity, self.failure
        if failure is None or self.moment.phase != phases.FORWARD or activity not in _PASSES:
            return activity
        if failure.grad_enabled and failure.backward_follows:
            return Activity.TRAINING
        return Activity.EVALUATION if not failure.grad_enabled and failure.backward_follows is False else activity

    @cached_property
    def passes_begun(self) -> int:
        return sum(start <= self.instant for start in self.memory.steps.starts(phases.FORWARD))

    @property
    def has_passes(self) -> bool:
        return self.passes_begun >= LEAST_PASSES

    @cached_property
    def pass_bytes(self) -> int:
        """What forward and backward passes hold and want."""
        return bytes_of(self.rows.filter(IN_FORWARD | IN_BACKWARD, ~labelled(*categories.MODEL_STATE)))

    def running_line_in(self, function: str | None) -> str | None:
        """Returns the line that one of the user's functions had got to. None stands for the script's top level."""
        own = (one for one in (self.failure.statements if self.failure else ()) if one.is_users)
        return next((one.place for one in own if one.function == (function or "<module>")), None)

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The live blocks, and the request that failed."""
        return pl.concat([self.memory.live(self.instant), self.memory.request_at(self.instant).filter("failed")])

    @property
    def history(self) -> pl.DataFrame:
        return self.memory.table.filter(pl.col("born") <= self.instant)

    @cached_property
    def models(self) -> list[BuiltModel]:
        return find_models(self.memory, self.instant)

    def in_call(self, calls: str) -> pl.Expr:
        """Matches the blocks made anywhere below a frame whose "path:function" holds a match."""
        return pl.col("stack").is_in(self.memory.capture.stacks.containing(call_test(calls)))

    def frames_of(self, rows: pl.DataFrame) -> list[Frame]:
        """Returns the stack that made most of the bytes of `rows`."""
        by_stack = rows.filter(HAS_STACK).group_by("stack").agg(SIZE.sum()).sort("size", "stack")
        return self.memory.capture.stacks[by_stack["stack"][-1]] if by_stack.height else []

    def line_of(self, rows: pl.DataFrame) -> str | None:
        return users_line(self.frames_of(rows))

    def call_of(self, rows: pl.DataFrame) -> str | None:
        """Returns the user's innermost line that all of `rows` have in common: for a model's blocks, its call."""
        stacks, frames = self.memory.capture.stacks, self.frames_of(rows)
        related = [stacks[stack] for stack in rows.filter(HAS_STACK)["stack"].unique()]
        own = [frame for frame in frames if is_user_code(frame)]
        shared = [frame for frame in own if not is_model_code(frame) and all(frame in other for other in related)]
        outside = [frame for frame in own if not is_model_code(frame)]
        return users_line(shared or outside or own)

    def outermost_call_of(self, rows: pl.DataFrame) -> str | None:
        """Returns the user's line that set about making `rows`: the innermost outside constructors and models."""
        own = [frame for frame in self.frames_of(rows) if is_user_code(frame)]
        return users_line([frame for frame in own if frame.name != "__init__" and not is_model_code(frame)] or own)

    def is_trained(self, line: str | None) -> bool:
        """Tells whether backward has freed what a pass saved below a line of the user's code."""
        stacks = self.memory.capture.stacks.containing(lambda frame: is_user_code(frame) and frame.place() == line)
        return used_by_backward(self.history)["stack"].is_in(stacks).any()


@dataclass(frozen=True)
class Traceback:
    """All that a log shows of a failure. The line that failed is often only the last straw, so finders are wary."""

    frames: list[Frame]
    code: tuple[str, ...]  # The quoted lines, innermost first.
    account: Account
    activity: Activity
    facts: JobFacts
    phase: str | None = None
    steps_before: int | None = None

    def quotes(self, words: str) -> bool:
        """Tells whether the code of the two innermost frames, torch's own plumbing aside, holds a match."""
        plumbing = re.compile(registry.patterns().plumbing_files)
        lines = [code for frame, code in zip(self.frames, self.code, strict=False) if not plumbing.search(frame.file)]
        return any(re.search(words, code) for code in (*self.code[:_TELLING_LINES], *lines[:1]))

    def width_for(self, elements: int) -> int | None:
        """Returns the bytes of an element, if the request is a tensor of so many."""
        request = self.account.request
        return next((width for width in (4, 2) if abs(elements * width - request) <= _rounding(request)), None)

    def shape_of_request(self, shapes: Iterable[tuple[int, ...]]) -> tuple[str, int] | None:
        """Returns the first of the shapes that has the request's size, in words, and the bits of an element."""
        for shape in shapes:
            if width := self.width_for(math.prod(shape)):
                return " x ".join(f"{size:,}" for size in shape), width * _BITS_IN_A_BYTE
        return None

    @property
    def may_be_a_bucket(self) -> bool:
        """Tells whether ZeRO-3's bucket, which it holds through the optimizer's step, may be much of what is held."""
        elements = (
            self.facts.config.reduce_bucket_size if self.facts.config else config_keys.DEFAULTS[config_keys.BUCKET]
        )
        size = int(elements or 0) * USUAL_WEIGHT_BYTES
        return self.facts.zero_stage == 3 and 0 < _BUCKET_SHARE * (self.account.allocated or 0) <= size

    def batches_and_lengths(self) -> list[tuple[int, int]]:
        shapes = self.facts.shapes or Shapes()
        batch = self.facts.micro_batch or shapes.batch
        if self.activity is Activity.EVALUATION:
            batch = shapes.evaluation_batch or batch
        return [(batch, length) for length in shapes.lengths] if batch else []

    def passes(self, calls: str) -> bool:
        return any(map(call_test(calls), self.frames))

    @property
    def line(self) -> str | None:
        return users_line(self.frames)

    @property
    def request_share(self) -> float:
        """The failed request as a share of what was held and wanted."""
        return self.account.request / max(1, (self.account.allocated or 0) + self.account.request)


def _rounding(request: int) -> float:
    return _SEGMENT_STEP + (_GIB_ROUNDING if request >= GIB else 0)


def users_line(frames: Sequence[Frame]) -> str | None:
    return next((frame.place() for frame in frames if is_user_code(frame)), None)


def blaming(
    culprit: Culprit,
    held: pl.DataFrame,
    fix_effect: FixEffect | None,
    ever: pl.DataFrame | None = None,
    weight: int = 0,
) -> Culprit:
    """Adds a culprit's blocks to it: those `held` or wanted at the failure, and those of its kind made at any time."""
    rows = held if ever is None else pl.concat([held, ever])
    return replace(culprit, size=bytes_of(held), weight=weight, rows=tuple(rows["row"].unique()), fix_effect=fix_effect)
