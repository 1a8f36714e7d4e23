"""Megatron-LM's own training loop, which its command line sets up. Other trainers use only its core."""

from tracekit.frameworks.framework import Framework, ImpliedFact, Patterns, Signature
from tracekit.vocabulary.edits import command, made_by, worded
from tracekit.vocabulary.frameworks import MEGATRON

_SHARD = (
    "shard the optimizer's state with --use-distributed-optimizer if it is not, or raise --tensor-model-parallel-size "
    "or --pipeline-model-parallel-size"
)

FRAMEWORK = Framework(
    name=MEGATRON,
    signature=Signature(file=r"(^|/)megatron/(training/)?training\.py"),
    log_marks=("- end of arguments -", "pretrain_gpt.py"),
    implied_facts=(ImpliedFact("checkpointing", True, Signature(r"(^|/)megatron/", "_checkpointed_forward")),),
    patterns=Patterns(
        library_files=r"(^|/)megatron/(core|training|legacy)/",
        loss_calls=r"megatron/.*/\w*cross_entropy\.py:",
        state_calls=r"megatron/.*:(setup_model_and_optimizer|get_megatron_optimizer)$",
    ),
    spellings={
        # --recompute-activations covers only attention's core, of which flash attention keeps little anyway.
        "checkpointing": worded(
            "recompute activations",
            command("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"),
            caveat="for attention alone, give --recompute-activations in their place",
        ),
        "smaller-micro-batch": "lower --micro-batch-size< from {present}>, and leave --global-batch-size as it is",
        "set-batch": made_by(command("--micro-batch-size {size}")),
        "shorter-sequences": "raise --context-parallel-size, or lower --seq-length: the micro-batch is already 1",
        "chunk-loss": worded(
            "fuse the loss",
            command("--cross-entropy-loss-fusion"),
            caveat="or raise --tensor-model-parallel-size, which splits the logits",
        ),
        "fuse-library-attention": made_by(command("--attention-backend flash")),
        "shard-or-offload": _SHARD,
        "quantise-or-spread": "raise --tensor-model-parallel-size or --pipeline-model-parallel-size",
    },
    unmodelled_keys=("world_size", "zero_stage"),
    has_uneven_ranks=True,
)
