"""The culprits that an out-of-memory verdict can name. Each is one thing that the user should remove or shrink."""

LOGITS = "logits"
ATTENTION_SCORES = "attention_scores"
KEPT_OUTPUTS = "kept_outputs"
KV_CACHE = "kv_cache"
UNUSED_GRAPH = "unused_graph"
OPTIMIZER_SCRATCH = "optimizer_scratch"
FROZEN_MODEL = "frozen_model"
STALE_MODEL = "stale_model"
CHECKPOINT_COPY = "checkpoint_copy"
WHOLE_MODEL_GATHERED = "whole_model_gathered"
GRAPH_POOLS = "graph_pools"
WEIGHTS = "weights"

# These fragment the allocator's cache as they grow. Curing the fragmentation would only put the failure off.
GROWING = (KEPT_OUTPUTS, KV_CACHE, STALE_MODEL, GRAPH_POOLS, UNUSED_GRAPH)
