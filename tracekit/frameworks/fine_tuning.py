"""LLaMA-Factory, axolotl and ms-swift. Each wraps the Trainer, and its users edit a YAML file or a command line."""

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.vocabulary import frameworks
from tracekit.vocabulary.edits import command, config, made_by, worded

LLAMA_FACTORY = Framework(
    name="LLaMA-Factory",
    signature=Signature(file=r"(^|/)(llamafactory|llmtuner)/(train|model|cli|launcher)"),
    log_marks=("llamafactory.", "llamafactory-cli", "llmtuner.", "finetuning_type"),
    patterns=Patterns(library_files=r"(^|/)(llamafactory|llmtuner)/(train|model|data|extras)/"),
    spellings={
        # It checkpoints unless it is told not to.
        "checkpointing": "if you have set disable_gradient_checkpointing, remove it",
        "shorter-sequences": "lower cutoff_len< from {length}>: the micro-batch is already 1",
        "cap-long-batches": "lower cutoff_len< from {length}>, and for images image_max_pixels",
        "chunk-loss": worded("compute the loss without the logits", config("enable_liger_kernel: true")),
        "fused-loss": made_by(config("enable_liger_kernel: true")),
        "fuse-library-attention": made_by(config("flash_attn: sdpa")),
        "eight-bit-optimizer": made_by(config("optim: adamw_8bit")),
        "set-batch": made_by(
            config("per_device_train_batch_size: {size}"), config("gradient_accumulation_steps: {steps}")
        ),
        "train-adapters": worded("if adapters will do, train only those", config("finetuning_type: lora")),
        "quantise-frozen": made_by(config("quantization_bit: 4")),
        "quantise-or-spread": worded(
            "train adapters on 4-bit weights", config("quantization_bit: 4"), config("finetuning_type: lora")
        ),
        "shard-or-offload": worded(
            "shard the model's state with ZeRO-3",
            config("deepspeed: examples/deepspeed/ds_z3_config.json"),
            caveat="for offload, name ds_z3_offload_config.json",
        ),
        "load-in-16-bits": worded("load the weights in 16 bits", config("pure_bf16: true")),
    },
)

AXOLOTL = Framework(
    name=frameworks.AXOLOTL,
    signature=Signature(file=r"(^|/)axolotl/(cli|core|utils|loaders|train\.py)"),
    log_marks=("[axolotl.", "axolotl.cli", "axolotl train", "sample_packing", "sequence_len:"),
    patterns=Patterns(library_files=r"(^|/)axolotl/(cli/|core/|utils/|loaders/|monkeypatch/|train\.py)"),
    spellings={
        "checkpointing": made_by(config("gradient_checkpointing: true")),
        "smaller-micro-batch": (
            "lower micro_batch_size< from {present}>, and raise gradient_accumulation_steps to match"
        ),
        "set-batch": made_by(config("micro_batch_size: {size}"), config("gradient_accumulation_steps: {steps}")),
        "smaller-evaluation-batch": "lower eval_batch_size",
        "shorter-sequences": (
            "lower sequence_len< from {length}>, which drops longer samples: the micro-batch is already 1"
        ),
        "cap-long-batches": "lower sequence_len< from {length}>, which drops longer samples",
        "chunk-loss": worded("compute the loss in chunks", config("chunked_cross_entropy: true")),
        "fuse-library-attention": made_by(config("attn_implementation: sdpa")),
        "eight-bit-optimizer": made_by(config("optimizer: adamw_bnb_8bit")),
        "fused-optimizer": made_by(config("optimizer: adamw_torch_fused")),
        "train-adapters": worded(
            "if adapters will do, train only those",
            config("adapter: lora"),
            caveat="set lora_r, lora_alpha and lora_target_linear too",
        ),
        "quantise-frozen": made_by(config("load_in_4bit: true"), config("adapter: qlora")),
        "quantise-or-spread": worded(
            "train adapters on 4-bit weights",
            config("load_in_4bit: true"),
            config("adapter: qlora"),
            caveat="set lora_r, lora_alpha and lora_target_linear too",
        ),
        "shard-or-offload": worded(
            "shard the model's state with ZeRO-3",
            command("axolotl fetch deepspeed_configs"),
            config("deepspeed: deepspeed_configs/zero3_bf16.json"),
        ),
        "shard-while-loading": (
            "shard the weights as they load: under FSDP turn on cpu_ram_efficient_loading in fsdp_config, or use ZeRO-3"
        ),
    },
)

SWIFT = Framework(
    name="ms-swift",
    signature=Signature(file=r"(^|/)swift/(cli|llm|trainers|pipelines)/"),
    log_marks=("[INFO:swift]", "swift sft", "swift rlhf", "swift pt", "tuner_backend"),
    patterns=Patterns(library_files=r"(^|/)swift/(cli|llm|trainers|pipelines|utils)/"),
    spellings={
        "checkpointing": "if you have turned --gradient_checkpointing off, turn it on",
        "shorter-sequences": (
            "lower --max_length< from {length}>, which drops longer samples: the micro-batch is already 1"
        ),
        "cap-long-batches": (
            "lower --max_length< from {length}>, which drops longer samples, and for images --max_pixels"
        ),
        "chunk-loss": worded("compute the loss without the logits", command("--use_liger_kernel true")),
        "fused-loss": made_by(command("--use_liger_kernel true")),
        "fuse-library-attention": made_by(command("--attn_impl sdpa")),
        "eight-bit-optimizer": made_by(command("--optim adamw_8bit")),
        "set-batch": made_by(
            command("--per_device_train_batch_size {size}"), command("--gradient_accumulation_steps {steps}")
        ),
        "train-adapters": worded(
            "if adapters will do, train only those",
            command("--tuner_type lora"),
            caveat="that was --train_type before ms-swift 4",
        ),
        "quantise-frozen": made_by(command("--quant_method bnb --quant_bits 4")),
        "quantise-or-spread": worded(
            "train adapters on 4-bit weights", command("--tuner_type lora --quant_method bnb --quant_bits 4")
        ),
        "shard-or-offload": worded(
            "shard the model's state with ZeRO-3",
            command("--deepspeed zero3"),
            caveat="for offload, give --deepspeed zero3_offload",
        ),
        "load-in-16-bits": worded("load the weights in 16 bits", command("--torch_dtype bfloat16")),
    },
)
