"""How the job was set up, as far as its capture and config show. None means that neither says."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.capture import Capture
from tracekit.ds_config import DeepSpeedConfig
from tracekit.lifetimes import bytes_of
from tracekit.logged import Job
from tracekit.rules.categories import ddp, deepspeed_patterns, deepspeed_sites, fsdp
from tracekit.stacks import Kind, frame_test

DEEPSPEED = "deepspeed"
FSDP = "fsdp"
DDP = "ddp"


@dataclass(frozen=True)
class Settings:
    config: DeepSpeedConfig | None = None
    framework: str | None = None
    zero_stage: int | None = None  # 2 also stands for 1 when only the capture speaks: they share their code
    world_size: int | None = None
    weight_bytes: int | None = None
    checkpointing: bool = False
    offload_optimizer: bool = False
    offload_param: bool = False
    zero_init: bool = False
    adapters: bool = False
    expandable_segments: bool | None = None
    transformers: bool = False
    misfit: str | None = None  # why the config that was given was set aside


def settings_from_job(job: Job, trace: Capture | None = None) -> Settings:
    config = job.config
    cpu_adam = job.scalar_adam is not None  # only DeepSpeedCPUAdam says how it was built
    framework = DEEPSPEED if config or job.deepspeed else None
    settings = Settings(world_size=job.world_size, framework=framework, offload_optimizer=cpu_adam)
    if config:
        settings = replace(
            settings,
            config=config,
            zero_stage=config.stage,
            weight_bytes=config.weight_bytes,
            offload_optimizer=config.offload_optimizer,
            offload_param=config.offload_param,
        )
    return with_trace(settings, trace) if trace else settings


def with_trace(settings: Settings, capture: Capture) -> Settings:
    """With what the names of operators and annotations show."""
    names = capture.spans["name"].unique().cast(pl.String)

    def ran(name: str) -> bool:
        return names.str.contains(f"^({name})$").any()

    hooked = ran(deepspeed_patterns.ZERO3_HOOK) and not ran(fsdp.ANNOTATIONS)  # FSDP's hooks have like names
    stage = 3 if settings.zero_stage is None and hooked else settings.zero_stage
    seen = {
        DEEPSPEED: stage or ran(r"Optimizer\.step#DeepSpeed.*"),
        FSDP: ran(fsdp.ANNOTATIONS),
        DDP: ran(ddp.ANNOTATION),
    }
    return replace(
        settings,
        framework=settings.framework or next((name for name, found in seen.items() if found), None),
        zero_stage=stage,
        world_size=capture.world_size or settings.world_size,
        checkpointing=settings.checkpointing or ran("CheckpointFunction"),
        offload_optimizer=settings.offload_optimizer or (not settings.config and ran(r"Optimizer\.step#.*CPU.*")),
    )


def read_settings(capture: Capture, table: pl.DataFrame, job: Job) -> Settings:
    def python(file: str, function: str = ".*") -> bool:
        return capture.stacks.has(frame_test(Kind.PYTHON, function, file))

    misfit = _misfit(job.config, python, s.BACKWARD in table["phase"]) if job.config else None
    job = replace(job, config=None, deepspeed=None, world_size=None) if misfit else job
    settings, rules = replace(settings_from_job(job, capture), misfit=misfit), set(table["rule"].unique())
    stage = settings.zero_stage
    if stage is None and python(f"{deepspeed_sites.STAGE_3}|{deepspeed_sites.PARTITIONING}"):
        stage = 3
    if stage is None and (python(deepspeed_sites.STAGE_1_2) or "zero.bucket-by-order" in rules):
        stage = 2
    seen = {DEEPSPEED: stage or python(deepspeed_sites.RUNTIME), FSDP: python(fsdp.FILES), DDP: python(ddp.FILE)}
    phases = set(table["phase"].unique())
    # What set-up does not leave on the GPU is offloaded, but only a capture that saw it through can tell.
    from_setup = not settings.config and bool(stage) and {s.SETUP, s.FORWARD} <= phases
    kept = set(table.filter(pl.col("phase") == s.SETUP, pl.col("freed") >= pl.col("phase_end"))["category"].unique())
    shards = table.filter(pl.col("category") == cat.PARAMETER, pl.col("freed") >= pl.col("phase_end"))
    stepped_in_place = stage == 3 and cat.GRADIENT in kept  # fp32 shards are their own masters
    return replace(
        settings,
        framework=settings.framework or next((name for name, found in seen.items() if found), None),
        zero_stage=stage,
        checkpointing=settings.checkpointing
        or _recomputes(table)
        or python(r"torch/utils/checkpoint\.py|activation_checkpointing/checkpointing\.py"),
        offload_optimizer=settings.offload_optimizer
        or (from_setup and cat.MASTER_WEIGHT not in kept and not stepped_in_place),
        offload_param=settings.offload_param or (from_setup and stage == 3 and "zero3.shard" not in shards["rule"]),
        zero_init=python(deepspeed_sites.PARTITIONING, "wrapper|_post_init_method"),
        adapters=python(r"(^|/)peft/|(?i:lora)"),
        expandable_segments=capture.expandable_segments,
        transformers=python(r"(^|/)transformers/"),
    )


def _misfit(config: DeepSpeedConfig, python: Callable[[str], bool], trained: bool) -> str | None:
    if config.stage not in (None, 3) and python(deepspeed_sites.STAGE_3):
        return f"it says ZeRO-{config.stage}, and the stacks show ZeRO-3"
    if config.stage not in (None, 1, 2) and python(deepspeed_sites.STAGE_1_2):
        return f"it says ZeRO-{config.stage}, and the stacks show ZeRO-1 or 2"
    if trained and python(r"torch/nn/modules/module\.py") and not python(r"(?i)deepspeed"):
        return "the stacks show no DeepSpeed"
    return None


def _recomputes(table: pl.DataFrame) -> bool:
    """A gradient hook's few tracked operators look like recomputation too."""
    activations = table.filter(category=cat.ACTIVATION)
    return bytes_of(activations.filter("recomputed")) > 0.02 * bytes_of(activations)
