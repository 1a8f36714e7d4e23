"""Applies a change of settings to a whole step's blocks, and gives the new peak with its likely range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tracekit.evidence.stacks import Stacks
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import Scenario
from tracekit.settings import Changes
from tracekit.vocabulary.note import Note, NoteKind
from tracekit.whatif import activations
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.completion import CompletedStep
from tracekit.whatif.room import GpuRoom
from tracekit.whatif.state import rebuild
from tracekit.whatif.state.optimizer import OptimizerMemory, OptimizerRange, optimizer_range
from tracekit.whatif.unknowns import Unknowns

# The true peak lies between these multiples of the predicted one.
_RANGE_IF_SCALED = 0.98, 1.02  # Recorded blocks were at most resized.
_RANGE_IF_REMADE = 0.95, 1.08  # Some blocks were made anew.
_RANGE_IF_UNSEEN = 0.9, 1.12  # The job failed before the capture showed a whole step.
# This names the unknown in a note.
UNKNOWN_OPTIMIZER_STATE = "what the optimizer keeps"

_LOSS_ASSUMED = NoteKind("The loss is taken to be a cross-entropy over 32-bit logits. A fused one needs less.")
_WIDTH_ASSUMED = NoteKind("The weights are taken to be 16-bit: the input does not show their type.")
_OPTIMIZER_ASSUMED = NoteKind(
    "The capture does not show the optimizer's state. It is taken to be {copies:g}x the weights that are stepped"
    "<, as is usual for {name}>."
)
_STILL_GROWING = NoteKind("Memory grows with each pass in this capture, and will go on growing past this prediction.")


@dataclass(frozen=True, eq=False)
class ChangedStep:
    """A step under changed settings: its blocks, its peak, and the range in which the true peak lies."""

    history: BlockHistory  # with each unknown taken to be what is usual
    least_history: BlockHistory | None  # with the least state that the optimizer may keep, if that is less
    by_category: dict[str, int]
    phase: str
    low: int
    high: int
    high_without_unknowns: int  # the top of the range if each unknown is what is usual
    saves_memory: bool  # Whether the peak is below that of the job as it is.
    unbounded_unknowns: list[str]

    @property
    def peak(self) -> int:
        return sum(self.by_category.values())


@dataclass(frozen=True, eq=False)
class StepModel:
    """One device's step, from which that of any changed job is worked out."""

    device: MeasuredDevice
    now: Scenario
    recorded: BlockHistory  # It ends with the request that failed, if one did.
    completed: CompletedStep | None
    room: GpuRoom
    stacks: Stacks

    @property
    def whole(self) -> BlockHistory:
        """The recorded history, with the rest of the failed step if there was one."""
        return self.completed.history if self.completed else self.recorded

    @cached_property
    def unchanged_peak(self) -> int:
        return self.likely(self.now).peak_bytes()

    def likely(self, after: Scenario) -> BlockHistory:
        """Returns the changed job's blocks, with each unknown taken to be what is usual."""
        return self._transformed(self.now, after, self._optimizer.likely)

    def changed(self, after: Scenario, changes: Changes) -> ChangedStep:
        history, least_history = self.likely(after), self._with_least_state(after)
        instant, by_category = history.peak()
        phase, peak = history.phase_at(instant), sum(by_category.values())
        saves_memory = peak < self.unchanged_peak
        # A change that saves nothing needs at least what was measured.
        floor = 0 if saves_memory else self._measured_peak
        if peak < floor:
            instant, by_category = self.recorded.peak()
            phase, peak = self.recorded.phase_at(instant), floor
        low, _ = self._range(min(peak, least_history.peak_bytes()) if least_history else peak, after)
        _, high = self._range(max(peak, self._worst_peak(after, changes)), after)
        _, high_without_unknowns = self._range(peak, after)
        return ChangedStep(
            history=history,
            least_history=least_history,
            by_category=by_category,
            phase=phase,
            low=max(low, floor),
            high=high,
            high_without_unknowns=high_without_unknowns,
            saves_memory=saves_memory,
            unbounded_unknowns=self._unbounded_unknowns(after, changes),
        )

    @cached_property
    def _measured_peak(self) -> int:
        return self.recorded.peak_bytes()

    @cached_property
    def _unknowns(self) -> Unknowns:
        return Unknowns(self.device, self.now, self.recorded)

    @cached_property
    def _optimizer(self) -> OptimizerRange:
        return self._optimizer_of(self.now)

    @property
    def _state_is_unseen(self) -> bool:
        """Whether the job failed before a whole step showed its state, so that all of that is made anew."""
        return self.completed is not None and not self.completed.whole_step_seen

    def _remakes_state(self, after: Scenario) -> bool:
        return self._state_is_unseen or after.has_other_state_than(self.now)

    def _guesses_optimizer(self, after: Scenario) -> bool:
        return self._remakes_state(after) and not (self._optimizer.is_observed or after.offload_optimizer)

    def _range(self, peak: int, after: Scenario) -> tuple[int, int]:
        """Returns how low and how high the true peak may lie, if the unknowns are as they were taken to be."""
        now, completed = self.now, self.completed
        remade = after.has_other_state_than(now) or after.checkpointing != now.checkpointing or after.length_factor != 1
        below, above = _RANGE_IF_REMADE if remade or completed else _RANGE_IF_SCALED
        if self._state_is_unseen:
            below, above = _RANGE_IF_UNSEEN
        logits = round(completed.assumed_logits * after.batch_factor * after.length_factor) if completed else 0
        return max(0, round(peak * below) - logits), round(peak * above) + logits

    def _with_least_state(self, after: Scenario) -> BlockHistory | None:
        """Returns the history with the least state that the optimizer may keep, if that is less than was assumed."""
        least, likely = self._optimizer.least, self._optimizer.likely
        if least.moments == likely.moments or not self._guesses_optimizer(after):
            return None
        return self._transformed(self.now, after, least)

    def _worst_peak(self, after: Scenario, changes: Changes) -> int:
        """Returns the highest peak of the jobs that would have left the same capture."""
        peaks = [0]
        for alternative in self._unknowns.all_together:
            now, changed = alternative.before_and_after(self.now, after, changes)
            optimizer = self._optimizer_of(now).most
            if alternative.values or optimizer != self._optimizer.likely:
                peaks.append(self._transformed(now, changed, optimizer).peak_bytes())
        return max(peaks)

    def unknowns_that_add(self, after: Scenario, changes: Changes, peak: int) -> list[str]:
        """Names the unknowns that would raise the changed job's `peak` at their most demanding."""
        histories = {UNKNOWN_OPTIMIZER_STATE: self._transformed(self.now, after, self._optimizer.most)}
        for name, alternative in self._unknowns.each_alone.items():
            now, changed = alternative.before_and_after(self.now, after, changes)
            histories[name] = self._transformed(now, changed, self._optimizer_of(now).likely)
        # Unknowns that add nothing alone may still do so together.
        return [name for name, history in histories.items() if history.peak_bytes() > peak] or list(
            self._unknowns.each_alone
        )

    def _unbounded_unknowns(self, after: Scenario, changes: Changes) -> list[str]:
        names = list(self._unknowns.unbounded(after, changes, self._remakes_state(after)))
        if self._guesses_optimizer(after) and self._unknowns.has_unfamiliar_optimizer():
            names.append(UNKNOWN_OPTIMIZER_STATE)
        if self.completed and self.completed.loss_is_unknown:
            names.append("the size of the logits")
        return names

    def assumptions(self, after: Scenario) -> Iterator[Note]:
        if self.completed and self.completed.assumed_logits:
            yield _LOSS_ASSUMED()
        if not after.weight_bytes_known and (after.has_other_state_than(self.now) or self.completed):
            yield _WIDTH_ASSUMED()
        if self._guesses_optimizer(after) and self._optimizer.least.moments != self._optimizer.most.moments:
            name = None if self._unknowns.has_unfamiliar_optimizer() else self.device.facts.optimizer or "Adam"
            yield _OPTIMIZER_ASSUMED(copies=self._optimizer.likely.moments, name=name)
        if self.device.growth:
            yield _STILL_GROWING()

    def _optimizer_of(self, now: Scenario) -> OptimizerRange:
        return optimizer_range(self.recorded, now, self.device.facts, self.stacks)

    @cached_property
    def _with_other_checkpointing(self) -> BlockHistory:
        if self.now.checkpointing:
            return activations.without_checkpointing(self.whole)
        return activations.with_checkpointing(self.whole)

    def _transformed(self, now: Scenario, after: Scenario, optimizer: OptimizerMemory) -> BlockHistory:
        history = self.whole if after.checkpointing == now.checkpointing else self._with_other_checkpointing
        history = activations.resized(history, now, after)
        if history.passes:
            history = rebuild.with_state(history, now, after, optimizer, everything=self._state_is_unseen)
            history = rebuild.with_accumulation(history, now, after)
            if after.zero_stage in (1, 2) and now.zero_stage not in (1, 2) and self._flattens_on_gpu(after):
                history = rebuild.with_flattening(history, after)
        return history

    def _flattens_on_gpu(self, after: Scenario) -> bool:
        """Tells whether ZeRO-1/2 would join the weights into its flat buffer on the GPU, and so hold them twice.

        DeepSpeed goes through the host if the driver reports no room, but knows nothing of a memory cap.
        """
        oom = self.device.oom
        capped = self.device.facts.memory_cap is not None or (oom is not None and oom.account.capped)
        room = self.room.of(after)
        return capped or room is None or 2 * after.parameters * after.weight_bytes < room.most
