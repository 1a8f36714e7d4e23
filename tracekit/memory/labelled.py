"""One device's memory, replayed and labelled, and what it held at any instant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from tracekit.evidence.capture import Capture
from tracekit.evidence.job import JobFacts
from tracekit.evidence.stacks import call_test
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import (
    ANONYMOUS_AND_OLDER,
    HAS_STACK,
    IN_FORWARD,
    INFERRED,
    RECORDED,
    SAW_FIRST_PASS,
    SIZE,
    labelled,
)
from tracekit.frameworks.rule import CategoryRule
from tracekit.lifetimes.features import feature_table
from tracekit.lifetimes.replay import Lifetimes, live_at, replay
from tracekit.lifetimes.steps.activities import Activities, find_activities
from tracekit.lifetimes.steps.hints import read_hints
from tracekit.lifetimes.steps.intervals import Steps, find_steps
from tracekit.memory.before_capture import split_before_capture
from tracekit.memory.holders import Holder, WalkedBlocks
from tracekit.memory.job_facts import facts_from_memory
from tracekit.memory.layers import find_layers
from tracekit.memory.model_size import Weights, measure_weights
from tracekit.rules.labelling import label, with_own_categories
from tracekit.rules.owned import with_owners
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN, Activity
from tracekit.vocabulary.frames import NO_SITE, NO_STACK
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.labels import Basis

# Only so many sites are kept, to fit on a screen.
_TOP_SITES = 5
_PHASE_NOUNS = {phases.FORWARD: "forward pass", phases.BACKWARD: "backward pass", phases.OPTIMIZER: "optimizer step"}
# A block smaller than a layer's bytes divided by this may outlast its layer, so it does not show how far backward
# has got. It is chosen.
_MINOR_ACTIVATION_DIVISOR = 100


@dataclass(frozen=True)
class Site:
    """The live blocks of one category that came from one place."""

    place: str
    category: str
    size: int
    blocks: int


@dataclass(frozen=True)
class Moment:
    """A device at one instant. `by_category` sums to `size`, largest first."""

    size: int
    by_category: dict[str, int]
    inferred: dict[str, int]  # the part of `by_category` that is labelled by sizes and lifetimes alone
    phase: str | None = None
    activity: Activity = Activity.UNKNOWN
    when: str = ""  # "in the first forward pass"
    layer: str | None = None
    bytes_per_layer: int | None = None
    largest_weight: int = 0
    site: str | None = None  # the place in the code that made the request at this instant
    call: str | None = None  # the user's innermost line outside the model
    is_outside_the_model: bool = False  # The request has a stack, and no model's call is in it.
    sites: tuple[Site, ...] = ()
    siteless: tuple[Site, ...] = ()  # These are the blocks that `sites` cannot place, by category.
    holders: tuple[Holder, ...] = ()  # Given at a failure that the recorder walked. They sum to `size`.
    # The part of `inferred` whose blocks have no stack, and therefore no site.
    inferred_without_stack: dict[str, int] = field(default_factory=dict)

    def of(self, *categories: str) -> int:
        return sum(self.by_category.get(category, 0) for category in categories)

    def place(self) -> str:
        return ", ".join(filter(None, [self.when, self.layer]))


@dataclass(frozen=True, eq=False)
class Memory:
    """One device's history.

    `table` has a row for each block and each failed request, with the columns of `lifetimes/features.py` and its label.
    An instant is a position among the allocator's events.
    """

    capture: Capture
    device: str
    lifetimes: Lifetimes
    steps: Steps
    activities: Activities
    table: pl.DataFrame
    facts: JobFacts
    weights: Weights
    assumption: str | None  # what was assumed in dividing the memory that is older than a trace
    built_in_table: pl.DataFrame | None = None  # `table` before the user's own categories, if there are any

    @cached_property
    def walked(self) -> WalkedBlocks:
        """What the recorder's walks say of the blocks in `table`."""
        walks = [walk for walk in self.capture.walks if walk.device == self.device]
        return WalkedBlocks(walks, self.built_in.table, self.lifetimes, self.steps)

    @property
    def built_in(self) -> Memory:
        """This memory with tracekit's own categories in place of the user's, as verdicts and predictions need it."""
        return self if self.built_in_table is None else replace(self, table=self.built_in_table, built_in_table=None)

    def live(self, instant: int) -> pl.DataFrame:
        return self.table.filter(live_at(instant))

    def by_category(self, instant: int) -> dict[str, int]:
        return _reconciled(_sums(self.live(instant)), self.lifetimes.allocated_at(instant))

    def request_at(self, instant: int) -> pl.DataFrame:
        """Returns the row of the allocation or failed request at an instant, or no row for any other event."""
        return self.table.filter(RECORDED & (pl.col("born") == instant))

    def moment(self, instant: int) -> Moment:
        live, size = self.live(instant), self.lifetimes.allocated_at(instant)
        phase, micro_step, _ = self.steps.at(instant)
        layers = (
            find_layers(self.built_in.table, self.capture.stacks, micro_step)
            if phase in (phases.FORWARD, phases.BACKWARD) and self.activities.at(instant) not in OUTSIDE_TRAINING
            else None
        )
        # Backward frees the layers' activations last to first, so the newest one left says where it is.
        saved = self.built_in.live(instant).filter(
            IN_FORWARD & labelled(categories.ACTIVATION) & (pl.col("micro_step") == micro_step)
        )
        reached = instant if phase == phases.FORWARD else _newest_sizeable(saved, layers.bytes_each if layers else 0)
        request, activity = self.request_at(instant), self.activities.at(instant)
        stacks, stack = self.capture.stacks, request["stack"][0] if request.height else NO_STACK
        call, in_model = stacks.call(stack), stacks.frames_of(stack, call_test(registry.patterns().model_calls))
        return Moment(
            size=size,
            by_category=_reconciled(_sums(live), size),
            inferred=_sums(live.filter(INFERRED)),
            inferred_without_stack=_sums(
                live.filter(INFERRED & (ANONYMOUS_AND_OLDER | self.steps.inferred_from_lifetimes))
            ),
            phase=phase if self._shows_phase(instant) else None,
            activity=activity,
            when=self.when(instant),
            layer=layers.name_at(reached) if layers else None,
            bytes_per_layer=layers.bytes_each if layers else None,
            largest_weight=max(live.filter(labelled(categories.PARAMETER))["size"], default=0),
            site=stacks.site(stack),
            call=call,
            is_outside_the_model=call is not None and not in_model,
            sites=self.sites(live),
            siteless=self._siteless(live),
        )

    def sites(self, rows: pl.DataFrame) -> tuple[Site, ...]:
        """Returns the few places in the code that made most of `rows`, largest first."""
        by_stack = rows.filter(HAS_STACK).group_by("stack", "category").agg(SIZE.sum(), blocks=pl.len())
        sites = pl.Series([self.capture.stacks.site(stack) for stack in by_stack["stack"]], dtype=pl.String)
        by_site = (
            by_stack.with_columns(site=sites).drop_nulls().group_by("site", "category").agg(pl.sum("size", "blocks"))
        )
        largest = by_site.sort("size", "site", "category", descending=[True, False, False]).head(_TOP_SITES)
        return tuple(Site(*row) for row in largest.iter_rows())

    def _siteless(self, rows: pl.DataFrame) -> tuple[Site, ...]:
        stacks = [stack for stack in rows["stack"].unique() if self.capture.stacks.site(stack) is None]
        by_category = rows.filter(pl.col("stack").is_in(stacks)).group_by("category").agg(SIZE.sum(), pl.len())
        return tuple(Site(NO_SITE, *row) for row in by_category.sort("category").iter_rows())

    def _shows_phase(self, instant: int) -> bool:
        has_phases = self.steps.intervals["phase"].is_in([phases.FORWARD, phases.BACKWARD, phases.SETUP]).any()
        return instant != BEFORE and has_phases

    def when(self, instant: int) -> str:
        """Places an instant in words, such as "in the first forward pass", or returns nothing if that is unknown."""
        activity, (phase, micro_step, step) = self.activities.at(instant), self.steps.at(instant)
        if activity in OUTSIDE_TRAINING:
            return WHEN[activity]
        if not self._shows_phase(instant):
            return ""
        if phase == phases.SETUP or activity is Activity.SETUP:
            if self.steps.starts(phases.FORWARD) or self.table.select(labelled(*categories.MODEL_STATE).any()).item():
                return "during set-up"
            return ""
        if phase == phases.BETWEEN:
            return "between steps"
        saw_start = self.steps.starts(phases.SETUP) or self.table.select(SAW_FIRST_PASS).item()
        number = step if phase == phases.OPTIMIZER else max(micro_step, 0)
        if number == 0:
            return ("in the first " if saw_start else "in the capture's first ") + _PHASE_NOUNS[phase]
        return f"in {_PHASE_NOUNS[phase]} {number + 1}" + ("" if saw_start else " of the capture")


def build_memory(
    capture: Capture, trace: Capture | None, device: str, facts: JobFacts, users_rules: Sequence[CategoryRule]
) -> Memory:
    """Replays and labels `capture`. The rank's `trace`, which may be the same capture, adds to the job's facts."""
    lifetimes = replay(capture, device)
    hints = read_hints(capture.stacks, threads_known=lifetimes.events["thread"].is_not_null().any())
    steps = find_steps(lifetimes, hints, capture.spans)
    # Only a GPU's allocator rounds requests up to its blocks.
    exact_sizes = capture.contents.requested_sizes or device == "cpu"
    activities = find_activities(lifetimes, steps, hints, capture.stacks)
    features = feature_table(lifetimes, steps, hints, activities, capture.spans)
    features = with_owners(features, capture.owners.filter(device=device), lifetimes.events["time_ns"])
    if capture.tensors is not None:
        stated = capture.tensors.select("born", "stated_rule", "layer")
        features = features.join(stated, on="born", how="left", maintain_order="left")
    table = label(features, capture.stacks, exact_sizes, users_rules)
    facts = facts_from_memory(facts, capture, trace, table, device)
    weights = measure_weights(table, capture.spans, capture.stacks)
    table, assumption = split_before_capture(table, capture, facts, weights)
    shown = with_own_categories(table, capture.stacks, exact_sizes, users_rules)
    built_in_table = None if shown is table else _with_true_basis(table, steps)
    table = _with_true_basis(shown, steps)
    return Memory(capture, device, lifetimes, steps, activities, table, facts, weights, assumption, built_in_table)


def _with_true_basis(table: pl.DataFrame, steps: Steps) -> pl.DataFrame:
    """Sets what each label rests on: an owner where the recorder named one, or a pattern where there is no stack."""
    basis = (
        pl.when(pl.col("owner").is_not_null())
        .then(Basis.OWNER.value)
        .when(ANONYMOUS_AND_OLDER | steps.inferred_from_lifetimes)
        .then(Basis.PATTERN.value)
        .otherwise("basis")
    )
    return table.with_columns(basis=basis.cast(pl.UInt8))


def _newest_sizeable(saved: pl.DataFrame, bytes_per_layer: int) -> int:
    """Returns the instant at which the newest of the saved activations was made, leaving out tiny ones."""
    born = saved.filter(bytes_per_layer / _MINOR_ACTIVATION_DIVISOR <= SIZE)["born"]
    return born[-1] if len(born) else BEFORE


def _sums(rows: pl.DataFrame) -> dict[str, int]:
    return dict(sorted(rows.group_by("category").agg(SIZE.sum()).iter_rows()))


def _reconciled(parts: dict[str, int], total: int) -> dict[str, int]:
    """Returns parts that sum to the allocator's own total, even where events are missing."""
    excess = sum(parts.values()) - total
    if excess < 0:
        parts[categories.UNKNOWN] = parts.get(categories.UNKNOWN, 0) - excess
    # Lost frees leave blocks that seem alive. The least certain labels give way first.
    for category in sorted(
        parts, key=lambda name: (name not in (categories.UNKNOWN, categories.BEFORE_CAPTURE), -parts[name], name)
    ):
        taken = min(max(excess, 0), parts[category])
        parts[category] -= taken
        excess -= taken
    return {name: size for name, size in sorted(parts.items(), key=lambda part: (-part[1], part[0])) if size}
