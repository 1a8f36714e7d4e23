"""Tells the models on a device apart, by where and when their weights were made and by which of them get gradients."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import takewhile

import polars as pl

from tracekit.evidence.job import JobFacts
from tracekit.evidence.stacks import COMPREHENSIONS, Stacks, call_test, is_user_code
from tracekit.frameworks import notebooks, registry
from tracekit.frameworks.predicates import (
    HAS_STACK,
    IN_FORWARD,
    INTERRUPTED,
    LARGER_THAN_A_SCALAR,
    RUNS_WITHOUT_A_GRAPH,
    has_role,
    labelled,
)
from tracekit.lifetimes.replay import bytes_of, live_at
from tracekit.memory.forward_passes import unused_graphs
from tracekit.memory.labelled import Memory
from tracekit.vocabulary import categories
from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.optimizers import ADAM_MOMENTS

# All of these are chosen. A model is trained if this share of its bytes have gradients of their size.
_TRAINED_SHARE = 0.5
# Two models are twins if this share of the bytes of each has a weight of the same size in the other.
_TWIN_SHARE = 0.9
# Weights under this share of all of them, such as adapters or a new head, are no model of their own.
_LEAST_SHARE = 0.01
_is_moving = call_test(r"torch/nn/modules/module\.py:(to|cuda)$")
_is_shell = call_test(notebooks.FILES)


class ModelRole(Enum):
    """The values are those in the JSON."""

    TRAINED = "trained"
    FROZEN = "frozen"  # It runs, and no optimizer trains it: a reference, a reward model or a teacher.
    AVERAGED = "averaged"  # It is a copy that training never runs.
    STALE = "stale"  # It was built for an earlier trial, fold or notebook cell.
    UNKNOWN = "unknown"  # No backward pass shows which, or it is the frozen base under trained adapters.


@dataclass(frozen=True)
class Model:
    role: ModelRole
    size: int  # The bytes of its weights on this device.
    line: str | None  # The user's line that built it, or moved it here.


@dataclass(frozen=True, eq=False)
class BuiltModel:
    """The weights that one call made, including those that are freed again."""

    weights: pl.DataFrame
    root: tuple[Frame, ...]  # The frames that led to that call.
    role: ModelRole = ModelRole.UNKNOWN

    @property
    def built(self) -> int:
        """The instant at which its first weight was made."""
        return int(self.weights["born"][0])

    @property
    def line(self) -> str | None:
        """The user's line. Where two models share a helper that builds them, the outer one tells them apart."""
        # Whatever started a notebook's shell is no part of the notebook.
        frames = list(filter(is_user_code, takewhile(lambda frame: not _is_shell(frame), self.root)))
        same_file = [frame for frame in frames if frame.file == frames[-1].file]
        return same_file[0].place() if frames else None

    @cached_property
    def sizes(self) -> Counter[int]:
        return Counter(self.weights.filter(LARGER_THAN_A_SCALAR)["size"])

    def live_at(self, instant: int) -> pl.DataFrame:
        return self.weights.filter(live_at(instant) | pl.col("failed"))

    def is_twin_of(self, other: BuiltModel) -> bool:
        """Tells whether two models have nearly the same sizes of weights."""
        return _bytes(self.sizes & other.sizes) >= _TWIN_SHARE * max(_bytes(self.sizes), _bytes(other.sizes), 1)


def _bytes(sizes: Counter[int]) -> int:
    return sum(size * count for size, count in sizes.items())


def find_models(memory: Memory, instant: int) -> list[BuiltModel]:
    """Returns the models that have weights on the device at an instant, in the order that they were built."""
    table = memory.table.filter(pl.col("born") <= instant)
    models = _built_models(table, memory.capture.stacks)
    stale = [model for index, model in enumerate(models) if _is_superseded(model, models[index + 1 :], table)]
    current = [model for model in models if model not in stale]
    trained = _trained(current, table, instant, since=min((model.built for model in current), default=0))
    roles = {model: _role_of(model, trained, table, memory.facts) for model in current}
    live = [replace(model, role=roles.get(model, ModelRole.STALE)) for model in models if model.live_at(instant).height]
    total = sum(bytes_of(model.live_at(instant)) for model in live)
    return [model for model in live if bytes_of(model.live_at(instant)) >= _LEAST_SHARE * total]


def summarise_models(memory: Memory, instant: int) -> tuple[Model, ...]:
    models = find_models(memory.built_in, instant)
    return tuple(Model(model.role, bytes_of(model.weights.filter(live_at(instant))), model.line) for model in models)


def _built_models(table: pl.DataFrame, stacks: Stacks) -> list[BuiltModel]:
    weights = table.filter(has_role(Role.BUILT_WEIGHT, Role.AVERAGED_WEIGHT), HAS_STACK)
    roots = {stack: _root(stacks[stack]) for stack in weights["stack"].unique()}
    numbers = {root: number for number, root in enumerate(roots.values())}
    root = pl.col("stack").replace_strict(
        {stack: numbers[root] for stack, root in roots.items()}, return_dtype=pl.Int64
    )
    # The same line builds another model once passes have run in between.
    groups = weights.with_columns(root=root).partition_by("root", "micro_step") if roots else []
    return [BuiltModel(group.drop("root"), roots[group["stack"][0]]) for group in groups]


def _root(frames: list[Frame]) -> tuple[Frame, ...]:
    """Returns the frames outside the call that builds, moves or copies a whole model."""
    is_building = call_test(registry.patterns().building_calls)
    cuts = [index for index, frame in enumerate(frames) if is_building(frame)]
    cuts = cuts or [index for index, frame in enumerate(frames) if frame.name == "__init__"]
    outside = frames[max(cuts, default=0) + 1 :]
    # One line may build some weights on the device, and move the others there with Module.to().
    return tuple(frame for frame in outside if frame.name not in COMPREHENSIONS and not _is_moving(frame))


def _is_superseded(model: BuiltModel, later: Sequence[BuiltModel], table: pl.DataFrame) -> bool:
    """Tells whether passes ran with this model, and then the job built its successor."""
    for other in later:
        has_run = table.filter(IN_FORWARD, pl.col("born").is_between(model.built, other.built)).height > 0
        is_a_copy = other.weights.select(has_role(Role.AVERAGED_WEIGHT).any()).item()
        has_own_state = table.filter(labelled(categories.OPTIMIZER_STATE), pl.col("born") > other.built).height > 0
        if has_run and not is_a_copy and (other.root == model.root or (has_own_state and other.is_twin_of(model))):
            return True
        if has_run and _is_cell(model) and _is_cell(other) and other.is_twin_of(model):
            return True
    return False


def _is_cell(model: BuiltModel) -> bool:
    return any(map(_is_shell, model.root))


def _trained(models: Sequence[BuiltModel], table: pl.DataFrame, instant: int, since: int) -> list[BuiltModel]:
    """Returns the models whose weights have gradients or optimizer state of the same sizes.

    Of two models with the same shapes, the first is taken for the trained one.
    """
    recent = table.filter(pl.col("born") >= since, LARGER_THAN_A_SCALAR)
    gradients = recent.filter(has_role(Role.WEIGHT_GRADIENT, Role.WEIGHT_SIZED), ~INTERRUPTED)
    stepped = Counter(dict(gradients.group_by("size", "micro_step").len().group_by("size").agg(pl.max("len")).rows()))
    # Models that train in turn never have their gradients in one pass, but they all have state.
    state = Counter(recent.filter(labelled(categories.OPTIMIZER_STATE), live_at(instant))["size"])
    stepped |= Counter({size: math.ceil(count / ADAM_MOMENTS) for size, count in state.items()})
    trained = []
    # A wrapper that flattens or shards a model frees the weights as they were built, and only does so to train them.
    is_wrapped = table.select((labelled(categories.PARAMETER) & ~has_role(Role.BUILT_WEIGHT)).any()).item()
    for model in sorted(
        models, key=lambda model: is_wrapped and model.live_at(instant).height > model.weights.height / 2
    ):
        is_averaged = model.weights.select(has_role(Role.AVERAGED_WEIGHT).any()).item()
        if not is_averaged and _bytes(model.sizes & stepped) >= _TRAINED_SHARE * max(_bytes(model.sizes), 1):
            trained.append(model)
            stepped -= model.sizes
    return trained


def _role_of(model: BuiltModel, trained: Sequence[BuiltModel], table: pl.DataFrame, facts: JobFacts) -> ModelRole:
    if model in trained:
        return ModelRole.TRAINED
    if model.weights.select(has_role(Role.AVERAGED_WEIGHT).any()).item():
        return ModelRole.AVERAGED
    if any(model.is_twin_of(other) for other in trained):
        return ModelRole.FROZEN
    # The base under adapters gets no gradients either, but backward runs through it.
    is_beside_training = bool(trained) and not facts.adapters and not facts.checkpointing
    if is_beside_training and (table.select(RUNS_WITHOUT_A_GRAPH).item() or unused_graphs(table).height):
        return ModelRole.FROZEN
    return ModelRole.UNKNOWN
