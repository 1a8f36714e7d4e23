"""What a verdict says of its culprit: the reason in its title, the evidence, and the usual wrong guesses."""

from tracekit.vocabulary.notes.note import NoteKind

# Each of these completes "Out of memory in ...:".
LOGITS = NoteKind("the logits and the loss's copies of them fill the GPU")
ATTENTION_SCORES = NoteKind("attention's scores are written out in full")
KEPT_OUTPUTS = NoteKind("results are kept on the GPU, batch after batch")
COLLECTED_OUTPUTS = NoteKind("every batch's outputs are kept on the GPU, to compute metrics at the end")
KV_CACHE = NoteKind("the key-value cache fills the GPU")
UNUSED_GRAPH = NoteKind("activations are saved for a backward pass that never comes")
GRAPHS_PILE_UP = NoteKind("the activations of pass after pass are saved, and no backward pass has come yet")
OPTIMIZER_SCRATCH = NoteKind("the optimizer makes a temporary copy of all the weights at once")
FROZEN_MODEL = NoteKind("a second model, which no optimizer trains, takes {size:bytes}")
AVERAGED_MODEL = NoteKind("a copy of the model, which training never runs, takes {size:bytes}")
STALE_MODEL = NoteKind("earlier trials still hold {size:bytes}")
CHECKPOINT_COPY = NoteKind("a loaded checkpoint stays on the GPU")
GATHERED_ON_REQUEST = NoteKind("the sharded model is gathered whole on one GPU")
ONE_UNIT = NoteKind("the whole model is one FSDP unit, and is gathered at once")
GRAPH_POOLS = NoteKind("CUDA graphs' private pools hold {size:bytes}")
WEIGHTS = NoteKind("the weights alone fill the GPU")
BUILT_TENSORS = NoteKind("what your own constructor makes fills the GPU, whether it is data or weights")

# These are evidence.
FROM_TRACEBACK = NoteKind("this is inferred from the traceback")
RECORDING_WOULD_PROVE_IT = NoteKind("a recording would prove it: `tracekit record` keeps what holds the memory")
FROM_PATTERN = NoteKind("this is a guess from sizes and lifetimes: `tracekit record` would name the holder")
LARGEST_TENSORS = NoteKind("{count:plural tensor} of up to {each:bytes}, held or wanted, take {size:bytes}")
SCORES_HELD = NoteKind(
    "they take {size:bytes}, in tensors of up to {each:bytes} that grow with the square of the length"
)
PILE = NoteKind("{count:plural batch} left {size:bytes} behind, {each:bytes} each<, from {line}>")
REGROWN = NoteKind("each batch joins them anew, which needs room for two copies")
CACHE_HELD = NoteKind("it holds {size:bytes}<, and gains {each:bytes} with each token>")
GRAPH_HELD = NoteKind("the model called< at {line}> keeps {size:bytes} of them, and no backward pass frees any")
SCRATCH_HELD = NoteKind("it had made {size:bytes} of scratch, and needs up to {needed:bytes}")
MODEL_BUILT = NoteKind("it was built at {line}<; the trained one, at {other}>")
TWINS = NoteKind("the two have the same shapes, so the first is taken for the trained one")
STALE_HELD = NoteKind(
    "that is {count:plural model}< built at {line}>, with {state:bytes} of optimizer state and gradients"
)
CHECKPOINT_HELD = NoteKind("{size:bytes} was read< at {line}>, and neither the model nor the optimizer took it over")
GATHERED_HELD = NoteKind("{size:bytes} is gathered so far<, where this rank's shards are {shards:bytes}>")
POOLS_HELD = NoteKind("there are {count:plural pool}, and {idle:bytes} of them lies idle where nothing else can use it")
WEIGHTS_HELD = NoteKind("{size:bytes} of< {bits}-bit> weights were made, and the model is not whole yet")
RESIDENT_HELD = NoteKind("your own code made it, as {count:plural tensor}<, at {line}>")
TRAINING_FITS = NoteKind("training is not the problem: it peaks at {peak:bytes}")

# These will not help.
PILE_STILL_GROWS = NoteKind("expandable_segments, or a smaller evaluation batch (the pile still grows)")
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
LITTLE_CACHED = NoteKind("expandable_segments ({size:bytes} cached)")
LITTLE_STATE = NoteKind("offload ({size:bytes} at most)")
LITTLE_TO_RECOMPUTE = NoteKind("checkpointing ({size:bytes} at most)")
FEW_ACTIVATIONS = NoteKind("a smaller batch or checkpointing ({size:bytes} of activations)")
