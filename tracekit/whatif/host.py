"""The host memory that a job would have after a change."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tracekit.frameworks.deepspeed.host_buffers import HostBuffer
from tracekit.summary.device import Device
from tracekit.summary.host_memory import PROCESS, HostMemory, buffers_of, host_memory, ranks_on_a_machine
from tracekit.summary.scenario import Scenario
from tracekit.units import MIB
from tracekit.vocabulary import categories, step_parts
from tracekit.vocabulary.notes import on_predictions
from tracekit.vocabulary.notes.note import Note

# Less than this in a step is a batch on its way in and results on their way out. It is chosen.
_LEAST_ACTIVATIONS = 256 * MIB
# Pinning added this share to the activations of a Llama job, many of whose sizes are powers of two already.
_ROUNDING = 0.15
# A job that failed in its first pass held this much less than once it ran, as it had yet to load some kernels.
_FIRST_STEP = 256 * MIB


@dataclass(frozen=True)
class HostRoom:
    """What is known of one rank's host. `ram` is that of another machine, where the user names one."""

    device: Device
    now: Scenario
    ram: int | None
    has_stepped: bool  # Adam makes its state in its first step, so a reading before that lacks it.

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
        is_proven = is_same_machine and not was_killed and found.machine_peak <= present.machine_peak
        return replace(found, is_proven=is_proven, ranks_known=after.world_size_known)

    def notes(self, after: Scenario, host: HostMemory) -> list[Note]:
        notes = []
        if self.device.facts.zero_init and after.zero_stage < 3:
            notes.append(
                on_predictions.LOADS_WHOLE_MODEL(size=after.parameters * after.weight_bytes + after.frozen_bytes)
            )
        if not host.offloaded and self.ram is None:
            return notes
        if not host.is_measured:
            notes.append(on_predictions.PROCESS_ASSUMED())
        if not after.world_size_known and host.ranks == 1:
            notes.append(on_predictions.HOST_OF_ALL_RANKS())
        elif host.ranks > 1 and (self.device.facts.ranks_per_host is None or after.world_size != self.now.world_size):
            notes.append(on_predictions.RANKS_ON_A_MACHINE(ranks=host.ranks))
        if host.ram is None:
            notes.append(on_predictions.NO_HOST_RAM())
        if after.optimizer_on_nvme > self.now.optimizer_on_nvme or after.weights_on_nvme > self.now.weights_on_nvme:
            notes.append(on_predictions.NEEDS_A_DISK(size=after.bytes_on_nvme))
        return notes

    def _buffers(self, setup: Scenario) -> list[HostBuffer]:
        footprint = self.device.footprint
        largest_weight = (footprint.weights.largest_bytes if footprint else 0) or setup.embedding_bytes
        state = buffers_of(self.device.facts, setup.plan, replace(setup.offload, largest_weight=largest_weight))
        return [*state, *self._activations(setup)]

    def _activations(self, setup: Scenario) -> list[HostBuffer]:
        """Returns the activations that a traced pass sends to the host, where no gradients go the same way."""
        timing = self.device.steady_time
        if timing is None or self.device.facts.optimizer_on_host:
            return []
        # Only what comes back was saved for backward.
        sent = min(timing.moved(part).size for part in (step_parts.TO_HOST, step_parts.TO_DEVICE))
        size = round(sent / max(1, timing.passes) * setup.batch_factor * setup.length_factor)
        if sent < _LEAST_ACTIVATIONS:
            return []
        pinned = timing.moved(step_parts.TO_HOST, pinned=True).size > sent / 2
        return [HostBuffer(categories.ACTIVATION, size, round(_ROUNDING * size) if pinned else 0, pinned)]

    def _ranks(self, setup: Scenario) -> int:
        return ranks_on_a_machine(self.device.facts, self.now.world_size, setup.world_size)
