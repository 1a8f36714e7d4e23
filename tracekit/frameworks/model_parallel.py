"""The ways to spread one model's layers over several ranks: by tensor, by pipeline stage and by expert."""

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.frameworks.predicates import IN_SETUP
from tracekit.frameworks.rule import CategoryRule
from tracekit.vocabulary import categories

# Under DTensor or DeepSpeed's AutoTP, each rank holds a slice of every layer.
TENSOR_PARALLEL = Framework(
    name="tensor parallelism",
    signature=Signature(file=r"torch/distributed/tensor/parallel/|deepspeed/module_inject/(layers|auto_tp)\.py"),
    patterns=Patterns(
        library_files="deepspeed/module_inject/",
        gathering_calls=r"torch/distributed/(tensor/_api\.py:full_tensor|_state_dict_utils\.py:_gather_state_dict)$",
    ),
    rules=(
        CategoryRule(
            "tensor-parallel.slice",
            categories.PARAMETER,
            "This rank's slice of a weight, cut when the layer was parallelised.",
            lambda evidence: evidence.within(r"torch/distributed/tensor/parallel/api\.py") & IN_SETUP,
        ),
    ),
    spellings={
        "more-gpus": "split each layer over more GPUs, or shard the slices with FSDP",
    },
    unmodelled_keys=("world_size", "zero_stage"),
)


# In DeepSpeed's pipeline and in torch's, early stages hold more micro-batches in flight, by design.
PIPELINE = Framework(
    name="pipeline parallelism",
    signature=Signature(
        file=r"deepspeed/runtime/pipe/engine\.py|torch/distributed/pipelining/", operator="c10d::(send|recv_)"
    ),
    patterns=Patterns(
        training_calls=r"deepspeed/runtime/pipe/engine\.py:train_batch$|torch/distributed/pipelining/schedules\.py:step$",
        evaluation_calls=r"deepspeed/runtime/pipe/engine\.py:eval_batch$|torch/distributed/pipelining/schedules\.py:eval$",
    ),
    rules=(
        CategoryRule(
            "pipeline.receive-buffer",
            categories.COMM_BUFFER,
            "A buffer in which a stage of torch's pipeline receives from another.",
            lambda evidence: evidence.at("torch/distributed/pipelining/", "_make_tensor_from_meta"),
        ),
    ),
    spellings={
        "more-gpus": "split the model into more stages, or give this stage fewer layers",
    },
    unmodelled_keys=("world_size", "zero_stage", "gradient_accumulation_steps"),
    has_uneven_ranks=True,
)


# The experts are spread over the ranks, and the routing decides how many tokens each gets.
EXPERTS = Framework(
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
