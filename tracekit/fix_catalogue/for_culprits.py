"""Fixes that remove or shrink the one thing that a verdict blames. `line` is a line of the user's own code."""

from tracekit.fix_catalogue import preconditions
from tracekit.fix_catalogue.fix import FixKind
from tracekit.vocabulary.edits import script, worded

# These are for logits and attention.
CHUNK_LOSS = FixKind(
    "chunk-loss",
    "compute the loss in chunks, or with a fused cross-entropy<, at {line}>",
    (preconditions.NO_FUSED_LOSS,),
)
FEWER_LOGITS = FixKind("fewer-logits", "compute only the logits that you use, or take them in chunks<, at {line}>")
FUSE_ATTENTION = FixKind(
    "fuse-attention",
    worded(
        "compute attention with a fused kernel, which stores no scores",
        script(
            "torch.nn.functional.scaled_dot_product_attention(query, key, value)",
            "in place of the scores, their softmax and its product<, at {line}>",
        ),
        caveat="give it any mask as attn_mask, and any dropout as dropout_p",
    ),
)
FUSE_LIBRARY_ATTENTION = FixKind(
    "fuse-library-attention",
    "switch the model to a fused attention, such as scaled_dot_product_attention or flash attention",
)
NO_ATTENTION_WEIGHTS = FixKind(
    "no-attention-weights",
    worded(
        "have MultiheadAttention return no weights, which lets it use scaled_dot_product_attention",
        script("need_weights=False", "in its call< at {line}>"),
    ),
)
ALLOW_FUSED_ATTENTION = FixKind(
    "allow-fused-attention",
    "let scaled_dot_product_attention use a fused kernel: 16-bit inputs, a head size that divides by 8, and a "
    "mask that needs no gradient",
)

# These are for what is kept from batch to batch.
KEEP_SMALL_RESULTS = FixKind(
    "keep-small-results",
    worded(
        "unless you train on them, stop keeping the results< from {line}> on the GPU",
        script(".detach().cpu()", "after each one that you keep"),
        caveat="or keep only .item() or an argmax, or empty the list once it has been used",
    ),
)
BOUND_THE_METRIC = FixKind(
    "bound-the-metric",
    worded(
        "stop the metric from keeping every prediction in {name}",
        script("thresholds=100", "among the metric's arguments, if it computes a curve such as a ROC"),
        caveat="reset any other metric once it is computed, or give it fewer samples",
    ),
)
REDUCE_COLLECTED = FixKind(
    "reduce-collected", "reduce each batch's outputs before they are collected, for example to their argmax"
)
MOVE_COLLECTED = FixKind("move-collected", "move each batch's outputs to the host", cost="{each:bytes} of RAM a batch")
NO_GRAD = FixKind(
    "no-grad", worded("run the call< at {line}> with no graph", script("with torch.no_grad():", "around it"))
)
BACKWARD_EACH_PASS = FixKind(
    "backward-each-pass",
    "if you do train on these passes, call backward() after each one, and detach what you carry over",
)
NO_GRAD_IF_NOT_TRAINED = FixKind(
    "no-grad-if-not-trained",
    worded(
        "if no gradient has to pass through the call< at {line}> (inference, or a teacher), run it with no graph",
        script("with torch.no_grad():", "around it"),
    ),
)

# These are for evaluation and generation.
SMALLER_EVALUATION_BATCH = FixKind("smaller-evaluation-batch", "run fewer samples at once<, at {line}>")
COMPUTE_IN_PIECES = FixKind("compute-in-pieces", "compute it in pieces, some of its rows at a time<, at {line}>")
EVALUATE_IN_16_BITS = FixKind(
    "evaluate-in-16-bits",
    worded(
        "run it in 16 bits, if it is not",
        script('with torch.autocast("{cuda}", torch.bfloat16):', "around the model's call"),
    ),
)
FEWER_PROMPTS = FixKind(
    "fewer-prompts",
    "generate for fewer prompts at once<, at {line}>: half of the batch goes twice as far",
    cost="more calls",
)
SHORTER_GENERATIONS = FixKind("shorter-generations", "generate fewer tokens, or shorten the prompts")
SMALLER_CACHE = FixKind("smaller-cache", "keep the cache in 8 bits, or on the host")

# These are for models and checkpoints.
DROP_REFERENCE_MODEL = FixKind(
    "drop-reference-model",
    "compute the outputs of the frozen model< built at {line}> once, ahead of training, and then free it",
    cost="one pass over the data first",
)
SHARE_THE_BASE = FixKind(
    "share-the-base", "train adapters on one copy of the weights, and use it with the adapters off as the frozen model"
)
SHRINK_FROZEN_MODEL = FixKind(
    "shrink-frozen-model", "keep the frozen model< built at {line}> in 16 bits or quantised, or on another GPU"
)
COPY_ON_THE_HOST = FixKind(
    "copy-on-the-host",
    "keep the copy on the host<: move it with .cpu() at {line}>, and update it from there",
    cost="a transfer for each update",
)
RELEASE_TRIALS = FixKind(
    "release-trials",
    worded(
        "let go of each trial's model and optimizer, and keep only plain results",
        script("del model, optimizer", "before the next is built< at {line}>"),
        script("gc.collect()", "before the next is built< at {line}>"),
    ),
)
TRIAL_IN_A_PROCESS = FixKind(
    "trial-in-a-process", "run each trial in a process of its own, or restart the notebook's kernel"
)
LOAD_TO_THE_HOST = FixKind(
    "load-to-the-host",
    worded("load the checkpoint to the host", script('torch.load(..., map_location="cpu")', "<at {line}>")),
)
LOAD_SAFETENSORS_TO_THE_HOST = FixKind(
    "load-safetensors-to-the-host",
    worded("load the checkpoint to the host", script('load_file(..., device="cpu")', "<at {line}>")),
)
DELETE_CHECKPOINT = FixKind("delete-checkpoint", "del the loaded dictionary after load_state_dict()")
LOAD_IN_16_BITS = FixKind(
    "load-in-16-bits",
    "build the model in 16 bits (torch.bfloat16) before it moves to the GPU<, at {line}>",
    (preconditions.NOT_QUANTISED,),
)
QUANTISE_OR_SPREAD = FixKind(
    "quantise-or-spread",
    "quantise the weights to 8 or 4 bits, or spread the layers over several GPUs",
    (preconditions.NOT_QUANTISED,),
)
BUILD_ON_META = FixKind(
    "build-on-meta",
    'build the model on the "meta" device, and let FSDP make only this rank\'s shards',
    (preconditions.USES_FSDP,),
)

# These are for data.
DATA_ON_THE_HOST = FixKind(
    "data-on-the-host", "if it is data, keep it on the host< at {line}>, and move one batch to the GPU at a time"
)
NARROWER_DATA = FixKind("narrower-data", "if it must stay, store it in 16 or 8 bits, and widen only what a step uses")
SHRINK_IF_WEIGHTS = FixKind("shrink-if-weights", "if it is weights, make them fewer or narrower")

# These are for a sharded model that is made whole.
GATHER_TO_THE_HOST = FixKind(
    "gather-to-the-host",
    worded(
        "gather the weights to the host",
        script("StateDictOptions(full_state_dict=True, cpu_offload=True)", "as the options< at {line}>"),
    ),
    cost="the whole model in RAM",
)
MOVE_EACH_TO_THE_HOST = FixKind(
    "move-each-to-the-host",
    worded("move each weight to the host as it is gathered", script("tensor.full_tensor().cpu()", "<at {line}>")),
    cost="the whole model in RAM",
)
SAVE_SHARDS = FixKind(
    "save-shards",
    worded(
        "save the model sharded",
        script("from torch.distributed.checkpoint import save", "to use in place of torch.save"),
    ),
)
GATHER_IN_PIECES = FixKind("gather-in-pieces", "gather one layer at a time, not the whole model<, at {line}>")
GENERATE_SHARDED = FixKind(
    "generate-sharded",
    worded("generate from the sharded model", script("ds3_gather_for_generation=False", "in the trainer's arguments")),
    (preconditions.USES_DEEPSPEED,),
    cost="slower generation",
)

# These are for CUDA graphs.
SHARE_A_POOL = FixKind(
    "share-a-pool",
    worded(
        "capture all the graphs into one pool, largest first",
        script("shared = torch.cuda.graph_pool_handle()", "once"),
        script("with torch.cuda.graph(graph, pool=shared):", "for each graph"),
        caveat="use each graph's outputs before the next replay",
    ),
    (preconditions.ON_CUDA_OR_ROCM,),
)
FEWER_GRAPHS = FixKind("fewer-graphs", "capture fewer or smaller graphs, and pad the inputs to their sizes")
