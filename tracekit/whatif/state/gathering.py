"""The whole weights that ZeRO-3 gathers, keeps and prefetches, by the rules of its parameter coordinator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from tracekit.frameworks.deepspeed import config_keys
from tracekit.scenario import Scenario
from tracekit.vocabulary import categories
from tracekit.whatif.blocks import BRIEFLY, TICK, BlockRow, MicroStep

# Frozen weights leave no gradients to give their sizes, so they are cut into this many equal pieces. It is chosen.
_FROZEN_PIECES = 64
# A weight is gathered again at least this long before its gradient is made, which is after the event before that.
_GATHER_LEAD = 0.1
# A model and its body have no weights of their own, and each one's call prefetches a bucket before any is used.
_OUTER_MODULES = 2


class _Use(NamedTuple):
    """One use of a weight by its module, in forward or in backward."""

    weight: int
    size: int
    start: float
    end: float
    keeps: bool  # Whether the weight stays for its next use.


@dataclass
class _Fetch:
    """One collective. Several weights arrive in one flat buffer, and are copied out when the first is needed."""

    start: float
    uses: list[_Use]
    is_unpacked: bool = False


def gathered(micro_step: MicroStep, job: Scenario, first: bool) -> Iterator[BlockRow]:
    """Yields the blocks of ZeRO-3's gathered weights in one micro-step.

    In the job's `first` pass ZeRO-3 does not know their order yet, and so neither keeps nor prefetches any.
    """
    if job.zero_stage != 3 or (job.world_size == 1 and not job.offload_param) or micro_step.backward is None:
        return
    reuse = 0 if first else job.stage3_max_reuse_distance * job.weight_bytes
    uses = _uses(micro_step, job, inf if job.saves_gathered_weights else reuse)
    most_live = min(job.stage3_max_live_parameters, int(config_keys.DEFAULTS[config_keys.MAX_LIVE]))
    most_live = max(most_live, job.stage3_max_reuse_distance) * job.weight_bytes
    bucket = 0 if first else job.stage3_prefetch_bucket_size * job.weight_bytes
    yield from _run_coordinator(uses, bucket, most_live, has_buffers=job.world_size > 1)


def _uses(micro_step: MicroStep, job: Scenario, reuse: float) -> list[_Use]:
    """Returns each weight's use in forward and then in backward. The last `reuse` bytes of forward stay gathered."""
    start, backward, end = micro_step.start, micro_step.backward or 0, micro_step.end or 0
    # Backward never reaches a frozen embedding.
    frozen_bytes = max(0, job.frozen_bytes - job.embedding_bytes)
    weights = sorted([*micro_step.gradients, *_frozen_uses(frozen_bytes, backward, end)])
    total = max(job.parameters * job.weight_bytes + frozen_bytes, sum(size for _, size in weights))
    end_of_forward = micro_step.layers[-1] if micro_step.layers_ended else backward
    # `nearer` counts the bytes of the weights that forward uses after this one.
    nearer, previous, in_forward, in_backward = 0, backward, [], []
    for weight, (gradient_made, size) in enumerate(weights):
        used = start + 2 * TICK + (end_of_forward - start) * (1 - (nearer + size) / total)
        in_forward.append(_Use(weight, size, used, used + BRIEFLY, keeps=nearer < reuse))
        in_backward.append(
            _Use(weight, size, min(previous, gradient_made - _GATHER_LEAD), gradient_made + BRIEFLY, False)
        )
        nearer, previous = nearer + size, gradient_made
    outer = [_Use(-1 - depth, 0, start, start, False) for depth in range(_OUTER_MODULES)]
    return [*outer, *reversed(in_forward), *in_backward]


def _run_coordinator(uses: list[_Use], bucket: int, most_live: int, has_buffers: bool) -> Iterator[BlockRow]:
    """Yields the blocks of each use in turn. A use gathers its weight if need be, and then prefetches a bucket."""
    made: dict[int, float] = {}
    in_flight: dict[int, _Fetch] = {}
    live = queued = 0
    for number, use in enumerate(uses):
        fetch = in_flight.pop(use.weight, None)
        if fetch is None and use.weight not in made:
            made[use.weight] = use.start
            live += use.size
        elif fetch and not fetch.is_unpacked:
            fetch.is_unpacked = True
            is_flat = has_buffers and len(fetch.uses) > 1
            made |= {one.weight: use.start if is_flat else fetch.start for one in fetch.uses}
            if is_flat:
                yield (
                    fetch.start,
                    fetch.uses[-1].start + TICK,
                    sum(one.size for one in fetch.uses),
                    categories.COMM_BUFFER,
                )
        ahead, room, queued = _Fetch(use.start + TICK, []), min(bucket, most_live - live), max(queued, number + 1)
        while room > 0 and queued < len(uses):
            wanted, queued = uses[queued], queued + 1
            # A weight that is there now is passed over, even if it will be gone by then.
            if wanted.size and wanted.weight not in made and wanted.weight not in in_flight:
                ahead.uses.append(wanted)
                in_flight[wanted.weight] = ahead
                room, live = room - wanted.size, live + wanted.size
        if not use.keeps:
            yield made.pop(use.weight), use.end, use.size, categories.PARAMETER_GATHERED
            live -= use.size


def _frozen_uses(size: int, start: float, end: float) -> list[tuple[float, int]]:
    """Spreads the frozen weights evenly over a backward pass, and returns each piece's instant and bytes."""
    if not size:
        return []
    return [
        (start + (end - start) * number / (_FROZEN_PIECES + 1), size // _FROZEN_PIECES)
        for number in range(1, _FROZEN_PIECES + 1)
    ]
