"""The GPU memory that PyTorch can have in a changed job. More ranks and libraries leave it less."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tracekit.gpus import Room, least_usable_bytes, usual_outside_torch
from tracekit.measured_device import MeasuredDevice
from tracekit.oom.accounting import failed_far_below_capacity
from tracekit.scenario import Scenario
from tracekit.units import GIB
from tracekit.vocabulary.note import Importance, Note, NoteKind

_UNKNOWN_CAP = NoteKind(
    "The memory cap is not in the input, so the room given is the least. The log has it.", Importance.DECISIVE
)
_ROOM_IS_THE_CAP = NoteKind(
    "The room is the cap that set_per_process_memory_fraction sets. Name the GPU to predict the job without it."
)
_CAP_LEFT_OUT = NoteKind(
    "The job ran under a memory cap of {cap:bytes}. This takes it to be lifted: see set_per_process_memory_fraction.",
    Importance.DECISIVE,
)
_SHARED_GPU = NoteKind(
    "Other processes held {size:bytes} of the GPU, and the least room leaves that to them. Name the GPU to predict"
    " the job alone on it.",
    Importance.DECISIVE,
)
_ROOM_SET_ASIDE = NoteKind(
    "{least:bytes} to {most:bytes} of the GPU is set aside for the CUDA context and libraries such as NCCL, as in"
    " other jobs of this kind. A recording measures it.",
    Importance.ROUTINE,
)
_SIZE_ON_THE_BOX = NoteKind(
    "The least room is for a card sold as {size} GB, which may have only {usable:bytes}. Name the GPU to narrow that."
)


@dataclass(frozen=True)
class GpuRoom:
    """What is known of one device's room. `capacity` is that of another GPU, where the user names one."""

    device: MeasuredDevice
    now: Scenario
    capacity: int | None

    @cached_property
    def at_failure(self) -> Room | None:
        """The room that the job had when it failed, if it did and the input shows that."""
        account = self.device.oom.account if self.device.oom else None
        if account is None or account.cached is None:
            return None
        if account.headroom is not None:
            return Room(account.reserved + account.headroom, account.reserved + account.headroom)
        # Under an unknown cap, all that is known is that the request did not fit.
        if account.capped or failed_far_below_capacity(account):
            return Room(account.reserved, account.reserved + account.request)
        return None

    @property
    def has_unknown_cap(self) -> bool:
        return self.capacity is None and self.at_failure is not None and self.at_failure.least < self.at_failure.most

    def of(self, after: Scenario) -> Room | None:
        """Returns the room of the changed job, or None if the GPU's size is unknown."""
        least_outside, most_outside = self._outside_torch(after)
        outside_now = self._outside_torch(self.now)
        is_outside_alike = (least_outside, most_outside) == outside_now
        if self.capacity is None and self.at_failure:
            if self.device.oom and self.device.oom.account.capped:  # The cap binds, whatever lies outside it.
                return self.at_failure
            growth = 0 if is_outside_alike else most_outside - outside_now[0]
            return Room(max(1, self.at_failure.least - growth), self.at_failure.most)
        if self.capacity:
            return Room(max(1, least_usable_bytes(self.capacity) - most_outside), max(1, self.capacity - least_outside))
        if not self.device.capacity:
            return None
        # Other processes may stay or leave, so they lower only the least. A cap lowers both ends.
        least = self.device.capacity - most_outside - self.device.held_by_others
        most = self.device.capacity - least_outside
        if not self.device.held_by_others and is_outside_alike and not self.now.is_simulated:
            # The job has had this much already.
            least, most = (max(end, self.device.peak_reserved or 0) for end in (least, most))
        cap = self.device.facts.memory_cap or most
        return Room(max(1, min(least, cap)), max(1, min(most, cap)))

    def notes(self, after: Scenario) -> list[Note]:
        if self.has_unknown_cap:
            return [_UNKNOWN_CAP()]
        room, (least, most) = self.of(after), self._outside_torch(after)
        if room is None:
            return []
        notes = []
        if cap := self.device.facts.memory_cap:
            if self.capacity:
                notes.append(_CAP_LEFT_OUT(cap=cap))
            elif room.most == cap:
                notes.append(_ROOM_IS_THE_CAP())
        if room.least == room.most:
            return notes
        if self.capacity and (usable := least_usable_bytes(self.capacity)) < self.capacity:
            notes.append(_SIZE_ON_THE_BOX(size=self.capacity // GIB, usable=usable))
        if self.device.held_by_others and not (self.capacity or self.at_failure):
            notes.append(_SHARED_GPU(size=self.device.held_by_others))
        if least < most:
            notes.append(_ROOM_SET_ASIDE(least=least, most=most))
        return notes

    def _outside_torch(self, after: Scenario) -> tuple[int, int]:
        """Returns the least and the most bytes that the CUDA context and libraries take.

        A measurement stands for both unless the job gains ranks, or becomes a kind that usually takes another amount.
        """
        account = self.device.oom.account if self.device.oom else None
        measured = (account.outside_torch if account else None) or self.device.facts.outside_torch
        least, most = _usual_outside_torch(after)
        if not measured:
            return least, most
        if (least, most) == _usual_outside_torch(self.now) and after.world_size <= self.now.world_size:
            return measured, measured
        return min(least, measured), max(most, measured)


def _usual_outside_torch(scenario: Scenario) -> tuple[int, int]:
    is_distributed = scenario.framework is not None or not scenario.world_size_known
    return usual_outside_torch(is_distributed, scenario.known_value("world_size"))
