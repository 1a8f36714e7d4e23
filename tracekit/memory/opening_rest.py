"""What may fill the part of a trace's opening total that the trained weights' state leaves over."""

from __future__ import annotations

from tracekit.allocator.sizes import CUBLAS_WORKSPACES
from tracekit.evidence.capture import Capture
from tracekit.evidence.job import JobFacts
from tracekit.evidence.spans import named
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.names import FSDP
from tracekit.memory.model_size import Weights
from tracekit.units import MIB
from tracekit.vocabulary import categories

_ONE_MOMENT = r"^Optimizer\.step#\w*(SGD|Lion|RMSprop|Adagrad|Muon)"
# The rest is what is left of rounded sizes, so it matches only roughly. These tolerances are chosen.
# It may miss two workspaces by the size of one divided by this.
_WORKSPACE_TOLERANCE_DIVISOR = 4
# It may miss any other size by that size divided by the first, plus the second.
_TOLERANCE_DIVISOR = 10
_TOLERANCE_BYTES = 2 * MIB


def explain_rest(
    rest: int, state: dict[str, int], capture: Capture, facts: JobFacts, weights: Weights, workspaces: int
) -> dict[str, int]:
    """Returns bytes by category that sum to `rest` at most.

    `workspaces` is the least that cuBLAS's must take, or 0 if they were seen made.
    """
    if workspaces and (exact := _only_workspaces(rest)):
        return {categories.WORKSPACE: exact}
    if rest <= workspaces:  # the state was sized from blocks that are rounded up, and may have taken a part
        return {categories.WORKSPACE: rest} if rest > workspaces / 2 else {}
    rest -= workspaces
    found = {categories.WORKSPACE: workspaces}
    stepped = state.get(categories.MASTER_WEIGHT) or state.get(categories.PARAMETER, 0)
    has_moment = categories.OPTIMIZER_STATE not in state and named(capture.spans, _ONE_MOMENT).height
    config = facts.config
    accumulates_in_fp32 = config and config.stage in (0, 1) and config.get(config_keys.ACCUMULATION_TYPE) == "fp32"
    if has_moment and _about(rest, stepped):
        found[categories.OPTIMIZER_STATE] = min(rest, stepped)
    elif accumulates_in_fp32 and _about(rest, 4 * weights.trained_elements):
        found[categories.GRADIENT] = min(rest, 4 * weights.trained_elements)
    elif not facts.offload_param:
        # Quantised weights take less than their shapes say.
        found[categories.PARAMETER] = min(rest, _frozen_bytes(capture, facts, weights))
    return {category: size for category, size in found.items() if size}


def _only_workspaces(rest: int) -> int:
    """Returns the bytes of two workspaces, forward's and backward's, if `rest` is about that, and else 0."""
    for size in CUBLAS_WORKSPACES:
        if abs(rest - 2 * size) < size / _WORKSPACE_TOLERANCE_DIVISOR:
            return min(rest, 2 * size)
    return 0


def _about(rest: int, size: int) -> bool:
    return abs(rest - size) < size / _TOLERANCE_DIVISOR + _TOLERANCE_BYTES


def _frozen_bytes(capture: Capture, facts: JobFacts, weights: Weights) -> int:
    width = facts.weight_bytes or (2 if capture.half_precision else 4)
    if facts.zero_stage == 3 or facts.strategy == FSDP:
        return width * weights.frozen_elements // facts.world_size if facts.world_size else 0
    return width * weights.frozen_elements
