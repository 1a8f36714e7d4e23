"""One device's memory, replayed and labelled, and what it held at any instant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.capture import Capture
from tracekit.layers import find_layers
from tracekit.lifetimes import BEFORE, Lifetimes, live_at, replay
from tracekit.logged import Job
from tracekit.rules.categories import label, with_own_categories
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.features import feature_table
from tracekit.rules.categories.older_total import split_opening_total
from tracekit.rules.categories.owned import with_owners
from tracekit.rules.categories.rule import CategoryRule
from tracekit.settings import Settings, read_settings
from tracekit.steps.hints import read_hints
from tracekit.weights import Weights, weigh

_TOP_SITES = 5
_PHASE_NOUNS = {s.FORWARD: "forward pass", s.BACKWARD: "backward pass", s.OPTIMIZER: "optimizer step"}


@dataclass(frozen=True)
class Holder:
    """The live blocks of one category that came from one place."""

    site: str
    category: str
    size: int
    blocks: int


@dataclass(frozen=True)
class Moment:
    """A device at one instant. `by_category` sums to `size`, largest first."""

    size: int
    by_category: dict[str, int]
    inferred: dict[str, int]
    phase: str | None = None
    when: str = ""  # "in the first forward pass"
    layer: str | None = None
    bytes_per_layer: int | None = None
    site: str | None = None
    holders: tuple[Holder, ...] = ()

    def of(self, *categories: str) -> int:
        return sum(self.by_category.get(category, 0) for category in categories)

    def place(self) -> str:
        return ", ".join(filter(None, [self.when, self.layer]))


@dataclass(frozen=True, eq=False)
class Memory:
    capture: Capture
    device: str
    lifetimes: Lifetimes
    steps: s.Steps
    table: pl.DataFrame
    settings: Settings
    weights: Weights
    assumption: str | None
    plain: pl.DataFrame | None = None  # `table` before the user's own categories, if there are any

    @property
    def built_in(self) -> Memory:
        return self if self.plain is None else replace(self, table=self.plain, plain=None)

    def live(self, instant: int) -> pl.DataFrame:
        return self.table.filter(live_at(instant))

    def by_category(self, instant: int) -> dict[str, int]:
        return _reconciled(_sums(self.live(instant)), self.lifetimes.allocated_at(instant))

    def request_at(self, instant: int) -> pl.DataFrame:
        return self.table.filter(r.RECORDED & (pl.col("born") == instant))

    def moment(self, instant: int) -> Moment:
        live, size = self.live(instant), self.lifetimes.allocated_at(instant)
        phase, micro_step, step = self.steps.at(instant)
        known = instant != BEFORE and self.steps.intervals["phase"].is_in([s.FORWARD, s.BACKWARD, s.SETUP]).any()
        layers = (
            find_layers(self.built_in.table, self.capture.stacks, micro_step)
            if phase in (s.FORWARD, s.BACKWARD)
            else None
        )
        # Backward frees the layers' activations last to first, so the newest one left says where it is.
        saved = self.built_in.live(instant).filter(
            r.IN_FORWARD & r.labelled(cat.ACTIVATION) & (pl.col("micro_step") == micro_step)
        )
        reached = instant if phase == s.FORWARD else _newest_sizeable(saved, layers.bytes_each if layers else 0)
        request = self.request_at(instant)
        return Moment(
            size=size,
            by_category=_reconciled(_sums(live), size),
            inferred=_sums(live.filter(self.is_inferred())),
            phase=phase if known else None,
            when=self._when(phase, micro_step, step) if known else "",
            layer=layers.name_at(reached) if layers else None,
            bytes_per_layer=layers.bytes_each if layers else None,
            site=self.capture.stacks.site(request["stack"][0]) if request.height else None,
            holders=self.holders(live),
        )

    def holders(self, rows: pl.DataFrame) -> tuple[Holder, ...]:
        by_stack = rows.filter(r.HAS_STACK).group_by("stack", "category").agg(r.SIZE.sum(), blocks=pl.len())
        sites = pl.Series([self.capture.stacks.site(stack) for stack in by_stack["stack"]], dtype=pl.String)
        by_site = (
            by_stack.with_columns(site=sites).drop_nulls().group_by("site", "category").agg(pl.sum("size", "blocks"))
        )
        largest = by_site.sort("size", "site", "category", descending=[True, False, False]).head(_TOP_SITES)
        return tuple(Holder(*row) for row in largest.iter_rows())

    def is_inferred(self) -> pl.Expr:
        """Labels that rest on no stack or operator of the block's own."""
        unaided = (~r.RECORDED & ~r.HAS_STACK | self.steps.from_rhythm) & pl.col("owner").is_null()
        return unaided & ~r.labelled(cat.BEFORE_CAPTURE, cat.UNKNOWN)

    def _when(self, phase: str, micro_step: int, step: int) -> str:
        if phase == s.SETUP:
            return (
                "during set-up"
                if self.steps.starts(s.FORWARD) or self.table.select(r.labelled(*cat.MODEL_STATE).any()).item()
                else ""
            )
        if phase == s.BETWEEN:
            return "between steps"
        saw_start = self.steps.starts(s.SETUP) or self.table.select(r.SAW_FIRST_PASS).item()
        number = step if phase == s.OPTIMIZER else max(micro_step, 0)
        if number == 0:
            return ("in the first " if saw_start else "in the capture's first ") + _PHASE_NOUNS[phase]
        return f"in {_PHASE_NOUNS[phase]} {number + 1}" + ("" if saw_start else " of the capture")


def build_memory(capture: Capture, device: str, job: Job, extra: Sequence[CategoryRule]) -> Memory:
    lifetimes = replay(capture, device)
    hints = read_hints(capture.stacks, threads_known=lifetimes.events["thread"].is_not_null().any())
    steps = s.find_steps(lifetimes, hints, capture.spans)
    rounded_sizes = capture.rounded_sizes and device != "cpu"
    features = feature_table(lifetimes, steps, hints, capture.spans)
    features = with_owners(features, capture.owners.filter(device=device), lifetimes.events["time_ns"])
    table = label(features, capture.stacks, rounded_sizes, extra)
    settings, weights = read_settings(capture, table, job), weigh(table, capture.spans, capture.stacks)
    table, assumption = split_opening_total(table, capture, settings, weights)
    shown = with_own_categories(table, capture.stacks, rounded_sizes, extra)
    plain = None if shown is table else table
    return Memory(capture, device, lifetimes, steps, shown, settings, weights, assumption, plain)


def _newest_sizeable(saved: pl.DataFrame, bytes_per_layer: int) -> int:
    born = saved.filter(bytes_per_layer / 100 <= r.SIZE)["born"]
    return born[-1] if len(born) else BEFORE


def _sums(rows: pl.DataFrame) -> dict[str, int]:
    return dict(rows.group_by("category").agg(r.SIZE.sum()).iter_rows())


def _reconciled(parts: dict[str, int], total: int) -> dict[str, int]:
    """Parts that sum to the allocator's own total, even where events are missing."""
    excess = sum(parts.values()) - total
    if excess < 0:
        parts[cat.UNKNOWN] = parts.get(cat.UNKNOWN, 0) - excess
    # Lost frees leave blocks that seem alive. The least certain labels give way first.
    for category in sorted(parts, key=lambda name: (name not in (cat.UNKNOWN, cat.BEFORE_CAPTURE), -parts[name], name)):
        taken = min(max(excess, 0), parts[category])
        parts[category] -= taken
        excess -= taken
    return {name: size for name, size in sorted(parts.items(), key=lambda part: (-part[1], part[0])) if size}
