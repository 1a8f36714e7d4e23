"""The file that `tracekit plan -o` writes, and a dry run's result, which has the same form."""

from __future__ import annotations

import re
from pathlib import Path

import msgspec
import polars as pl

from tracekit.errors import TracekitError
from tracekit.evidence.capture import (
    ALLOC,
    EVENTS,
    FREE,
    RESERVE,
    SEGMENTS,
    TENSORS,
    UNRESERVE,
    Capture,
    Contents,
    table_of,
)
from tracekit.evidence.job import FactSource, JobFacts
from tracekit.evidence.plan import Plan, PlannedBlock, Simulation
from tracekit.evidence.stacks import Stacks
from tracekit.formats import PLAN_FORMAT, PLAN_VERSION
from tracekit.frameworks import fsdp
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.frameworks.deepspeed.config_keys import MODELLED_RELEASE
from tracekit.parsers.deepspeed_config import settings_of
from tracekit.parsers.model_config import model_config_of
from tracekit.parsers.sidecar import decode_versioned
from tracekit.parsers.text import clean
from tracekit.settings import ADAMW, Times, parse_changes
from tracekit.vocabulary.frames import Frame, Kind
from tracekit.vocabulary.frameworks import ACCELERATE, DDP, DEEPSPEED, FSDP, PEFT, TRAINER, TRANSFORMERS
from tracekit.vocabulary.note import NoteKind

DEVICE = "cuda:0"

SIMULATED = NoteKind(
    "This is simulated: {model}<, as transformers {version} has it,> was run on tensors without data, and on no GPU."
)
ASSUMED = NoteKind("{text}")


def is_plan(opening: str) -> bool:
    return bool(re.match(rf'\s*\{{[^{{}}]*"format"\s*:\s*"{PLAN_FORMAT}"', opening))


def read_plan(path: Path, text: str) -> Capture:
    plan = decode_versioned(path, text, PLAN_VERSION, Plan, "plan")
    try:
        return capture_of(path, plan)
    except (TracekitError, LookupError, ValueError, pl.exceptions.PolarsError) as error:
        cause = error.cause if isinstance(error, TracekitError) else str(error).partition("\n")[0]
        raise TracekitError(path, f"the plan is damaged ({cause})", "Copy it again, or plan the job again") from error


def capture_of(path: Path, plan: Plan) -> Capture:
    job = plan.job
    if not plan.blocks:
        raise ValueError("it has no blocks")
    columns = zip(*map(msgspec.structs.astuple, plan.blocks), strict=True)
    blocks = dict(zip(PlannedBlock.__struct_fields__, map(list, columns), strict=True))
    stacks, numbers = _stacks(plan)
    version = clean(job.versions.get("transformers", "")) or None if job.uses_trainer else None
    events = _events(plan, blocks, numbers)
    names = {name: clean(name) for name in {*blocks["module"], *blocks["dtype"]} if name is not None}
    tensors = table_of(
        TENSORS,
        born=events.with_row_index().filter(action=ALLOC).sort("block")["index"],
        stated_rule=blocks["rule"],
        module=list(map(names.get, blocks["module"])),
        layer=blocks["layer"],
        shape=_shapes(blocks["shape"]),
        dtype=list(map(names.get, blocks["dtype"])),
    )
    changes = events.filter(pl.col("action").is_in([RESERVE, UNRESERVE]))
    segments = changes.unique("address", keep="last", maintain_order=True).filter(action=RESERVE)
    return Capture(
        path=path,
        events=events.select(*EVENTS),
        stacks=stacks,
        contents=Contents(streams=True, requested_sizes=True, older_blocks=True, running_lines=True),
        segments=table_of(
            SEGMENTS, segments.height, **segments.select("device", "address", "size").to_dict()
        ).with_columns(private=False),
        tensors=tensors,
        planned=planned_facts(path, job),
        rank=0,
        capacities={DEVICE: job.capacity} if job.capacity else {},
        gpu_model=clean(job.gpu) if job.gpu else None,
        notes=(
            SIMULATED(model=clean(job.sizes.name), version=version),
            *(ASSUMED(text=clean(one.text)) for one in job.assumptions),
        ),
    )


def _shapes(shapes: list[tuple[int, ...] | None]) -> pl.Series:
    """Returns the shapes as a column. There are few distinct ones, and polars is slow to take in lists."""
    numbers = {shape: number for number, shape in enumerate(set(shapes))}
    distinct = pl.Series([None if shape is None else list(shape) for shape in numbers], dtype=TENSORS["shape"])
    return distinct.gather([numbers[shape] for shape in shapes])


def _stacks(plan: Plan) -> tuple[Stacks, pl.Series]:
    """Returns the plan's stacks, and the number that each has among them."""
    stacks = Stacks()
    frames = [
        stacks.add_frame(Frame(Kind(kind), clean(name), clean(file), line)) for kind, name, file, line in plan.frames
    ]
    return stacks, pl.Series([stacks.add(frames[frame] for frame in stack) for stack in plan.stacks], dtype=pl.UInt32)


def _events(plan: Plan, blocks: dict[str, list[object]], stack_numbers: pl.Series) -> pl.DataFrame:
    """Returns the events in order. Each allocation also has the position of its `block` in the plan."""
    wanted = ("start", "end", "size", "stack", "free_stack", "stream", "address")
    table = pl.DataFrame({name: pl.Series(blocks[name], dtype=pl.Int64) for name in wanted}).with_row_index("block")
    if table.select((pl.col("end") <= pl.col("start")).any()).item():
        raise ValueError("a block ends before it starts")
    segments = pl.DataFrame(
        [msgspec.structs.astuple(segment) for segment in plan.segments],
        dict.fromkeys(("at", "address", "size"), pl.Int64),
        orient="row",
    )
    size, kept = pl.col("size"), ("address", "size", "stream")
    action = pl.when(size > 0).then(pl.lit(RESERVE)).otherwise(pl.lit(UNRESERVE))
    events = pl.concat(
        [
            segments.with_columns(size.abs(), action=action, stack=pl.lit(0, pl.Int64), stream=pl.lit(0, pl.Int64)),
            table.select(*kept, "block", "stack", at="start", action=pl.lit(ALLOC)),
            table.drop_nulls("end").select(*kept, at="end", stack="free_stack", action=pl.lit(FREE)),
        ],
        how="diagonal",
    ).sort("at", maintain_order=True)
    # A simulation has one thread, so no stack is taken for that of autograd's own.
    events = events.with_columns(device=pl.lit(DEVICE), thread=0, stack=stack_numbers.gather(events["stack"]))
    return table_of(EVENTS, events.height, **events.to_dict()).with_columns(events["block"])


def planned_facts(path: Path, job: Simulation) -> JobFacts:
    """Returns the facts that a simulated job states."""
    settings, config = parse_changes(job.settings), None
    if any(isinstance(value, Times) for value in settings.values()):
        raise ValueError("a setting is a multiple")
    if job.deepspeed_config is not None:
        config = DeepSpeedConfig(path, settings_of(job.deepspeed_config), document=job.deepspeed_config)
        config = config.completed(None, MODELLED_RELEASE, job.sizes.hidden_size)
    is_offloaded = bool(settings.get("offload_optimizer"))
    same_names = ("micro_batch", "sequence_length", "gradient_accumulation_steps", "attention", "lora_rank")
    facts = JobFacts().with_defaults(
        FactSource.PLAN,
        **{name: settings.get(name) for name in same_names},
        **{name: bool(settings.get(name)) for name in ("checkpointing", "fused_loss", "expandable_segments")},
        simulation=job,
        model_config=None if job.model_config is None else model_config_of(str(path), job.model_config),
        config=config,
        deepspeed_version=config.version if config else None,
        shows_libraries=True,
        allocator_value="",
        versions={name: clean(version) for name, version in job.versions.items()},
        world_size=settings.get("world_size", 1),
        parameters=job.sizes.parameters,
        weight_bytes=job.sizes.weight_bytes,
        zero_init=settings.get("zero_stage") == 3,
        optimizer=settings.get("optimizer", ADAMW),
        fused_optimizer=job.uses_trainer,
        optimizer_on_host=is_offloaded,
        offload_optimizer=is_offloaded and config is not None,
        offload_param=bool(settings.get("offload_param")) and config is not None,
        host_total=job.host_ram,
    )
    if facts.micro_batch and facts.sequence_length:
        facts = facts.with_defaults(FactSource.PLAN, tokens=facts.micro_batch * facts.sequence_length)
    frameworks = [TRANSFORMERS, ACCELERATE, TRAINER] if job.uses_trainer else []
    if facts.lora_rank:
        frameworks.append(PEFT)
    if config:
        frameworks.append(DEEPSPEED)
    elif settings.get("fsdp"):
        frameworks += [FSDP, fsdp.FSDP_2.name]
    elif facts.world_size != 1:
        frameworks.append(DDP)
    return facts.using(FactSource.PLAN, *frameworks)
