"""What may fill the part of a trace's opening total that the trained weights' state leaves over."""

from __future__ import annotations

from tracekit import categories as cat
from tracekit import ds_config as ds
from tracekit import spans as sp
from tracekit.allocator import CUBLAS_WORKSPACES
from tracekit.capture import Capture
from tracekit.settings import FSDP, Settings
from tracekit.units import MIB
from tracekit.weights import Weights

_ONE_MOMENT = r"^Optimizer\.step#\w*(SGD|Lion|RMSprop|Adagrad|Muon)"


def explain_rest(
    rest: int, state: dict[str, int], capture: Capture, settings: Settings, weights: Weights, workspaces: int
) -> dict[str, int]:
    """Sums to `rest` at most. `workspaces` is the least that cuBLAS's must take, or 0 if they were seen made."""
    if workspaces and (exact := _only_workspaces(rest)):
        return {cat.WORKSPACE: exact}
    if rest <= workspaces:  # the state was sized from blocks that are rounded up, and may have taken a part
        return {cat.WORKSPACE: rest} if rest > workspaces / 2 else {}
    rest -= workspaces
    found = {cat.WORKSPACE: workspaces}
    stepped = state.get(cat.MASTER_WEIGHT) or state.get(cat.PARAMETER, 0)
    has_moment = cat.OPTIMIZER_STATE not in state and sp.named(capture.spans, _ONE_MOMENT).height
    config = settings.config
    accumulates_in_fp32 = config and config.stage in (0, 1) and config.get(ds.ACCUMULATION_TYPE) == "fp32"
    if has_moment and _about(rest, stepped):
        found[cat.OPTIMIZER_STATE] = min(rest, stepped)
    elif accumulates_in_fp32 and _about(rest, 4 * weights.trained_elements):
        found[cat.GRADIENT] = min(rest, 4 * weights.trained_elements)
    elif not settings.offload_param:
        # Quantised weights take less than their shapes say.
        found[cat.PARAMETER] = min(rest, _frozen_bytes(capture, settings, weights))
    return {category: size for category, size in found.items() if size}


def _only_workspaces(rest: int) -> int:
    """Forward and backward each have one."""
    return next((min(rest, 2 * size) for size in CUBLAS_WORKSPACES if abs(rest - 2 * size) < size / 4), 0)


def _about(rest: int, size: int) -> bool:
    return abs(rest - size) < size / 10 + 2 * MIB


def _frozen_bytes(capture: Capture, settings: Settings, weights: Weights) -> int:
    width = settings.weight_bytes or (2 if capture.half_precision else 4)
    if settings.zero_stage == 3 or settings.framework == FSDP:
        return width * weights.frozen_elements // settings.world_size if settings.world_size else 0
    return width * weights.frozen_elements
