"""Copies a dry run's only step to make a second. Running it again would take as long again, and give the same."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracekit.evidence.plan import PlannedBlock


@dataclass(frozen=True)
class StepInstants:
    """When a step of one pass began, when its backward was over, and when the optimizer was done."""

    start: int
    backward_end: int
    end: int
    # Each weight's gradient is known by its block's start, and has the instant at which it was complete.
    accumulated: dict[int, int]


def second_step(blocks: Sequence[PlannedBlock], first: StepInstants, passes: int) -> Iterator[PlannedBlock]:
    """Yields the blocks of a later step, of one pass or of two. What the first step made for good is not made again."""
    passing = [block for block in blocks if block.start >= first.start and block.end is not None]
    pass_length, shift = first.backward_end - first.start, first.end - first.start
    for number in range(passes):
        is_last = number == passes - 1
        for block in passing:
            assert block.end is not None
            if block.start >= first.backward_end and not is_last:
                continue
            again, end = copy.copy(block), block.end + (passes - 1) * pass_length
            if block.end < first.backward_end:
                end = block.end + number * pass_length
            elif number and block.start in first.accumulated:  # It is added into the gradient that is there.
                end = first.accumulated[block.start] + number * pass_length
                again.free_stack = block.stack
            again.start, again.end = block.start + shift + number * pass_length, end + shift
            again.address = again.start
            yield again
