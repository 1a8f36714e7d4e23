"""The memory of the job's optimizer: what the capture shows of it, or else the range that its kind may need."""

from __future__ import annotations

from dataclasses import dataclass

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.evidence.stacks import Stacks
from tracekit.frameworks.predicates import SIZE
from tracekit.scenario import Scenario
from tracekit.vocabulary import categories, optimizers
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.optimizers import Copies
from tracekit.whatif.blocks import FP32_BYTES, PART, RESIDENT, START, BlockHistory

# Observed state is rounded to quarters of a copy, which is what one 8-bit moment takes.
_QUARTERS = 4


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


def stepped_element_bytes(job: Scenario) -> int:
    """Returns the bytes of an element that the optimizer steps. Master weights are always 32-bit."""
    return FP32_BYTES if job.state_model.has_masters else job.weight_bytes


def stepped_bytes(job: Scenario) -> int:
    """Returns the bytes of the tensors that this rank's optimizer steps."""
    return job.share(stepped_element_bytes(job), from_stage=1)


def _observed_state(history: BlockHistory, now: Scenario) -> float | None:
    """Returns the optimizer's state in copies of the stepped weights, or None if the capture does not show it.

    It shows once a step has ended, or from before the first pass in a job that resumed.
    """
    if not history.passes or not stepped_bytes(now) or now.offload_optimizer:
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
