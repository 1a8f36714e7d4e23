"""The memory of the job's optimizer: what the capture shows of it, or else the range that its kind may need."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.evidence.stacks import Stacks
from tracekit.frameworks import fsdp
from tracekit.frameworks.predicates import SIZE
from tracekit.scenario import Scenario
from tracekit.settings import ADAFACTOR, ADAMW, ADAMW_8BIT
from tracekit.units import FP32_BYTES
from tracekit.vocabulary import categories, optimizers
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.optimizers import Copies
from tracekit.whatif.blocks import PART, RESIDENT, START, BlockHistory

# Observed state is rounded to quarters of a copy, which is what one 8-bit moment takes.
_QUARTERS = 4
# transformers' Adafactor holds so many 32-bit copies of a weight as it steps it. Of a 16-bit one it first widens the
# weight and its gradient. Both were read from snapshots.
_ADAFACTOR_COPIES, _WIDENED_COPIES = 2, 2
# It factors a convolution by its kernel's rows and columns, so a 1x1 kernel's state is two copies.
_MOST_FACTORED_COPIES = 2


@dataclass(frozen=True)
class OptimizerMemory:
    """An optimizer's lasting state and its step's scratch, each in copies of the tensors that it steps."""

    moments: float
    scratch: float


@dataclass(frozen=True)
class OptimizerRange:
    least: OptimizerMemory
    likely: OptimizerMemory
    most: OptimizerMemory
    is_observed: bool  # Whether the capture shows all of its state.


def optimizer_range(history: BlockHistory, now: Scenario, facts: JobFacts, stacks: Stacks) -> OptimizerRange:
    kind, observed, fused = optimizers.kind_of(facts.optimizer), _observed_state(history, now), _is_fused(facts, stacks)
    if now.zero_stage and facts.optimizer is None:
        kind = optimizers.ADAM  # Nearly every job under ZeRO uses it, and ZeRO refuses SGD unless told not to.
    state = kind.state if observed is None else Copies(observed, observed, observed)
    scratch = kind.scratch
    if fused:
        scratch = Copies(0, 0, 0)
    elif fused is None:
        scratch = scratch._replace(usual=0)
    least, likely, most = (OptimizerMemory(*copies) for copies in zip(state, scratch, strict=True))
    return OptimizerRange(least, likely, most, observed is not None)


def chosen_optimizer(job: Scenario, uses_trainer: bool) -> OptimizerRange:
    """Returns the memory of the optimizer that the job's `optimizer` setting names."""
    likely = most = OptimizerMemory(job.optimizer_moments, 0)
    if job.optimizer == ADAMW and not uses_trainer:  # Only the Trainer asks for the fused step by itself.
        likely = most = OptimizerMemory(job.optimizer_moments, optimizers.ADAM.scratch.usual)
    elif job.optimizer == ADAMW_8BIT and not job.state_model.has_masters:
        likely = most = _eight_bit_adam(job)
    elif job.optimizer == ADAFACTOR:
        likely, most = _adafactor(job)
    return OptimizerRange(likely, likely, most, is_observed=True)


def _eight_bit_adam(job: Scenario) -> OptimizerMemory:
    """The Trainer has it keep 32-bit moments for embeddings, whose training is unstable in 8 bits."""
    wide = 0 if job.frozen_bytes >= job.vocabulary_bytes else job.vocabulary_bytes // job.weight_bytes
    copies = job.optimizer_moments * (job.parameters - wide) + optimizers.ADAM_MOMENTS * wide
    return OptimizerMemory(copies * FP32_BYTES / stepped_bytes(job), 0)


def _adafactor(job: Scenario) -> tuple[OptimizerMemory, OptimizerMemory]:
    """Returns its likely memory and its most. It steps one weight at a time, in 32 bits."""
    if job.state_model.has_masters:
        return (OptimizerMemory(job.optimizer_moments, _ADAFACTOR_COPIES),) * 2
    copies = _ADAFACTOR_COPIES + (_WIDENED_COPIES if job.weight_bytes < FP32_BYTES else 0)
    in_fp32 = FP32_BYTES / job.weight_bytes
    scratch = copies * in_fp32 * job.largest_weight_bytes / stepped_bytes(job)
    likely = OptimizerMemory((job.factored_bytes or 0) / stepped_bytes(job), scratch)
    may_be_convolutions = job.factored_bytes is None and not job.vocabulary_bytes
    return likely, OptimizerMemory(_MOST_FACTORED_COPIES * in_fp32, scratch) if may_be_convolutions else likely


def stepped_element_bytes(job: Scenario) -> int:
    """Returns the bytes of an element that the optimizer steps. Master weights are always 32-bit."""
    return FP32_BYTES if job.state_model.has_masters or job.fp32_shards else job.weight_bytes


def stepped_bytes(job: Scenario) -> int:
    """Returns the bytes of the tensors that this rank's optimizer steps."""
    return fsdp.shard_bytes(job) if job.fsdp else job.share(stepped_element_bytes(job), from_stage=1)


def _observed_state(history: BlockHistory, now: Scenario) -> float | None:
    """Returns the optimizer's state in copies of the stepped weights, or None if the capture does not show it.

    It shows once a step has ended, or from before the first pass in a job that resumed.
    """
    if not history.passes or not stepped_bytes(now) or now.optimizer_on_host:
        return None
    state = history.blocks.filter(PART == RESIDENT, category=categories.OPTIMIZER_STATE)
    has_stepped = any(one.end is not None and one.step_end is not None for one in history.passes)
    if not has_stepped:
        state = state.filter(history.passes[0].start > START)
    copies: float = round(state.select(SIZE.sum()).item() / stepped_bytes(now) * _QUARTERS) / _QUARTERS
    return copies if copies or has_stepped else None


def _is_fused(facts: JobFacts, stacks: Stacks) -> bool | None:
    """Tells whether the step makes no scratch. It is None under DeepSpeed without a config, where that is usual."""
    if facts.sources.get("fused_optimizer") is FactSource.CHANGE:
        return True
    if stacks.has(lambda frame: "_multi_tensor_" in frame.name or frame.name == "aten::_foreach_sqrt"):
        return False
    if facts.fused_optimizer or stacks.has(
        lambda frame: "fused" in frame.name.lower() or "deepspeed/ops/" in frame.file
    ):
        return True
    if facts.strategy != DEEPSPEED:
        return False
    return "optimizer.type" in facts.config.given if facts.config else None
