"""The model state that the job's facts call for, beside what was measured."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracekit.evidence.job import JobFacts
from tracekit.frameworks.deepspeed import config_keys, sizing
from tracekit.frameworks.deepspeed.sizing import USUAL_WEIGHT_BYTES
from tracekit.frameworks.names import DEEPSPEED
from tracekit.summary.memory import Footprint
from tracekit.vocabulary import categories


@dataclass(frozen=True)
class ExpectedState:
    plan: sizing.Plan
    measured: dict[str, int]  # This is empty without a capture.
    deepspeeds_estimate: int | None
    assumptions: tuple[str, ...]  # What the plan needed and the facts do not give for certain.


def expect(facts: JobFacts, footprint: Footprint | None) -> ExpectedState | None:
    """Works out one rank's model state under DeepSpeed, if the size of the model is known."""
    if facts.strategy != DEEPSPEED or facts.zero_stage is None or not facts.parameters:
        return None
    plan = sizing.Plan(
        parameters=facts.parameters,
        world_size=facts.world_size or facts.ranks_seen,
        stage=facts.zero_stage,
        weight_bytes=facts.weight_bytes or USUAL_WEIGHT_BYTES,
        offload_optimizer=bool(facts.offload_optimizer),
        offload_param=bool(facts.offload_param),
        fp32_gradients=bool(facts.config and facts.config.get(config_keys.ACCUMULATION_TYPE) == "fp32"),
    )
    measured, largest_weight = {}, 0
    if footprint:
        plan = replace(plan, frozen_bytes=_frozen_bytes(plan, footprint))
        measured, largest_weight = _measured(plan, footprint), footprint.weights.largest_bytes // plan.weight_bytes
    return ExpectedState(plan, measured, sizing.deepspeeds_estimate(plan, largest_weight), tuple(_assumptions(facts)))


def _assumptions(facts: JobFacts) -> Iterator[str]:
    if facts.weight_bytes is None:
        yield "16-bit weights"
    if facts.is_estimated("world_size"):
        yield "the number of ranks that the shards imply"
    if facts.world_size is None:
        yield "one rank" if facts.ranks_seen == 1 else "no more ranks than the files show"
    if facts.is_estimated("offload_param"):
        yield "offloaded weights"


def _frozen_bytes(plan: sizing.Plan, footprint: Footprint) -> int:
    trained = plan.parameters * plan.weight_bytes
    if not footprint.weights.shows_frozen_ones(trained):
        return 0
    whole = footprint.after_backward.get(categories.PARAMETER, 0)
    if plan.stage == 3:
        whole *= plan.world_size
    return max(0, whole - trained)


def _measured(plan: sizing.Plan, footprint: Footprint) -> dict[str, int]:
    measured = {category: footprint.after_backward.get(category, 0) for category in categories.MODEL_STATE}
    # The optimizer's state may be made only after the last backward pass of the capture.
    measured[categories.OPTIMIZER_STATE] = footprint.highs.get(categories.OPTIMIZER_STATE, 0)
    measured[categories.GRADIENT] = footprint.kept_gradients
    if plan.stage < 2:
        measured[categories.GRADIENT] = max(footprint.kept_gradients, footprint.most_gradients)
    return measured
