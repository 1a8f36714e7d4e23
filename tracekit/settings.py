"""How the job was set up, as far as its capture and config show. None means that neither says."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.capture import Capture, DeepSpeedConfig
from tracekit.rules.categories import ddp, deepspeed_patterns, deepspeed_sites, fsdp
from tracekit.stacks import Kind, frame_test

DEEPSPEED = "deepspeed"
FSDP = "fsdp"
DDP = "ddp"
DEFAULT_BUCKET_ELEMENTS = 500_000_000


@dataclass(frozen=True)
class Settings:
    config: DeepSpeedConfig | None = None
    framework: str | None = None
    zero_stage: int | None = None  # 2 also stands for 1 when only the capture speaks: they share their code
    world_size: int | None = None
    checkpointing: bool = False
    offload_optimizer: bool = False
    offload_param: bool = False
    adapters: bool = False
    expandable_segments: bool | None = None
    transformers: bool = False


def settings_from_config(config: DeepSpeedConfig | None) -> Settings:
    if config is None:
        return Settings()
    return Settings(
        config,
        DEEPSPEED,
        config.stage,
        offload_optimizer=config.offload_optimizer,
        offload_param=config.offload_param,
    )


def read_settings(capture: Capture, table: pl.DataFrame, config: DeepSpeedConfig | None) -> Settings:
    def python(file: str, function: str = ".*") -> bool:
        return capture.stacks.has(frame_test(Kind.PYTHON, function, file))

    span_names = capture.spans["name"].unique().cast(pl.String)

    def ran(name: str) -> bool:
        return span_names.str.contains(f"^({name})$").any()

    rules = set(table["rule"].unique())
    stage = config.stage if config else None
    if stage is None and (
        python(f"{deepspeed_sites.STAGE_3}|{deepspeed_sites.PARTITIONING}") or ran(deepspeed_patterns.ZERO3_HOOK)
    ):
        stage = 3
    if stage is None and (python(deepspeed_sites.STAGE_1_2) or "zero.bucket-by-order" in rules):
        stage = 2
    framework = None
    if config or stage or python(deepspeed_sites.RUNTIME):
        framework = DEEPSPEED
    elif python(fsdp.FILES) or ran(fsdp.ANNOTATIONS):
        framework = FSDP
    elif python(ddp.FILE) or ran(ddp.ANNOTATION):
        framework = DDP
    from_setup = (
        framework == DEEPSPEED
        and bool(stage)
        and (table["phase"] == s.SETUP).any()
        and (table["phase"] == s.FORWARD).any()
    )
    kept = set(table.filter(pl.col("phase") == s.SETUP, pl.col("freed") >= pl.col("phase_end"))["category"].unique())
    return Settings(
        config=config,
        framework=framework,
        zero_stage=stage,
        world_size=capture.world_size,
        checkpointing=table["recomputed"].any()
        or python(r"torch/utils/checkpoint\.py|activation_checkpointing/checkpointing\.py")
        or ran("CheckpointFunction"),
        offload_optimizer=config.offload_optimizer
        if config
        else ran(r"Optimizer\.step#.*CPU.*") or (from_setup and cat.MASTER_WEIGHT not in kept),
        offload_param=config.offload_param if config else from_setup and stage == 3 and "zero3.shard" not in rules,
        adapters=python(r"(^|/)peft/|(?i:lora)"),
        expandable_segments=capture.expandable_segments,
        transformers=python(r"(^|/)transformers/"),
    )
