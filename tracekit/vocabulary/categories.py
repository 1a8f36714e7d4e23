"""The names that tracekit gives to memory."""

PARAMETER = "parameter"
PARAMETER_GATHERED = "parameter_gathered"
MASTER_WEIGHT = "master_weight"
OPTIMIZER_STATE = "optimizer_state"
GRADIENT = "gradient"
COMM_BUFFER = "comm_buffer"
ACTIVATION = "activation"
ACTIVATION_GRADIENT = "activation_gradient"
TEMPORARY = "temporary"
INPUT = "input"
KV_CACHE = "kv_cache"
CHECKPOINT = "checkpoint"
WORKSPACE = "workspace"
USER = "user"
BEFORE_CAPTURE = "before_capture"
UNKNOWN = "unknown"

MEANINGS = {
    PARAMETER: "Weights that live on the device, whole or this rank's shard, and module buffers.",
    PARAMETER_GATHERED: "Full weights that ZeRO-3 or FSDP gathered, or fetched from the host.",
    MASTER_WEIGHT: "The optimizer's separate copy of the weights.",
    OPTIMIZER_STATE: "Moments and other per-parameter tensors of the optimizer.",
    GRADIENT: "Gradients of weights: .grad, partitions and accumulators.",
    COMM_BUFFER: "Reduction buckets, and staging buffers for collectives and offload.",
    ACTIVATION: "Made in a forward pass, or recomputed, and kept for backward or by the caller.",
    ACTIVATION_GRADIENT: "Gradients of activations, flowing through backward.",
    TEMPORARY: "Other short-lived scratch.",
    INPUT: "The batch.",
    WORKSPACE: "Workspaces of cuBLAS and similar libraries.",
    USER: "Kept by your own code, outside the model and the optimizer.",
    BEFORE_CAPTURE: "Older than the recording, and nothing says what it is.",
    UNKNOWN: "Recorded, and no rule applies.",
    # The order is that of the tables' columns, so later categories come last.
    KV_CACHE: "Keys and values kept for generation.",
    CHECKPOINT: "Read from a checkpoint file, and not taken over by the model or the optimizer.",
}

MODEL_STATE = (PARAMETER, MASTER_WEIGHT, OPTIMIZER_STATE, GRADIENT)
# From the bottom of a timeline up: what stays longest lies lowest.
STACKING_ORDER = (
    BEFORE_CAPTURE,
    PARAMETER,
    MASTER_WEIGHT,
    OPTIMIZER_STATE,
    WORKSPACE,
    CHECKPOINT,
    USER,
    COMM_BUFFER,
    GRADIENT,
    PARAMETER_GATHERED,
    KV_CACHE,
    INPUT,
    ACTIVATION,
    ACTIVATION_GRADIENT,
    TEMPORARY,
    UNKNOWN,
)

# Screens, plots and pages use these words. The JSON and the tables keep the names.
_WORDS = {
    PARAMETER: "parameter tensors",
    PARAMETER_GATHERED: "gathered weights",
    MASTER_WEIGHT: "master weights",
    OPTIMIZER_STATE: "optimizer state",
    GRADIENT: "gradients",
    COMM_BUFFER: "communication buffers",
    ACTIVATION: "activations",
    ACTIVATION_GRADIENT: "activation gradients",
    TEMPORARY: "temporaries",
    INPUT: "the batch",
    KV_CACHE: "KV cache",
    CHECKPOINT: "loaded checkpoint",
    WORKSPACE: "library workspaces",
    USER: "your own tensors",
    BEFORE_CAPTURE: "older than the capture",
    UNKNOWN: "not identified",
}


def in_words(category: str) -> str:
    """Returns a built-in category in words. A user's own keeps the name that they gave it."""
    return _WORDS.get(category, category)
