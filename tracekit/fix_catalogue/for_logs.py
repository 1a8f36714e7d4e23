"""Fixes for failures that are known from the wording of an error in a log."""

from tracekit.fix_catalogue import preconditions
from tracekit.fix_catalogue.fix import FixKind
from tracekit.vocabulary.edits import command, config, script, variable, worded

# These are for libraries that allocate by themselves.
EMPTY_CACHE_FIRST = FixKind(
    "empty-cache-first",
    worded(
        "release PyTorch's cache, so that {library} can use it",
        script("torch.{cuda}.empty_cache()", "before that call"),
    ),
)
WARM_UP_COLLECTIVES = FixKind(
    "warm-up-collectives",
    "run one collective of that kind at start-up, so that NCCL makes its buffers while there is room",
)
SHORTER_CONTEXT = FixKind(
    "shorter-context", worded("lower max_model_len", script("max_model_len={held}", "in vLLM's arguments"))
)
RAISE_VLLMS_SHARE = FixKind("raise-vllms-share", "raise gpu_memory_utilization, if nothing else needs that GPU")
LOWER_VLLMS_SHARE = FixKind("lower-vllms-share", "lower gpu_memory_utilization")
SPREAD_VLLM = FixKind("spread-vllm", "raise tensor_parallel_size, or load quantised weights", cost="more GPUs")
OFFLOAD_THE_TRAINER = FixKind(
    "offload-the-trainer", "move the trainer's weights and optimizer state to the host while vLLM generates"
)
ROCM_FUSED_ATTENTION = FixKind(
    "rocm-fused-attention",
    worded(
        "if torch warns that its fused kernels are experimental on this GPU, allow them",
        variable("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1"),
    ),
    (preconditions.ON_ROCM,),
)
SMALLER_INPUTS = FixKind("smaller-inputs", "lower< {batch_size},> the sequence length or the images' size")
SHARD_WHILE_LOADING = FixKind(
    "shard-while-loading",
    "shard the weights as they load, with ZeRO-3 or FSDP, or in a job of one process spread the layers over the GPUs",
)
FREE_THE_GPU_FIRST = FixKind(
    "free-the-gpu-first", "look in {monitor} for what holds the GPU, such as a model that an earlier cell loaded"
)
SMALLER_MODEL = FixKind("smaller-model", "use a smaller model, or GPUs with more memory")
FEWER_PAIRS = FixKind(
    "fewer-pairs",
    "compare fewer at once<, at {line}>: take one side in chunks, or for a detector's boxes raise the confidence "
    "threshold",
)
ROOM_FOR_SAVING = FixKind(
    "room-for-saving",
    worded(
        "make room first, by dropping the gradients",
        script("optimizer.zero_grad(set_to_none=True)", "after the step"),
        caveat="or move the model to the host to take its state_dict()",
    ),
)
LIMIT_SPLITTING = FixKind(
    "limit-splitting",
    worded(
        "have the allocator keep its larger blocks whole", variable("PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:512")
    ),
    (preconditions.ON_CUDA_OR_ROCM, preconditions.LACKS_EXPANDABLE_SEGMENTS),
)

# These are for the host.
UNPIN_OFFLOAD = FixKind(
    "unpin-offload",
    worded(
        "stop pinning what is offloaded", config('"pin_memory": false', "under offload_optimizer and offload_param")
    ),
    (preconditions.USES_DEEPSPEED,),
    cost="slower copies",
)
UNPIN = FixKind(
    "unpin", worded("pin less<, at {line}>", script("pin_memory=False", "in the DataLoader")), cost="slower copies"
)
ALLOW_MORE_PINNING = FixKind(
    "allow-more-pinning", "give the job more RAM, or run it outside WSL 2, which lets little memory be pinned"
)
RULE_OUT_A_FULL_GPU = FixKind(
    "rule-out-a-full-gpu", "check in {monitor} that the GPU has room for a context, which the first pinning makes"
)
MORE_SHARED_MEMORY = FixKind(
    "more-shared-memory",
    worded(
        "enlarge /dev/shm",
        command("--shm-size=16g", "after docker run"),
        caveat="in Kubernetes, mount an emptyDir with medium: Memory there",
    ),
)
FEWER_WORKERS = FixKind("fewer-workers", "lower the DataLoader's num_workers or prefetch_factor")
LOOK_AT_THE_HOST = FixKind(
    "look-at-the-host", "check the host's free RAM and the job's limit on it, and the driver's state in {monitor}"
)
LARGER_PAGING_FILE = FixKind("larger-paging-file", "enlarge Windows' paging file")
LOAD_WITHOUT_A_COPY = FixKind(
    "load-without-a-copy",
    "load the weights in 16 bits and straight to the GPU: from_pretrained takes a device_map",
)

# These are for errors that are not about memory.
FIX_THE_ERROR = FixKind("fix-the-error", "fix that error<, at {site}>: any later ones follow from it")
CHECK_THE_INDEXES = FixKind(
    "check-the-indexes",
    "look for an index that is out of range: token ids against the embedding's size, positions against the "
    "model's length, labels against the classes",
)
FIND_THE_KERNEL = FixKind(
    "find-the-kernel",
    worded(
        "rerun with blocking launches, or on the CPU, so that the traceback shows the call that failed",
        variable("{blocking_launches}"),
    ),
)
TRY_WITH_ROOM = FixKind(
    "try-with-room", "rerun with a much smaller batch on an empty GPU: if that passes, the cause is memory"
)
SAME_PATH = FixKind(
    "same-path",
    "make every rank call the same collectives: look for what< rank {rank} alone> skips or adds, such as logging, "
    "saving, a skipped batch or a layer that its data does not reach",
)
CHECK_EACH_COLLECTIVE = FixKind(
    "check-each-collective",
    worded("have the first such call raise at once", variable("TORCH_DISTRIBUTED_DEBUG=DETAIL")),
)
LOOK_AT_THE_RANK = FixKind(
    "look-at-the-rank", "look for work that only< rank {rank}> does, such as saving or preparing data, and at its host"
)
GIVE_EVERY_LOG = FixKind("give-every-log", "give the standard error of every rank and machine: one holds the cause")
GIVE_THE_WHOLE_LOG = FixKind("give-the-whole-log", "copy the log again, with its last lines")
GIVE_STANDARD_ERROR = FixKind("give-standard-error", "if the job did fail, give its standard error too (2>&1)")
LOG_THE_FIGURES = FixKind(
    "log-the-figures",
    worded(
        "have DeepSpeed log its figures",
        config('"wall_clock_breakdown": true'),
        config('"log_level": "INFO"', "from DeepSpeed 0.17.6"),
    ),
    (preconditions.USES_DEEPSPEED,),
)
