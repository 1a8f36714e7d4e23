"""An out-of-memory error in a snapshot or a trace, and the questions that finders ask about it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from tracekit.evidence.stacks import call_test, is_model_code, is_user_code
from tracekit.evidence.walk import Failure, Walk
from tracekit.frameworks.predicates import HAS_STACK, IN_BACKWARD, IN_FORWARD, SIZE, labelled, scales_with
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.forward_passes import used_by_backward
from tracekit.memory.holders import LEAST_PASSES
from tracekit.memory.labelled import Memory, Moment
from tracekit.memory.leaks import Growth
from tracekit.memory.models import BuiltModel, find_models
from tracekit.oom.accounting import Account
from tracekit.oom.request import Request, request_of
from tracekit.oom.tracebacks import users_line
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.labels import Scaling

# Two times this close are one failure's. The recorder must wait for the GIL, and its clock is only near torch's.
_SAME_TIME_NS = 250_000_000


@dataclass(frozen=True, eq=False)
class CapturedOom:
    """A device's memory at the failed request. Each finder is given one.

    Blocks are rows of `Memory.table`, which the conditions in `frameworks/predicates.py` filter. `walk`, `failure`,
    `request` and `named_blocks` are None or empty unless the job ran under `tracekit record`.
    """

    memory: Memory
    instant: int  # The position of the failed request among the allocator's events.
    account: Account
    moment: Moment
    growth: Growth | None

    @cached_property
    def blocks(self) -> pl.DataFrame:
        """The live blocks, and the request that failed."""
        return pl.concat([self.memory.live(self.instant), self.memory.request_at(self.instant).filter("failed")])

    @property
    def history(self) -> pl.DataFrame:
        """All the blocks made up to the failure, including those that were freed again."""
        return self.memory.table.filter(pl.col("born") <= self.instant)

    @cached_property
    def models(self) -> list[BuiltModel]:
        return find_models(self.memory, self.instant)

    @cached_property
    def walk(self) -> Walk | None:
        """What the recorder found in the failed process, if that names at least half of the memory alive here."""
        walked = self.memory.walked
        if not walked.walks or walked.walks[0].failure is None:
            return None
        live = self.memory.live(self.instant)
        # cuBLAS's workspaces, and the gradients that flow through backward, are no Python object's.
        nameable = live.filter(~labelled(categories.WORKSPACE, categories.ACTIVATION_GRADIENT))
        request = self.account.request if self._is_same_failure(walked.walks[0].failure) else 0
        return walked.walks[0] if 2 * bytes_of(walked.named(live)) + request >= bytes_of(nameable) else None

    def _is_same_failure(self, failure: Failure) -> bool:
        """Tells whether the recorder noted a failure at this instant, give or take the difference between clocks."""
        failed_at = self.memory.lifetimes.events["time_ns"][self.instant]
        return failed_at is not None and abs(failure.time_ns - failed_at) < _SAME_TIME_NS

    @cached_property
    def failure(self) -> Failure | None:
        """The running statements and autograd's mode, unless the recorder noted them at an earlier, caught error."""
        failure = self.walk.failure if self.walk else None
        return failure if failure and self._is_same_failure(failure) else None

    @cached_property
    def named_blocks(self) -> pl.DataFrame:
        """The live blocks that the recorder found, with the columns of `memory/holders.py`, such as `variable`."""
        return self.memory.walked.named(self.memory.live(self.instant))

    @cached_property
    def request(self) -> Request | None:
        """The statement that failed and the tensor that it asked for, if the recorder saw it."""
        if not (self.walk and self.failure):
            return None
        request = request_of(self.walk, self.failure, self.account.request)
        batch_sizes = {operand.shape[0] for operand in request.inputs if operand.shape}
        # A smaller batch does not help a pass that mostly holds copies of the weights, such as dequantised ones.
        follows_batch = 2 * bytes_of(self.blocks.filter(scales_with(Scaling.BATCH))) >= self.pass_bytes
        return replace(request, batch=batch_sizes.pop()) if len(batch_sizes) == 1 and follows_batch else request

    @property
    def activity(self) -> Activity:
        """What the job was doing. For a forward pass, the recorder knows best whether it trains or evaluates."""
        activity, failure = self.moment.activity, self.failure
        if (
            failure is None
            or self.moment.phase != phases.FORWARD
            or activity not in (Activity.TRAINING, Activity.EVALUATION)
        ):
            return activity
        if failure.grad_enabled and failure.backward_follows:
            return Activity.TRAINING
        return Activity.EVALUATION if not failure.grad_enabled and failure.backward_follows is False else activity

    @cached_property
    def passes_begun(self) -> int:
        """The number of forward passes that had started by the failure."""
        return sum(start <= self.instant for start in self.memory.steps.starts(phases.FORWARD))

    @property
    def has_several_passes(self) -> bool:
        """Tells whether enough forward passes have run to show growth from one to the next."""
        return self.passes_begun >= LEAST_PASSES

    @cached_property
    def pass_bytes(self) -> int:
        """The bytes of `blocks` that forward and backward passes asked for, without the model's state."""
        return bytes_of(self.blocks.filter(IN_FORWARD | IN_BACKWARD, ~labelled(*categories.MODEL_STATE)))

    def running_line_in(self, function: str | None) -> str | None:
        """Returns the line that one of the user's functions had got to. None stands for the script's top level."""
        own = (one for one in (self.failure.statements if self.failure else ()) if one.is_users)
        return next((one.place for one in own if one.function == (function or "<module>")), None)

    def in_call(self, calls: str) -> pl.Expr:
        """Matches the blocks whose stack has a frame whose "path:function" matches the regex `calls`."""
        return pl.col("stack").is_in(self.memory.capture.stacks.containing(call_test(calls)))

    def frames_of(self, rows: pl.DataFrame) -> list[Frame]:
        """Returns the stack that made most of the bytes of `rows`."""
        by_stack = rows.filter(HAS_STACK).group_by("stack").agg(SIZE.sum()).sort("size", "stack")
        return self.memory.capture.stacks[by_stack["stack"][-1]] if by_stack.height else []

    def line_of(self, rows: pl.DataFrame) -> str | None:
        """Returns the user's innermost line in the stack that made most of `rows`."""
        return users_line(self.frames_of(rows))

    def common_call_of(self, rows: pl.DataFrame) -> str | None:
        """Returns the user's innermost line outside the model that all of `rows` share, such as `model(batch)`.

        If they share none, it returns a line of the stack that made most of them.
        """
        stacks, frames = self.memory.capture.stacks, self.frames_of(rows)
        related = [stacks[stack] for stack in rows.filter(HAS_STACK)["stack"].unique()]
        own = [frame for frame in frames if is_user_code(frame)]
        shared = [frame for frame in own if not is_model_code(frame) and all(frame in other for other in related)]
        outside = [frame for frame in own if not is_model_code(frame)]
        return users_line(shared or outside or own)

    def building_call_of(self, rows: pl.DataFrame) -> str | None:
        """Returns the user's innermost line outside constructors and models, such as `model = Net()`, for `rows`."""
        own = [frame for frame in self.frames_of(rows) if is_user_code(frame)]
        return users_line([frame for frame in own if frame.name != "__init__" and not is_model_code(frame)] or own)

    def backward_ran_through(self, line: str | None) -> bool:
        """Tells whether a backward pass has freed activations that were saved by the user's call at `line`."""
        stacks = self.memory.capture.stacks.containing(lambda frame: is_user_code(frame) and frame.place() == line)
        return used_by_backward(self.history)["stack"].is_in(stacks).any()
