"""A job's whole step under other settings: its blocks, its peak, and how far from that the truth may lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tracekit.evidence.stacks import Stacks
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import Scenario
from tracekit.settings import Changes
from tracekit.vocabulary.note import Note, NoteKind
from tracekit.whatif import batch
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.completion import CompletedStep
from tracekit.whatif.gaps import Gaps
from tracekit.whatif.room import GpuRoom
from tracekit.whatif.state import rebuild
from tracekit.whatif.state.optimizer import Optimizer, OptimizerRange, optimizer_range

# How far below and above the prediction the truth may lie: for scaled blocks, remade ones, and an invented step.
_SCALED, _REMADE, _EXTENDED = (0.98, 1.02), (0.95, 1.08), (0.9, 1.12)
OPTIMIZER_STATE = "what the optimizer keeps"

_LOSS_ASSUMED = NoteKind("The loss is taken to be a cross-entropy over 32-bit logits. A fused one needs less.")
_WIDTH_ASSUMED = NoteKind("The weights are taken to be 16-bit: the input does not show their type.")
_OPTIMIZER_ASSUMED = NoteKind(
    "The capture does not show the optimizer's state. It is taken to be {copies:g}x the weights that are stepped"
    "<, as is usual for {name}>."
)
_STILL_GROWING = NoteKind("Memory grows with each pass in this capture, and will go on growing past this prediction.")


@dataclass(frozen=True, eq=False)
class ChangedStep:
    history: BlockHistory  # with each gap filled by what is usual
    leanest: BlockHistory | None  # with the least state that the optimizer may keep, if that is less
    by_category: dict[str, int]
    phase: str
    low: int
    high: int
    high_as_assumed: int  # without regard to the gaps
    saves: bool  # Whether the peak is below that of the job as it is.
    unbounded_gaps: list[str]

    @property
    def peak(self) -> int:
        return sum(self.by_category.values())


@dataclass(frozen=True, eq=False)
class StepModel:
    device: MeasuredDevice
    now: Scenario
    recorded: BlockHistory  # It ends with the request that failed, if one did.
    extension: CompletedStep | None
    room: GpuRoom
    stacks: Stacks

    @property
    def whole(self) -> BlockHistory:
        return self.extension.history if self.extension else self.recorded

    @cached_property
    def unchanged_peak(self) -> int:
        return self.likely(self.now).peak_bytes()

    def likely(self, after: Scenario) -> BlockHistory:
        return self._transformed(self.now, after, self._optimizer.likely)

    def changed(self, after: Scenario, changes: Changes) -> ChangedStep:
        history, leanest = self.likely(after), self._with_leanest_optimizer(after)
        instant, by_category = history.peak()
        phase, peak = history.phase_at(instant), sum(by_category.values())
        saves = peak < self.unchanged_peak
        # A change that saves nothing needs at least what was measured.
        floor = 0 if saves else self._measured_peak
        if peak < floor:
            instant, by_category = self.recorded.peak()
            phase, peak = self.recorded.phase_at(instant), floor
        low, _ = self._range(min(peak, leanest.peak_bytes()) if leanest else peak, after)
        _, high = self._range(max(peak, self._worst_peak(after, changes)), after)
        _, high_as_assumed = self._range(peak, after)
        gaps = self._gaps_without_a_bound(after, changes)
        return ChangedStep(history, leanest, by_category, phase, max(low, floor), high, high_as_assumed, saves, gaps)

    @cached_property
    def _measured_peak(self) -> int:
        return self.recorded.peak_bytes()

    @cached_property
    def _gaps(self) -> Gaps:
        return Gaps(self.device, self.now, self.recorded)

    @cached_property
    def _optimizer(self) -> OptimizerRange:
        return self._optimizer_of(self.now)

    @property
    def _is_invented(self) -> bool:
        return self.extension is not None and not self.extension.whole_step_seen

    def _remakes_state(self, after: Scenario) -> bool:
        return self._is_invented or after.has_other_state_than(self.now)

    def _guesses_optimizer(self, after: Scenario) -> bool:
        return self._remakes_state(after) and not (self._optimizer.is_observed or after.offload_optimizer)

    def _range(self, peak: int, after: Scenario) -> tuple[int, int]:
        """Returns how low and how high the truth may lie, if the job is as it was taken to be."""
        now, extension = self.now, self.extension
        remade = after.has_other_state_than(now) or after.checkpointing != now.checkpointing or after.length_factor != 1
        below, above = _REMADE if remade or extension else _SCALED
        if self._is_invented:
            below, above = _EXTENDED
        logits = round(extension.unseen_loss * after.batch_factor * after.length_factor) if extension else 0
        return max(0, round(peak * below) - logits), round(peak * above) + logits

    def _with_leanest_optimizer(self, after: Scenario) -> BlockHistory | None:
        """Returns the history with the least state that the optimizer may keep, if that is less than was assumed."""
        least, likely = self._optimizer.least, self._optimizer.likely
        if least.moments == likely.moments or not self._guesses_optimizer(after):
            return None
        return self._transformed(self.now, after, least)

    def _worst_peak(self, after: Scenario, changes: Changes) -> int:
        """Returns the highest peak of the jobs that would have left the same capture."""
        peaks = [0]
        for reading in self._gaps.together:
            now, changed = reading.of(self.now, after, changes)
            optimizer = self._optimizer_of(now).most
            if reading.values or optimizer != self._optimizer.likely:
                peaks.append(self._transformed(now, changed, optimizer).peak_bytes())
        return max(peaks)

    def gaps_that_add(self, after: Scenario, changes: Changes, peak: int) -> list[str]:
        histories = {OPTIMIZER_STATE: self._transformed(self.now, after, self._optimizer.most)}
        for gap, reading in self._gaps.each_alone.items():
            now, changed = reading.of(self.now, after, changes)
            histories[gap] = self._transformed(now, changed, self._optimizer_of(now).likely)
        # Gaps that add nothing alone may still do so together.
        return [gap for gap, history in histories.items() if history.peak_bytes() > peak] or list(self._gaps.each_alone)

    def _gaps_without_a_bound(self, after: Scenario, changes: Changes) -> list[str]:
        gaps = list(self._gaps.without_a_bound(after, changes, self._remakes_state(after)))
        if self._guesses_optimizer(after) and self._gaps.has_strange_optimizer():
            gaps.append(OPTIMIZER_STATE)
        if self.extension and self.extension.loss_is_unknown:
            gaps.append("the size of the logits")
        return gaps

    def assumptions(self, after: Scenario) -> Iterator[Note]:
        if self.extension and self.extension.unseen_loss:
            yield _LOSS_ASSUMED()
        if not after.weight_bytes_known and (after.has_other_state_than(self.now) or self.extension):
            yield _WIDTH_ASSUMED()
        if self._guesses_optimizer(after) and self._optimizer.least.moments != self._optimizer.most.moments:
            name = None if self._gaps.has_strange_optimizer() else self.device.facts.optimizer or "Adam"
            yield _OPTIMIZER_ASSUMED(copies=self._optimizer.likely.moments, name=name)
        if self.device.growth:
            yield _STILL_GROWING()

    def _optimizer_of(self, now: Scenario) -> OptimizerRange:
        return optimizer_range(self.recorded, now, self.device.facts, self.stacks)

    @cached_property
    def _with_other_checkpointing(self) -> BlockHistory:
        return (batch.without_checkpointing if self.now.checkpointing else batch.with_checkpointing)(self.whole)

    def _transformed(self, now: Scenario, after: Scenario, optimizer: Optimizer) -> BlockHistory:
        history = self.whole if after.checkpointing == now.checkpointing else self._with_other_checkpointing
        history = batch.scaled(history, now, after)
        if history.passes:
            history = rebuild.with_state(history, now, after, optimizer, everything=self._is_invented)
            history = rebuild.with_accumulation(history, now, after)
            if after.zero_stage in (1, 2) and now.zero_stage not in (1, 2) and self._flattens_on_gpu(after):
                history = rebuild.with_flattening(history, after)
        return history

    def _flattens_on_gpu(self, after: Scenario) -> bool:
        """DeepSpeed goes through the host if the driver has no room, but knows nothing of a memory cap."""
        oom = self.device.oom
        capped = self.device.facts.memory_cap is not None or (oom is not None and oom.account.capped)
        room = self.room.of(after)
        return capped or room is None or 2 * after.parameters * after.weight_bytes < room.most
