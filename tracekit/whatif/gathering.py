"""The whole weights that ZeRO-3 gathers, keeps and prefetches."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit import categories as cat
from tracekit.whatif.blocks import Pass, Row
from tracekit.whatif.setup import Setup

_FROZEN_PIECES = 64


def gathered(one: Pass, setup: Setup, first: bool) -> Iterator[Row]:
    """The weights nearest the turn stay from forward into backward, up to the reuse distance."""
    if setup.zero_stage != 3 or (setup.world_size == 1 and not setup.offload_param) or one.backward is None:
        return
    # Backward never reaches a frozen embedding.
    span, needed = (one.end or 0) - one.backward, max(0, setup.frozen_bytes - setup.embedding_bytes)
    total, reuse = setup.parameters * setup.weight_bytes + needed, setup.stage3_max_reuse_distance * setup.weight_bytes
    pieces = range(_FROZEN_PIECES * bool(needed))
    frozen = [(one.backward + span * (n + 1) / (len(pieces) + 1), needed // len(pieces)) for n in pieces]
    turn = one.layers[-1] if one.layers_ended else one.backward
    nearer, previous, uses = 0, one.backward, []
    for at, size in sorted([*one.gradients, *frozen]):
        used = one.start + (turn - one.start) * (1 - (nearer + size) / total)
        if nearer < reuse:
            yield used, at + 0.5, size, cat.PARAMETER_GATHERED
        else:
            yield used, used + 0.5, size, cat.PARAMETER_GATHERED
            yield min(previous, at - 0.1), at + 0.5, size, cat.PARAMETER_GATHERED
        nearer, previous = nearer + size, at
        uses.append((used, size))
    if nearer > reuse:
        yield one.start, one.end or 0, min(setup.prefetch * setup.weight_bytes, total), cat.PARAMETER_GATHERED
    elif not first:
        yield from _prefetched(uses[::-1], setup.prefetch * setup.weight_bytes)


def _prefetched(uses: list[tuple[float, int]], bucket: int) -> Iterator[Row]:
    """Once it has seen a pass, each module's call asks for one more bucket, which lasts until its last weight's use."""
    calls, held = (used for used, _ in uses), 0
    for number, (used, size) in enumerate(uses[1:] if bucket else (), 2):
        held += size
        if held >= bucket or number == len(uses):
            yield next(calls) + 0.01, used + 0.01, held, cat.COMM_BUFFER
            held = 0
