"""One device's trace, ready to be asked how long a changed step would take."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tracekit.evidence.capture import Capture
from tracekit.evidence.job import JobFacts
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import Scenario
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import Note, NoteKind
from tracekit.whatif.estimate import StepEstimate
from tracekit.whatif.host import ranks_on_a_machine
from tracekit.whatif.step_time import rates, volumes
from tracekit.whatif.step_time.profile import StepProfile, Work, step_profile
from tracekit.whatif.step_time.rates import Rate

logger = logging.getLogger(__name__)


# Where the GPU waits for the host for more than this share of a step, the host's speed decides. It is chosen.
_HOST_BOUND_SHARE = 0.2


# Each of these is how many times less or more a measured figure may be in the changed job. They are chosen.
_KERNEL_SPREAD = 1.07
_SPREAD_PER_DOUBLING = 0.06  # Kernels of another size are not quite as efficient.
_RECOMPUTE_SPREAD = 1.25
_HOST_SPREAD = 1.65
_MEASURED_SPREAD = 1.25

# Running a layer again costs the host this many times its first run, with the hooks that it takes.
_RECOMPUTE_HOST = 1.25
# DeepSpeed's kernels move this many bytes for an element, at the speed of the GPU's memory: to reduce it, to check it
# for overflow and take its norm, and to step it. They are fitted to ZeRO-2 on an H100.
_REDUCTION_BYTES, _CHECK_BYTES, _UPDATE_BYTES = 13, 50, 62
# The host's milliseconds for one weight under DeepSpeed: to reduce it, to check it, and for ZeRO-3's hooks in a pass.
_REDUCTION_MS, _CHECK_MS, _HOOKS_MS = 0.17, 0.25, 0.25
_BUCKET_MS = 0.15
# Under offload, ZeRO-1/2 waits for the GPU at each weight, which lays bare this share of the host's work on it.
_BARE_SHARE = 0.5
# Overlap is taken to hide this share of the collectives, as far as the passes are long enough. It is chosen.
_HIDDEN_SHARE = 0.7

_NO_TRACE = NoteKind("Step time is not predicted, because the input has no trace of a whole step.")
NO_TRACED_STEP = NoteKind(
    "Step time is not predicted, because the trace lacks a backward pass, an optimizer step or its kernels' launches."
)
RATES_STATED = NoteKind("The trace does not measure {names:list}, so stated rates are used, and the range is wide.")
HOST_DECIDES = NoteKind(
    "The GPU would wait for the host to issue its work. A trace shows the host's speed only roughly, since the"
    " profiler slows it."
)


@dataclass(frozen=True)
class StepTimePredictor:
    profile: StepProfile
    device: MeasuredDevice
    now: Scenario

    def predict(self, after: Scenario) -> StepEstimate:
        """Returns one optimizer step of the changed job, with no profiler running."""
        likely = StepSum(self.profile, self.device.facts, self.device.gpu_model, self.now, after, lean=0)
        by_part = likely.by_part()
        low, high = (sum(replace(likely, lean=lean).by_part().values()) for lean in (-1, 1))
        if by_part[step_parts.COMPUTE] >= replace(likely, after=self.now, stated=set()).by_part()[step_parts.COMPUTE]:
            # The kernels were measured, and the change takes none of their work away.
            low = max(low, min(self.profile.timing.of(step_parts.COMPUTE), sum(by_part.values())))
        notes = []
        if likely.stated:
            notes.append(RATES_STATED(names=tuple(sorted(likely.stated))))
        if likely.wait_for_the_host() > _HOST_BOUND_SHARE * sum(by_part.values()):
            notes.append(HOST_DECIDES())
        return StepEstimate(by_part, low, high, tuple(notes))


def step_time_predictor(device: MeasuredDevice, trace: Capture | None, now: Scenario) -> StepTimePredictor | Note:
    """Returns the device's clock, or else a note on why it has none."""
    timing = device.steady_time
    if trace is None or timing is None or timing.from_log:
        return _NO_TRACE()
    profile = step_profile(trace, device.name, timing)
    if profile is None:
        return NO_TRACED_STEP()
    logger.debug("%s: the traced step is %s", device.label(), profile)
    return StepTimePredictor(profile, device, now)


@dataclass(frozen=True)
class StepSum:
    """One sum of a changed step's parts. `lean` is 0 for the likely time, -1 for the least and 1 for the most."""

    profile: StepProfile
    facts: JobFacts
    gpu_model: str | None
    now: Scenario
    after: Scenario
    lean: int
    stated: set[str] = field(default_factory=set)  # It gathers the names of the rates that were not measured.

    def by_part(self) -> dict[str, float]:
        timing, now, after = self.profile.timing, self.now, self.after
        more_passes = after.gradient_accumulation_steps / now.gradient_accumulation_steps
        busy, idle, passes = self._issued_work()
        # The job's own pauses in its passes are taken to be for its data, as its loader's are.
        for_data = self._leaning(after.batch_factor * more_passes, _MEASURED_SPREAD)
        return {
            step_parts.COMPUTE: busy,
            step_parts.COMMUNICATION: self._communication(passes),
            step_parts.TO_DEVICE: self._copies(step_parts.TO_DEVICE),
            step_parts.TO_HOST: self._copies(step_parts.TO_HOST),
            step_parts.CPU_OPTIMIZER: self._host_optimizer(),
            step_parts.ALLOCATOR: timing.of(step_parts.ALLOCATOR),
            step_parts.DATA_LOADING: for_data * timing.of(step_parts.DATA_LOADING),
            step_parts.OTHER: idle + self._pauses(for_data),
        }

    def wait_for_the_host(self) -> float:
        return self._issued_work()[1]

    def _leaning(self, value: float, spread: float) -> float:
        return float(value * spread**self.lean)

    def _at(self, rate: Rate, amount: float) -> float:
        if amount:
            self.stated.add(rate.name)
        return self._leaning(rate.ms * amount, rate.spread)

    def _following(
        self, measured: float, amount: Callable[[Scenario], float], rate: Callable[[Scenario], Rate]
    ) -> float:
        """Scales what was `measured` by an amount. Where nothing was, only the amount's growth is charged."""
        before, later = amount(self.now), amount(self.after)
        old, new = rate(self.now), rate(self.after)
        if not before:
            return self._leaning(measured, _MEASURED_SPREAD) + self._at(new, later)
        if not measured:
            return self._at(new, max(0, later - before))
        if old.name != new.name:
            return self._at(new, later)
        return self._leaning(measured * later * new.ms / (before * old.ms), _MEASURED_SPREAD)

    def _issued_work(self) -> tuple[float, float, float]:
        """Returns how long the GPU computes, how long it waits for the host, and how long the passes take.

        The host runs ahead of the GPU within a micro-step, and waits for it between two.
        """
        after = self.after
        forward, backward = self._passes()
        reduction, checks, update = self._for_the_weights()
        forward, backward, reduction, checks, update = (
            work.times(self._leaning(1, _KERNEL_SPREAD), self._leaning(1, _HOST_SPREAD))
            for work in (forward, backward, reduction, checks, update)
        )
        count, reducing = after.gradient_accumulation_steps, self._reducing_passes(after)
        busy = count * (forward.gpu + backward.gpu) + reducing * reduction.gpu + checks.gpu + update.gpu
        earlier = (reducing - 1) * _length(forward, backward + reduction) + (count - reducing) * _length(
            forward, backward
        )
        total = earlier + _length(forward, backward + reduction, checks) + _length(update)
        if after.offload_optimizer and after.zero_stage < 3:
            total = max(total, busy + _BARE_SHARE * (reducing * reduction.host + checks.host))
        return busy, max(0, total - busy), count * (forward.gpu + backward.gpu)

    def _reducing_passes(self, job: Scenario) -> int:
        """Without DeepSpeed, what was measured is autograd's adding of the gradients, which every pass does."""
        return volumes.reductions(job) if job.framework == DEEPSPEED else job.gradient_accumulation_steps

    def _passes(self) -> tuple[Work, Work]:
        now, after = self.now, self.after
        forward, backward = self.profile.forward, self.profile.backward
        if after.checkpointing != now.checkpointing:
            share = self.profile.layers_share
            if after.checkpointing:
                backward += forward.times(self._leaning(share, _RECOMPUTE_SPREAD), _RECOMPUTE_HOST)
            else:
                saved = share / self._leaning(1, _RECOMPUTE_SPREAD) * forward.gpu
                backward = backward.times(
                    _remaining(backward.gpu, saved), _remaining(backward.host, _RECOMPUTE_HOST * forward.host)
                )
        hooks = _HOOKS_MS * self.profile.timing.gradients * ((after.zero_stage == 3) - (now.zero_stage == 3))
        return self._resized(forward, hooks), self._resized(backward, hooks)

    def _resized(self, work: Work, more_host: float) -> Work:
        after = self.after
        tokens = after.batch_factor * after.length_factor
        scaled = tokens * (work.gpu - work.fixed + (after.length_factor - 1) * work.attention)
        doublings = abs(math.log2(tokens)) + abs(math.log2(after.length_factor))
        spread = 1 + _SPREAD_PER_DOUBLING * doublings
        return Work(work.fixed + self._leaning(scaled, spread), work.host * _remaining(work.host, -more_host))

    def _for_the_weights(self) -> tuple[Work, Work, Work]:
        """Returns one reduction of the gradients, their checks, and the update."""
        now, after = self.now, self.after
        reduction, checks, update = self._as_measured()
        share = self._more_stepped()
        checks, update = checks.times(share, 1), update.times(share, 1)
        if after.framework != now.framework:
            reduction, checks, update = self._as_stated(after)
        elif now.offload_optimizer > after.offload_optimizer:
            update += self._as_stated(after)[2]
        if after.offload_optimizer > now.offload_optimizer:
            update = replace(update, gpu=0)
        more_buckets = _BUCKET_MS * (volumes.buckets(after) - volumes.buckets(now))
        return reduction.times(1, _remaining(reduction.host, -more_buckets)), checks, update

    def _as_measured(self) -> tuple[Work, Work, Work]:
        profile, now = self.profile, self.now
        count = self._reducing_passes(now)
        every_pass = now.gradient_accumulation_steps
        in_step = profile.reduction.times(every_pass, every_pass)
        if not (now.offload_optimizer and now.zero_stage < 3):
            return in_step.times(1 / count, 1 / count), profile.checks, profile.update
        # Under offload ZeRO-1/2 makes its checks as it reduces, in a step's last pass alone.
        gpu = _REDUCTION_BYTES / (count * _REDUCTION_BYTES + _CHECK_BYTES)
        host = _REDUCTION_MS / (count * _REDUCTION_MS + _CHECK_MS)
        return (
            in_step.times(gpu, host),
            profile.checks + in_step.times(1 - count * gpu, 1 - count * host),
            profile.update,
        )

    def _as_stated(self, job: Scenario) -> tuple[Work, Work, Work]:
        rate, weights = rates.gpu_memory(self.profile.memory_gb_per_second), self.profile.timing.gradients
        stepped = volumes.stepped_elements(job)
        return (
            Work(self._at(rate, _REDUCTION_BYTES * job.parameters), _REDUCTION_MS * weights),
            Work(self._at(rate, _CHECK_BYTES * stepped), _CHECK_MS * weights),
            Work(self._at(rate, _UPDATE_BYTES * stepped)),
        )

    def _copies(self, part: str) -> float:
        """Returns the time of the copies in one direction that no kernel hides."""
        timing, now, after = self.profile.timing, self.now, self.after
        to_host = part == step_parts.TO_HOST

        def rate(job: Scenario) -> Rate:
            return rates.copy(to_host, job.pin_memory and not job.optimizer_on_nvme, self.gpu_model)

        def pinned_rate(_: Scenario) -> Rate:
            return rates.copy(to_host, True, self.gpu_model)

        amount = volumes.bytes_to_host if to_host else volumes.bytes_to_gpu
        fetched = timing.moved(part, fetch=True).exposed if now.offload_param and not to_host else 0
        measured = timing.of(part) - fetched
        if not now.offload_optimizer:
            # These are the batch, offloaded activations, or FSDP's shards, and all come with each pass.
            follows_batch = self.profile.offloads_activations or not self.facts.optimizer_on_host
            measured *= after.gradient_accumulation_steps / now.gradient_accumulation_steps
            measured *= after.batch_factor * after.length_factor if follows_batch else self._more_stepped()
        # Offloaded weights are pinned whatever the setting.
        fetches = 0 if to_host else self._following(fetched, volumes.bytes_fetched, pinned_rate)
        return self._following(measured, amount, rate) + fetches

    def _more_stepped(self) -> float:
        before = volumes.stepped_elements(self.now)
        return volumes.stepped_elements(self.after) / before if before else 1

    def _host_optimizer(self) -> float:
        def elements(job: Scenario) -> float:
            return volumes.stepped_elements(job) if job.optimizer_on_host else 0

        def rate(job: Scenario) -> Rate:
            return rates.host_optimizer(self.facts.threads, self._ranks_on_machine(job), job.optimizer_on_nvme)

        return self._following(self.profile.timing.of(step_parts.CPU_OPTIMIZER), elements, rate)

    def _ranks_on_machine(self, job: Scenario) -> int:
        return ranks_on_a_machine(self.facts, self.now.world_size, job.world_size)

    def _pauses(self, for_data: float) -> float:
        """Under NVMe offload the job's long pauses are waits for the disk."""
        profile, now = self.profile, self.now
        in_passes, in_update = profile.pauses_in_passes, profile.pauses_in_update
        if volumes.bytes_on_disk(now):
            return self._following(in_passes + in_update, volumes.bytes_on_disk, lambda _: rates.DISK)
        own = for_data * in_passes + self._leaning(in_update, _MEASURED_SPREAD)
        return own + self._at(rates.DISK, volumes.bytes_on_disk(self.after))

    def _communication(self, passes: float) -> float:
        """Returns the time of the collectives that the `passes` do not hide."""
        now, after = self.now, self.after
        traffic = self.profile.timing.moved(step_parts.COMMUNICATION)
        exposed = self.profile.timing.of(step_parts.COMMUNICATION)

        def rate(job: Scenario) -> Rate:
            return rates.collectives(job.world_size > self._ranks_on_machine(job))

        busy = self._following(traffic.busy, volumes.bytes_on_the_bus, rate)
        if traffic.busy and after.world_size != now.world_size:
            busy = self._at(Rate(rate(after).name, 1, _HOST_SPREAD), busy)
        if traffic.busy and volumes.overlaps(now) == volumes.overlaps(after):
            hidden = traffic.busy - exposed
            return busy - min(busy * hidden / traffic.busy, max(passes, hidden))
        return busy - min(_HIDDEN_SHARE * busy, passes) if volumes.overlaps(after) else busy


def _length(*pieces: Work) -> float:
    """Returns how long the pieces take in turn. The GPU cannot finish one before the host has issued it."""
    host = gpu = 0.0
    for piece in pieces:
        host += piece.host
        gpu = max(gpu + piece.gpu, host)
    return gpu


def _remaining(whole: float, removed: float) -> float:
    """Returns the share of `whole` that is left, which an estimate is never trusted to bring below a half."""
    return max(0.5, 1 - removed / whole) if whole else 1
