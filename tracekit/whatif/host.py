"""The host memory of a rank's process and of its machine, as it is and after a change of settings.

It is the sum of the framework's buffers, which follow from the settings, and the process's own memory. That is what a
measurement of its resident memory leaves beside those buffers, or else what is usual.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.frameworks.deepspeed import sizing
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import LOADING, HostBuffer, Scenario
from tracekit.units import GIB, MIB
from tracekit.vocabulary import categories, step_parts
from tracekit.vocabulary.note import Importance, Note, NoteKind

# The host's memory has these categories beside the GPU's.
PROCESS = "process"  # Python, the libraries, the data, and whatever else the script keeps.
PINNED_ROUNDING = "pinned_rounding"
OTHER_PINNED = "other_pinned"  # A loader's batches or offloaded activations, where a snapshot shows them.

GPUS_OF_A_MACHINE = 8  # It is assumed where the input does not show more.

# The process itself, without offload or a data set, is taken to hold between these. The most is chosen.
_LEAST_PROCESS, _MOST_PROCESS = round(1.4 * GIB), 4 * GIB
# Seven recorded jobs held about this many bytes more than without the recorder, for each span of their traces.
_PER_TRACED_SPAN = 5000
# In those jobs the process's own memory, as worked out from a measurement, was at most this far from the truth.
_PROCESS_SPREAD = 0.85, 1.15
# A job that failed in its first pass held this much less than once it ran, as it had yet to load some kernels.
_FIRST_STEP = 256 * MIB
# Real jobs were within 3% of the buffers' sum. These allow for several parameter groups, each rounded by itself.
_BUFFER_SPREAD = 0.92, 1.06
# The kernel and the launcher need some of a machine too. The share is chosen.
_USABLE_SHARE = 0.97

# Less than this in a step is a batch on its way in and results on their way out. It is chosen.
_LEAST_ACTIVATIONS = 256 * MIB
# Pinning added this share to the activations of a Llama job, many of whose sizes are powers of two already.
_ACTIVATION_ROUNDING = 0.15

_PROCESS_ASSUMED = NoteKind(
    "The process itself is taken to hold 1.4 to 4 GiB of RAM, without its data and its loader's workers. A recording"
    " measures it.",
    Importance.ROUTINE,
)
_HOST_OF_ALL_RANKS = NoteKind("The number of ranks is unknown, so the offloaded memory is that of all ranks together.")
_RANKS_ON_A_MACHINE = NoteKind("A machine is taken to run {ranks} of the ranks.", Importance.ROUTINE)
_LOADS_WHOLE_MODEL = NoteKind(
    "Below stage 3 each rank builds the whole model. If it does so in RAM, that takes {size:bytes} more for a while."
)
_NO_HOST_RAM = NoteKind("The machine's RAM is not in the input. Give it to learn whether the host has room.")
_NEEDS_A_DISK = NoteKind(
    "NVMe offload needs {size:bytes} for each rank under an nvme_path, and libaio. Neither is checked.",
    Importance.DECISIVE,
)


@dataclass(frozen=True)
class HostMemory:
    """The highest resident memory of one rank's process, and what it means for a machine of such ranks."""

    by_category: dict[str, int]  # The largest comes first.
    low: int
    high: int
    ranks: int  # on one machine
    ram: int | None  # of that machine
    is_measured: bool = False  # Whether the process's own part rests on a measurement.
    has_run_with_as_much: bool = False  # Whether the job has run on this machine with at least as much.
    ranks_known: bool = True

    @property
    def peak(self) -> int:
        return sum(self.by_category.values())

    @property
    def machine_peak(self) -> int:
        return self.ranks * self.peak

    @property
    def offloaded(self) -> int:
        """The bytes that offload accounts for."""
        return self.peak - sum(self.by_category.get(name, 0) for name in (PROCESS, OTHER_PINNED, LOADING))

    @property
    def fits(self) -> bool | None:
        """It is None if the machine's memory is unknown, or lies within the range."""
        if self.ram is None:
            return None
        if self.has_run_with_as_much or self._most_on_machine <= _USABLE_SHARE * self.ram:
            return True
        return False if self.ranks * self.low > self.ram else None

    @property
    def shortage(self) -> int:
        """Returns how much more RAM the machine needs for the job to be sure to fit."""
        if self.ram is None or self.fits:
            return 0
        return round(self._most_on_machine / _USABLE_SHARE) - self.ram

    @property
    def _most_on_machine(self) -> int:
        """The most that all ranks of a machine may hold.

        An unknown number of ranks may fill the machine. Buffers that were not measured are then those of all ranks
        already, so each further rank adds only a process.
        """
        unseen = 0 if self.ranks_known else max(0, GPUS_OF_A_MACHINE - self.ranks)
        return self.ranks * self.high + unseen * (self.high if self.is_measured else self.high - self.offloaded)


@dataclass(frozen=True)
class HostRoom:
    """What is known of one rank's host. `ram` is that of another machine, where the user names one."""

    device: MeasuredDevice
    now: Scenario
    ram: int | None
    has_stepped: bool  # Adam makes its state in its first step, so a measurement before that lacks it.

    def of(self, after: Scenario) -> HostMemory:
        facts, held, wanted = self.device.facts, self._buffers(self.now), self._buffers(after)
        if not self.has_stepped:
            held = [buffer for buffer in held if buffer.category != categories.OPTIMIZER_STATE]
            wanted.append(HostBuffer(PROCESS, _FIRST_STEP if facts.host_resident else 0))
        ram = self.ram or facts.host_total
        found = host_memory(facts, held, wanted, self._ranks(after), ram)
        present = host_memory(facts, held, held, self._ranks(self.now), ram)
        was_killed = self.device.log is not None and self.device.log.kill is not None
        is_same_machine = self.ram is None or self.ram >= (facts.host_total or self.ram + 1)
        has_run = is_same_machine and not was_killed and not self.now.is_simulated
        has_run_with_as_much = has_run and found.machine_peak <= present.machine_peak
        return replace(found, has_run_with_as_much=has_run_with_as_much, ranks_known=after.world_size_known)

    def notes(self, after: Scenario, host: HostMemory) -> list[Note]:
        notes = []
        if (self.device.facts.zero_init or (after.is_simulated and after.zero_stage)) and after.zero_stage < 3:
            notes.append(_LOADS_WHOLE_MODEL(size=after.all_weights_bytes))
        if not host.offloaded and self.ram is None:
            return notes
        if not host.is_measured:
            notes.append(_PROCESS_ASSUMED())
        if not after.world_size_known and host.ranks == 1:
            notes.append(_HOST_OF_ALL_RANKS())
        elif host.ranks > 1 and (self.device.facts.ranks_per_host is None or after.world_size != self.now.world_size):
            notes.append(_RANKS_ON_A_MACHINE(ranks=host.ranks))
        if host.ram is None:
            notes.append(_NO_HOST_RAM())
        if after.optimizer_on_nvme > self.now.optimizer_on_nvme or after.weights_on_nvme > self.now.weights_on_nvme:
            notes.append(_NEEDS_A_DISK(size=sizing.on_nvme(after)))
        return notes

    def _buffers(self, job: Scenario) -> list[HostBuffer]:
        return [*job.state_model.host_buffers(job), *self._offloaded_activations(job)]

    def _offloaded_activations(self, job: Scenario) -> list[HostBuffer]:
        """Returns the activations that a traced pass sends to the host, where no gradients go the same way."""
        timing = self.device.steady_time
        if timing is None or self.device.facts.optimizer_on_host:
            return []
        # Only what comes back was saved for backward.
        sent = min(timing.moved(part).size for part in (step_parts.TO_HOST, step_parts.TO_DEVICE))
        size = round(sent / max(1, timing.passes) * job.batch_factor * job.length_factor)
        if sent < _LEAST_ACTIVATIONS:
            return []
        pinned = timing.moved(step_parts.TO_HOST, pinned=True).size > sent / 2
        return [HostBuffer(categories.ACTIVATION, size, round(_ACTIVATION_ROUNDING * size) if pinned else 0, pinned)]

    def _ranks(self, job: Scenario) -> int:
        return ranks_on_a_machine(self.device.facts, self.now.world_size, job.world_size)


def ranks_on_a_machine(facts: JobFacts, present: int, world_size: int) -> int:
    """Returns how many of `world_size` ranks share a machine, for a job that has `present` ranks now."""
    if facts.ranks_per_host and facts.ranks_per_host < present:
        return min(world_size, facts.ranks_per_host)
    return min(world_size, max(facts.ranks_per_host or 0, GPUS_OF_A_MACHINE))


def host_memory(
    facts: JobFacts, held: Sequence[HostBuffer], wanted: Sequence[HostBuffer], ranks: int, ram: int | None
) -> HostMemory:
    """Returns the memory of a process that has the `wanted` buffers in place of those it `held` when measured."""
    process, low, high = _process_bytes(facts, held)
    sizes = Counter({PROCESS: process})
    # A measurement too low for the buffers shows that they are smaller, as with an optimizer other than Adam.
    scale = min(1, (facts.host_resident - process) / _total(held)) if facts.host_resident and held else 1
    for buffer in wanted:
        sizes[buffer.category] += round(scale * buffer.size)
        sizes[PINNED_ROUNDING] += round(scale * buffer.rounding)
    buffers = sizes.total() - process
    is_as_measured = bool(facts.host_resident) and list(held) == list(wanted)
    least, most = (1, 1) if is_as_measured else _BUFFER_SPREAD
    low, high = low + round(least * buffers), high + round(most * buffers)
    other_pinned = max(0, (facts.host_pinned or 0) - _total([buffer for buffer in held if buffer.pinned]))
    if facts.host_resident:
        sizes[OTHER_PINNED] = min(other_pinned, max(0, process - _LEAST_PROCESS))
        sizes[PROCESS] -= sizes[OTHER_PINNED]
    else:
        sizes[OTHER_PINNED] = other_pinned
        low, high = low + other_pinned, high + other_pinned
    if (earlier_peak := _earlier_peak(facts, held)) > sizes.total():
        sizes[LOADING] += earlier_peak - sizes.total()
        low, high = max(low, earlier_peak), max(high, earlier_peak)
    if facts.host_resident and not _profilers_bytes(facts) and _total(wanted) >= _total(held):
        low = max(low, min(facts.host_resident, sizes.total()))  # The process has held this much already.
    by_category = {name: size for name, size in sizes.most_common() if size > 0}
    ranks_known = facts.world_size is not None or facts.strategy is None
    return HostMemory(by_category, low, high, ranks, ram, bool(facts.host_resident), ranks_known=ranks_known)


def _earlier_peak(facts: JobFacts, held: Sequence[HostBuffer]) -> int:
    """Returns the measured peak if it was a passing one of the script's own, such as loading a model, and else 0."""
    peak, end_of_setup = facts.host_resident, facts.host_settled
    in_deepspeeds_setup = sum(buffer.size for buffer in held if buffer.category == LOADING)
    # Writing a recording makes a small peak of its own.
    return peak if peak and end_of_setup and peak - end_of_setup - in_deepspeeds_setup > GIB else 0


def _process_bytes(facts: JobFacts, held: Sequence[HostBuffer]) -> tuple[int, int, int]:
    """Returns the likely, the least and the most bytes that the process holds beside the buffers."""
    if not facts.host_resident:
        return facts.state_model.process_bytes, _LEAST_PROCESS, _MOST_PROCESS
    measured = facts.host_resident
    if facts.host_settled and _earlier_peak(facts, held):
        measured, held = facts.host_settled, [buffer for buffer in held if buffer.category != LOADING]
    rest = max(measured - _total(held), min(measured, _LEAST_PROCESS))
    likely = max(rest - _profilers_bytes(facts), min(rest, _LEAST_PROCESS))
    return likely, round(_PROCESS_SPREAD[0] * likely), max(rest, round(_PROCESS_SPREAD[1] * likely))


def _profilers_bytes(facts: JobFacts) -> int:
    """Returns the part of the measured memory that the job would not hold without the recorder."""
    is_recorded = facts.sources["host_resident"] is FactSource.RECORDER
    return _PER_TRACED_SPAN * (facts.traced_spans or 0) if is_recorded else 0


def _total(buffers: Sequence[HostBuffer]) -> int:
    return sum(buffer.resident for buffer in buffers)


def in_words(name: str) -> str:
    """Returns a part of the host's memory in words."""
    own = {
        PROCESS: "Python and libraries",
        PINNED_ROUNDING: "rounding by pinning",
        OTHER_PINNED: "other pinned memory",
        LOADING: "loading the model",
    }
    return own.get(name) or categories.in_words(name)
