"""What is kept of a device's memory once its tables are gone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tracekit.evidence.capture import Holds
from tracekit.summary.holders import Holder, Keeper
from tracekit.summary.models import Model
from tracekit.vocabulary import causes
from tracekit.vocabulary.activities import Activity

# Bytes count for more the cheaper they are to give up: a bucket is one setting, weights need more GPUs.
# The factors are chosen, not measured.
CAUSE_WEIGHTS = {
    causes.COMM_BUFFERS: 2.5,
    causes.GATHERED_PARAMETERS: 2,
    causes.LARGE_ALLOCATION: 2,
    causes.ACTIVATIONS: 2,
    causes.KV_CACHE: 2,
    causes.MODEL_STATE: 1,
    causes.UNDETERMINED: 1,
}
# Weights built in 32 bits and trained in 16 are twice the size of their gradients. More than that is frozen.
_MOST_BUILT_PER_TRAINED = 2.1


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
    inferred: dict[str, int]
    phase: str | None = None
    activity: Activity = Activity.UNKNOWN
    when: str = ""  # "in the first forward pass"
    layer: str | None = None
    bytes_per_layer: int | None = None
    largest_weight: int = 0
    site: str | None = None
    call: str | None = None  # the user's innermost line outside the model
    is_outside_the_model: bool = False  # The request has a stack, and no model's call is in it.
    sites: tuple[Site, ...] = ()
    siteless: tuple[Site, ...] = ()  # These are the blocks that `sites` cannot place, by category.
    holders: tuple[Holder, ...] = ()  # Given at a failure that the recorder walked. They sum to `size`.
    # The part of `inferred` whose blocks have no stack, and therefore no site.
    unaided: dict[str, int] = field(default_factory=dict)

    def of(self, *categories: str) -> int:
        return sum(self.by_category.get(category, 0) for category in categories)

    def place(self) -> str:
        return ", ".join(filter(None, [self.when, self.layer]))


@dataclass(frozen=True)
class Composition:
    """What was held and wanted, grouped by the cause that each part would be."""

    groups: dict[str, int]
    huge: tuple[int, ...]  # the sizes that make up `groups[causes.LARGE_ALLOCATION]`
    state_to_come: int  # model state that the first step has yet to allocate, at the least
    # It is the job's first forward pass, which saves for backward, and nothing shows how much of it is left.
    is_first_forward: bool = False

    @property
    def total(self) -> int:
        return sum(self.groups.values())

    def heaviest(self) -> str:
        """Returns the cause with the most bytes, once each is weighted by how cheap it is to give up."""
        return max(self.groups, key=lambda group: self.groups[group] * CAUSE_WEIGHTS[group])


@dataclass(frozen=True)
class Weights:
    """Holds what the capture shows of the model's size. A field is zero where it does not say."""

    trained_bytes: int = 0
    largest_bytes: int = 0
    trained_elements: int = 0  # from operators' shapes
    frozen_elements: int = 0  # likewise: those that forward used, beyond the trained ones
    built_bytes: int = 0  # all that the model's constructors made, frozen weights included
    shard_elements: int = 0  # this rank's share of the trained ones, where an offloaded optimizer shows it
    flat_bytes: int = 0  # the trained ones, which ZeRO-1/2 joins in set-up
    shards: int = 0  # the number of pieces that set-up cut each weight into, under ZeRO-3 or FSDP

    def element_bytes(self) -> int | None:
        size = round(self.trained_bytes / self.trained_elements) if self.trained_elements else None
        return size if size in (2, 4) else None

    def shows_frozen_ones(self, trained_bytes: int) -> bool:
        return bool(self.frozen_elements) or 0 < _MOST_BUILT_PER_TRAINED * trained_bytes < self.built_bytes


class BytesByLine(NamedTuple):
    category: str
    file: str  # its name without its folder; empty for an operator, or where nothing is known
    function: str
    line: int
    label: str
    size: int


@dataclass(frozen=True)
class MeasuredBuckets:
    """DeepSpeed's reduction buckets."""

    each: int
    count: int

    @property
    def size(self) -> int:
        return self.each * self.count


@dataclass(frozen=True)
class Footprint:
    composition: Composition  # of the peak
    sites: tuple[BytesByLine, ...]  # likewise; the largest
    highs: dict[str, int]  # the most of each category at any time
    after_backward: dict[str, int]  # as the last backward pass ends
    kept_gradients: int  # of those, without the ones that only wait for another stream to be done with them
    most_gradients: int  # whole ones, before ZeRO-1 reduces them
    step_peaks: tuple[int, ...]
    micro_steps: int
    optimizer_steps: int
    buckets: MeasuredBuckets | None
    weights: Weights
    model_files: frozenset[str]
    activity_peaks: dict[Activity, int]  # in the order that the activities first occur
    models: tuple[Model, ...]  # at the failure, or else at the peak
    holds: Holds
    inferred: bool  # no stacks or operators stand behind the categories
    holders: tuple[Holder, ...] = ()  # at the recorder's fullest walk


@dataclass(frozen=True)
class Growth:
    kept: int  # bytes that earlier passes left behind
    per_pass: int
    passes: int
    sites: tuple[Site, ...]
    # No backward pass freed these graphs: evaluation with autograd on, or losses summed for later.
    whole_graphs: bool
    rows: tuple[int, ...] = ()  # These number the kept blocks in the device's table, where there is one.
    unit: str = "forward pass"  # What `passes` counts. A log's readings are some steps apart, or an unknown number.
    keeper: Keeper | None = None  # The variable that has most of the kept bytes, if the recorder saw it.
