"""Applies a change of settings to a whole step's blocks, and gives the new peak with its likely range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tracekit.errors import TracekitError
from tracekit.evidence.plan import Simulation
from tracekit.evidence.stacks import Stacks
from tracekit.gpus import has_flash_attention
from tracekit.measured_device import MeasuredDevice
from tracekit.parsers.plan import ASSUMED
from tracekit.scenario import Scenario
from tracekit.settings import ADAMW, EAGER, FP32, NF4, SDPA, Changes
from tracekit.units import format_bytes
from tracekit.vocabulary import categories
from tracekit.vocabulary.frameworks import TRAINER
from tracekit.vocabulary.note import Importance, Note, NoteKind
from tracekit.whatif.anchor import Anchor, anchor_between
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.completion import CompletedStep
from tracekit.whatif.dry_runs import DryRuns, key_that_needs_a_dry_run, moves_adapters
from tracekit.whatif.fused_loss import PATCHED_MODELS
from tracekit.whatif.rewrite import Rewriter, has_room_to_flatten
from tracekit.whatif.room import GpuRoom
from tracekit.whatif.state.optimizer import OptimizerMemory, OptimizerRange, chosen_optimizer, optimizer_range
from tracekit.whatif.unknowns import Unknowns

# The true peak lies between these multiples of the predicted one.
_RANGE_IF_SCALED = 0.98, 1.02  # Recorded blocks were at most resized.
_RANGE_IF_DRY_RUN = 0.97, 1.03  # One process was simulated, and nothing was added to it.
_RANGE_IF_REMADE = 0.95, 1.08  # Some blocks were made anew.
_RANGE_IF_UNSEEN = 0.9, 1.12  # The job failed before the capture showed a whole step.
# A config whose weights differ from the job's by more than this share is another model's. It is chosen.
_MOST_WEIGHTS_APART = 0.25
# ZeRO-3 added 43% to the activations of a Llama with LoRA on all its linear layers.
_MOST_SAVED_BY_ZERO_3 = 0.5
# This is chosen to exceed the strategies that `tune` tries at first.
_HISTORIES_KEPT = 16
# These name unknowns in a note.
UNKNOWN_OPTIMIZER_STATE = "what the optimizer keeps"
UNKNOWN_PADDING = "whether batches are padded (padding=false says that they are not)"

_LOSS_ASSUMED = NoteKind("The loss is taken to be a cross-entropy over 32-bit logits. A fused one needs less.")
_WIDTH_ASSUMED = NoteKind(
    "The weights are taken to be 16-bit: the input does not show their type.", Importance.DECISIVE
)
_OPTIMIZER_ASSUMED = NoteKind(
    "The capture does not show the optimizer's state. It is taken to be {copies:g}x the weights that are stepped"
    "<, as is usual for {name}>.",
    Importance.DECISIVE,
)
_ANCHORED = NoteKind(
    "This rests on a dry run of the model. For the job as it is that gives {simulated:bytes}, against {measured:bytes} "
    "from the capture, and the difference is carried over.",
    Importance.ROUTINE,
)
_NOT_PATCHED = NoteKind(
    "Liger 0.8 does not put its loss into {model}, so use_liger_kernel would do nothing. The figures are for calling "
    "LigerFusedLinearCrossEntropyLoss in your own code.",
    Importance.DECISIVE,
)
_STILL_GROWING = NoteKind(
    "Memory grows with each pass in this capture, and will go on growing past this prediction.", Importance.DECISIVE
)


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
    padding_bytes: int  # Attention's masks would add this if batches are padded. It is part of `high`.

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
    dry_runs: DryRuns
    other_gpu: str | None  # The user has named this card.
    # A search asks for a job's peak before it asks for the whole prediction, and both are of the same blocks.
    _recent: dict[Scenario, BlockHistory] = field(default_factory=dict, init=False)

    @property
    def whole(self) -> BlockHistory:
        """The recorded history, with the rest of the failed step if there was one."""
        return self.completed.history if self.completed else self.recorded

    @cached_property
    def unchanged_peak(self) -> int:
        return self.likely(self.now).peak_bytes()

    def likely(self, after: Scenario) -> BlockHistory:
        """Returns the changed job's blocks, with each unknown taken to be what is usual."""
        if after not in self._recent:
            if len(self._recent) == _HISTORIES_KEPT:
                del self._recent[next(iter(self._recent))]
            self._recent[after] = self._transformed(self.now, after, self._optimizer_for(self.now, after).likely)
        return self._recent[after]

    def changed(self, after: Scenario, changes: Changes) -> ChangedStep:
        history, least_history = self.likely(after), self._with_least_state(after)
        instant, by_category = history.peak()
        phase, peak = history.phase_at(instant), sum(by_category.values())
        saves_memory = peak < self.unchanged_peak
        # A change that saves nothing needs at least what was measured.
        floor = 0 if saves_memory or self.now.is_simulated else self._measured_peak
        if peak < floor:
            instant, by_category = self.recorded.peak()
            phase, peak = self.recorded.phase_at(instant), floor
        low, _ = self._range(min(peak, least_history.peak_bytes()) if least_history else peak, after)
        _, high = self._range(max(peak, self._worst_peak(after, changes)), after)
        _, high_without_unknowns = self._range(peak, after)
        padding_bytes = self._padding_bytes(after)
        return ChangedStep(
            history=history,
            least_history=least_history,
            by_category=by_category,
            phase=phase,
            low=max(low, floor),
            high=high + padding_bytes + self._saved_by_zero_3(after, by_category),
            high_without_unknowns=high_without_unknowns,
            saves_memory=saves_memory,
            unbounded_unknowns=self._unbounded_unknowns(after, changes),
            padding_bytes=padding_bytes,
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
        return self._state_is_unseen or after.has_other_state_than(self.now) or self._takes_dry_run(after)

    def _guesses_optimizer(self, after: Scenario) -> bool:
        is_known = self._optimizer.is_observed or after.optimizer_on_host or self._has_chosen_optimizer(after)
        return self._remakes_state(after) and not is_known

    def _range(self, peak: int, after: Scenario) -> tuple[int, int]:
        """Returns how low and how high the true peak may lie, if the unknowns are as they were taken to be."""
        now, completed = self.now, self.completed
        remade = after.has_other_state_than(now) or after.checkpointing != now.checkpointing or after.length_factor != 1
        remade = remade or after.fused_loss != now.fused_loss or self._takes_dry_run(after)
        below, above = _RANGE_IF_REMADE if remade or completed else _RANGE_IF_SCALED
        if now.is_simulated and not remade:
            is_as_run = after.framework is None and after.optimizer == ADAMW and after.batch_factor == 1
            below, above = _RANGE_IF_DRY_RUN if is_as_run and not after.fused_loss else _RANGE_IF_REMADE
        if self._state_is_unseen:
            below, above = _RANGE_IF_UNSEEN
        logits = round(completed.assumed_logits * after.batch_factor * after.length_factor) if completed else 0
        logits *= not after.fused_loss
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
            optimizer = self._optimizer_for(now, changed).most
            if anchor := self._anchor_for(after):
                peaks.append(anchor.most(self._from_dry_run(changed, optimizer), changed))
            elif alternative.values or optimizer != self._optimizer_for(self.now, after).likely:
                peaks.append(self._transformed(now, changed, optimizer).peak_bytes())
        return max(peaks)

    def unknowns_that_add(self, after: Scenario, changes: Changes, peak: int) -> list[str]:
        """Names the unknowns that would raise the changed job's `peak` at their most demanding."""
        histories = {
            UNKNOWN_OPTIMIZER_STATE: self._transformed(self.now, after, self._optimizer_for(self.now, after).most)
        }
        for name, alternative in self._unknowns.each_alone.items():
            now, changed = alternative.before_and_after(self.now, after, changes)
            histories[name] = self._transformed(now, changed, self._optimizer_for(now, changed).likely)
        # Unknowns that add nothing alone may still do so together.
        adding = [name for name, history in histories.items() if history.peak_bytes() > peak]
        if self._padding_bytes(after):
            adding.append(UNKNOWN_PADDING)
        return adding or list(self._unknowns.each_alone)

    def _unbounded_unknowns(self, after: Scenario, changes: Changes) -> list[str]:
        names = list(self._unknowns.unbounded(after, changes, self._remakes_state(after)))
        if self._guesses_optimizer(after) and self._unknowns.has_unfamiliar_optimizer():
            names.append(UNKNOWN_OPTIMIZER_STATE)
        if self.completed and self.completed.loss_is_unknown:
            names.append("the size of the logits")
        if self._loses_flash_attention(after):
            names.append(f"what attention takes on the {self.other_gpu}, which has no flash attention")
        return [*names, *self._unknowns_of_dry_run(after)]

    def _loses_flash_attention(self, after: Scenario) -> bool:
        if has_flash_attention(self.other_gpu) or not has_flash_attention(self.device.gpu_model):
            return False
        has_attention = after.attention == SDPA or self.recorded.blocks["attention"].any()
        return has_attention and after.attention != EAGER and after.precision != FP32

    def _unknowns_of_dry_run(self, after: Scenario) -> Iterator[str]:
        simulation, anchor = self._simulation_for(after), self._anchor_for(after)
        planned = self.device.facts.simulation
        if any(one.rules_out_a_fit for each in (simulation, planned) if each for one in each.assumptions):
            yield "what the dry run had to assume"
        if anchor and not anchor.is_close:
            yield "why the job's peak is so far from its dry run's"
        length_factor = 1 if self._takes_dry_run(after) else after.length_factor
        if planned and not planned.can_be_resized("sequence_length", length_factor):
            yield "what the model does at that length, which `tracekit plan` with it would"
        if planned and not planned.can_be_resized("micro_batch", after.batch_factor):
            yield "what the model does with that batch, which `tracekit plan` with it would"
        if simulation and after.quantization == NF4 and after.sharding_stage == 3:
            yield "whether the 4-bit weights are sharded, which takes bnb_4bit_quant_storage"

    def assumptions(self, after: Scenario) -> Iterator[Note]:
        yield from self._assumptions_of_dry_run(after)
        model = self.device.facts.model_config
        is_newly_fused = after.fused_loss and (after.is_simulated or not self.now.fused_loss)
        if is_newly_fused and model and model.model_type not in PATCHED_MODELS:
            yield _NOT_PATCHED(model=model.model_type)
        if self.completed and self.completed.assumed_logits and not after.fused_loss:
            yield _LOSS_ASSUMED()
        if not after.weight_bytes_known and (after.has_other_state_than(self.now) or self.completed):
            yield _WIDTH_ASSUMED()
        if self._guesses_optimizer(after) and self._optimizer.least.moments != self._optimizer.most.moments:
            name = None if self._unknowns.has_unfamiliar_optimizer() else self.device.facts.optimizer or "Adam"
            yield _OPTIMIZER_ASSUMED(copies=self._optimizer.likely.moments, name=name)
        if self.device.growth:
            yield _STILL_GROWING()

    def _assumptions_of_dry_run(self, after: Scenario) -> Iterator[Note]:
        if self._anchor_for(after):
            yield _ANCHORED(simulated=self._anchor.simulated, measured=self._anchor.measured)
        if self._takes_dry_run(after):
            stated = self.device.facts.simulation.assumptions if self.device.facts.simulation else ()
            assumed = self.dry_runs.of(after).plan.job.assumptions
            yield from (ASSUMED(text=one.text) for one in assumed if one not in stated)

    def _optimizer_of(self, now: Scenario) -> OptimizerRange:
        return optimizer_range(self.recorded, now, self.device.facts, self.stacks)

    def _optimizer_for(self, now: Scenario, after: Scenario) -> OptimizerRange:
        """Returns the memory of the changed job's optimizer: as the setting has it, or else as the capture shows."""
        if self._has_chosen_optimizer(after):
            return chosen_optimizer(after, TRAINER in self.device.facts.frameworks)
        return self._optimizer if now is self.now else self._optimizer_of(now)

    def _has_chosen_optimizer(self, after: Scenario) -> bool:
        return after.optimizer != self.now.optimizer or after.is_simulated

    def _takes_dry_run(self, after: Scenario) -> bool:
        return key_that_needs_a_dry_run(self.now, after) is not None

    def _simulation_for(self, after: Scenario) -> Simulation | None:
        """Returns the dry run that the changed job's passes come from, if they do."""
        return self.dry_runs.of(after).plan.job if self._takes_dry_run(after) else self.device.facts.simulation

    def _saved_by_zero_3(self, after: Scenario, by_category: dict[str, int]) -> int:
        """Returns the most that frozen layers may save under ZeRO-3, beyond what the capture shows them to."""
        if after.zero_stage < 3 or not moves_adapters(self.now, after) or self._takes_dry_run(after):
            return 0
        return round(_MOST_SAVED_BY_ZERO_3 * by_category.get(categories.ACTIVATION, 0))

    def _padding_bytes(self, after: Scenario) -> int:
        """Returns what masks would add, where neither a setting nor a measurement says whether batches are padded."""
        simulation = self._simulation_for(after)
        is_measured = not after.is_simulated and after.attention == self.now.attention
        is_one_sample = (self.now.micro_batch or 1) * after.batch_factor <= 1
        if simulation is None or after.padding is not None or is_measured or is_one_sample:
            return 0
        masks, longer = simulation.masks, 1 if self._takes_dry_run(after) else after.length_factor
        mask, repeated = masks.mask_bytes * longer**2, masks.repeated_bytes * longer
        # Each call saves its own, and the model keeps one more mask, of booleans.
        calls = min(1, masks.calls) if after.checkpointing else masks.calls
        return round(after.batch_factor * (calls * (mask + repeated) + mask / 2))

    @cached_property
    def _rewriter(self) -> Rewriter:
        return Rewriter(self.whole, self.now, self._state_is_unseen)

    def _transformed(self, now: Scenario, after: Scenario, optimizer: OptimizerMemory) -> BlockHistory:
        if not self._takes_dry_run(after):
            return self._rewriter.rewritten(now, after, optimizer, self._flattens_on_gpu(after))
        history, anchor = self._from_dry_run(after, optimizer), self._anchor_for(after)
        return anchor.likely(history, after) if anchor else history

    def _from_dry_run(self, job: Scenario, optimizer: OptimizerMemory) -> BlockHistory:
        return self.dry_runs.of(job).blocks_of(job, optimizer, self._flattens_on_gpu(job))

    def _anchor_for(self, after: Scenario) -> Anchor | None:
        return self._anchor if self._takes_dry_run(after) and not self.now.is_simulated else None

    @cached_property
    def _anchor(self) -> Anchor:
        simulated = self.dry_runs.sized(self.now)
        measured_bytes, config = self.now.all_weights_bytes, self.dry_runs.model
        if config and measured_bytes and abs(simulated.all_weights_bytes / measured_bytes - 1) > _MOST_WEIGHTS_APART:
            sizes = map(format_bytes, (simulated.all_weights_bytes, measured_bytes))
            cause = "its model has {} of weights, and the job has {}".format(*sizes)
            raise TracekitError(config.name, cause, "Give the job's own config.json, or use tracekit plan")
        return anchor_between(self.likely(self.now), self._from_dry_run(simulated, self._optimizer.likely))

    def _flattens_on_gpu(self, after: Scenario) -> bool:
        """Tells whether ZeRO-1/2 would join the weights on the GPU. It knows nothing of a memory cap."""
        oom = self.device.oom
        capped = self.device.facts.memory_cap is not None or (oom is not None and oom.account.capped)
        room = self.room.of(after)
        return capped or has_room_to_flatten(after, room.most if room else None)
