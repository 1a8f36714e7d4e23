"""DeepSpeed as one entry in the list of frameworks."""

from __future__ import annotations

from tracekit.frameworks import fsdp
from tracekit.frameworks.deepspeed import by_function, by_pattern, by_setup_order
from tracekit.frameworks.deepspeed.config_keys import under_zero
from tracekit.frameworks.deepspeed.host_buffers import host_buffers
from tracekit.frameworks.deepspeed.signatures import (
    PARTITIONING,
    RUNTIME_FILES,
    STAGE_1_2,
    STAGE_3,
    WRAPPERS,
    ZERO3_HOOK,
)
from tracekit.frameworks.framework import Framework, ImpliedFact, Patterns, Signature
from tracekit.scenario import StateModel
from tracekit.units import GIB
from tracekit.vocabulary.edits import Words, made_by, script, variable, worded
from tracekit.vocabulary.frameworks import DEEPSPEED

_SPELLINGS: dict[str, Words] = {
    "gather-to-the-host": worded(
        "let DeepSpeed gather the weights to the host, layer by layer",
        under_zero('"stage3_gather_16bit_weights_on_model_save": true'),
        script("engine.save_16bit_model(folder)", "on every rank"),
    ),
    "save-shards": worded(
        "save the shards, and join them later with zero_to_fp32.py",
        script("engine.save_checkpoint(folder)", "on every rank"),
    ),
    "gather-in-pieces": "give GatheredParameters one module at a time, not the whole model<, at {line}>",
    "smaller-micro-batch": (
        "lower the batch size< from {present}> in your loader and in train_micro_batch_size_per_gpu, and "
        "raise gradient_accumulation_steps to match"
    ),
    "set-batch": made_by(script("batch_size={size}", "in a DataLoader that it builds")),
    "fewer-streams": "use fewer CUDA streams (overlap_comm): each has a cache of its own",
    "more-cores": made_by(variable("OMP_NUM_THREADS=CORES_OF_A_RANK"), caveat="or launch with {binding}"),
    "equal-cores": worded(
        "give every rank the same cores", variable("OMP_NUM_THREADS=CORES_OF_A_RANK"), caveat="or launch with {binding}"
    ),
    "optimizer-on-gpu": made_by(
        under_zero('"device": "none"', "offload_optimizer"),
        caveat="a script that builds DeepSpeedCPUAdam must switch to FusedAdam too",
    ),
    "check-the-link": "check the PCIe link< ({link_query})>, and keep ranks on the cores near their GPUs<: {binding}>",
    "overlap-copies": made_by(under_zero('"overlap_comm": true')),
    "skip-fewer-steps": (
        "judge speed and memory by later steps; to skip fewer, lower fp16.initial_scale_power or use bf16"
    ),
}

# It is known by its subpackages, since people also name their own folders "deepspeed".
_FILES = r"(^|/)deepspeed/((runtime|utils|ops|comm|accelerator|moe|compile|sequence|linear)/|__init__\.py)"

# What it shards follows from the job's `zero_stage`. `sizing.py` has the bytes.
STATE_MODEL = StateModel(
    DEEPSPEED,
    "DeepSpeed",
    has_masters=True,
    always_overlaps=False,
    process_bytes=round(2.1 * GIB),
    host_buffers=host_buffers,
)

FRAMEWORK = Framework(
    name=DEEPSPEED,
    signature=Signature(file=RUNTIME_FILES, operator=r"Optimizer\.step#DeepSpeed.*"),
    is_strategy=True,
    state_model=STATE_MODEL,
    implied_facts=(
        ImpliedFact("zero_stage", 3, Signature(file=f"{STAGE_3}|{PARTITIONING}")),
        ImpliedFact("zero_stage", 3, Signature(operator=ZERO3_HOOK, unless_operator=fsdp.ANNOTATIONS)),
        # Stages 1 and 2 share their code, so a capture cannot tell them apart.
        ImpliedFact("zero_stage", 2, Signature(file=STAGE_1_2)),
        ImpliedFact("zero_init", True, Signature(file=PARTITIONING, function="wrapper|_post_init_method")),
        ImpliedFact(
            "offload_optimizer",
            True,
            Signature(file=r"deepspeed/ops/\w+/cpu_\w+\.py", operator=r"Optimizer\.step#.*CPU.*"),
        ),
        ImpliedFact("checkpointing", True, Signature(file=r"activation_checkpointing/checkpointing\.py")),
    ),
    patterns=Patterns(
        library_files=_FILES,
        engine_files=_FILES,
        wrapper_files=r"(^|/)deepspeed/(utils/nvtx|accelerator/\w+|comm/\w+)\.py$",
        plumbing_files=r"deepspeed/runtime/zero/linear\.py",
        around_model_files=_FILES,
        optimizer_files="deepspeed/ops/",
        gradient_reducer_files=WRAPPERS,
        setup_calls=r"deepspeed/(__init__\.py:initialize|runtime/engine\.py:__init__)$",
        backward_calls=(
            r"deepspeed/runtime/.*\.py:(\w*_)?(backward|grad)$"
            r"|deepspeed/runtime/engine\.py:(_backward_\w+|allreduce_gradients)$"
        ),
        optimizer_calls=r"deepspeed/.*\.py:(step|_take_model_step)$",
        saving_calls=r"deepspeed/runtime/engine\.py:(save_checkpoint|save_16bit_model|_zero3_consolidated_\w+)$",
        gathering_calls=r"deepspeed/runtime/zero/partition_parameters\.py:__enter__$",
        loading_calls=r"deepspeed/runtime/engine\.py:load_checkpoint$",
        state_calls=r"deepspeed/(__init__\.py:initialize|runtime/engine\.py:(__init__|_configure_\w*optimizer))$",
        weight_handling_calls=r"deepspeed/runtime/zero/(partition\w+|parameter_offload)\.py:",
        forward_operators=r"(LinearFunctionForZeroStage3|PreBackwardFunction(ForModule)?)$",
        weight_fetch_operators="PreBackwardFunction|LinearFunctionForZeroStage3",
    ),
    rules=(*by_function.RULES, *by_setup_order.RULES),
    late_rules=by_pattern.RULES,
    spellings=_SPELLINGS,
)
