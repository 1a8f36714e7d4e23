"""One device's capture, ready to be asked what a change would do."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tracekit.allocator import replay
from tracekit.errors import TracekitError
from tracekit.frameworks.deepspeed import sizing
from tracekit.frameworks.names import DEEPSPEED, FSDP
from tracekit.memory.labelled import Memory
from tracekit.summary.device import Device
from tracekit.summary.estimate import PeakEstimate
from tracekit.summary.gpus import Room
from tracekit.summary.scenario import Scenario
from tracekit.summary.setting_edits import SettingEdits
from tracekit.vocabulary import categories
from tracekit.vocabulary.activities import OUTSIDE_TRAINING
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.notes import on_predictions
from tracekit.vocabulary.notes.note import Note
from tracekit.whatif import batch
from tracekit.whatif.blocks import BlockHistory, block_history
from tracekit.whatif.completion import CannotExtendError, CompletedStep, extend
from tracekit.whatif.coverage import check_covered, left_out, training_of
from tracekit.whatif.gaps import Gaps
from tracekit.whatif.host import HostRoom
from tracekit.whatif.present import present_scenario
from tracekit.whatif.room import GpuRoom
from tracekit.whatif.scenario import changed_scenario
from tracekit.whatif.shape import model_shape
from tracekit.whatif.state import rebuild
from tracekit.whatif.state.optimizer import Optimizer, OptimizerRange, optimizer_range

logger = logging.getLogger(__name__)

# How far below and above the prediction the truth may lie: for scaled blocks, remade ones, and an invented step.
_SCALED, _REMADE, _EXTENDED = (0.98, 1.02), (0.95, 1.08), (0.9, 1.12)
# With more than this share of the memory unnamed, the model's state is not known well enough. It is chosen.
_MAX_UNNAMED = 0.1
# Without an allocator to replay, the cache is taken to need this much beyond the peak.
_USUAL_OVERHEAD = 1.1
_ALLOCATOR_KEYS = {"expandable_segments", "max_split_size_mb"}
_OPTIMIZER_STATE = "what the optimizer keeps"


class Predictor:
    def __init__(
        self, device: Device, memory: Memory, capacity: int | None = None, host_ram: int | None = None
    ) -> None:
        memory = training_of(memory)
        self._device, self._memory, self._name = device, memory, memory.capture.path
        if not device.is_gpu:
            raise TracekitError(
                self._name, "it holds no GPU memory, so nothing can be predicted", "Give a GPU job's capture"
            )
        if device.lacks_history:
            cause = "it holds no history of allocations, so nothing can be predicted"
            raise TracekitError(self._name, cause, "Record the job with tracekit record")
        self.notes: list[Note] = []
        self._shape = model_shape(memory)
        self.now = present_scenario(device, memory, self._shape)
        if device.facts.strategy == DEEPSPEED and not device.facts.config:
            self.notes.append(on_predictions.NO_CONFIG())
        self.room = GpuRoom(device, self.now, capacity)
        limit = self.room.at_failure.least if self.room.at_failure else None
        self._history = block_history(memory, memory.lifetimes.peak(), limit)
        has_stepped = not device.failed or any(one.step_end is not None for one in self._history.passes)
        self.host = HostRoom(device, self.now, host_ram, has_stepped)
        self._extension = self._extend()
        self._gaps = Gaps(device, self.now, self._history)
        self._optimizer = self._optimizer_of(self.now)
        self._recorded = self._history.peak()  # It counts the request that failed, if one did.
        if self._extension and device.oom:
            held = device.oom.moment
            if not self._extension.whole_step_seen and held.of(categories.BEFORE_CAPTURE) > _MAX_UNNAMED * held.size:
                raise _cannot_complete(self._name, "much of its memory is older than the capture, and has no category")
            if self._modelled_peak < _SCALED[0] * (held.size + device.oom.account.request):
                raise _cannot_complete(self._name, "it held more than its settings account for")

    def _optimizer_of(self, now: Scenario) -> OptimizerRange:
        return optimizer_range(self._history, now, self._device.facts, self._memory.capture.stacks)

    def _extend(self) -> CompletedStep | None:
        failure = self._memory.steps.fatal_oom
        if failure is None:
            return None
        try:
            if self.now.framework == FSDP and not any(one.step_end for one in self._history.passes):
                raise CannotExtendError("FSDP's first step is not modelled")
            extension = extend(self._history, failure, self.now, self._shape)
        except CannotExtendError as error:
            raise _cannot_complete(self._name, str(error)) from None
        self.notes.append(on_predictions.EXTENDED(added=extension.added))
        return extension

    @property
    def failed_pass_scale(self) -> float:
        return self._extension.scale if self._extension else 1

    @cached_property
    def can_replay(self) -> bool:
        return self._memory.capture.holds.drives_the_allocator

    def allocator_notes(self) -> list[Note]:
        """Says so if the allocator's model does not reproduce this recording."""
        memory = self._memory
        if not self.can_replay:
            return [on_predictions.RESERVED_NOT_PREDICTED()]
        if (memory.table["born"] == BEFORE).any():
            return [on_predictions.RESERVED_IS_ROUGH()]
        options = replay.options_of(self._device.allocator_settings, self.now.expandable_segments)
        outcome, recorded = replay.check(memory.lifetimes.events, options), self._device.peak_reserved
        if outcome.departed_at is None and outcome.peak_reserved == recorded:
            return []
        return [
            on_predictions.ALLOCATOR_DEPARTS(
                event=outcome.departed_at, modelled=outcome.peak_reserved, recorded=recorded or 0
            )
        ]

    @cached_property
    def unchanged(self) -> PeakEstimate:
        return self.predict({})

    def predict(self, changes: SettingEdits) -> PeakEstimate:
        after = self.check(changes)
        history = self._transformed(self.now, after, self._optimizer.likely)
        instant, by_category = history.peak()
        phase, saves = history.phase_at(instant), sum(by_category.values()) < self._modelled_peak
        if not saves and sum(by_category.values()) < self._measured:
            phase, by_category = self._history.phase_at(self._recorded[0]), self._recorded[1]
        peak, room = sum(by_category.values()), self.room.of(after)
        leanest = self._with_leanest_optimizer(after)
        low = self._range(min(peak, _peak_of(leanest)) if leanest else peak, after)[0]
        low = low if saves else max(low, self._measured)
        high = self._range(max(peak, self._worst_peak(after, changes)), after)[1]
        reserved, fits = self._reserved_and_fit(history, after, peak, self._range(peak, after)[1], room)
        deciding = []
        if fits is False and leanest and room and self._is_served(leanest, after, room.most):
            fits, deciding = None, [_OPTIMIZER_STATE]
        if fits is not False and not saves and room and self._fails_again(after, room):
            fits, deciding = False, []
        unbounded = self._gaps_without_a_bound(after, changes)
        if fits and room and (unbounded or not self._is_within(high, room)):
            fits, deciding = None, unbounded or self._gaps_that_add(after, changes, peak)
        omissions, may_decide = left_out(self._device, changes)
        if fits and (may_decide or (room and self._peak_outside_training(after) > room.least)):
            fits = None
        host = self.host.of(after)
        notes = [on_predictions.NOT_PROVEN(gaps=tuple(deciding))] if deciding else []
        notes += [*self.room.notes(after), *self._assumptions(after), *self.host.notes(after, host), *omissions]
        fits_gpu = fits
        if host.shortage and fits is not False:
            fits = host.fits
        logger.debug("with %s the peak is %d bytes, in the %s phase, and fits is %s", changes, peak, phase, fits)
        estimate = PeakEstimate(changes, after, peak, by_category, phase, low, high, reserved, room, fits, host)
        return replace(estimate, notes=tuple(notes), fits_gpu=fits_gpu, is_unprovable=may_decide or bool(unbounded))

    def peak_of(self, changes: SettingEdits) -> int:
        """Returns the peak alone, which takes a fraction of the time of a whole prediction."""
        return _peak_of(self._transformed(self.now, self.check(changes), self._optimizer.likely))

    @cached_property
    def _modelled_peak(self) -> int:
        return self.peak_of({})

    @property
    def _measured(self) -> int:
        return sum(self._recorded[1].values())

    @property
    def _is_invented(self) -> bool:
        return self._extension is not None and not self._extension.whole_step_seen

    def _remakes_state(self, after: Scenario) -> bool:
        return self._is_invented or after.plan != self.now.plan

    def _guesses_optimizer(self, after: Scenario) -> bool:
        return self._remakes_state(after) and not (self._optimizer.is_observed or after.offload_optimizer)

    def _range(self, peak: int, after: Scenario) -> tuple[int, int]:
        """Returns how low and how high the truth may lie, if the job is as it was taken to be."""
        now, extension = self.now, self._extension
        remade = after.plan != now.plan or after.checkpointing != now.checkpointing or after.length_factor != 1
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

    def _worst_peak(self, after: Scenario, changes: SettingEdits) -> int:
        """Returns the highest peak of the jobs that would have left the same capture."""
        peaks = [0]
        for reading in self._gaps.together:
            now, changed = reading.of(self.now, after, changes)
            optimizer = self._optimizer_of(now).most
            if reading.values or optimizer != self._optimizer.likely:
                peaks.append(_peak_of(self._transformed(now, changed, optimizer)))
        return max(peaks)

    def _gaps_that_add(self, after: Scenario, changes: SettingEdits, peak: int) -> list[str]:
        histories = {_OPTIMIZER_STATE: self._transformed(self.now, after, self._optimizer.most)}
        for gap, reading in self._gaps.each_alone.items():
            now, changed = reading.of(self.now, after, changes)
            histories[gap] = self._transformed(now, changed, self._optimizer_of(now).likely)
        # Gaps that add nothing alone may still do so together.
        return [gap for gap, history in histories.items() if _peak_of(history) > peak] or list(self._gaps.each_alone)

    def _gaps_without_a_bound(self, after: Scenario, changes: SettingEdits) -> list[str]:
        gaps = list(self._gaps.without_a_bound(after, changes, self._remakes_state(after)))
        if self._guesses_optimizer(after) and self._gaps.has_strange_optimizer():
            gaps.append(_OPTIMIZER_STATE)
        if self._extension and self._extension.loss_is_unknown:
            gaps.append("the size of the logits")
        return gaps

    def _assumptions(self, after: Scenario) -> Iterator[Note]:
        if self._extension and self._extension.unseen_loss:
            yield on_predictions.LOSS_ASSUMED()
        if not after.weight_bytes_known and (after.plan != self.now.plan or self._extension):
            yield on_predictions.WIDTH_ASSUMED()
        if self._guesses_optimizer(after) and self._optimizer.least.moments != self._optimizer.most.moments:
            name = None if self._gaps.has_strange_optimizer() else self._device.facts.optimizer or "Adam"
            yield on_predictions.OPTIMIZER_ASSUMED(copies=self._optimizer.likely.moments, name=name)
        if self._device.growth:
            yield on_predictions.STILL_GROWING()

    def check(self, changes: SettingEdits) -> Scenario:
        """Returns the changed job, or raises the error that says why it cannot be predicted."""
        after = changed_scenario(self.now, changes)
        self._check(changes, after)
        return after

    def _peak_outside_training(self, after: Scenario) -> int:
        """Returns the most that evaluation, saving and the like would hold, with the state that the change adds."""
        peaks = self._device.footprint.activity_peaks if self._device.footprint else {}
        highest = max((peaks[activity] for activity in OUTSIDE_TRAINING if activity in peaks), default=0)
        before, later = (sum(sizing.on_gpu(setup.plan).values()) for setup in (self.now, after))
        return highest and highest + later - before

    def _check(self, changes: SettingEdits, after: Scenario) -> None:
        changed = {key for key in changes if after.value(key) != self.now.value(key)}
        check_covered(self._device, changed)
        if changed & _ALLOCATOR_KEYS and not self.can_replay:
            raise TracekitError(self._name, "a trace cannot drive the allocator's model", "Give a memory snapshot")
        if (
            replace(after, world_size_known=self.now.world_size_known)
            == replace(self.now, **{key: getattr(after, key) for key in _ALLOCATOR_KEYS})
            and not self._extension
        ):
            return
        passes = self._whole_step.passes
        needs_backward = changed - _ALLOCATOR_KEYS - {"micro_batch", "sequence_length"}
        if not passes or (needs_backward and all(one.end is None for one in passes)):
            raise TracekitError(self._name, "it holds no whole training step", "Record a forward and a backward pass")
        peak = self._device.peak
        unnamed = peak.of(categories.BEFORE_CAPTURE, categories.UNKNOWN) / peak.size if peak and peak.size else 0
        if unnamed > _MAX_UNNAMED and (changed - _ALLOCATOR_KEYS - {"micro_batch", "sequence_length", "checkpointing"}):
            cause = f"{unnamed:.0%} of its peak has no category, and may or may not be model state"
            raise TracekitError(self._name, cause, "Record from before the model is built")

    @property
    def _whole_step(self) -> BlockHistory:
        return self._extension.history if self._extension else self._history

    @cached_property
    def _with_other_checkpointing(self) -> BlockHistory:
        return (batch.without_checkpointing if self.now.checkpointing else batch.with_checkpointing)(self._whole_step)

    def _transformed(self, now: Scenario, after: Scenario, optimizer: Optimizer) -> BlockHistory:
        history = self._whole_step if after.checkpointing == now.checkpointing else self._with_other_checkpointing
        history = batch.scaled(history, now, after)
        if history.passes:
            history = rebuild.with_state(history, now, after, optimizer, everything=self._is_invented)
            history = rebuild.with_accumulation(history, now, after)
            if after.zero_stage in (1, 2) and now.zero_stage not in (1, 2) and self._flattens_on_gpu(after):
                history = rebuild.with_flattening(history, after)
        return history

    def _flattens_on_gpu(self, after: Scenario) -> bool:
        """DeepSpeed goes through the host if the driver has no room, but knows nothing of a memory cap."""
        oom = self._device.oom
        capped = self._device.facts.memory_cap is not None or (oom is not None and oom.account.capped)
        room = self.room.of(after)
        return capped or room is None or 2 * after.parameters * after.weight_bytes < room.most

    def _reserved_and_fit(
        self, history: BlockHistory, after: Scenario, peak: int, high: int, room: Room | None
    ) -> tuple[int | None, bool | None]:
        """Returns the bytes that the allocator would reserve, and whether the job fits. Either may be unknown.

        It fits only if the top of its range is within the least room, and fails only if the most room is too little.
        """
        if room is None:
            return self._reserved(history, after, None), None
        is_sure = not self._device.growth
        if not self.can_replay:
            is_sure = is_sure and self._is_within(high, room)
            return None, False if peak > room.most else is_sure or None
        for limit in dict.fromkeys((room.least, room.most)):
            if peak <= limit and (reserved := self._reserved(history, after, limit)) is not None:
                return reserved, (is_sure and limit == room.least and self._is_within(high, room)) or None
        return self._reserved(history, after, None), False

    def _is_within(self, high: int, room: Room) -> bool:
        return high * (1 if self.can_replay else _USUAL_OVERHEAD) <= room.least

    def _is_served(self, history: BlockHistory, after: Scenario, limit: int) -> bool:
        return _peak_of(history) <= limit and (not self.can_replay or self._reserved(history, after, limit) is not None)

    def _fails_again(self, after: Scenario, room: Room) -> bool:
        """Tells whether the requests that led to the job's failure would fail in this room too, whatever follows."""
        if self._extension is None:
            return False
        return not self._is_served(replace(self._history, passes=()), after, room.most)

    def _reserved(self, history: BlockHistory, after: Scenario, limit: int | None) -> int | None:
        """Returns the most that the allocator reserves under a limit, or None if it fails or cannot be replayed."""
        if not self.can_replay:
            return None
        settings = {**self._device.allocator_settings, "max_split_size_mb": after.max_split_size_mb}
        options = replay.options_of(settings, after.expandable_segments, limit)
        if len(history.passes) == 1:
            history = history.with_last_pass_again()
        outcome = replay.run(history.blocks, history.flushes, options)
        return outcome.peak_reserved if outcome.failed_at is None else None


def _peak_of(history: BlockHistory) -> int:
    return sum(history.peak()[1].values())


def _cannot_complete(path: Path, reason: str) -> TracekitError:
    remedy = "Run it with a smaller batch or model, and predict the larger job from that capture"
    return TracekitError(path, f"the step that failed cannot be completed, because {reason}", remedy)
