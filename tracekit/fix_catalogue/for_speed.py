"""Fixes that shorten a step."""

from tracekit.fix_catalogue import preconditions
from tracekit.fix_catalogue.fix import FixKind
from tracekit.frameworks.deepspeed.config_keys import under_zero
from tracekit.vocabulary.edits import command, config, script, variable, worded

# These concern the allocator.
NO_EMPTY_CACHE = FixKind(
    "no-empty-cache", "remove empty_cache() from the loop (torch_empty_cache_steps, in the Trainer)"
)
LOWER_THE_PEAK = FixKind(
    "lower-the-peak",
    "lower the peak, with a smaller micro-batch or checkpointing, so that the cache need not be flushed",
)

# These concern an optimizer on the host.
MORE_CORES = FixKind("more-cores", worded("give each rank more cores", variable("OMP_NUM_THREADS=CORES_OF_A_RANK")))
FEWER_OPTIMIZER_STEPS = FixKind(
    "fewer-optimizer-steps",
    "double gradient_accumulation_steps, so that the optimizer runs half as often",
    gain="saves {saved:ms} for each batch of the present size",
    cost="twice the global batch",
    accumulation_factor=2,
)
OPTIMIZER_ON_GPU = FixKind(
    "optimizer-on-gpu",
    "keep the optimizer on the GPU",
    only_if="its state fits",
    cost="GPU memory for the optimizer's state",
)
REBUILD_CPU_ADAM = FixKind(
    "rebuild-cpu-adam",
    "rebuild DeepSpeed's cpu_adam on this machine: the log says that it has no vector instructions",
    (preconditions.USES_DEEPSPEED,),
)
USE_CPU_ADAM = FixKind(
    "use-cpu-adam",
    "use DeepSpeedCPUAdam in place of torch's {optimizer}, in a new run: it cannot resume from that one's state",
    (preconditions.USES_DEEPSPEED,),
)

# These concern copies.
PIN_OFFLOAD = FixKind(
    "pin-offload",
    worded("pin the memory that offload copies through", config('"pin_memory": true', "under {blocks}")),
    (preconditions.USES_DEEPSPEED,),
)
PIN_TENSORS = FixKind(
    "pin-tensors",
    worded(
        "pin the host's tensors",
        script("DataLoader(pin_memory=True)", "for batches, or tensor.pin_memory() for others"),
        script("non_blocking=True", "in each copy"),
    ),
)
COPY_LESS = FixKind(
    "copy-less", "move less in each step: check the offload settings, the batch size, and calls to .cpu() or .to()"
)
CHECK_THE_LINK = FixKind(
    "check-the-link", "check the PCIe link< ({link_query})>, and keep ranks on the cores near their GPUs"
)
OVERLAP_COPIES = FixKind("overlap-copies", "copy on a stream of its own with non_blocking=True")
UPGRADE_FOR_COPIES = FixKind(
    "upgrade-for-copies",
    "upgrade DeepSpeed from {version} to 0.16.3 or later, whose offload copies block less",
    (preconditions.USES_DEEPSPEED,),
)

# These concern collectives.
OVERLAP_COLLECTIVES = FixKind(
    "overlap-collectives",
    worded("reduce the gradients while backward goes on", under_zero('"overlap_comm": true')),
    (
        preconditions.USES_DEEPSPEED,
        preconditions.is_off("overlap_comm", "{}, if that is not so"),
        preconditions.config_allows(overlap_comm=True),
    ),
)
FEWER_REDUCTIONS = FixKind("fewer-reductions", "raise the micro-batch size, for more compute with each reduction")
CHECK_THE_NETWORK = FixKind(
    "check-the-network",
    worded(
        "check the links between the ranks, and whether NCCL falls back to sockets",
        command("{topology_query}"),
        variable("{collectives_log}"),
    ),
)
SHORTEN_ALL_TO_ALL = FixKind(
    "shorten-all-to-all",
    "keep the all-to-all's group within one machine, send it in 16 bits, and even out what the ranks send",
)
NARROW_THE_LAYER_GROUP = FixKind(
    "narrow-the-layer-group", "split each layer over fewer ranks, all on one machine: they exchange activations"
)
FILL_THE_PIPELINE = FixKind(
    "fill-the-pipeline", "give the pipeline more micro-batches in a step, and even out its stages"
)
PREFETCH_FURTHER = FixKind(
    "prefetch-further",
    "prefetch further ahead (forward_prefetch, set_modules_to_forward_prefetch), or wrap larger units",
    (preconditions.USES_FSDP,),
)
RESTORE_PREFETCH = FixKind(
    "restore-prefetch",
    worded(
        "prefetch as many weights as before, and not {present:elements}",
        under_zero('"stage3_prefetch_bucket_size": {size:elements}'),
    ),
    (preconditions.USES_DEEPSPEED,),
)
TRY_PREFETCH = FixKind(
    "try-prefetch",
    worded(
        "try prefetching more weights than {present:elements}",
        under_zero('"stage3_prefetch_bucket_size": {size:elements}'),
    ),
    (preconditions.USES_DEEPSPEED,),
)
TRY_DEFAULT_PREFETCH = FixKind(
    "try-default-prefetch",
    worded(
        "try prefetching this many weights, and twice as many",
        under_zero('"stage3_prefetch_bucket_size": {size:elements}'),
    ),
    (preconditions.USES_DEEPSPEED,),
)
HIDE_FETCHES = FixKind("hide-fetches", "raise the micro-batch size, which gives each fetch more compute to hide behind")

# These concern the data loader, the host and the kernels.
USE_WORKERS = FixKind(
    "use-workers",
    worded(
        "load the data in worker processes",
        script("num_workers=4", "in the DataLoader (dataloader_num_workers, in the Trainer)"),
    ),
)
MORE_WORKERS = FixKind("more-workers", "raise num_workers or prefetch_factor, or preprocess the data once")
UPGRADE_PAST_SLOW_HOOKS = FixKind(
    "upgrade-past-slow-hooks", "upgrade DeepSpeed from {version} to 0.18.7 or later", (preconditions.USES_DEEPSPEED,)
)
TRY_EARLIER_RELEASE = FixKind(
    "try-earlier-release", "try DeepSpeed {earlier} again in place of {version}", (preconditions.USES_DEEPSPEED,)
)
CHECKPOINT_FEWER = FixKind("checkpoint-fewer", "checkpoint fewer layers: each one's forward pass now runs twice")
CHECK_KERNEL_INPUTS = FixKind(
    "check-kernel-inputs", "check the batch size, sequence length, dtype and attention backend behind those operators"
)
SKIP_FEWER_STEPS = FixKind(
    "skip-fewer-steps",
    "judge speed and memory by later steps; to skip fewer, start from a lower loss scale or use bf16",
)

# These concern a host that cannot keep the GPU fed.
TIME_WITHOUT_PROFILER = FixKind(
    "time-without-profiler", "time a step with no profiler running: if it takes about {length:ms}, the host keeps up"
)
# torch.compile(model) would rename the weights, and earlier checkpoints would no longer load.
FEWER_LAUNCHES = FixKind(
    "fewer-launches",
    worded(
        "launch fewer kernels, with torch.compile or with CUDA graphs",
        script("model.compile()", "once the model is built"),
    ),
    (preconditions.NOT_SHARDED,),
)
FEWER_GATHERS = FixKind(
    "fewer-gathers",
    worded(
        "if it fits, use ZeRO-2 or fewer passes in a step, to spare ZeRO-3's work in each layer",
        command("tracekit tune RUN", "to rank them"),
    ),
    (preconditions.USES_DEEPSPEED, preconditions.zero_stage(3)),
)
LARGER_KERNELS = FixKind("larger-kernels", "raise the micro-batch size: the same launches then carry more samples")
FUSE_THE_OPTIMIZER = FixKind(
    "fuse-the-optimizer",
    worded(
        "have the optimizer step all the weights in a few kernels",
        script("fused=True", "in its arguments, or foreach=True if it does not take that"),
    ),
)
READ_ONCE = FixKind(
    "read-once",
    worded(
        "keep the values on the GPU, and read them together or every few steps",
        script("torch.stack(values).tolist()", "in place of an .item() for each"),
    ),
)
COPY_WITHOUT_BLOCKING = FixKind(
    "copy-without-blocking", "make those tensors on the GPU, or copy them through pinned memory with non_blocking=True"
)
KEEP_SHAPES_FIXED = FixKind(
    "keep-shapes-fixed",
    "replace {operator}, which reads a result back, with operators of fixed shapes such as torch.where",
)
NO_SYNCHRONIZE = FixKind("no-synchronize", "remove the calls to synchronize() from the step, timers' included")
FIND_THE_STOPS = FixKind(
    "find-the-stops",
    worded("have torch name each line that waits", script('torch.cuda.set_sync_debug_mode("warn")', "before a step")),
    (preconditions.ON_CUDA_OR_ROCM,),
)

# These concern offload to a disk.
OFFLOAD_TO_RAM = FixKind(
    "offload-to-ram",
    worded("if the state fits in the host's RAM, offload it there", config('"device": "cpu"', "under {blocks}")),
    (preconditions.USES_DEEPSPEED,),
)
FASTER_DISK = FixKind(
    "faster-disk",
    "check that nvme_path is on a local NVMe drive, and set the aio block to what ds_nvme_tune finds",
    (preconditions.USES_DEEPSPEED,),
)
OVERLAP_THE_DISK = FixKind(
    "overlap-the-disk",
    worded(
        "read and write the disk while the optimizer works",
        under_zero('"pipeline_read": true', "offload_optimizer"),
        under_zero('"pipeline_write": true', "offload_optimizer"),
    ),
    (preconditions.USES_DEEPSPEED,),
)

# These concern activations that are offloaded or recomputed.
NO_SAVE_ON_CPU = FixKind(
    "no-save-on-cpu",
    worded(
        "keep the activations on the GPU",
        caveat="drop torch.autograd.graph.save_on_cpu, or the setting that offloads them",
    ),
    only_if="they fit",
)
NO_OFFLOAD_WRAPPER = FixKind(
    "no-offload-wrapper",
    worded("keep the activations on the GPU", caveat="drop offload_wrapper or save_on_cpu"),
    (preconditions.USES_FSDP,),
    only_if="they fit",
)
NO_CPU_CHECKPOINTING = FixKind(
    "no-cpu-checkpointing",
    worded("keep the activations on the GPU", config('"cpu_checkpointing": false', "under activation_checkpointing")),
    (preconditions.USES_DEEPSPEED,),
    only_if="they fit",
)
RECOMPUTE_INSTEAD = FixKind("recompute-instead", "save the memory with activation checkpointing in place of offload")
PIN_ACTIVATIONS = FixKind(
    "pin-activations", worded("offload them to pinned memory", script("with save_on_cpu(pin_memory=True):"))
)
OVERLAP_ACTIVATIONS = FixKind("overlap-activations", "copy them on a stream of their own, beside the kernels")
NO_CHECKPOINTING = FixKind(
    "no-checkpointing",
    worded("run without checkpointing", caveat="call each layer directly, not through checkpoint"),
    only_if="the activations fit on the GPU",
)
CHECKPOINT_EVERY_OTHER = FixKind("checkpoint-every-other", "checkpoint only half of those layers")

# These concern precision.
HALF_PRECISION = FixKind(
    "half-precision",
    worded(
        "go back to {dtype}, as the first run has it, in the weights or by autocast",
        script('with torch.autocast("{cuda}", dtype=torch.{dtype}):', "around the forward pass"),
        caveat="in the Trainer, that is {short}=True",
    ),
)
HALF_IN_DEEPSPEED = FixKind(
    "half-in-deepspeed",
    worded("go back to {short}", config('"{short}": {{"enabled": true}}')),
    (preconditions.USES_DEEPSPEED,),
)
HALF_IN_FSDP = FixKind(
    "half-in-fsdp",
    worded(
        "go back to {dtype}", script("param_dtype=torch.{dtype}", "in MixedPrecisionPolicy (MixedPrecision, in FSDP 1)")
    ),
    (preconditions.USES_FSDP,),
)
ALLOW_TF32 = FixKind(
    "allow-tf32",
    worded(
        "let 32-bit products use the tensor cores", script('torch.set_float32_matmul_precision("high")', "at its start")
    ),
)
NO_DOUBLES = FixKind("no-doubles", "go back to float32: look for .double(), or inputs that come from NumPy")
BACK_TO_FLOAT8 = FixKind("back-to-float8", "convert the linear layers to float8 again")

# These concern stragglers: ranks that the others wait for.
EVEN_STEPS = FixKind("even-steps", "give the ranks equal work in each step: group the samples by length, or pack them")
PAUSE_TOGETHER = FixKind(
    "pause-together",
    "move that work off the training thread, or have all ranks do it in the same step (as with gc.collect())",
)
EVEN_WORK = FixKind("even-work", "even out the batches, and check that GPU's clocks and temperature in {monitor}")
CHECK_ITS_DATA = FixKind(
    "check-its-data", "check the late rank's data and the storage that it reads, and raise num_workers"
)
EQUAL_CORES = FixKind("equal-cores", "give every rank the same cores, with OMP_NUM_THREADS or numactl")
LOWER_ITS_PEAK = FixKind("lower-its-peak", "lower that rank's peak: its allocator is flushing its cache")

# These concern operators that run on the CPU.
COMPUTE_ON_THE_GPU = FixKind(
    "compute-on-the-gpu",
    "run {operator} on the GPU: give the device where its tensors are made, or move them there first",
)
COMPUTE_IN_THE_LOADER = FixKind(
    "compute-in-the-loader", "if it prepares the batch, move it into the dataset, so that the loader's workers run it"
)

# These concern weights that are uploaded in every pass.
KEEP_WEIGHTS_ON_THE_GPU = FixKind(
    "keep-weights-on-the-gpu",
    "keep as many of the weights on the GPU as fit: allow it more in device_map and max_memory, or turn the pipeline's "
    "CPU offload off",
)
MAKE_THE_WEIGHTS_FIT = FixKind(
    "make-the-weights-fit", "if they do not fit, quantise them or spread them over more GPUs"
)
SHARE_THE_UPLOADS = FixKind(
    "share-the-uploads", "if there is room, run larger batches: a pass uploads the same weights whatever its batch"
)
