"""Turns a dry run into the plan of the whole job, with its ranks, its optimizer and its allocator's segments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import polars as pl

from tracekit.allocator import replay
from tracekit.evidence.plan import Assumption, Plan, PlannedBlock, PlannedSegment, Simulation
from tracekit.evidence.stacks import Stacks
from tracekit.frameworks.deepspeed.config_keys import MODELLED_RELEASE
from tracekit.gpus import has_flash_attention, usual_outside_torch
from tracekit.memory.job_facts import stated_facts
from tracekit.memory.model_state import stated_scenario
from tracekit.parsers.plan import planned_facts
from tracekit.prose import listed
from tracekit.scenario import Scenario
from tracekit.settings import FP32, written
from tracekit.vocabulary import categories, phases, simulated
from tracekit.vocabulary.frames import NO_STACK
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.blocks import (
    BUCKET,
    DATA,
    FIXED,
    GATHERED,
    GRADIENT,
    REDUCTION,
    RESIDENT,
    SETUP,
    STEP,
    TICK,
    BlockHistory,
)
from tracekit.whatif.dry_runs import DryStep, simulate
from tracekit.whatif.planning.job import PlannedJob
from tracekit.whatif.rewrite import has_room_to_flatten
from tracekit.whatif.state.optimizer import chosen_optimizer

# Each block that the predictor makes gets the label from which it would find the same part again.
_LABELS = {
    (RESIDENT, categories.PARAMETER): simulated.WEIGHT_SHARD,
    (RESIDENT, categories.MASTER_WEIGHT): simulated.MASTERS,
    (RESIDENT, categories.OPTIMIZER_STATE): simulated.OPTIMIZER_STATE,
    (RESIDENT, categories.GRADIENT): simulated.GRADIENT_SHARD,
    (RESIDENT, categories.COMM_BUFFER): simulated.STAGING,
    (SETUP, categories.TEMPORARY): simulated.SETUP_SCRATCH,
    (GRADIENT, categories.GRADIENT): simulated.GRADIENT,
    (BUCKET, categories.COMM_BUFFER): simulated.BUCKET,
    (REDUCTION, categories.COMM_BUFFER): simulated.REDUCTION,
    (GATHERED, categories.PARAMETER_GATHERED): simulated.GATHERED,
    (GATHERED, categories.COMM_BUFFER): simulated.GATHER_BUFFER,
    (STEP, categories.GRADIENT): simulated.GRADIENT_SHARD,
    (STEP, categories.TEMPORARY): simulated.STEP_SCRATCH,
    (DATA, categories.ACTIVATION): simulated.SAVED,
    (DATA, categories.TEMPORARY): simulated.SCRATCH,
    (FIXED, categories.PARAMETER): simulated.WEIGHT_SHARD,
    (FIXED, categories.GRADIENT): simulated.OUTPUT_GRADIENT,
}


class Simulated:
    """A planned job's blocks. Making it takes a dry run."""

    def __init__(self, job: PlannedJob) -> None:
        self._dry = simulate(job.model, job.scenario, job.gpu, job.model.name)
        self.simulation = _simulation(job, self._dry)
        self.scenario = stated_scenario(stated_facts(planned_facts(Path(job.model.name), self.simulation)), None)
        _, outside = usual_outside_torch(self.scenario.framework is not None, self.scenario.world_size)
        self._room = job.capacity - outside if job.capacity else None
        optimizer = chosen_optimizer(self.scenario, self.simulation.uses_trainer).likely
        flattens = has_room_to_flatten(self.scenario, job.capacity)
        self.history = self._dry.blocks_of(self.scenario, optimizer, flattens)

    def plan(self) -> Plan:
        """Returns the blocks as the allocator would place them: within the GPU if it can, and else with no limit."""
        history, job = self.history, self.scenario
        options = replay.options_of({"max_split_size_mb": job.max_split_size_mb}, job.expandable_segments)
        # Expandable segments give pages back in pieces, which a plan's list of segments cannot follow.
        flushes = () if job.expandable_segments else history.flushes
        placed = None
        if self._room and not job.expandable_segments and history.peak_bytes() <= self._room:
            placed = replay.place(history.blocks, flushes, replace(options, limit=self._room))
        placed = placed or replay.place(history.blocks, flushes, options)
        assert placed is not None
        stacks = _PlanStacks(self._dry.memory.capture.stacks)
        blocks = sorted(_planned_blocks(history, self._dry, job, placed, stacks), key=lambda block: block.start)
        return Plan(
            job=self.simulation,
            frames=[(frame.kind.value, frame.name, frame.file, frame.line) for frame in stacks.table.frames],
            stacks=stacks.table.stacks,
            blocks=blocks,
            segments=[PlannedSegment(*piece) for piece in placed.pieces],
        )


def _simulation(job: PlannedJob, dry: DryStep) -> Simulation:
    ran = dry.plan.job
    given = {key: value for key, value in written(job.settings).items() if isinstance(value, bool | int | str)}
    if "sequence_length" not in ran.settings:  # An image model has ignored it.
        given.pop("sequence_length", None)
    return msgspec.structs.replace(
        ran,
        settings=ran.settings | given,
        assumptions=(*ran.assumptions, *_assumptions(job, ran)),
        deepspeed_config=job.deepspeed_config,
        gpu=job.gpu,
        capacity=job.capacity,
        host_ram=job.host_ram,
    )


def _assumptions(job: PlannedJob, ran: Simulation) -> Iterator[Assumption]:
    if job.scenario.framework == DEEPSPEED:
        yield Assumption(f"DeepSpeed is taken to be {MODELLED_RELEASE}, with its defaults for all that is not set.")
    if job.unmodelled_keys:
        text = f"The plan has no model of {listed(job.unmodelled_keys)} in DeepSpeed's config, so no fit is promised."
        yield Assumption(text, rules_out_a_fit=True)
    if not has_flash_attention(job.gpu) and ran.settings["precision"] != FP32:
        yield Assumption(f"The {job.gpu} has no bf16 and no flash attention. The figures are for fp16, without it.")
    length, longest = ran.settings.get("sequence_length"), ran.sizes.longest_sequence
    if isinstance(length, int) and longest and length > longest:
        yield Assumption(f"The model's config gives it only {longest:,} positions.")


class _PlanStacks:
    """The stacks of a plan: those of the dry run that are still in use, and one for each phase."""

    def __init__(self, of_dry_run: Stacks) -> None:
        self.table, self._of_dry_run = Stacks(), of_dry_run
        self._numbers: dict[tuple[int, str], int] = {}

    def number(self, stack: int, phase: str) -> int:
        """Returns a dry run's stack, or none, under a frame for the phase in which the block is now made."""
        if (stack, phase) not in self._numbers:
            frames = [frame for frame in self._of_dry_run[stack] if frame not in simulated.PHASE_FRAMES.values()]
            frames += [simulated.PHASE_FRAMES[phase]] if phase in simulated.PHASE_FRAMES else []
            self._numbers[stack, phase] = self.table.add(map(self.table.add_frame, frames))
        return self._numbers[stack, phase]


def _planned_blocks(
    history: BlockHistory, dry: DryStep, job: Scenario, placed: replay.Placement, stacks: _PlanStacks
) -> Iterator[PlannedBlock]:
    # The dry run's blocks are in the order of allocation, as its table's rows are.
    originals, rules = sorted(dry.plan.blocks, key=lambda block: block.start), dry.memory.table["rule"].to_list()
    stack_of_row = dry.memory.table["stack"].to_list()
    columns = history.blocks.select("start", "end", "size", "category", "part", "stream", pl.col("row").cast(pl.Int64))
    for number, (start, end, size, category, part, stream, row) in enumerate(columns.iter_rows()):
        if number not in placed.starts:
            continue
        stack = stacks.number(NO_STACK if row is None else stack_of_row[row], history.phase_at(start))
        block = PlannedBlock(placed.starts[number], placed.ends.get(number), size, stack)
        block.stream, block.address = stream, placed.addresses[number]
        if block.end is not None:
            block.free_stack = stacks.number(NO_STACK, _phase_of_free(history, end))
        if row is None:
            label = _LABELS[part, category]
            block.rule = (simulated.WHOLE_BUCKETS if part == BUCKET and job.framework != DEEPSPEED else label).rule
        else:
            original = originals[row]
            block.rule, block.module, block.layer = rules[row], original.module, original.layer
            if size == original.size:
                block.shape, block.dtype = original.shape, original.dtype
        yield block


def _phase_of_free(history: BlockHistory, instant: float) -> str:
    """Returns the phase of a free. The predictor frees the gradients at the very instant at which a step ends."""
    ends_a_step = history.phase_at(instant - TICK) == phases.OPTIMIZER
    return phases.OPTIMIZER if ends_a_step else history.phase_at(instant)
