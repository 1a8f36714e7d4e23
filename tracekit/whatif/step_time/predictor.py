"""Predicts how long a changed step would take, by scaling each piece of a traced one."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tracekit.evidence.capture import Capture
from tracekit.evidence.job import JobFacts
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import Scenario
from tracekit.settings import Affects, keys_that_affect
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import Note, NoteKind
from tracekit.whatif.estimate import StepEstimate
from tracekit.whatif.host import ranks_on_a_machine
from tracekit.whatif.step_time import rates, volumes
from tracekit.whatif.step_time.profile import StepProfile, Work, step_profile
from tracekit.whatif.step_time.rates import Rate

logger = logging.getLogger(__name__)

# A step is summed three times, with each uncertain figure multiplied by its spread to one of these powers.
_LEAST, _LIKELY, _MOST = -1, 0, 1

# Each of these is how many times less or more a measured figure may be in the changed job. They are chosen.
_KERNEL_SPREAD = 1.07
_SPREAD_PER_DOUBLING = 0.06  # Kernels of another size are not quite as efficient.
_RECOMPUTE_SPREAD = 1.25
_HOST_SPREAD = 1.65
_MEASURED_SPREAD = 1.25
_OTHER_RANKS_SPREAD = 1.65  # This is for collectives that were measured on another number of ranks.

# Running a layer again costs the host this many times its first run, with the hooks that it takes.
_RECOMPUTE_HOST = 1.25
# DeepSpeed's kernels move this many bytes for an element, at the speed of the GPU's memory: to reduce it, to check it
# for overflow and take its norm, and to step it. They are fitted to ZeRO-2 on an H100.
_REDUCTION_BYTES, _CHECK_BYTES, _UPDATE_BYTES = 13, 50, 62
# The host's milliseconds for one weight under DeepSpeed: to reduce it, to check it, and for ZeRO-3's hooks in a pass.
_REDUCTION_MS, _CHECK_MS, _HOOKS_MS = 0.17, 0.25, 0.25
_BUCKET_MS = 0.15
# Under offload, ZeRO-1/2 waits for the GPU at each weight, so no kernel hides this share of the host's work.
_EXPOSED_HOST_SHARE = 0.5
# Overlap is taken to hide this share of the collectives, as far as the passes are long enough. It is chosen.
_HIDDEN_SHARE = 0.7
# Where the GPU waits for the host for more than this share of a step, the host's speed decides. It is chosen.
_HOST_BOUND_SHARE = 0.2

_NO_TRACE = NoteKind("Step time is not predicted, because the input has no trace of a whole step.")
_NEVER_RUN = NoteKind("Step time is not predicted for a job that has never run.")
NOT_TIMED = NoteKind(
    "Step time is not predicted, because the trace does not show the kernels of another {key} setting."
)
NO_TRACED_STEP = NoteKind(
    "Step time is not predicted, because the trace lacks a backward pass, an optimizer step or its kernels' launches."
)
RATES_ASSUMED = NoteKind("The trace does not measure {names:list}, so stated rates are used, and the range is wide.")
HOST_DECIDES = NoteKind(
    "The GPU would wait for the host to issue its work. A trace shows the host's speed only roughly, since the"
    " profiler slows it."
)


def step_time_predictor(device: MeasuredDevice, trace: Capture | None, now: Scenario) -> StepTimePredictor | Note:
    """Returns the predictor of the device's step time, or else a note on why the input allows none."""
    if now.is_simulated:
        return _NEVER_RUN()
    timing = device.steady_time
    if trace is None or timing is None or timing.from_log:
        return _NO_TRACE()
    profile = step_profile(trace, device.name, timing)
    if profile is None:
        return NO_TRACED_STEP()
    logger.debug("%s: the traced step is %s", device.label(), profile)
    return StepTimePredictor(profile, device, now)


def untimed_key(now: Scenario, after: Scenario) -> str | None:
    """Names a change that runs other kernels than any that a trace of the job has."""
    keys = [*sorted(keys_that_affect(Affects.MODEL, Affects.LOSS, Affects.OPTIMIZER)), "fsdp"]
    if after.fsdp:
        keys.append("offload_optimizer")
    return next((key for key in keys if now.value(key) != after.value(key)), None)


@dataclass(frozen=True)
class StepTimePredictor:
    profile: StepProfile
    device: MeasuredDevice
    now: Scenario

    def predict(self, after: Scenario) -> StepEstimate:
        """Returns one optimizer step of the changed job, with no profiler running."""
        likely = _StepSum(self.profile, self.device.facts, self.device.gpu_model, self.now, after, bound=_LIKELY)
        by_part = likely.by_part()
        low, high = (sum(replace(likely, bound=bound).by_part().values()) for bound in (_LEAST, _MOST))
        unchanged = replace(likely, after=self.now, assumed_rates=set()).by_part()
        if by_part[step_parts.COMPUTE] >= unchanged[step_parts.COMPUTE]:
            # The kernels were measured, and the change takes none of their work away.
            low = max(low, min(self.profile.timing.of(step_parts.COMPUTE), sum(by_part.values())))
        notes = []
        if likely.assumed_rates:
            notes.append(RATES_ASSUMED(names=tuple(sorted(likely.assumed_rates))))
        if likely.wait_for_the_host() > _HOST_BOUND_SHARE * sum(by_part.values()):
            notes.append(HOST_DECIDES())
        return StepEstimate(by_part, low, high, tuple(notes))


@dataclass(frozen=True)
class _StepSum:
    """Adds up the milliseconds of a changed step: the least, the likely or the most, as `bound` says."""

    profile: StepProfile
    facts: JobFacts
    gpu_model: str | None
    now: Scenario
    after: Scenario
    bound: int
    assumed_rates: set[str] = field(default_factory=set)  # It gathers the names of the rates that were not measured.

    def by_part(self) -> dict[str, float]:
        timing, now, after = self.profile.timing, self.now, self.after
        passes_ratio = after.gradient_accumulation_steps / now.gradient_accumulation_steps
        busy, idle, passes = self._issued_work()
        # The job's own pauses in its passes are taken to be for its data, as its loader's are.
        samples_ratio = self._at_bound(after.batch_factor * passes_ratio, _MEASURED_SPREAD)
        return {
            step_parts.COMPUTE: busy,
            step_parts.COMMUNICATION: self._communication(passes),
            step_parts.TO_DEVICE: self._copies(step_parts.TO_DEVICE),
            step_parts.TO_HOST: self._copies(step_parts.TO_HOST),
            step_parts.CPU_OPTIMIZER: self._host_optimizer(),
            step_parts.ALLOCATOR: timing.of(step_parts.ALLOCATOR),
            step_parts.DATA_LOADING: samples_ratio * timing.of(step_parts.DATA_LOADING),
            step_parts.OTHER: idle + self._pauses(samples_ratio),
        }

    def wait_for_the_host(self) -> float:
        return self._issued_work()[1]

    def _at_bound(self, value: float, spread: float) -> float:
        """Returns the low end, the value itself or the high end of a figure that may be `spread` times off."""
        return float(value * spread**self.bound)

    def _at_rate(self, rate: Rate, amount: float) -> float:
        """Returns the time that an amount takes at an assumed rate, and records that the rate was used."""
        if amount:
            self.assumed_rates.add(rate.name)
        return self._at_bound(rate.ms * amount, rate.spread)

    def _rescaled(
        self, measured: float, amount: Callable[[Scenario], float], rate: Callable[[Scenario], Rate]
    ) -> float:
        """Returns what a `measured` time becomes as the `amount` of its work changes with the job.

        The assumed `rate` is used where the work is new or of another kind. Where the job had the work and the trace
        shows no time for it, only its growth is charged.
        """
        before, later = amount(self.now), amount(self.after)
        old, new = rate(self.now), rate(self.after)
        if not before:
            return self._at_bound(measured, _MEASURED_SPREAD) + self._at_rate(new, later)
        if not measured:
            return self._at_rate(new, max(0, later - before))
        if old.name != new.name:
            return self._at_rate(new, later)
        return self._at_bound(measured * later * new.ms / (before * old.ms), _MEASURED_SPREAD)

    def _issued_work(self) -> tuple[float, float, float]:
        """Returns how long the GPU computes, how long it waits for the host, and how long the passes take.

        The host runs ahead of the GPU within a micro-step, and waits for it between two.
        """
        after = self.after
        forward, backward = self._passes()
        reduction, checks, update = self._work_on_weights()
        forward, backward, reduction, checks, update = (
            work.times(self._at_bound(1, _KERNEL_SPREAD), self._at_bound(1, _HOST_SPREAD))
            for work in (forward, backward, reduction, checks, update)
        )
        count, reducing = after.gradient_accumulation_steps, self._reducing_passes(after)
        busy = count * (forward.gpu + backward.gpu) + reducing * reduction.gpu + checks.gpu + update.gpu
        with_reduction, without = _duration(forward, backward + reduction), _duration(forward, backward)
        earlier = (reducing - 1) * with_reduction + (count - reducing) * without
        total = earlier + _duration(forward, backward + reduction, checks) + _duration(update)
        if after.offload_optimizer and after.zero_stage < 3:
            total = max(total, busy + _EXPOSED_HOST_SHARE * (reducing * reduction.host + checks.host))
        return busy, max(0, total - busy), count * (forward.gpu + backward.gpu)

    def _reducing_passes(self, job: Scenario) -> int:
        """Returns how many passes of a step do the work that the profile calls reduction.

        Without DeepSpeed that work is autograd's adding of the gradients, which every pass does.
        """
        return volumes.reductions(job) if job.framework == DEEPSPEED else job.gradient_accumulation_steps

    def _passes(self) -> tuple[Work, Work]:
        """Returns the changed job's forward and backward pass."""
        now, after = self.now, self.after
        forward, backward = self.profile.forward, self.profile.backward
        if after.checkpointing != now.checkpointing:
            share = self.profile.layers_share
            if after.checkpointing:
                backward += forward.times(self._at_bound(share, _RECOMPUTE_SPREAD), _RECOMPUTE_HOST)
            else:
                saved = share / self._at_bound(1, _RECOMPUTE_SPREAD) * forward.gpu
                backward = backward.times(
                    _share_left(backward.gpu, saved), _share_left(backward.host, _RECOMPUTE_HOST * forward.host)
                )
        hooks = _HOOKS_MS * self.profile.timing.gradients * ((after.zero_stage == 3) - (now.zero_stage == 3))
        return self._resized(forward, hooks), self._resized(backward, hooks)

    def _resized(self, work: Work, more_host: float) -> Work:
        """Scales a pass for the changed batch and length, and adds `more_host` milliseconds to the host's work."""
        after = self.after
        tokens = after.batch_factor * after.length_factor
        scaled = tokens * (work.gpu - work.fixed + (after.length_factor - 1) * work.attention)
        doublings = abs(math.log2(tokens)) + abs(math.log2(after.length_factor))
        spread = 1 + _SPREAD_PER_DOUBLING * doublings
        return Work(work.fixed + self._at_bound(scaled, spread), work.host * _share_left(work.host, -more_host))

    def _work_on_weights(self) -> tuple[Work, Work, Work]:
        """Returns the changed job's work for one reduction of the gradients, for their checks, and for the update."""
        now, after = self.now, self.after
        reduction, checks, update = self._work_as_measured()
        share = self._stepped_ratio()
        checks, update = checks.times(share, 1), update.times(share, 1)
        if after.framework != now.framework:
            reduction, checks, update = self._work_at_assumed_rates(after)
        elif now.offload_optimizer > after.offload_optimizer:
            update += self._work_at_assumed_rates(after)[2]
        if after.offload_optimizer > now.offload_optimizer:
            update = replace(update, gpu=0)
        more_buckets = _BUCKET_MS * (volumes.buckets(after) - volumes.buckets(now))
        return reduction.times(1, _share_left(reduction.host, -more_buckets)), checks, update

    def _work_as_measured(self) -> tuple[Work, Work, Work]:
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

    def _work_at_assumed_rates(self, job: Scenario) -> tuple[Work, Work, Work]:
        rate, weights = rates.gpu_memory(self.profile.memory_gb_per_second), self.profile.timing.gradients
        stepped = volumes.stepped_elements(job)
        return (
            Work(self._at_rate(rate, _REDUCTION_BYTES * job.parameters), _REDUCTION_MS * weights),
            Work(self._at_rate(rate, _CHECK_BYTES * stepped), _CHECK_MS * weights),
            Work(self._at_rate(rate, _UPDATE_BYTES * stepped)),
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
            measured *= after.batch_factor * after.length_factor if follows_batch else self._stepped_ratio()
        # Offloaded weights are pinned whatever the setting.
        fetches = 0 if to_host else self._rescaled(fetched, volumes.bytes_fetched, pinned_rate)
        return self._rescaled(measured, amount, rate) + fetches

    def _stepped_ratio(self) -> float:
        """Returns how many times as many elements this rank's optimizer steps after the change."""
        before = volumes.stepped_elements(self.now)
        return volumes.stepped_elements(self.after) / before if before else 1

    def _host_optimizer(self) -> float:
        def elements(job: Scenario) -> float:
            return volumes.stepped_elements(job) if job.optimizer_on_host else 0

        def rate(job: Scenario) -> Rate:
            return rates.host_optimizer(self.facts.threads, self._ranks_on_machine(job), job.optimizer_on_nvme)

        return self._rescaled(self.profile.timing.of(step_parts.CPU_OPTIMIZER), elements, rate)

    def _ranks_on_machine(self, job: Scenario) -> int:
        return ranks_on_a_machine(self.facts, self.now.world_size, job.world_size)

    def _pauses(self, samples_ratio: float) -> float:
        """Returns the time of the job's own long pauses, and of waits for NVMe, which a trace shows as such pauses."""
        profile, now = self.profile, self.now
        in_passes, in_update = profile.pauses_in_passes, profile.pauses_in_update
        if volumes.bytes_on_disk(now):
            return self._rescaled(in_passes + in_update, volumes.bytes_on_disk, lambda _: rates.DISK)
        own = samples_ratio * in_passes + self._at_bound(in_update, _MEASURED_SPREAD)
        return own + self._at_rate(rates.DISK, volumes.bytes_on_disk(self.after))

    def _communication(self, passes: float) -> float:
        """Returns the time of the collectives that the `passes` do not hide."""
        now, after = self.now, self.after
        traffic = self.profile.timing.moved(step_parts.COMMUNICATION)
        exposed = self.profile.timing.of(step_parts.COMMUNICATION)

        def rate(job: Scenario) -> Rate:
            return rates.collectives(job.world_size > self._ranks_on_machine(job))

        busy = self._rescaled(traffic.busy, volumes.bytes_on_the_bus, rate)
        if traffic.busy and after.world_size != now.world_size:
            busy = self._at_rate(Rate(rate(after).name, 1, _OTHER_RANKS_SPREAD), busy)
        if traffic.busy and volumes.overlaps(now) == volumes.overlaps(after):
            hidden = traffic.busy - exposed
            return busy - min(busy * hidden / traffic.busy, max(passes, hidden))
        return busy - min(_HIDDEN_SHARE * busy, passes) if volumes.overlaps(after) else busy


def _duration(*pieces: Work) -> float:
    """Returns how long the pieces take in turn. The GPU cannot finish one before the host has issued it."""
    host = gpu = 0.0
    for piece in pieces:
        host += piece.host
        gpu = max(gpu + piece.gpu, host)
    return gpu


def _share_left(whole: float, removed: float) -> float:
    """Returns the share of `whole` that is left, which an estimate is never trusted to bring below a half."""
    return max(0.5, 1 - removed / whole) if whole else 1
