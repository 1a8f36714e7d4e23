"""Ties a dry run to a measured job: what the dry run misses of the job as it is, it will miss of the changed one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf

import polars as pl

from tracekit.frameworks.predicates import SIZE
from tracekit.scenario import Scenario
from tracekit.vocabulary import categories
from tracekit.whatif.blocks import DATA, FIXED, PART, BlockHistory, new_blocks

# A dry run that is further than this from the measured peak is of another job, and can promise nothing. It is chosen.
_MOST_GAP_SHARE = 0.15
_FOLLOW_THE_BATCH = (categories.ACTIVATION, categories.ACTIVATION_GRADIENT, categories.INPUT)


@dataclass(frozen=True)
class Anchor:
    """The peak of the job as it is, measured and in a dry run."""

    measured: int
    simulated: int
    category: str  # The measurement exceeds the dry run most in this.
    # These are the most that each holds in blocks that follow the batch.
    measured_data: int
    simulated_data: int

    @property
    def is_close(self) -> bool:
        return abs(self.measured - self.simulated) <= _MOST_GAP_SHARE * self.measured

    def likely(self, history: BlockHistory, after: Scenario) -> BlockHistory:
        """Returns a changed job's dry run with what was missing added, or its activations cut by what was extra."""
        gap = self.measured - self.simulated
        if gap >= 0:
            return self._with_missing(history, after, gap)
        # What was extra in the model's state says nothing of the changed job's, and is not taken off.
        extra = max(0, min(-gap, self.simulated_data - self.measured_data))
        share = 1 - extra / max(1, self.simulated_data)
        size = pl.when(PART == DATA).then((SIZE * share).round().cast(pl.Int64)).otherwise(SIZE)
        return replace(history, blocks=history.blocks.with_columns(size=size))

    def most(self, history: BlockHistory, after: Scenario) -> int:
        """Returns the peak if the job loses what it saves over the dry run, or what is missing grows with the rest."""
        peak = history.peak_bytes()
        gap = max(0, self.measured - self.simulated)
        return max(self._with_missing(history, after, gap).peak_bytes(), round(peak * (1 + gap / self.simulated)))

    def _with_missing(self, history: BlockHistory, after: Scenario, gap: int) -> BlockHistory:
        size = gap * (after.batch_factor * after.length_factor if self.category in _FOLLOW_THE_BATCH else 1)
        missing = new_blocks(FIXED, [(history.passes[0].start, inf, size, self.category)])
        return history.replacing(pl.lit(False), [missing])


def anchor_between(measured: BlockHistory, simulated: BlockHistory) -> Anchor:
    (_, real), (_, dry) = measured.peak(), simulated.peak()
    category = max(real, key=lambda name: real[name] - dry.get(name, 0))
    data = (history.replacing(PART != DATA, []).peak_bytes() for history in (measured, simulated))
    return Anchor(sum(real.values()), sum(dry.values()), category, *data)
