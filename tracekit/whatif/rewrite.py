"""Turns one job's blocks into those of another, with the same model and other settings."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tracekit.scenario import Scenario
from tracekit.whatif import activations
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.fused_loss import with_fused_loss
from tracekit.whatif.state import rebuild
from tracekit.whatif.state.optimizer import OptimizerMemory


@dataclass(frozen=True, eq=False)
class Rewriter:
    """A whole step's blocks, recorded or from a dry run. With `lacks_state`, all of the model's state is made anew."""

    history: BlockHistory
    job: Scenario
    lacks_state: bool = False

    def rewritten(self, now: Scenario, after: Scenario, optimizer: OptimizerMemory, flattens: bool) -> BlockHistory:
        """Returns the blocks of `after`. `now` is this job, perhaps with other values for what is not known of it.

        `flattens` says that ZeRO-1/2 would join the weights on the GPU.
        """
        history = self.history if after.checkpointing == now.checkpointing else self._with_other_checkpointing
        if after.fused_loss and not now.fused_loss:
            history = with_fused_loss(history, now)
        history = activations.resized(history, now, after)
        if history.passes:
            history = rebuild.with_state(history, now, after, optimizer, everything=self.lacks_state)
            history = rebuild.with_accumulation(history, now, after)
            if flattens and after.zero_stage in (1, 2) and now.zero_stage not in (1, 2):
                history = rebuild.with_flattening(history, after)
        return history

    @cached_property
    def _with_other_checkpointing(self) -> BlockHistory:
        if self.job.checkpointing:
            return activations.without_checkpointing(self.history)
        return activations.with_checkpointing(self.history)


def has_room_to_flatten(job: Scenario, room: int | None) -> bool:
    """Tells whether ZeRO-1/2 would hold the weights twice on the GPU. If the driver lacks room, it uses the host."""
    return room is None or 2 * job.parameters * job.weight_bytes < room
