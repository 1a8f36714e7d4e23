"""What to change to shrink each kind of memory. Nothing here suggests a setting that is already on."""

from __future__ import annotations

from tracekit import categories as cat
from tracekit import ds_config as ds
from tracekit import steps as s
from tracekit.growth import Growth
from tracekit.memory import Moment
from tracekit.oom import cause as k
from tracekit.settings import DDP, DEEPSPEED, FSDP, Settings
from tracekit.units import format_bytes, scientific

BUILD_SHARDED = (
    "build the model under deepspeed.zero.Init(), after the process group exists "
    "(with Hugging Face, create TrainingArguments before from_pretrained)"
)
_STAGE3_DEFAULT_LIMIT = 1_000_000_000
_SMALL_BUCKET_ELEMENTS = 50_000_000


def for_activations(settings: Settings) -> list[str]:
    return [*[checkpointing(settings)] * (not settings.checkpointing), _smaller_batch(settings)]


def checkpointing(settings: Settings) -> str:
    how = "model.gradient_checkpointing_enable()" if settings.transformers else "torch.utils.checkpoint on each layer"
    return f"turn on activation checkpointing: {how}"


def _smaller_batch(settings: Settings) -> str:
    batch = settings.config.micro_batch if settings.config else None
    if batch == 1:
        return "shorten the sequences, or split them over GPUs: the micro-batch is already 1"
    if batch:
        return f"lower train_micro_batch_size_per_gpu from {batch}, and raise gradient_accumulation_steps to match"
    return "lower the micro-batch size, and accumulate gradients to keep the global batch"


def for_large_tensors(settings: Settings, moment: Moment) -> list[str]:
    in_pass = moment.phase in (s.FORWARD, s.BACKWARD)
    if in_pass and moment.layer:
        return [
            _smaller_batch(settings),
            "if they are attention scores, use scaled_dot_product_attention or flash attention",
        ]
    if in_pass:
        return [
            _smaller_batch(settings),
            "if they are logits, compute the loss in chunks or with a fused cross-entropy",
        ]
    return ["check the shape of the tensor made there; build it in pieces, or keep it on the host"]


def for_model_state(settings: Settings, moment: Moment) -> list[str]:
    stage, fixes = settings.zero_stage, []
    optimizer = moment.of(cat.MASTER_WEIGHT, cat.OPTIMIZER_STATE)
    only_weights = moment.of(cat.PARAMETER) > 0.8 * moment.size and (settings.adapters or moment.phase == s.SETUP)
    if settings.framework == DEEPSPEED:
        if stage == 3 and moment.phase == s.SETUP and only_weights and not settings.zero_init:
            return [BUILD_SHARDED]
        if not settings.offload_optimizer and not (only_weights and settings.adapters):
            frees = f" (frees {format_bytes(optimizer)})" if optimizer and moment.phase != s.SETUP else ""
            first = "" if stage else "use ZeRO stage 2 and "
            fixes.append(f'{first}set zero_optimization.offload_optimizer.device to "cpu"{frees}')
        if stage != 3:
            fixes.append("set zero_optimization.stage to 3, to shard the weights over several GPUs")
        elif not settings.offload_param:
            fixes.append('set zero_optimization.offload_param.device to "cpu"')
        return [*fixes, "run on more GPUs: each rank's shard shrinks in proportion"] if stage else fixes
    if settings.framework == FSDP:
        return ["shard over more GPUs, or use FSDP's CPU offload"]
    fixes.append("shard the model's state over GPUs with ZeRO-3 or FSDP, or offload it with DeepSpeed")
    if moment.phase == s.OPTIMIZER and moment.of(cat.TEMPORARY) > 0.05 * moment.size:
        fixes.insert(
            0,
            f"give the optimizer fused=True or foreach=False: its scratch is {format_bytes(moment.of(cat.TEMPORARY))}",
        )
    fixes.append(
        "quantise the frozen weights"
        if settings.adapters
        else "on one GPU: use an 8-bit optimizer, or train LoRA adapters only"
    )
    return fixes


def for_comm_buffers(
    settings: Settings, elements: int | None, model: int | None = None, two: bool = False
) -> list[str]:
    """`elements` is the bucket's present size, and `model` that of all the gradients."""
    if settings.framework == FSDP:
        return ["wrap smaller units with FSDP: its buffers are as large as the largest unit"]
    if settings.framework == DDP or not (elements or settings.framework):
        return ["pass gradient_as_bucket_view=True to DistributedDataParallel, if it is not set"]
    config = settings.config
    elements = elements or (config.reduce_bucket_size if config else None)
    change = f" from {scientific(elements)}" if elements else ""
    fixes = [
        (
            f"lower zero_optimization.reduce_bucket_size{change} to "
            f"{scientific(smaller_bucket(elements, model))} (elements, not bytes)"
        )
    ]
    if two or (config and config.overlap_comm and settings.zero_stage != 3):
        fixes.append("set overlap_comm to false, which drops the second bucket")
    return fixes


def smaller_bucket(elements: int | None, model: int | None = None) -> int:
    """A round size that is still large enough for a collective to run at full speed."""
    most = min(_SMALL_BUCKET_ELEMENTS, (elements or 1 << 62) // 4, max(model or 1 << 62, 4_000_000) // 4)
    return max(
        (size for size in (step * 10**power for power in range(8) for step in (1, 2, 5)) if size <= most), default=1
    )


def for_host(settings: Settings) -> list[str]:
    fixes = []
    if settings.offload_param:
        fixes.append('keep the weights on the GPU (offload_param.device "none"), or offload them to "nvme"')
    if settings.offload_optimizer:
        fixes.append('set offload_optimizer.device to "nvme" (ZeRO-3), or set its pin_memory to false')
    if settings.zero_stage == 3 and not settings.zero_init:
        fixes.append("if every rank loads the whole model, " + BUILD_SHARDED)
    return [*fixes, "give the job more RAM, or run fewer ranks or loader workers on each machine"]


def for_gathered(settings: Settings) -> list[str]:
    if settings.framework == FSDP:
        return ["wrap each layer as its own FSDP unit, and reshard after forward"]
    config = settings.config
    limits = {
        "stage3_max_live_parameters": config.count(ds.MAX_LIVE) if config else None,
        "stage3_max_reuse_distance": config.count(ds.MAX_REUSE) if config else None,
    }
    raised = [f"{key} from {scientific(now)}" for key, now in limits.items() if now and now > _STAGE3_DEFAULT_LIMIT]
    if raised:
        return [f"lower {' and '.join(raised)} to the default, 1e9, or less"]
    open_limits = [key for key, now in limits.items() if now != 0]
    if open_limits:
        return [f"lower {' and '.join(open_limits)}; at 0, each weight is released as soon as it has been used"]
    return ["split the largest module: ZeRO-3 gathers all of a module's own weights at once"]


def for_growth(growth: Growth) -> list[str]:
    if growth.whole_graphs:
        return ["run evaluation under torch.no_grad(), and keep loss.item(), not the loss, which holds its whole graph"]
    place = f" made at {growth.holders[0].site}" if growth.holders else ""
    return [f"find what keeps the tensors{place} (a list, a metric, a cache); keep .item() or .cpu() copies instead"]


def for_fragmentation(settings: Settings, old_torch: bool = False) -> list[str]:
    steady = "keep tensor shapes steady (pad to a few lengths), or run the largest batch first"
    if settings.expandable_segments:
        return [steady, "use fewer CUDA streams (overlap_comm): each has a cache of its own"]
    if old_torch:
        return ["move to torch 2.1 or later, and set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", steady]
    unless = "" if settings.expandable_segments is False else ", if it is not set"
    return [f"set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True{unless}", steady]


def for_group(group: str, settings: Settings, moment: Moment, bucket: tuple[int | None, int | None]) -> list[str]:
    """The fixes for one of the groups that `oom.cause.compose` sorts memory into."""
    return {
        k.ACTIVATIONS: lambda: for_activations(settings),
        k.LARGE_ALLOCATION: lambda: for_large_tensors(settings, moment),
        k.MODEL_STATE: lambda: for_model_state(settings, moment),
        k.COMM_BUFFERS: lambda: for_comm_buffers(settings, *bucket),
        k.GATHERED_PARAMETERS: lambda: for_gathered(settings),
    }.get(group, list)()
