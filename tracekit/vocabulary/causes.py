"""The causes that a verdict can give for an out-of-memory error."""

ACTIVATIONS = "activations"
MODEL_STATE = "model_state"
LARGE_ALLOCATION = "large_allocation"
FRAGMENTATION = "fragmentation"
LEAK = "leak"
COMM_BUFFERS = "comm_buffers"
GATHERED_PARAMETERS = "gathered_parameters"
KV_CACHE = "kv_cache"
PRIVATE_POOLS = "private_pools"
OTHER_PROCESS = "other_process"
UNDETERMINED = "undetermined"


def in_words(cause: str) -> str:
    special = {COMM_BUFFERS: "communication buffers", KV_CACHE: "KV cache", UNDETERMINED: "cause not proven"}
    return special.get(cause, cause.replace("_", " "))
