"""Mixtures of experts. The experts are spread over the ranks, and the routing decides how many tokens each gets."""

from tracekit.frameworks.framework import Framework, Signature

FRAMEWORK = Framework(
    name="a mixture of experts",
    # DeepSpeed has a layer that a script builds in, and AutoEP, which replaces a model's own.
    signature=Signature(
        file=r"deepspeed/(moe/(layer|sharded_moe|ep_experts|ep_router)|module_inject/auto_ep_layer)\.py",
        operator="_AllToAllV",
    ),
    spellings={"more-gpus": "spread the experts over more GPUs"},
    # DeepSpeed refuses its own experts under ZeRO-3, and shards them over other groups than the rest.
    unmodelled_keys=("world_size", "zero_stage"),
)
