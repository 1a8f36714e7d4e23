"""The job's present settings, from its config or else from its capture, and those after a change."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import polars as pl

from tracekit import categories as cat
from tracekit import ds_config as ds
from tracekit import sizing
from tracekit import steps as s
from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.expected import element_bytes, shard_elements
from tracekit.memory import Memory
from tracekit.rules.categories import rule as r
from tracekit.settings import DDP, DEEPSPEED, FSDP
from tracekit.whatif.keys import Changes, Times
from tracekit.whatif.shape import ModelShape

_TOKEN_BYTES = 8
_DEEPSPEED_KEYS = (
    "offload_optimizer",
    "offload_param",
    "reduce_bucket_size",
    "overlap_comm",
    "stage3_max_reuse_distance",
)


@dataclass(frozen=True)
class Setup:
    """Fields named as keys hold those settings. None means that the input does not show it."""

    framework: str | None
    parameters: int  # trained; 0 if unknown
    frozen_bytes: int
    weight_bytes: int
    tokens: int | None  # in a micro-batch
    micro_batch: int | None
    sequence_length: int | None
    gradient_accumulation_steps: int
    world_size: int
    zero_stage: int
    checkpointing: bool
    offload_optimizer: bool
    offload_param: bool
    reduce_bucket_size: int
    overlap_comm: bool
    stage3_max_reuse_distance: int
    expandable_segments: bool
    max_split_size_mb: int | None
    world_size_known: bool = True
    weight_bytes_known: bool = True
    inferred: frozenset[str] = frozenset()  # keys whose values rest on the sizes of blocks alone
    fp32_gradients: bool = False
    embedding_bytes: int = 0  # unless the output layer shares it
    prefetch: int = 0
    sub_group: int = 0
    # Of the present batch and length.
    batch_factor: float = 1
    length_factor: float = 1

    @property
    def plan(self) -> sizing.Plan:
        return sizing.Plan(
            self.parameters,
            self.world_size,
            self.zero_stage,
            self.weight_bytes,
            self.offload_optimizer,
            self.offload_param,
            self.fp32_gradients,
            self.frozen_bytes,
        )


def present_setup(device: Device, memory: Memory, shape: ModelShape, notes: list[str]) -> Setup:
    settings, config, buckets = device.settings, device.settings.config, device.buckets
    width = element_bytes(settings, device.footprint) or _width_by_state(device) or shape.element_bytes
    width_known, width = width is not None, width or 2
    held = device.footprint.after_backward if device.footprint else {}
    known = device.expectation.plan if device.expectation else None
    stage = settings.zero_stage or 0
    trained = memory.weights.trained_bytes or (shape.total_bytes if not settings.adapters else 0)
    parameters = known.parameters * known.weight_bytes // width if known else trained // width
    parameters = device.job.parameters or memory.weights.trained_elements or parameters
    if not parameters and stage < 3 and settings.framework != FSDP and not settings.adapters:
        parameters = held.get(cat.PARAMETER, 0) // width
    counted = settings.world_size or _ranks_by_shards(held, parameters * width, width, device, shape)
    ranks = counted or 1
    whole = held.get(cat.PARAMETER, 0) * (ranks if stage == 3 or settings.framework == FSDP else 1)
    frozen = whole - parameters * width
    tokens, length = _tokens_and_length(memory)
    batch = config.micro_batch if config else None
    if batch and tokens:
        length = tokens // batch if tokens % batch == 0 else None

    def setting(key: str) -> int:
        given = config.count(key) if config else None
        return int(ds.DEFAULTS[key]) if given is None else given

    if settings.framework == DEEPSPEED and not config:
        notes.append("No DeepSpeed config was given. The present settings are inferred from the capture.")
    inferred = {
        "micro_batch": not batch and length,
        "sequence_length": not batch and length,
        "world_size": counted and not settings.world_size and (stage or settings.framework == FSDP),
    }
    split = device.allocator_settings.get("max_split_size_mb")
    return Setup(
        framework=settings.framework,
        parameters=parameters,
        frozen_bytes=frozen if frozen > 0.03 * whole else 0,
        weight_bytes=width,
        tokens=tokens,
        micro_batch=batch or (tokens // length if tokens and length else None),
        sequence_length=length,
        gradient_accumulation_steps=(config.count(ds.ACCUMULATION) if config else None) or _passes_per_step(memory),
        world_size=ranks,
        zero_stage=stage,
        checkpointing=settings.checkpointing,
        offload_optimizer=settings.offload_optimizer,
        offload_param=settings.offload_param,
        reduce_bucket_size=buckets.elements if buckets else setting(ds.BUCKET),
        overlap_comm=bool(config.overlap_comm if config else stage == 3 or (buckets and buckets.count > 1)),
        stage3_max_reuse_distance=setting(ds.MAX_REUSE) if config else _reuse_distance(device, width, parameters),
        expandable_segments=bool(settings.expandable_segments),
        max_split_size_mb=split if isinstance(split, int) else None,
        world_size_known=counted is not None,
        weight_bytes_known=width_known,
        inferred=frozenset(key for key, is_inferred in inferred.items() if is_inferred),
        fp32_gradients=bool(known and known.fp32_gradients),
        embedding_bytes=shape.embedding_bytes,
        prefetch=setting(ds.PREFETCH),
        sub_group=setting(ds.SUB_GROUP),
    )


def _passes_per_step(memory: Memory) -> int:
    backward = memory.steps.intervals.filter(phase=s.BACKWARD)
    return max(backward.group_by("step").len()["len"], default=1)


def _reuse_distance(device: Device, width: int, parameters: int) -> int:
    """Far more gathered than the default would keep shows that it was raised."""
    default = int(ds.DEFAULTS[ds.MAX_REUSE])
    gathered = device.footprint.highs.get(cat.PARAMETER_GATHERED, 0) // width if device.footprint else 0
    if gathered < 2 * default:
        return default
    return max(parameters, gathered) if device.failed else gathered


def _width_by_state(device: Device) -> int | None:
    """Only 16-bit weights have masters twice their size."""
    held = device.footprint.after_backward if device.footprint else {}
    return 2 if held.get(cat.MASTER_WEIGHT, 0) > 1.5 * held.get(cat.PARAMETER, 0) > 0 else None


def _ranks_by_shards(held: dict[str, int], trained: int, width: int, device: Device, shape: ModelShape) -> int | None:
    settings, weights = device.settings, held.get(cat.PARAMETER, 0)
    if settings.framework == DDP:
        return None
    if settings.framework == FSDP:  # its gradients may be narrower than its shards, and are flattened
        return max(1, round(shape.total_bytes / weights)) if shape.total_bytes and weights else None
    if not settings.zero_stage:
        return 1  # or any other number, which would hold the same
    shard = shard_elements(settings, device.footprint, width) * width
    return max(1, round(trained / shard)) if shard and trained else None


def _tokens_and_length(memory: Memory) -> tuple[int | None, int | None]:
    """Token ids are the batch's 64-bit integers. Most models then number the positions of one sequence."""
    table, last = memory.table, memory.table["micro_step"].max()
    inputs = table.filter(r.labelled(cat.INPUT) & r.RECORDED & (r.SIZE >= 2 * _TOKEN_BYTES))
    forward = table.filter(r.IN_FORWARD & r.RECORDED & (pl.col("micro_step") == last))
    inputs = inputs.filter(pl.col("born") < forward["born"][0]).tail(3) if forward.height else inputs.clear()
    sizes = Counter(inputs["size"].to_list()[::-1]).most_common(1)
    if not sizes or sizes[0][0] % _TOKEN_BYTES:
        return None, None
    ids = sizes[0][0]
    opening = forward.filter(~r.labelled(cat.PARAMETER_GATHERED, cat.COMM_BUFFER))["size"].head(12).to_list()
    # An embedding's output is a whole number of elements for each token, and far larger than the ids.
    embedded = next((n for n, size in enumerate(opening) if size >= 16 * ids and size % (ids // 4) == 0), None)
    if embedded is None:
        return None, None
    # Further from it, a mask or a norm's statistics would pass for the positions.
    beside = opening[:1] * (embedded == 1) + opening[embedded + 1 : embedded + 2]
    positions = [size for size in beside if size >= 8 * _TOKEN_BYTES and ids % size == size % _TOKEN_BYTES == 0]
    exact = positions and not memory.capture.rounded_sizes
    return ids // _TOKEN_BYTES, positions[0] // _TOKEN_BYTES if exact else None


def changed_setup(now: Setup, changes: Changes) -> Setup:
    absolute = {key: value for key, value in changes.items() if not isinstance(value, Times)}
    after = replace(
        now,
        **absolute,  # type: ignore[arg-type]
        batch_factor=_factor(now.micro_batch, "micro_batch", changes),
        length_factor=_factor(now.sequence_length, "sequence_length", changes),
    )
    if "zero_stage" in changes and now.framework != DEEPSPEED:
        after = replace(after, framework=DEEPSPEED)
    if after.zero_stage != now.zero_stage and "overlap_comm" not in changes and 3 in (now.zero_stage, after.zero_stage):
        after = replace(after, overlap_comm=after.zero_stage == 3)
    for key in changes:
        _check(key, now, after)
    if now.framework == FSDP and "world_size" in changes and not now.world_size_known:
        remedy = "Give a trace too, or record the job with tracekit record"
        raise TracekitError("world_size", "the input does not show the present number of ranks", remedy)
    brings_state_back = now.offload_optimizer > after.offload_optimizer or now.offload_param > after.offload_param
    if (
        not now.world_size_known
        and "world_size" not in changes
        and (brings_state_back or after.zero_stage != now.zero_stage)
    ):
        raise TracekitError(next(iter(changes)), "the input does not show the number of ranks", "Add world_size=N")
    if after.offload_param and after.zero_stage < 3:
        raise TracekitError(f"zero_stage={after.zero_stage}", "offload_param needs stage 3", "Add offload_param=none")
    if after.offload_optimizer and after.zero_stage == 0:
        raise TracekitError("zero_stage=0", "offload needs a ZeRO stage", "Add offload_optimizer=none")
    return after


def _factor(present: int | None, key: str, changes: Changes) -> float:
    value = changes.get(key)
    if value is None:
        return 1
    if isinstance(value, Times):
        return value.factor
    if present is None:
        remedy = f"Give a multiple, such as {key}=0.5x" + ", or the DeepSpeed config" * (key == "micro_batch")
        raise TracekitError(f"{key}={value}", "the input does not show the present value", remedy)
    return value / present


def _check(key: str, now: Setup, after: Setup) -> None:
    def refuse(cause: str, remedy: str) -> TracekitError:
        return TracekitError(key, cause, remedy)

    if getattr(now, key) == getattr(after, key):
        return
    if key in (*_DEEPSPEED_KEYS, "zero_stage") and now.framework == FSDP:
        raise refuse("the job uses FSDP, and this is DeepSpeed's setting", "Change world_size, or the batch")
    if key in _DEEPSPEED_KEYS and not after.zero_stage:
        raise refuse("this setting is ZeRO's, and the job has no ZeRO stage", "Add zero_stage=2, or 3")
    if key in ("offload_param", "stage3_max_reuse_distance") and after.zero_stage != 3 and getattr(after, key):
        raise refuse("this setting is ZeRO-3's", "Add zero_stage=3")
    if key in (*_DEEPSPEED_KEYS, "zero_stage", "world_size") and not now.parameters:
        raise refuse("the capture does not show the model's size", "Record from before the model is built")
