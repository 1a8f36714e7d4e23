"""One device's capture, ready to be asked what a change would do."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tracekit import categories as cat
from tracekit import sizing
from tracekit.allocator import replay
from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.lifetimes import BEFORE
from tracekit.memory import Memory
from tracekit.oom import cause as k
from tracekit.settings import DEEPSPEED, FSDP
from tracekit.units import MIB, format_bytes
from tracekit.whatif import batch, resident, state
from tracekit.whatif.blocks import BlockHistory, block_history
from tracekit.whatif.estimate import Estimate
from tracekit.whatif.extension import CannotExtendError, Extension, extend
from tracekit.whatif.keys import Changes
from tracekit.whatif.setup import Setup, changed_setup, present_setup
from tracekit.whatif.shape import model_shape

# A CUDA context with cuBLAS and NCCL, where the input does not give this job's own.
_USUAL_OUTSIDE_TORCH = 768 * MIB
# How far below and above the prediction the truth may lie: for scaled blocks, remade ones, and an invented step.
_SCALED, _REMADE, _EXTENDED = (0.98, 1.02), (0.95, 1.08), (0.9, 1.12)
_MAX_UNNAMED = 0.1
# Without an allocator to replay, the cache is taken to need this much beyond the peak.
_USUAL_OVERHEAD = 1.1
_ALLOCATOR_KEYS = {"expandable_segments", "max_split_size_mb"}


class Predictor:
    def __init__(self, device: Device, memory: Memory, capacity: int | None = None) -> None:
        self._device, self._memory, self._name = device, memory, memory.capture.path
        if not device.is_gpu:
            raise TracekitError(
                self._name, "it holds no GPU memory, so nothing can be predicted", "Give a GPU job's capture"
            )
        if device.missing_history:
            cause = "it holds no history of allocations, so nothing can be predicted"
            raise TracekitError(self._name, cause, "Record the job with tracekit record")
        self.notes: list[str] = []
        self._shape = model_shape(memory)
        self.now = present_setup(device, memory, self._shape, self.notes)
        self._recorded_room = self._room_at_failure()
        self.room = self._room(capacity)
        account = device.oom.account if device.oom and self._recorded_room and capacity is None else None
        # Under an unknown cap there may be more room, though less than the request that failed.
        self.unknown_room = account.request if account and account.headroom is None else 0
        if self.unknown_room:
            self.notes.append("The memory cap is not in the input, so the room given is the least. The log has it.")
        self._history = block_history(memory, memory.lifetimes.peak(), self._recorded_room)
        self._extension = self._extend()
        self._optimizer = resident.observed_optimizer(self._history, self.now, self._steps_fused())
        if self._extension and device.oom:
            held = device.oom.moment
            if not self._extension.whole_step_seen and held.of(cat.BEFORE_CAPTURE) > _MAX_UNNAMED * held.size:
                raise _cannot_complete(self._name, "much of its memory is older than the capture, and has no category")
            if self.unchanged.peak < _SCALED[0] * (held.size + device.oom.account.request):
                raise _cannot_complete(self._name, "it held more than its settings account for")

    def _room_at_failure(self) -> int | None:
        account = self._device.oom.account if self._device.oom else None
        if account is None or account.cached is None:
            return None
        if account.headroom is not None:
            return account.reserved + account.headroom
        # Under an unknown cap, all that is known is that the request did not fit.
        return account.reserved if account.capped or k.is_unreached(account) else None

    def _room(self, capacity: int | None) -> int | None:
        if capacity is None and self._recorded_room:
            return self._recorded_room
        capacity = capacity or self._device.capacity
        outside = self._device.oom.account.outside_torch if self._device.oom else None
        if capacity and outside is None:
            self.notes.append(f"{format_bytes(_USUAL_OUTSIDE_TORCH)} of the GPU is set aside for the CUDA context.")
        return capacity and max(1, capacity - (_USUAL_OUTSIDE_TORCH if outside is None else outside))

    def _steps_fused(self) -> bool:
        config, stacks = self._device.settings.config, self._memory.capture.stacks
        if stacks.has(lambda frame: "_multi_tensor_" in frame.name or frame.name == "aten::_foreach_sqrt"):
            return False
        named = stacks.has(lambda frame: "fused" in frame.name.lower() or "deepspeed/ops/" in frame.file)
        return named or (self.now.framework == DEEPSPEED and (config is None or "optimizer.type" in config.given))

    def _extend(self) -> Extension | None:
        failure = self._memory.steps.fatal_oom
        if failure is None:
            return None
        try:
            if self.now.framework == FSDP and not any(one.step_end for one in self._history.passes):
                raise CannotExtendError("FSDP's first step is not modelled")
            extension = extend(self._history, failure, self.now, self._shape)
        except CannotExtendError as error:
            raise _cannot_complete(self._name, str(error)) from None
        self.notes.append(f"The capture stops at the failure. It was extended by {extension.added}.")
        return extension

    @property
    def failed_pass_scale(self) -> float:
        return self._extension.scale if self._extension else 1

    @cached_property
    def can_replay(self) -> bool:
        return not self._memory.capture.rounded_sizes

    def allocator_notes(self) -> list[str]:
        """Whether the allocator's model reproduces this recording."""
        memory = self._memory
        if not self.can_replay:
            return ["A trace has no streams or requested sizes, so reserved memory is not predicted."]
        if (memory.table["born"] == BEFORE).any():
            return ["The history does not begin with the job, so reserved memory is a rough estimate."]
        options = replay.options_of(self._device.allocator_settings, self.now.expandable_segments)
        outcome, recorded = replay.check(memory.lifetimes.events, options), self._device.peak_reserved
        if outcome.departed_at is None and outcome.peak_reserved == recorded:
            return []
        where = "" if outcome.departed_at is None else f" at event {outcome.departed_at:,}"
        return [
            f"The allocator's model departs from this recording{where}: it reserves "
            f"{format_bytes(outcome.peak_reserved)} where the job reserved {format_bytes(recorded or 0)}."
        ]

    @cached_property
    def unchanged(self) -> Estimate:
        return self.predict({})

    def predict(self, changes: Changes) -> Estimate:
        after = changed_setup(self.now, changes)
        self._check(changes, after)
        history, spread = self._transformed(after)
        instant, by_category = history.peak()
        peak = sum(by_category.values())
        low, high = round(peak * spread[0]), round(peak * spread[1])
        notes = []
        if self._extension and self._extension.unseen_loss:
            logits = round(self._extension.unseen_loss * after.batch_factor * after.length_factor)
            low, high = max(0, low - logits), high + logits
            notes.append("The loss is taken to be a cross-entropy over 32-bit logits. A fused one needs less.")
        if after.offload_optimizer or after.offload_param:
            most = format_bytes(sizing.host_range(after.plan)[1])
            whose = "one rank" if after.world_size_known or "world_size" in changes else "all ranks together"
            notes.append(f"Host memory is for {whose}. Staging and pinning can take it to {most}.")
        if not after.weight_bytes_known and (after.plan != self.now.plan or self._extension):
            notes.append("The weights are taken to be 16-bit: the input does not show their type.")
        if self._device.growth:
            notes.append("Memory grows with each pass in this capture, and will go on growing past this prediction.")
        reserved, fits = self._reserved_and_fit(history, after, peak, high)
        if fits is False and max(peak, reserved or 0) < (self.room or 0) + self.unknown_room:
            fits = None
        host = sum(sizing.on_host(after.plan).values()) or None
        phase = history.phase_at(instant)
        return Estimate(
            changes, after, peak, by_category, phase, low, high, reserved, self.room, fits, host, tuple(notes)
        )

    def _check(self, changes: Changes, after: Setup) -> None:
        changed = {key for key in changes if getattr(after, key) != getattr(self.now, key)}
        if changed & _ALLOCATOR_KEYS and not self.can_replay:
            raise TracekitError(self._name, "a trace cannot drive the allocator's model", "Give a memory snapshot")
        if after == replace(self.now, **{key: getattr(after, key) for key in _ALLOCATOR_KEYS}) and not self._extension:
            return
        passes = (self._extension.history if self._extension else self._history).passes
        needs_backward = changed - _ALLOCATOR_KEYS - {"micro_batch", "sequence_length"}
        if not passes or (needs_backward and all(one.end is None for one in passes)):
            raise TracekitError(self._name, "it holds no whole training step", "Record a forward and a backward pass")
        peak = self._device.peak
        unnamed = peak.of(cat.BEFORE_CAPTURE, cat.UNKNOWN) / peak.size if peak and peak.size else 0
        if unnamed > _MAX_UNNAMED and (changed - _ALLOCATOR_KEYS - {"micro_batch", "sequence_length", "checkpointing"}):
            cause = f"{unnamed:.0%} of its peak has no category, and may or may not be model state"
            raise TracekitError(self._name, cause, "Record from before the model is built")

    def _transformed(self, after: Setup) -> tuple[BlockHistory, tuple[float, float]]:
        now, extension = self.now, self._extension
        history = extension.history if extension else self._history
        invented = extension is not None and not extension.whole_step_seen
        if after.checkpointing != now.checkpointing:
            history = (batch.with_checkpointing if after.checkpointing else batch.without_checkpointing)(history)
        history = batch.scaled(history, now, after)
        if history.passes:
            history = state.with_state(history, now, after, self._optimizer, everything=invented)
            history = state.with_accumulation(history, now, after)
            if after.zero_stage in (1, 2) and now.zero_stage not in (1, 2) and self._flattens_on_gpu(after):
                history = state.with_flattening(history, after)
        remade = after.plan != now.plan or after.checkpointing != now.checkpointing or after.length_factor != 1
        return history, _EXTENDED if invented else _REMADE if remade or extension else _SCALED

    def _flattens_on_gpu(self, after: Setup) -> bool:
        """DeepSpeed goes through the host if the driver has no room, but knows nothing of a memory cap."""
        capped = self._device.oom is not None and self._device.oom.account.capped
        return capped or self.room is None or 2 * after.parameters * after.weight_bytes < self.room

    def _reserved_and_fit(
        self, history: BlockHistory, after: Setup, peak: int, high: int
    ) -> tuple[int | None, bool | None]:
        room = self.room
        if not self.can_replay:
            return None, None if room is None else False if peak > room else high * _USUAL_OVERHEAD <= room or None
        settings = {**self._device.allocator_settings, "max_split_size_mb": after.max_split_size_mb}
        options = replay.options_of(settings, after.expandable_segments, room if room and peak <= room else None)
        outcome = replay.run(history.blocks, history.flushes, options)
        if outcome.failed_at is not None:
            needed = replay.run(history.blocks, history.flushes, replace(options, limit=None)).peak_reserved
            return needed, False
        if room is None or self._device.growth:
            return outcome.peak_reserved, False if room and peak > room else None
        return outcome.peak_reserved, False if peak > room else high <= room or None


def _cannot_complete(path: Path, reason: str) -> TracekitError:
    remedy = "Run it with a smaller batch or model, and predict the larger job from that capture"
    return TracekitError(path, f"the step that failed cannot be completed, because {reason}", remedy)
