"""The general fixes that free memory on the GPU or on the host. Most of them change a setting."""

from tracekit.fix_catalogue import preconditions
from tracekit.fix_catalogue.fix import FixKind
from tracekit.frameworks.deepspeed.config_keys import under_zero
from tracekit.vocabulary.edits import Edit, config, script, variable, worded

# Without the config, zero.Init makes float16 weights, which a job in another type then refuses.
_ZERO_INIT = script(
    "with deepspeed.zero.Init(config_dict_or_path=config):",
    "around the model's constructor, once the process group exists",
)
_OR_TRAINING_ARGUMENTS = "with Hugging Face, create TrainingArguments before from_pretrained instead"
# Older releases do not pin unless they are told to, and their copies are then several times slower.
_OPTIMIZER_ON_THE_HOST = under_zero('"offload_optimizer": {{"device": "cpu", "pin_memory": true}}')
_WEIGHTS_ON_THE_HOST = under_zero('"offload_param": {{"device": "cpu", "pin_memory": true}}')
_WEIGHTS_ON_THE_GPU = under_zero('"device": "none"', "offload_param")
# Under offload DeepSpeed refuses an optimizer that the script built, and accelerate swaps it for Adam.
_KEEP_THE_OPTIMIZER = config('"zero_force_ds_cpu_optimizer": false', "to keep {own_optimizer}")
_OR_CPU_ADAM = "in a new run of Adam, DeepSpeedCPUAdam is faster than {own_optimizer}"
_GATHERING_LIMITS = (
    under_zero('"stage3_max_live_parameters": {live:elements}'),
    under_zero('"stage3_max_reuse_distance": {reuse:elements}'),
)


def _adapters(rank: str) -> list[Edit]:
    wrap = f'model = get_peft_model(model, LoraConfig(r={rank}, target_modules="all-linear"))'
    return [
        script(line, "before the optimizer is built") for line in ("from peft import LoraConfig, get_peft_model", wrap)
    ]


# These shrink the tensors that grow with the batch.
# The reentrant kind gives a layer no gradient if its input needs none, as behind frozen embeddings.
CHECKPOINTING = FixKind(
    "checkpointing",
    worded(
        "turn on activation checkpointing",
        script("from torch.utils.checkpoint import checkpoint"),
        script("checkpoint(layer, x, use_reentrant=False)", "in place of each layer's call"),
    ),
    (preconditions.is_off("checkpointing"), preconditions.CAN_RECOMPUTE),
    cost="about a third more compute",
)
SMALLER_MICRO_BATCH = FixKind(
    "smaller-micro-batch",
    "lower the micro-batch< from {present}>, and accumulate gradients to keep the global batch",
    cost="more passes in each step",
)
DIVIDE_MICRO_BATCH = FixKind(
    "divide-micro-batch",
    "lower the micro-batch from {present} to {size}, with {factor}x the accumulation",
    cost="more passes in each step",
)
HALVE_MICRO_BATCH = FixKind(
    "halve-micro-batch", "halve the micro-batch, with 2x the accumulation", cost="more passes in each step"
)
SHORTER_SEQUENCES = FixKind(
    "shorter-sequences", "shorten the sequences, or split them over GPUs: the micro-batch is already 1"
)
CAP_LONG_BATCHES = FixKind(
    "cap-long-batches", "if only a few batches are this large, truncate the sequences or batch by tokens"
)
FUSE_ATTENTION_IF_SCORES = FixKind(
    "fuse-attention-if-scores", "if they are attention scores, use scaled_dot_product_attention or flash attention"
)
CHUNK_LOSS_IF_LOGITS = FixKind(
    "chunk-loss-if-logits",
    "if they are logits, compute the loss in chunks or with a fused cross-entropy",
    (preconditions.NO_FUSED_LOSS,),
)
FUSED_LOSS = FixKind(
    "fused-loss",
    "compute the loss with Liger Kernel's fused linear cross-entropy, which keeps no logits",
    cost="installing liger-kernel",
)
CHECK_THE_SHAPE = FixKind(
    "check-the-shape", "check the shape of the tensor made there; build it in pieces, or keep it on the host"
)
SHRINK_THE_JOB = FixKind(
    "shrink-the-job",
    "shrink the model or its inputs, or use GPUs with more memory: no setting that was tried is enough",
)

# These shrink the model's state.
FUSED_OPTIMIZER = FixKind(
    "fused-optimizer",
    worded(
        "have the optimizer step without a scratch copy of the weights",
        script("fused=True", "in its arguments, or foreach=False if it does not take that"),
    ),
    gain="saves up to {scratch:bytes}",
)
EIGHT_BIT_OPTIMIZER = FixKind(
    "eight-bit-optimizer",
    worded(
        "use an 8-bit optimizer, which keeps 2 bytes a weight",
        script("from bitsandbytes.optim import AdamW8bit", "to build in place of AdamW, with the same arguments"),
    ),
    (preconditions.NO_ADAPTERS, preconditions.WIDE_OPTIMIZER_STATE, preconditions.NOT_MEGATRON),
    cost="some precision in the updates",
)
ADAFACTOR = FixKind(
    "adafactor",
    worded(
        "use an optimizer with next to no state",
        script("optimizer = torch.optim.Adafactor(model.parameters(), foreach=False)"),
    ),
    cost="tuning the learning rate anew",
)
TRAIN_ADAPTERS = FixKind(
    "train-adapters",
    worded("if you are fine-tuning, train LoRA adapters, and the weights need no gradients or state", *_adapters("16")),
    (preconditions.NO_ADAPTERS, preconditions.NOT_MEGATRON),
    cost="training only the adapters",
)
LORA = FixKind(
    "lora",
    worded("if you are fine-tuning, train LoRA adapters of rank {rank}", *_adapters("{rank}")),
    cost="training only the adapters",
)
FOUR_BIT_WEIGHTS = FixKind(
    "four-bit-weights",
    worded(
        "load the frozen weights in 4 bits",
        script(
            'quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
            "bnb_4bit_compute_dtype=torch.bfloat16)",
            "in from_pretrained",
        ),
        caveat="it needs bitsandbytes installed",
    ),
    cost="some precision and speed",
)
QUANTISE_FROZEN = FixKind("quantise-frozen", "quantise the frozen weights", (preconditions.NOT_QUANTISED,))
SHARD_OR_OFFLOAD = FixKind(
    "shard-or-offload",
    "shard the model's state over GPUs with ZeRO-3 or FSDP, or offload it with DeepSpeed",
    (preconditions.NOT_FSDP,),
)
FSDP_OFFLOAD = FixKind(
    "fsdp-offload", "turn on FSDP's CPU offload", (preconditions.USES_FSDP,), cost="a much slower step"
)
MORE_GPUS_OR_FSDP_OFFLOAD = FixKind(
    "more-gpus-or-fsdp-offload", "shard over more GPUs, or use FSDP's CPU offload", (preconditions.USES_FSDP,)
)
OFFLOAD_OPTIMIZER = FixKind(
    "offload-optimizer",
    worded("offload the optimizer to the host", _OPTIMIZER_ON_THE_HOST, _KEEP_THE_OPTIMIZER, caveat=_OR_CPU_ADAM),
    (
        preconditions.USES_DEEPSPEED,
        preconditions.is_off("offload_optimizer"),
        preconditions.config_allows(offload_optimizer=True),
    ),
    cost="a much slower step",
)
OFFLOAD_WEIGHTS = FixKind(
    "offload-weights",
    worded("offload the weights to the host", _WEIGHTS_ON_THE_HOST),
    (
        preconditions.USES_DEEPSPEED,
        preconditions.zero_stage(3),
        preconditions.is_off("offload_param"),
        preconditions.config_allows(offload_param=True),
    ),
    cost="a slower step",
)
ADOPT_OFFLOAD = FixKind(
    "adopt-offload",
    worded(
        "use DeepSpeed ZeRO-2, and offload the optimizer to the host",
        under_zero('"stage": 2'),
        _OPTIMIZER_ON_THE_HOST,
        _KEEP_THE_OPTIMIZER,
        caveat=_OR_CPU_ADAM,
    ),
    (preconditions.NOT_FSDP,),
    cost="a much slower step",
)
ADOPT_FULL_OFFLOAD = FixKind(
    "adopt-full-offload",
    "use DeepSpeed ZeRO-3 with zero.Init, and offload both optimizer and weights",
    (preconditions.NOT_FSDP, preconditions.ALLOWS_STAGE_3),
    cost="a much slower step",
)
ZERO_STAGE_3 = FixKind(
    "zero-stage-3",
    worded(
        "shard the weights too, with ZeRO-3",
        under_zero('"stage": 3'),
        under_zero('"stage3_gather_16bit_weights_on_model_save": true'),
    ),
    (
        preconditions.USES_DEEPSPEED,
        preconditions.zero_stage(0, 1, 2),
        preconditions.ALLOWS_STAGE_3,
        preconditions.config_allows(stage=3),
    ),
    cost="more communication",
    breaks_resuming=True,
)
MORE_GPUS = FixKind(
    "more-gpus", "run on more GPUs: each rank's shard shrinks in proportion", cost="more GPUs", breaks_resuming=True
)
SO_MANY_GPUS = FixKind("so-many-gpus", "run on {count} GPUs", cost="more GPUs", breaks_resuming=True)
ADOPT_SHARDING = FixKind(
    "adopt-sharding", "shard it over {count} GPUs with ZeRO-3 or FSDP", (preconditions.NOT_FSDP,), cost="more GPUs"
)
BUILD_SHARDED = FixKind(
    "build-sharded",
    worded("build the model sharded", _ZERO_INIT, caveat=_OR_TRAINING_ARGUMENTS),
    (preconditions.USES_DEEPSPEED,),
)
ONE_LAUNCHER = FixKind(
    "one-launcher",
    worded(
        "start every rank from one launcher, and join them before the model is built",
        script("deepspeed.init_distributed()", "at its start"),
    ),
    (preconditions.USES_DEEPSPEED,),
)
AVOID_FLATTENING = FixKind(
    "avoid-flattening",
    "ZeRO-1/2 holds the weights twice while it flattens them; only ZeRO-3 with zero.Init avoids that",
    (preconditions.USES_DEEPSPEED,),
)
SMALLER_SUB_GROUPS = FixKind(
    "smaller-sub-groups",
    "lower zero_optimization.sub_group_size, which sizes the pieces that are stepped",
    (preconditions.USES_DEEPSPEED,),
    breaks_resuming=True,
)
UPGRADE_PAST_SPIKE = FixKind(
    "upgrade-past-spike",
    "use DeepSpeed 0.17.0 or later, which copies offloaded weights back without a 32-bit spike",
    (preconditions.USES_DEEPSPEED,),
)
SMALLER_PARAMETER_GROUPS = FixKind(
    "smaller-parameter-groups", "split the optimizer's parameters into smaller groups", breaks_resuming=True
)

# These shrink buffers and gathered weights.
SMALLER_BUCKET = FixKind(
    "smaller-bucket",
    worded(
        "shrink DeepSpeed's bucket for gradients<, which holds {present:elements} elements>",
        under_zero('"reduce_bucket_size": {size:elements}'),
    ),
    (preconditions.USES_DEEPSPEED,),
)
ONE_BUCKET = FixKind(
    "one-bucket",
    worded("drop the second bucket", under_zero('"overlap_comm": false')),
    (preconditions.USES_DEEPSPEED, preconditions.config_allows(overlap_comm=False)),
)
BUCKET_VIEWS = FixKind(
    "bucket-views",
    worded(
        "let the gradients lie in the buckets, if they do not",
        script("gradient_as_bucket_view=True", "in DistributedDataParallel"),
    ),
    (preconditions.USES_DDP,),
)
SMALLER_UNITS = FixKind(
    "smaller-units",
    "wrap smaller units with FSDP: its buffers are as large as the largest unit",
    (preconditions.USES_FSDP,),
)
UNIT_FOR_EACH_LAYER = FixKind(
    "unit-for-each-layer",
    "wrap each layer as its own FSDP unit, and reshard after forward<, at {line}>",
    (preconditions.USES_FSDP,),
)
DEFAULT_GATHERING_LIMITS = FixKind(
    "default-gathering-limits",
    worded("keep no more weights gathered than DeepSpeed does by default", *_GATHERING_LIMITS),
    (preconditions.USES_DEEPSPEED,),
    cost="more gathers",
)
NO_GATHERED_WEIGHTS_KEPT = FixKind(
    "no-gathered-weights-kept",
    worded("release each gathered weight as soon as it has been used", *_GATHERING_LIMITS),
    (preconditions.USES_DEEPSPEED,),
    cost="more gathers",
)
SMALLER_PREFETCH = FixKind(
    "smaller-prefetch",
    "lower stage3_prefetch_bucket_size from {present:elements}, which is what is gathered ahead",
    (preconditions.USES_DEEPSPEED,),
    cost="less overlap",
)
SPLIT_LARGEST_MODULE = FixKind(
    "split-largest-module",
    "split the largest module: ZeRO-3 gathers all of a module's own weights at once",
    (preconditions.USES_DEEPSPEED,),
)

# These release what the job's own code keeps.
EVALUATE_WITHOUT_GRAPHS = FixKind(
    "evaluate-without-graphs",
    worded(
        "keep no graph of an evaluation or of a loss",
        script("with torch.no_grad():", "around evaluation"),
        script("loss.item()", "in place of each loss that you keep"),
    ),
)
FIND_THE_KEEPER = FixKind(
    "find-the-keeper",
    "find what keeps the tensors< made at {site}> (a list, a metric, a cache); keep .item() or .cpu() copies instead",
)
FIND_WHAT_GROWS = FixKind(
    "find-what-grows",
    "look for what each step adds to and then goes through again: a list, a hook, a graph that is kept",
)
KEEP_ON_HOST = FixKind("keep-on-host", "keep those tensors on the host, or free them before the step")

# These help the allocator.
EXPANDABLE_SEGMENTS = FixKind(
    "expandable-segments",
    worded(
        "let the allocator grow its segments in place",
        variable("{expandable_setting}"),
        caveat="add any options that {other_variable} has now",
    ),
    (preconditions.HAS_EXPANDABLE_SEGMENTS, preconditions.is_off("expandable_segments")),
)
UPGRADE_FOR_EXPANDABLE_SEGMENTS = FixKind(
    "upgrade-for-expandable-segments",
    worded(
        "move to torch 2.1 or later, and let the allocator grow its segments in place",
        variable("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
    ),
    (preconditions.HAS_EXPANDABLE_SEGMENTS,),
)
STEADY_SHAPES = FixKind(
    "steady-shapes", "keep tensor shapes steady (pad to a few lengths), or run the largest batch first"
)
FEWER_STREAMS = FixKind("fewer-streams", "use fewer CUDA streams: each has a cache of its own")
LIFT_CAP = FixKind("lift-cap", "raise or remove the memory cap (set_per_process_memory_fraction)")

# These concern other processes and other ranks.
STOP_OTHERS = FixKind("stop-others", "stop {who}, or choose a free GPU< with {visible_devices}>")
SET_DEVICE_IF_OWN_RANKS = FixKind(
    "set-device-if-own-ranks",
    worded(
        "if they are this job's own ranks, have each choose its GPU",
        script("torch.{cuda}.set_device(local_rank)", "before any other work"),
    ),
)
SET_DEVICE_FIRST = FixKind(
    "set-device-first",
    worded(
        "have each rank choose its GPU before anything else touches one",
        script("torch.{cuda}.set_device(local_rank)", "before any barrier or pinning"),
    ),
)
KEEP_OFF_OTHER_GPUS = FixKind(
    "keep-off-other-gpus",
    worded(
        "load checkpoints to the host, and broadcast no CUDA tensors inside Python objects",
        script('map_location="cpu"', "in torch.load"),
    ),
)
SAME_COLLECTIVES = FixKind(
    "same-collectives",
    "check that all ranks call the same collectives in the same order: one has read another's data as a size",
)
ROOM_OUTSIDE_THE_ALLOCATOR = FixKind(
    "room-outside-the-allocator",
    "look in {monitor} for other users of the GPU, and lower the peak",
)
SHARE_AMONG_RANKS = FixKind("share-among-ranks", "move it to the host, or share it among the ranks")
EVEN_BATCHES = FixKind(
    "even-batches", "even out the batches: group samples by length, or give each rank the same number of tokens"
)

# These make room on the host.
WEIGHTS_OFF_THE_HOST = FixKind(
    "weights-off-the-host",
    worded("keep the weights on the GPU", _WEIGHTS_ON_THE_GPU, caveat="or offload them to NVMe, with an nvme_path"),
    (preconditions.USES_DEEPSPEED,),
)
OPTIMIZER_OFF_THE_HOST = FixKind(
    "optimizer-off-the-host",
    worded(
        "stop pinning the optimizer's state",
        under_zero('"pin_memory": false', "offload_optimizer"),
        caveat="or under ZeRO-3 offload it to NVMe, with an nvme_path",
    ),
    (preconditions.USES_DEEPSPEED,),
)
WEIGHTS_BACK_ON_THE_GPU = FixKind(
    "weights-back-on-the-gpu",
    worded("if the GPU has room for its shard of the weights, keep them there", _WEIGHTS_ON_THE_GPU),
    (preconditions.USES_DEEPSPEED,),
    gain="{outcome}",
)
UNPIN_OFFLOAD = FixKind(
    "unpin-offload-for-room",
    worded("stop pinning what is offloaded", config('"pin_memory": false', "under each offload block")),
    (preconditions.USES_DEEPSPEED,),
    gain="{outcome}",
    cost="slower copies",
)
OPTIMIZER_ON_NVME = FixKind(
    "optimizer-on-nvme",
    worded(
        "offload the optimizer to an NVMe drive, under ZeRO-3",
        under_zero('"stage": 3'),
        under_zero('"offload_optimizer": {{"device": "nvme", "nvme_path": "/your/local/nvme"}}'),
        under_zero('"sub_group_size": 1e8'),
    ),
    (preconditions.USES_DEEPSPEED, preconditions.ALLOWS_STAGE_3, preconditions.config_allows(stage=3)),
    breaks_resuming=True,
    gain="{outcome}",
    cost="a far slower step",
)
LOAD_SHARDED = FixKind(
    "load-sharded",
    worded("if every rank loads the whole model, build it sharded", _ZERO_INIT, caveat=_OR_TRAINING_ARGUMENTS),
    (preconditions.USES_DEEPSPEED,),
)
MORE_RAM = FixKind("more-ram", "give the job more RAM, or run fewer ranks or loader workers on each machine")
RAISE_THE_LIMIT = FixKind("raise-the-limit", "if it was a limit, raise the job's (Slurm's --mem, or the container's)")
