"""Predicts one GPU's peak under a change of settings, and decides whether the job then fits."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tracekit.allocator import replay
from tracekit.errors import TracekitError
from tracekit.evidence.model import Model
from tracekit.frameworks.deepspeed import sizing
from tracekit.gpus import Room
from tracekit.measured_device import MeasuredDevice
from tracekit.memory.labelled import Memory
from tracekit.scenario import Scenario
from tracekit.settings import Affects, Changes, keys_that_affect
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.note import Importance, Note, NoteKind
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.changed_job import changed_scenario
from tracekit.whatif.completion import CannotCompleteError, CompletedStep, complete_step
from tracekit.whatif.coverage import (
    STATE_KEYS,
    activity_peaks,
    check_covered,
    check_strategy_is_modelled,
    left_out,
    training_of,
)
from tracekit.whatif.dry_runs import DryRuns, key_that_needs_a_dry_run
from tracekit.whatif.estimate import PeakEstimate
from tracekit.whatif.host import HostRoom
from tracekit.whatif.present_job import present_scenario
from tracekit.whatif.recorded_blocks import block_history
from tracekit.whatif.room import GpuRoom
from tracekit.whatif.shape import ModelShape, model_shape
from tracekit.whatif.step_model import UNKNOWN_OPTIMIZER_STATE, UNKNOWN_PADDING, ChangedStep, StepModel

logger = logging.getLogger(__name__)

# A completed step must come to this share of what the job held and wanted when it failed. It is chosen.
_LEAST_ACCOUNTED = 0.98
# With more than this share of the memory unnamed, the model's state is not known well enough. It is chosen.
_MAX_UNNAMED = 0.1
# Without an allocator to replay, the cache is taken to need this much beyond the peak.
_USUAL_OVERHEAD = 1.1
_ALLOCATOR_KEYS = keys_that_affect(Affects.ALLOCATOR)

_NO_CONFIG = NoteKind("No DeepSpeed config was given. The present settings are inferred from the capture.")
_STEP_COMPLETED = NoteKind("The capture stops at the failure. It was extended by {added}.", Importance.ROUTINE)
_RESERVED_NOT_PREDICTED = NoteKind(
    "A trace has no streams or requested sizes, so reserved memory is not predicted.", Importance.ROUTINE
)
_RESERVED_IS_ROUGH = NoteKind(
    "The history does not begin with the job, so reserved memory is a rough estimate.", Importance.ROUTINE
)
_ALLOCATOR_DEPARTS = NoteKind(
    "The allocator's model departs from this recording< at event {event:,}>: it reserves {modelled:bytes} where "
    "the job reserved {recorded:bytes}.",
    Importance.DECISIVE,
)
_NOT_PROVEN = NoteKind("Whether it fits depends on what the input does not show: {gaps:list}.", Importance.DECISIVE)


class Predictor:
    """Answers any number of questions about one device's capture.

    `capacity` and `host_ram` are the bytes of another GPU and of another machine's RAM, where the user names them,
    and `gpu` is that card's name.
    A change that takes a dry run is refused unless it is given the `model`, and so never imports torch without one.
    """

    def __init__(
        self,
        device: MeasuredDevice,
        memory: Memory,
        capacity: int | None = None,
        host_ram: int | None = None,
        model: Model | None = None,
        gpu: str | None = None,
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
        self._shape = ModelShape() if device.facts.simulation else model_shape(memory)
        self.now = present_scenario(device, memory, self._shape)
        if device.facts.strategy == DEEPSPEED and not device.facts.config:
            self.notes.append(_NO_CONFIG())
        self.room = GpuRoom(device, self.now, capacity)
        limit = self.room.at_failure.least if self.room.at_failure else None
        self._history = block_history(memory, memory.lifetimes.peak(), limit)
        has_stepped = not device.failed or any(one.step_end is not None for one in self._history.passes)
        self.host = HostRoom(device, self.now, host_ram, has_stepped)
        self._completed = self._complete_failed_step()
        self._dry_runs, stacks = DryRuns(model, self.now, device.gpu_model), memory.capture.stacks
        self._step = StepModel(device, self.now, self._history, self._completed, self.room, stacks, self._dry_runs, gpu)
        if self._completed and device.oom:
            held = device.oom.moment
            if not self._completed.whole_step_seen and held.of(categories.BEFORE_CAPTURE) > _MAX_UNNAMED * held.size:
                raise _cannot_complete(self._name, "much of its memory is older than the capture, and has no category")
            if self._step.unchanged_peak < _LEAST_ACCOUNTED * (held.size + device.oom.account.request):
                raise _cannot_complete(self._name, "it held more than its settings account for")

    def _complete_failed_step(self) -> CompletedStep | None:
        failure, state_model = self._memory.steps.fatal_oom, self.now.state_model
        if failure is None:
            return None
        try:
            if not state_model.can_be_rebuilt and not any(one.step_end for one in self._history.passes):
                raise CannotCompleteError(f"{state_model.title}'s first step is not modelled")
            completed = complete_step(self._history, self._memory, failure, self.now, self._shape)
        except CannotCompleteError as error:
            raise _cannot_complete(self._name, str(error)) from None
        self.notes.append(_STEP_COMPLETED(added=completed.added))
        return completed

    @property
    def failed_pass_scale(self) -> float:
        """The batch of the pass that failed, as a multiple of that of the last whole pass."""
        return self._completed.scale if self._completed else 1

    @cached_property
    def can_replay(self) -> bool:
        return self._memory.capture.contents.can_replay_allocator

    def allocator_notes(self) -> list[Note]:
        """Returns a note if reserved memory cannot be predicted, or if the allocator's replay does not reproduce it."""
        memory = self._memory
        if self.now.is_simulated:
            return []
        if not self.can_replay:
            return [_RESERVED_NOT_PREDICTED()]
        if (memory.table["born"] == BEFORE).any():
            return [_RESERVED_IS_ROUGH()]
        options = replay.options_of(self._device.allocator_settings, self.now.expandable_segments)
        outcome = replay.check(memory.lifetimes.events, options, memory.steps.starts(phases.OPTIMIZER))
        recorded = self._device.peak_reserved
        if outcome.departed_at is None and outcome.peak_reserved == recorded:
            return []
        return [_ALLOCATOR_DEPARTS(event=outcome.departed_at, modelled=outcome.peak_reserved, recorded=recorded or 0)]

    @cached_property
    def unchanged(self) -> PeakEstimate:
        return self.predict({})

    def predict(self, changes: Changes) -> PeakEstimate:
        after = self.check(changes)
        return self._estimate(changes, after, self._step.changed(after, changes), explains_failure=True)

    def predict_for_search(self, changes: Changes) -> PeakEstimate | None:
        """Predicts as `predict` does, without the replays of the allocator that cannot lead to a fit.

        It returns None if the top of the range is beyond the least room. A job that does not fit may lack `reserved`.
        """
        after = self.check(changes)
        step, room = self._step.changed(after, changes), self.room.of(after)
        if room is None or step.high > room.least:
            return None
        return self._estimate(changes, after, step, explains_failure=False)

    def _estimate(self, changes: Changes, after: Scenario, step: ChangedStep, explains_failure: bool) -> PeakEstimate:
        room, host = self.room.of(after), self.host.of(after)
        reserved, fits = self._reserved_and_fit(step.history, after, step.peak, step.high_without_unknowns, room)
        deciding: list[str] = []
        is_placed = bool(fits)
        if room:
            fits, deciding = self._verdict_despite_unknowns(fits, step, after, changes, room)
        has_room = bool(fits) and not host.shortage
        if step.unbounded_unknowns and is_placed:
            fits, deciding = None, step.unbounded_unknowns
        omissions, may_decide = left_out(self._device, changes)
        if fits and (may_decide or (room and self._peak_outside_training(after) > room.least)):
            fits = None
        notes = [_NOT_PROVEN(gaps=tuple(deciding))] if deciding else []
        notes += [*self.room.notes(after), *self._step.assumptions(after), *self.host.notes(after, host), *omissions]
        fits_gpu = fits
        if host.shortage and fits is not False:
            fits = host.fits
        if reserved is None and (explains_failure or fits is not False):
            reserved = self._reserved(step.history, after, None)
        logger.debug(
            "with %s the peak is %d bytes in the %s phase, and fits is %s", changes, step.peak, step.phase, fits
        )
        return PeakEstimate(
            changes=changes,
            scenario=after,
            peak=step.peak,
            by_category=step.by_category,
            phase=step.phase,
            low=step.low,
            high=step.high,
            reserved=reserved,
            room=room,
            fits=fits,
            host=host,
            notes=tuple(notes),
            fits_gpu=fits_gpu,
            has_room=has_room,
            is_unprovable=may_decide or bool(step.unbounded_unknowns),
        )

    def _verdict_despite_unknowns(
        self, fits: bool | None, step: ChangedStep, after: Scenario, changes: Changes, room: Room
    ) -> tuple[bool | None, list[str]]:
        """Returns the verdict if it holds whatever the bounded unknowns are, and else None with those that decide."""
        if fits is False and not (step.least_history and self._runs_within(step.least_history, after, room.most)):
            return False, []
        if not step.saves_memory and self._fails_again(after, room):
            return False, []
        if fits is False:
            return None, [UNKNOWN_OPTIMIZER_STATE]
        if fits and not self._is_within_least_room(step.high, room):
            return None, self._step.unknowns_that_add(after, changes, step.peak)
        if fits and step.padding_bytes and not self._runs_within(step.history, after, room.least - step.padding_bytes):
            return None, [UNKNOWN_PADDING]
        return fits, []

    def fits(self, changes: Changes, despite_unknowns: bool = False) -> bool:
        """Tells whether the changed job is sure to fit. One whose range rules that out takes no whole prediction.

        With `despite_unknowns`, it is enough that nothing but an unknown without a bound stands against it.
        """
        if not self.range_fits(changes):
            return False
        estimate = self.predict(changes)
        return estimate.has_room if despite_unknowns else estimate.fits is True

    def range_fits(self, changes: Changes) -> bool:
        """Tells whether the top of the range is within the least room. That takes no replay of the allocator."""
        after = self.check(changes)
        room = self.room.of(after)
        return room is not None and self._is_within_least_room(self._step.changed(after, changes).high, room)

    def peak_of(self, changes: Changes) -> int:
        """Returns the peak alone, which takes a fraction of the time of a whole prediction."""
        return self._step.likely(self.check(changes)).peak_bytes()

    def check(self, changes: Changes) -> Scenario:
        """Returns the changed job, or raises the error that says why it cannot be predicted."""
        check_strategy_is_modelled(self._device, self.now, changes)
        self._check_capture_suffices(changes, changed_scenario(self.now, changes))
        return self.job_with(changes)

    def job_with(self, changes: Changes) -> Scenario:
        """Returns the changed job, whether or not the capture shows enough to predict it."""
        after = changed_scenario(self.now, changes)
        return self._dry_runs.sized(after) if key_that_needs_a_dry_run(self.now, after) else after

    def _peak_outside_training(self, after: Scenario) -> int:
        """Returns the most that evaluation, saving and the like would hold, with the state that the change adds."""
        peaks = activity_peaks(self._device)
        highest = max((peaks[activity] for activity in OUTSIDE_TRAINING if activity in peaks), default=0)
        before, later = (sum(sizing.on_gpu(job).values()) for job in (self.now, after))
        return highest and highest + later - before

    def _check_capture_suffices(self, changes: Changes, after: Scenario) -> None:
        """Raises an error if the capture does not show enough for this change to be predicted."""
        changed = {key for key in changes if after.value(key) != self.now.value(key)}
        check_covered(self._device, changed)
        if self.now.is_simulated and self.now.sequence_length is None and after.length_factor != 1:
            raise TracekitError("sequence_length", "the planned job has no length", "Plan it with other inputs")
        if changed & _ALLOCATOR_KEYS and not self.can_replay:
            raise TracekitError(self._name, "a trace cannot drive the allocator's model", "Give a memory snapshot")
        with_new_allocator = replace(self.now, **{key: getattr(after, key) for key in _ALLOCATOR_KEYS})
        keeps_its_blocks = replace(after, world_size_known=self.now.world_size_known) == with_new_allocator
        if keeps_its_blocks and not self._completed:
            return
        passes = self._step.whole.passes
        needs_backward = changed & (STATE_KEYS | keys_that_affect(Affects.ACTIVATIONS, Affects.MODEL, Affects.LOSS))
        if not passes or (needs_backward and all(one.end is None for one in passes)):
            raise TracekitError(self._name, "it holds no whole training step", "Record a forward and a backward pass")
        peak = self._device.peak
        unnamed = peak.of(categories.BEFORE_CAPTURE, categories.UNKNOWN) / peak.size if peak and peak.size else 0
        if unnamed > _MAX_UNNAMED and changed & STATE_KEYS:
            cause = f"{unnamed:.0%} of its peak has no category, and may or may not be model state"
            raise TracekitError(self._name, cause, "Record from before the model is built")

    def _reserved_and_fit(
        self, history: BlockHistory, after: Scenario, peak: int, high: int, room: Room | None
    ) -> tuple[int | None, bool | None]:
        """Returns the bytes that the allocator would reserve in the room, and whether the job fits. Either may be None.

        It fits only if the top of its range is within the least room, and fails only if the most room is too little.
        """
        if room is None:
            return None, None
        is_sure = not self._device.growth and self._is_within_least_room(high, room)
        if not self.can_replay:
            if peak > room.most:
                return None, False
            return None, True if is_sure else None
        for limit in dict.fromkeys((room.least, room.most)):
            if peak <= limit and (reserved := self._reserved(history, after, limit)) is not None:
                return reserved, True if is_sure and limit == room.least else None
        return None, False

    def _is_within_least_room(self, high: int, room: Room) -> bool:
        return high * (1 if self.can_replay else _USUAL_OVERHEAD) <= room.least

    def _runs_within(self, history: BlockHistory, after: Scenario, limit: int) -> bool:
        """Tells whether the allocator would serve every request with at most `limit` bytes reserved."""
        return history.peak_bytes() <= limit and (
            not self.can_replay or self._reserved(history, after, limit) is not None
        )

    def _fails_again(self, after: Scenario, room: Room) -> bool:
        """Tells whether the requests that led to the job's failure would fail in this room too, whatever follows."""
        if self._completed is None:
            return False
        return not self._runs_within(replace(self._history, passes=()), after, room.most)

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


def _cannot_complete(path: Path, reason: str) -> TracekitError:
    remedy = "Run it with a smaller batch or model, and predict the larger job from that capture"
    return TracekitError(path, f"the step that failed cannot be completed, because {reason}", remedy)
