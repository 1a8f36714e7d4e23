"""The fixes for a host that offload has filled, each with what it would save."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_room
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.frameworks.deepspeed.host_buffers import SMALL_SUB_GROUP, Offload
from tracekit.frameworks.deepspeed.sizing import Plan
from tracekit.measured_device import MeasuredDevice
from tracekit.units import format_bytes
from tracekit.whatif.estimate import VERDICTS
from tracekit.whatif.host import HostMemory, buffers_of, host_memory, offload_of, ranks_on_a_machine

# A fix that does not make the job fit is told only if it saves this share. It is chosen.
_WORTH_TELLING = 0.05
_BEST_VERDICT_FIRST = (True, None, False)


@dataclass(frozen=True)
class OffloadedJob:
    facts: JobFacts
    plan: Plan
    offload: Offload

    @property
    def need(self) -> HostMemory:
        """What the job's first whole step needs of its host."""
        return self._with(self.plan, self.offload)

    def fixes(self) -> list[Fix]:
        """Returns those that are enough before those that are not, and otherwise the cheapest first."""
        need, tried = self.need, []
        for kind, plan, offload in self._changes():
            after = self._with(plan, offload)
            saving = need.machine_peak - after.machine_peak
            if saving > (0 if after.fits and not need.fits else _WORTH_TELLING * need.machine_peak):
                verdict = f" and {VERDICTS[after.fits]}" if after.ram else ""
                outcome = f"saves {format_bytes(saving)}{verdict}, with a peak of {format_bytes(after.machine_peak)}"
                tried.append((_BEST_VERDICT_FIRST.index(after.fits), kind(outcome=outcome)))
        return [fix for _, fix in sorted(tried, key=lambda pair: pair[0])]

    def _changes(self) -> Iterator[tuple[FixKind, Plan, Offload]]:
        plan, offload = self.plan, self.offload
        if plan.offload_param:
            yield for_room.WEIGHTS_BACK_ON_THE_GPU, replace(plan, offload_param=False), offload
        if offload.pin_memory:
            yield for_room.UNPIN_OFFLOAD, plan, replace(offload, pin_memory=False)
        if plan.offload_optimizer:
            small = min(offload.sub_group_size, SMALL_SUB_GROUP)
            on_disk = replace(offload, optimizer_on_nvme=True, sub_group_size=small)
            yield for_room.OPTIMIZER_ON_NVME, replace(plan, stage=3), on_disk

    def _with(self, plan: Plan, offload: Offload) -> HostMemory:
        facts = self.facts
        held, wanted = buffers_of(facts, self.plan, self.offload), buffers_of(facts, plan, offload)
        ranks = ranks_on_a_machine(facts, plan.world_size, plan.world_size)
        return host_memory(facts, held, wanted, ranks, facts.host_total)


def offloaded_job(device: MeasuredDevice) -> OffloadedJob | None:
    """Returns None unless DeepSpeed offloads a model whose size is known."""
    plan = device.expectation.plan if device.expectation else None
    if plan is None or not (plan.offload_optimizer or plan.offload_param):
        return None
    largest_weight = device.footprint.weights.largest_bytes if device.footprint else 0
    # A job that failed may have been read before it had made its optimizer's state.
    facts = device.facts.without("host_resident") if device.failed else device.facts
    return OffloadedJob(facts, plan, offload_of(facts, largest_weight))
