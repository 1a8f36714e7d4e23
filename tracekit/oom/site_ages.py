"""Where the memory was made, since when, and whether it grows. It is for a failure whose cause is unknown."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.predicates import RECORDED
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.labelled import Memory
from tracekit.summary.oom import SiteAge
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.instants import BEFORE

# All three are chosen. So many places are listed, each from this share of the memory.
_LISTED = 3
_LEAST_SHARE = 0.05
# A place is growing if it has made and kept blocks at this many separate times.
_LEAST_TIMES = 3


def site_ages_at(memory: Memory, instant: int) -> tuple[SiteAge, ...]:
    live, stacks = memory.live(instant), memory.capture.stacks
    site_ages = []
    for site in memory.sites(live)[:_LISTED]:
        if site.size < _LEAST_SHARE * bytes_of(live):
            break
        own = [stack for stack in live["stack"].unique() if stacks.site(stack) == site.place]
        blocks = live.filter(pl.col("stack").is_in(own), category=site.category)
        oldest = min(blocks["born"])
        since = "before the capture" if oldest == BEFORE else memory.when(oldest)
        # With no passes to count, a time is a run of its requests with no other code's in between.
        requests = memory.table.filter(RECORDED, pl.col("born") <= instant).with_columns(time=pl.col("stack").rle_id())
        times = requests.filter(pl.col("row").is_in(blocks["row"].implode()))
        has_passes = len(memory.steps.starts(phases.FORWARD)) >= _LEAST_TIMES
        is_growing = times["micro_step" if has_passes else "time"].n_unique() >= _LEAST_TIMES
        site_ages.append(SiteAge(site, since, is_growing and site.category not in categories.MODEL_STATE))
    return tuple(site_ages)
