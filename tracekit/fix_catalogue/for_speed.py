"""Fixes that shorten a step."""

from tracekit.fix_catalogue import preconditions
from tracekit.fix_catalogue.fix import FixKind

# These concern the allocator.
NO_EMPTY_CACHE = FixKind(
    "no-empty-cache", "remove empty_cache() from the loop (torch_empty_cache_steps, in the Trainer)"
)
LOWER_THE_PEAK = FixKind(
    "lower-the-peak",
    "lower the peak, with a smaller micro-batch or checkpointing, so that the cache need not be flushed",
)

# These concern an optimizer on the host.
MORE_CORES = FixKind("more-cores", "give each rank more cores: set OMP_NUM_THREADS", sets_environment_variable=True)
FEWER_OPTIMIZER_STEPS = FixKind(
    "fewer-optimizer-steps",
    "raise gradient_accumulation_steps, so that the optimizer runs less often"
    "< (doubling it wins back {saved:ms} for the samples that a step has now)>",
)
OPTIMIZER_ON_GPU = FixKind("optimizer-on-gpu", "if its state fits on the GPU, keep the optimizer there")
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
PIN_OFFLOAD = FixKind("pin-offload", "set pin_memory: true under {blocks}", (preconditions.USES_DEEPSPEED,))
PIN_TENSORS = FixKind(
    "pin-tensors",
    "pin the host tensors: DataLoader(pin_memory=True) or tensor.pin_memory(), and copy with non_blocking=True",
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
    "set zero_optimization.overlap_comm to true",
    (
        preconditions.USES_DEEPSPEED,
        preconditions.is_off("overlap_comm", "{}, if it is not"),
        preconditions.config_allows(overlap_comm=True),
    ),
)
FEWER_REDUCTIONS = FixKind("fewer-reductions", "raise the micro-batch size, for more compute with each reduction")
CHECK_THE_NETWORK = FixKind(
    "check-the-network",
    "check the links between the ranks< ({topology_query})><, and {collectives_log} for a fall back to sockets>",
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
    "set stage3_prefetch_bucket_size back from {present:elements} to {size:elements}",
    (preconditions.USES_DEEPSPEED,),
)
TRY_PREFETCH = FixKind(
    "try-prefetch",
    "try stage3_prefetch_bucket_size at {size:elements}, from {present:elements}",
    (preconditions.USES_DEEPSPEED,),
)
TRY_DEFAULT_PREFETCH = FixKind(
    "try-default-prefetch",
    "try stage3_prefetch_bucket_size at {size:elements}, and at twice that",
    (preconditions.USES_DEEPSPEED,),
)
HIDE_FETCHES = FixKind("hide-fetches", "raise the micro-batch size, which gives each fetch more compute to hide behind")

# These concern the data loader, the host and the kernels.
USE_WORKERS = FixKind("use-workers", "set num_workers above 0 (dataloader_num_workers, in the Trainer)")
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
FEWER_LAUNCHES = FixKind(
    "fewer-launches",
    # torch.compile(model) would rename the weights, and earlier checkpoints would no longer load.
    "launch fewer kernels with torch.compile, as in model.compile(), or with CUDA graphs",
    (preconditions.NOT_SHARDED,),
)
FEWER_GATHERS = FixKind(
    "fewer-gathers",
    "if it fits, use stage 2 or fewer micro-steps, to spare ZeRO-3's work in each layer: `tracekit tune` ranks them",
    (preconditions.USES_DEEPSPEED, preconditions.zero_stage(3)),
)
LARGER_KERNELS = FixKind("larger-kernels", "raise the micro-batch size: the same launches then carry more samples")
FUSE_THE_OPTIMIZER = FixKind(
    "fuse-the-optimizer", "give the optimizer fused=True if it takes that, or else foreach=True"
)
READ_ONCE = FixKind(
    "read-once",
    "keep the values on the GPU, and read them together or every few steps: torch.stack(values).tolist() in place of "
    "an .item() each",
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
    'to find the lines, run a step after torch.cuda.set_sync_debug_mode("warn")',
    (preconditions.ON_CUDA_OR_ROCM,),
)

# These concern offload to a disk.
OFFLOAD_TO_RAM = FixKind(
    "offload-to-ram", 'if the state fits in host RAM, set {keys} to "cpu"', (preconditions.USES_DEEPSPEED,)
)
FASTER_DISK = FixKind(
    "faster-disk",
    "check that nvme_path is on a local NVMe drive, and set the aio block to what ds_nvme_tune finds",
    (preconditions.USES_DEEPSPEED,),
)
OVERLAP_THE_DISK = FixKind(
    "overlap-the-disk",
    "set pipeline_read and pipeline_write to true under offload_optimizer",
    (preconditions.USES_DEEPSPEED,),
)

# These concern activations that are offloaded or recomputed.
NO_SAVE_ON_CPU = FixKind(
    "no-save-on-cpu",
    "if they fit on the GPU, drop torch.autograd.graph.save_on_cpu, or the setting that offloads activations",
)
NO_OFFLOAD_WRAPPER = FixKind(
    "no-offload-wrapper", "if they fit on the GPU, drop offload_wrapper or save_on_cpu", (preconditions.USES_FSDP,)
)
NO_CPU_CHECKPOINTING = FixKind(
    "no-cpu-checkpointing",
    "if they fit on the GPU, set activation_checkpointing.cpu_checkpointing to false",
    (preconditions.USES_DEEPSPEED,),
)
RECOMPUTE_INSTEAD = FixKind("recompute-instead", "save the memory with activation checkpointing in place of offload")
PIN_ACTIVATIONS = FixKind("pin-activations", "offload them to pinned memory: save_on_cpu(pin_memory=True)")
OVERLAP_ACTIVATIONS = FixKind("overlap-activations", "copy them on a stream of their own, beside the kernels")
NO_CHECKPOINTING = FixKind("no-checkpointing", "if the activations fit on the GPU, turn checkpointing off")
CHECKPOINT_EVERY_OTHER = FixKind("checkpoint-every-other", "checkpoint only half of those layers")

# These concern precision.
HALF_PRECISION = FixKind(
    "half-precision",
    'go back to {dtype}, as A has it: in its weights<, with torch.autocast("{cuda}", dtype=torch.{dtype})>, or with '
    "{short}=True in the Trainer",
)
HALF_IN_DEEPSPEED = FixKind("half-in-deepspeed", "set {short}.enabled to true", (preconditions.USES_DEEPSPEED,))
HALF_IN_FSDP = FixKind(
    "half-in-fsdp",
    "set param_dtype=torch.{dtype} in MixedPrecisionPolicy (MixedPrecision, in FSDP 1)",
    (preconditions.USES_FSDP,),
)
ALLOW_TF32 = FixKind(
    "allow-tf32", 'let 32-bit products use the tensor cores: torch.set_float32_matmul_precision("high")'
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
CHECK_ITS_DATA = FixKind("check-its-data", "check that rank's data shard and storage, and raise num_workers")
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
