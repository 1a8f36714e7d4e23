"""The warnings that a verdict gives against popular remedies, and the fixes that each speaks against."""

from __future__ import annotations

from tracekit.fix_catalogue import for_culprits, for_logs, for_room
from tracekit.vocabulary.note import NoteKind

PILE_STILL_GROWS = NoteKind("expandable_segments, or a smaller evaluation batch (what is kept still grows)")
ONLY_DELAYS = NoteKind("a smaller batch, offload or allocator settings (they only delay the failure)")
CACHE_STILL_GROWS = NoteKind(
    "expandable_segments alone (the cache leaves holes as it is regrown, but it goes on growing)"
)
STILL_REFERENCED = NoteKind("empty_cache() alone (the tensors are still referred to)")
EVAL_IS_NOT_NO_GRAD = NoteKind("model.eval(), or .detach() on the result (neither stops the activations being saved)")
NOT_THE_BATCH = NoteKind("a smaller batch (this does not depend on it)")
NOT_THE_TRAINING_STEP = NoteKind("the training step's batch or checkpointing (it did not fail there)")
NOT_MORE_GPUS = NoteKind("more GPUs (each would gather the whole model)")
POOLS_ARE_PRIVATE = NoteKind("empty_cache() (a pool lives as long as its graph)")
ALREADY_RELEASED = NoteKind("empty_cache() at the failure (the allocator had already released all that it could)")
LITTLE_CACHED = NoteKind("expandable_segments (only {size:bytes} is cached)")
LITTLE_STATE = NoteKind("offload (it saves {size:bytes} at most)")
LITTLE_TO_RECOMPUTE = NoteKind("checkpointing (it saves {size:bytes} at most)")
FEW_ACTIVATIONS = NoteKind("a smaller batch or checkpointing (activations and their gradients are only {size:bytes})")
CYCLES_OUTLIVE_DEL = NoteKind("del or empty_cache() alone (the objects still refer to each other)")

_TRAINING_BATCH = (for_room.SMALLER_MICRO_BATCH, for_room.DIVIDE_MICRO_BATCH, for_room.HALVE_MICRO_BATCH)
_ANY_BATCH = (*_TRAINING_BATCH, for_logs.SMALLER_INPUTS, for_culprits.SMALLER_EVALUATION_BATCH)
_OFFLOAD = (for_room.OFFLOAD_OPTIMIZER, for_room.OFFLOAD_WEIGHTS, for_room.ADOPT_OFFLOAD, for_room.ADOPT_FULL_OFFLOAD)
_ALLOCATOR = (for_room.EXPANDABLE_SEGMENTS, for_room.UPGRADE_FOR_EXPANDABLE_SEGMENTS, for_logs.LIMIT_SPLITTING)
# A warning is left out where one of its fixes is offered, so that a verdict never contradicts itself.
SPEAKS_AGAINST = {
    PILE_STILL_GROWS: (*_ALLOCATOR, *_ANY_BATCH),
    ONLY_DELAYS: (*_ANY_BATCH, *_OFFLOAD, *_ALLOCATOR),
    CACHE_STILL_GROWS: _ALLOCATOR,
    STILL_REFERENCED: (for_logs.EMPTY_CACHE_FIRST,),
    CYCLES_OUTLIVE_DEL: (),
    EVAL_IS_NOT_NO_GRAD: (),
    NOT_THE_BATCH: _ANY_BATCH,
    NOT_THE_TRAINING_STEP: (*_TRAINING_BATCH, for_room.CHECKPOINTING),
    NOT_MORE_GPUS: (for_room.MORE_GPUS, for_room.SO_MANY_GPUS, for_room.ADOPT_SHARDING),
    POOLS_ARE_PRIVATE: (for_logs.EMPTY_CACHE_FIRST,),
    ALREADY_RELEASED: (for_logs.EMPTY_CACHE_FIRST,),
    LITTLE_CACHED: _ALLOCATOR,
    LITTLE_STATE: (*_OFFLOAD, for_room.SHARD_OR_OFFLOAD),
    LITTLE_TO_RECOMPUTE: (for_room.CHECKPOINTING,),
    FEW_ACTIVATIONS: (*_ANY_BATCH, for_room.CHECKPOINTING),
}
