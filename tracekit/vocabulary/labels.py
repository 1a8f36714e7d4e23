"""What a rule's label says of a block besides its category: its role, how its size scales, and how sure it is.

Later stages ask for these, and never for the name of the rule that gave the label.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto

from tracekit.vocabulary import categories


class Role(IntEnum):
    """The part that a block plays in the job, where that is more than its category says."""

    PLAIN = 0
    BUILT_WEIGHT = auto()  # A weight as its module built, loaded or moved it.
    FLAT_WEIGHTS = auto()  # All the trained weights of a group, joined into one buffer.
    WEIGHT_SHARD = auto()  # This rank's piece of a weight, or the buffer that joins those pieces.
    WEIGHT_CAST = auto()  # A copy of a weight in another type, kept for backward.
    GATHER_BUFFER = auto()  # What an all-gather of weights is received into.
    SAVED = auto()  # A tensor that a forward pass keeps for backward.
    WEIGHT_GRADIENT = auto()  # One weight's whole gradient, as autograd made it.
    WEIGHT_SIZED = auto()  # A weight's gradient, a partial sum of one, or a copy of one in another layout.
    GRADIENT_SHARD = auto()  # This rank's piece of a reduced gradient, which mirrors a piece of the weights.
    BUCKET = auto()  # A bucket of the size that a setting gives.
    BUCKET_OF_A_PASS = auto()  # A bucket that is made anew for each backward pass.
    RESIDENT_BUFFER = auto()  # A buffer kept for the whole run, which is a bucket or else staging for offload.
    REDUCTION_COPY = auto()  # Gradients copied for one collective.
    WRAPPER_SCRATCH = auto()  # Scratch of the framework that wraps the optimizer.
    OPTIMIZER_SCRATCH = auto()  # Scratch of the optimizer's own step.
    AVERAGED_WEIGHT = auto()  # A weight of a copy of the model that training never runs.
    COLLECTED = auto()  # Results joined, batch after batch, into an ever larger tensor.


class Scaling(IntEnum):
    """What a block's size is proportional to. A prediction uses this to resize the block for other settings."""

    FIXED = 0
    BATCH = auto()  # The tokens of a micro-batch.
    WEIGHTS = auto()  # The whole weights, however many ranks there are.
    SHARD = auto()  # This rank's share of the model's state, and the work that is done on it.
    BUCKETS = auto()  # The setting that sizes the buckets of gradients.
    GATHERING = auto()  # How many whole weights are kept gathered at once.


class Basis(IntEnum):
    """The evidence for a label, from the surest to the weakest."""

    OWNER = 0  # The recorder saw the live model, optimizer or engine hold the block.
    STACK = auto()  # The block's own stack or operator, together with its lifetime.
    PATTERN = auto()  # Only its size, its order or the operators around it. Such a label is marked as inferred.


_USUAL_SCALING = {
    categories.PARAMETER: Scaling.SHARD,
    categories.MASTER_WEIGHT: Scaling.SHARD,
    categories.OPTIMIZER_STATE: Scaling.SHARD,
    categories.PARAMETER_GATHERED: Scaling.GATHERING,
    categories.GRADIENT: Scaling.WEIGHTS,
    categories.ACTIVATION: Scaling.BATCH,
    categories.ACTIVATION_GRADIENT: Scaling.BATCH,
    categories.INPUT: Scaling.BATCH,
    categories.KV_CACHE: Scaling.BATCH,
    categories.TEMPORARY: Scaling.BATCH,
}


@dataclass(frozen=True)
class Label:
    """What one rule says of the blocks that it matches. The table of allocations has a column for each field."""

    rule: str
    category: str
    role: Role = Role.PLAIN
    own_scaling: Scaling | None = None
    basis: Basis = Basis.STACK

    @property
    def scaling(self) -> Scaling:
        """Returns the rule's own scaling, or else the one that is usual for its category."""
        if self.own_scaling is not None:
            return self.own_scaling
        return _USUAL_SCALING.get(self.category, Scaling.FIXED)
