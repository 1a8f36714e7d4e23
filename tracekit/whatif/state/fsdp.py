"""FSDP 2's blocks, with the units that accelerate gives it: the embedding, each layer, and the output layer.

A unit is gathered into a buffer and copied out, for forward and again for backward. When its gradients are complete
they are joined, reduced, and kept as a shard. The order of these blocks was read from snapshots of torch 2.11.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

import polars as pl

from tracekit.errors import TracekitError
from tracekit.frameworks.fsdp import shard_bytes
from tracekit.frameworks.predicates import SIZE
from tracekit.scenario import Scenario
from tracekit.vocabulary import categories
from tracekit.whatif.blocks import (
    BRIEFLY,
    BUCKET,
    END,
    GATHERED,
    GATHERING_STREAM,
    GRADIENT,
    PART,
    REDUCING_STREAM,
    REDUCTION,
    RESIDENT,
    SETUP,
    START,
    STEP,
    TICK,
    BlockHistory,
    BlockRow,
    MicroStep,
    new_blocks,
)
from tracekit.whatif.state import reducing, resident
from tracekit.whatif.state.optimizer import OptimizerMemory

# A unit's gradients count as complete within this share of their bytes, since a norm may belong to either neighbour.
_UNIT_SLACK = 0.01
# These come so many ticks after a unit's last gradient, in this order.
_JOINED, _SHARD_MADE, _GRADIENTS_FREED, _NEXT_GATHERED, _BUFFER_FREED, _PREFETCHED = (n * TICK for n in range(1, 7))
_IS_SHARD_OF_GRADIENTS = (PART == STEP) & (pl.col("category") == categories.GRADIENT)


class _Unit(NamedTuple):
    size: int
    trained: int
    stays_gathered: bool = False  # From forward until its backward.


def with_fsdp(history: BlockHistory, now: Scenario, after: Scenario, optimizer: OptimizerMemory) -> BlockHistory:
    """Returns the history under FSDP. A job that uses it already keeps its own units, and only its shards change."""
    if not now.fsdp:
        return _sharded(history, after, optimizer)
    size = (SIZE * now.world_size / after.world_size).round().cast(pl.Int64)
    is_shard = PART.is_in([RESIDENT, STEP])
    history = replace(history, blocks=history.blocks.with_columns(size=pl.when(is_shard).then(size).otherwise(SIZE)))
    if (now.optimizer_on_host, now.optimizer) == (after.optimizer_on_host, after.optimizer):
        return history
    new = [new_blocks(RESIDENT, list(_lasting_state(history, after, optimizer)))]
    if after.optimizer_on_host:  # Each shard of the gradients goes straight to the host.
        end = pl.when(_IS_SHARD_OF_GRADIENTS).then(pl.min_horizontal(END, START + BRIEFLY)).otherwise(END)
        history = replace(history, blocks=history.blocks.with_columns(end=end))
    elif now.optimizer_on_host:
        ended = (one for one in history.passes if one.backward and one.end)
        rows = [(one.backward or 0, one.within_step(1), shard_bytes(after), categories.GRADIENT) for one in ended]
        new.append(new_blocks(STEP, rows))
    new.append(new_blocks(STEP, list(_step_scratch(history, after, optimizer))))
    return history.replacing(is_shard & ~_IS_SHARD_OF_GRADIENTS, new)


def _sharded(history: BlockHistory, job: Scenario, optimizer: OptimizerMemory) -> BlockHistory:
    """Makes all of the model's state anew, for a job that did not use FSDP."""
    passes = [micro_step for micro_step in history.passes if micro_step.end is not None and micro_step.gradients]
    if not job.layer_bytes or not passes:
        remedy = "Record a whole step from before the model is built, or plan the job from its config.json"
        raise TracekitError("fsdp", "the input does not show the model's layers, which would be the units", remedy)
    units = _units(job)
    new = [
        new_blocks(RESIDENT, list(_lasting_state(history, job, optimizer))),
        new_blocks(STEP, list(_step_scratch(history, job, optimizer))),
    ]
    for micro_step in passes:
        last = reducing.last_of_step(micro_step, passes)
        ends = _ends_of_backward(micro_step, units, job)
        gathers = list(_gathers(micro_step, units, ends))
        new += [
            new_blocks(GATHERED, [row for row in gathers if row[-1] == categories.PARAMETER_GATHERED]),
            new_blocks(GATHERED, [row for row in gathers if row[-1] == categories.COMM_BUFFER], GATHERING_STREAM),
        ]
        if micro_step is last:
            new += _reductions(micro_step, units, ends, job)
        # Until a step's last pass, the first one's gradients stay whole, and those of later ones are added into them.
        freed = sorted(_ends_of_backward(last, units, job))
        stay = reducing.opens_a_step(micro_step, passes)
        rows: list[BlockRow] = []
        for (made, size), (in_last, _) in zip(micro_step.gradients, last.gradients, strict=False):
            reduced = freed[min(bisect_left(freed, in_last), len(freed) - 1)] + _GRADIENTS_FREED
            rows.append((made, max(reduced, made + BRIEFLY) if stay else made + BRIEFLY, size, categories.GRADIENT))
        new.append(new_blocks(GRADIENT, rows))
    return history.replacing(PART.is_in([RESIDENT, SETUP, GRADIENT, BUCKET, REDUCTION, GATHERED, STEP]), new)


def _lasting_state(history: BlockHistory, job: Scenario, optimizer: OptimizerMemory) -> Iterator[BlockRow]:
    if job.optimizer_on_host:
        return
    start, pieces = resident.end_of_setup(history), resident.weight_sizes(history)
    yield start, inf, job.frozen_bytes / job.world_size, categories.PARAMETER
    yield from ((start, inf, shard_bytes(job) * piece / sum(pieces), categories.PARAMETER) for piece in pieces)
    yield from resident.optimizer_state(history, job, optimizer, steady=False)


def _step_scratch(history: BlockHistory, job: Scenario, optimizer: OptimizerMemory) -> Iterator[BlockRow]:
    for micro_step in history.passes:
        if micro_step.step_end is not None and not job.optimizer_on_host:
            yield reducing.optimizer_scratch(micro_step, optimizer.scratch * shard_bytes(job))


def _units(job: Scenario) -> list[_Unit]:
    """Returns the units in the order of forward. The last has all that is neither a layer nor a lone embedding."""
    in_layers = sum(job.layer_bytes)
    rest = max(0, job.all_weights_bytes - in_layers - job.embedding_bytes)
    is_all_trained = job.frozen_bytes < rest
    # Adapters are in the layers.
    layer_share = 1 if is_all_trained else job.parameters * job.weight_bytes / in_layers
    layers = [_Unit(size, round(size * layer_share)) for size in job.layer_bytes]
    embedding = [_Unit(job.embedding_bytes, job.embedding_bytes * is_all_trained)] if job.embedding_bytes else []
    return [*embedding, *layers, _Unit(rest, rest * is_all_trained, stays_gathered=True)]


def _ends_of_backward(micro_step: MicroStep, units: list[_Unit], job: Scenario) -> list[float]:
    """Returns when each unit's gradients are complete. An output layer that shares the embedding comes last."""
    order = list(reversed(range(len(units))))
    if not job.embedding_bytes:
        order.append(order.pop(0))
    made_so_far = list(accumulate(size for _, size in micro_step.gradients))
    scale = made_so_far[-1] / max(1, sum(unit.trained for unit in units))
    ends, total = [0.0] * len(units), 0.0
    for number in order:
        total += units[number].trained * scale
        position = bisect_left(made_so_far, total - _UNIT_SLACK * units[number].trained * scale)
        ends[number] = micro_step.gradients[min(position, len(made_so_far) - 1)][0] + BRIEFLY
    return ends


def _gathers(micro_step: MicroStep, units: list[_Unit], ends: list[float]) -> Iterator[BlockRow]:
    """Yields each unit's whole weights, and the buffers that they are gathered into."""
    *resharded, last = units
    has_own_embedding = ends[-1] <= min(ends)
    edges = _edges_in_forward(micro_step, len(resharded), has_own_embedding)
    for unit, (start, end) in zip(resharded, pairwise(edges), strict=True):
        yield start - 2 * TICK, end + TICK, unit.size, categories.COMM_BUFFER
        yield start, end - 3 * TICK, unit.size, categories.PARAMETER_GATHERED
    start, end = (edges[-1], micro_step.backward or 0) if has_own_embedding else (micro_step.start + TICK, edges[0])
    yield start - TICK, end - TICK, last.size, categories.COMM_BUFFER
    yield start, ends[-1], last.size, categories.PARAMETER_GATHERED
    # In backward each unit is fetched while the one before it runs. The first is fetched once the loss is done.
    first_gradient = micro_step.gradients[0][0]
    fetched, start = first_gradient - _PREFETCHED, ends[-1] if has_own_embedding else first_gradient - _PREFETCHED
    for unit, end in zip(reversed(resharded), reversed(ends[:-1]), strict=True):
        yield fetched, start + _BUFFER_FREED, unit.size, categories.COMM_BUFFER
        yield start + _NEXT_GATHERED, end, unit.size, categories.PARAMETER_GATHERED
        fetched, start = start + _PREFETCHED, end


def _edges_in_forward(micro_step: MicroStep, count: int, has_own_embedding: bool) -> list[float]:
    """Returns where each of so many units begins, and where the last ends. Unknown layers take equal times."""
    opening = [micro_step.start + 3 * TICK] if has_own_embedding else []
    layers, found = count - len(opening), micro_step.layers
    if micro_step.layers_ended and len(found) == layers + 1:
        return [*opening, *(max(edge - TICK, micro_step.start + 7 * TICK) for edge in found)]
    first, last = micro_step.start + 1, found[-1] if micro_step.layers_ended else micro_step.backward or 0
    return [*opening, *(first + (last - first) * number / layers for number in range(layers + 1))]


def _reductions(micro_step: MicroStep, units: list[_Unit], ends: list[float], job: Scenario) -> list[pl.DataFrame]:
    """Returns each unit's joined gradients, which stay until the next unit's are made, and the shards of them."""
    trained = sorted((end, unit.trained) for end, unit in zip(ends, units, strict=True) if unit.trained)
    following = [*(end for end, _ in trained[1:]), trained[-1][0] + _PREFETCHED]
    widening = shard_bytes(job) * job.world_size / (job.parameters * job.weight_bytes)
    joined: list[BlockRow] = []
    shards: list[BlockRow] = []
    for (end, size), next_end in zip(trained, following, strict=True):
        joined.append((end + _JOINED, next_end, size, categories.COMM_BUFFER))
        until = end + _NEXT_GATHERED if job.optimizer_on_host else micro_step.within_step(1)
        shards.append((end + _SHARD_MADE, until, size * widening / job.world_size, categories.GRADIENT))
        if job.fp32_shards:  # The reduction's own result is in 16 bits.
            shards.append((end + _JOINED, end + _GRADIENTS_FREED, size / job.world_size, categories.TEMPORARY))
    return [new_blocks(REDUCTION, joined), new_blocks(STEP, shards, REDUCING_STREAM)]
