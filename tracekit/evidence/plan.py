"""A plan as it is stored: a simulated job, and the blocks of its first steps. docs/plan.md describes the file."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

from tracekit.formats import PLAN_FORMAT, PLAN_VERSION

# Sums of many such numbers still fit in 64 bits.
Count = Annotated[int, Meta(ge=0, lt=1 << 56)]
Address = Annotated[int, Meta(ge=0, lt=1 << 62)]
# A frame is its `Kind`, its name, its file and its line.
PlannedFrame = tuple[str, str, str, Count]


class ModelSizes(Struct, frozen=True):
    """What a dry run counted in the model. The fields that `Scenario` has too mean the same there."""

    name: str
    all_parameters: Count
    parameters: Count
    weight_bytes: Annotated[int, Meta(ge=1, le=8)]
    frozen_bytes: Count
    embedding_bytes: Count
    vocabulary_bytes: Count
    largest_weight_bytes: Count
    layer_bytes: tuple[Count, ...]
    factored_bytes: Count
    hidden_size: Count | None = None
    longest_sequence: Count | None = None


class Masks(Struct, frozen=True):
    """What padding would add to the calls of fused attention that had no mask. The sizes are of the largest call."""

    calls: Count = 0
    repeated_bytes: Count = 0  # Under a mask, shared keys and values are copied for each head.
    mask_bytes: Count = 0  # This follows the square of the length.


class Assumption(Struct, frozen=True):
    text: str
    rules_out_a_fit: bool = False  # The real job may need more, by an amount that has no bound.


class Simulation(Struct, frozen=True):
    """The job that was simulated."""

    settings: dict[str, bool | int | str]  # These are as `--set` takes them.
    sizes: ModelSizes
    masks: Masks = Masks()
    assumptions: tuple[Assumption, ...] = ()
    uses_trainer: bool = False  # Otherwise it is a plain loop around the user's own module.
    model_config: dict[str, Any] | None = None
    deepspeed_config: dict[str, Any] | None = None
    gpu: str | None = None
    capacity: Count | None = None
    host_ram: Count | None = None
    versions: dict[str, str] = {}
    # These say that all of a pass is known to grow with the length, and no faster than the batch.
    follows_length: bool = True
    follows_batch: bool = True

    def can_be_resized(self, key: str, factor: float) -> bool:
        """Tells whether its blocks, resized for so many times the micro-batch or the length, are at least enough.

        Any model may do more from some length on, as when it needs a mask for its window.
        """
        if key == "micro_batch":
            return factor <= 1 or self.follows_batch
        return factor == 1 or (factor < 1 and self.follows_length)


class PlannedBlock(Struct, array_like=True, gc=False):
    """One allocation. Instants only give the order of events, and a block that stays has no `end`."""

    start: Count
    end: Count | None
    size: Count
    stack: Count
    free_stack: Count = 0
    rule: str | None = None  # This names its label, where that is known. Otherwise the rules find it.
    module: str | None = None
    layer: Count | None = None
    shape: tuple[Count, ...] | None = None
    dtype: str | None = None
    stream: Count = 0
    address: Address = 0


class PlannedSegment(Struct, array_like=True):
    """Memory that the allocator reserves for the block that starts at `start`, or gives back if `size` is negative."""

    start: Count
    address: Address
    size: Annotated[int, Meta(gt=-(1 << 56), lt=1 << 56)]


class Plan(Struct, kw_only=True):
    format: str = PLAN_FORMAT
    version: int = PLAN_VERSION
    job: Simulation
    frames: list[PlannedFrame]
    stacks: list[tuple[Count, ...]]  # Each lists positions in `frames`, innermost first. The first stack is empty.
    blocks: list[PlannedBlock]
    segments: list[PlannedSegment] = []
