"""The fixes for a host that offload has filled, each with what it would save."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_room
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.frameworks.deepspeed.host_buffers import host_buffers, optimizer_to_nvme
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import Scenario
from tracekit.settings import Changes
from tracekit.units import format_bytes
from tracekit.whatif.estimate import BEST_VERDICT_FIRST, VERDICTS
from tracekit.whatif.host import HostMemory, host_memory, ranks_on_a_machine

# A fix that does not make the job fit is shown only if it saves this share of the peak. The share is chosen.
_LEAST_SAVING_SHARE = 0.05


@dataclass(frozen=True)
class OffloadedJob:
    """A job whose optimizer or weights DeepSpeed keeps on the host."""

    facts: JobFacts
    now: Scenario

    @property
    def need(self) -> HostMemory:
        """The RAM that the job needs for its first whole step."""
        return self._host_after({})

    def fixes(self) -> list[Fix]:
        """Returns the fixes that save RAM: those that make the job fit come first, and among equals the cheapest."""
        need, tried = self.need, []
        for kind, changes in self._candidates():
            after = self._host_after(changes)
            saving = need.machine_peak - after.machine_peak
            if saving > (0 if after.fits and not need.fits else _LEAST_SAVING_SHARE * need.machine_peak):
                verdict = f" and {VERDICTS[after.fits]}" if after.ram else ""
                outcome = f"saves {format_bytes(saving)}{verdict}, with a peak of {format_bytes(after.machine_peak)}"
                tried.append((BEST_VERDICT_FIRST.index(after.fits), kind(outcome=outcome)))
        return [fix for _, fix in sorted(tried, key=lambda pair: pair[0])]

    def _candidates(self) -> Iterator[tuple[FixKind, Changes]]:
        if self.now.offload_param:
            yield for_room.WEIGHTS_BACK_ON_THE_GPU, {"offload_param": False}
        if self.now.pin_memory:
            yield for_room.UNPIN_OFFLOAD, {"pin_memory": False}
        if self.now.offload_optimizer:
            yield for_room.OPTIMIZER_ON_NVME, optimizer_to_nvme(self.now)

    def _host_after(self, changes: Changes) -> HostMemory:
        held, wanted = host_buffers(self.now), host_buffers(self.now.with_values(changes))
        ranks = ranks_on_a_machine(self.facts, self.now.world_size, self.now.world_size)
        return host_memory(self.facts, held, wanted, ranks, self.facts.host_total)


def offloaded_job(device: MeasuredDevice) -> OffloadedJob | None:
    """Returns None unless DeepSpeed offloads a model whose size is known."""
    now = device.expected_state.scenario if device.expected_state else None
    if now is None or not (now.offload_optimizer or now.offload_param):
        return None
    # A job that failed may have been read before it had made its optimizer's state.
    return OffloadedJob(device.facts.without("host_resident") if device.failed else device.facts, now)
