"""The sizes of the model's weights and its number of layers, for the part of a step that a capture never reached."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

import polars as pl

from tracekit.frameworks.predicates import IN_FORWARD, RECORDED, SIZE, has_role, labelled
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.labelled import Memory
from tracekit.memory.layers import find_layers
from tracekit.memory.model_size import width_by_squares
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.labels import Role

# These thresholds are chosen, not measured.
# A weight of fewer bytes is a vector, such as a norm or a bias.
_SMALLEST_MATRIX = 1 << 16
# An output layer's own weight is dropped within so many events when it is tied to the embedding.
_EVENTS_UNTIL_TIED = 50
# The embedding's size comes again in the output layer, and a size that comes more often is a layer's.
_MAX_EMBEDDINGS = 2
# Autocast's copies are half of the weights, and less in a pass that failed early.
_LEAST_CAST_SHARE = 0.05


@dataclass(frozen=True)
class ModelShape:
    weights: tuple[int, ...] = ()  # The bytes of each matrix, in the order that they were built.
    layers: int | None = None
    element_bytes: int | None = None

    @property
    def total_bytes(self) -> int:
        return sum(self.weights)

    @property
    def vocabulary_bytes(self) -> int:
        """Returns the size of the embedding that opens the model, or 0 if it opens with a layer like any other."""
        first = max(self.weights[:2], default=0)
        return first if self.weights.count(first) <= _MAX_EMBEDDINGS else 0

    @property
    def opens_with_a_vocabulary(self) -> bool:
        """Tells whether its first weight is its largest, as a language model's is and an image model's is not."""
        return 0 < self.vocabulary_bytes == max(self.weights)

    @property
    def embedding_bytes(self) -> int:
        """Returns the embedding's size, or 0 if it is tied or absent.

        A language model with an output layer of its own builds its largest weight twice.
        """
        largest = max(self.weights, default=0)
        return largest if self.weights.count(largest) == 2 and self.weights[0] == largest else 0

    @property
    def layer_bytes(self) -> tuple[int, ...]:
        """Returns the bytes of each repeated layer, or nothing if they were not counted."""
        repeated = sum(size for size in self.weights if self.weights.count(size) > _MAX_EMBEDDINGS)
        return (repeated // self.layers,) * self.layers if self.layers else ()


def model_shape(memory: Memory) -> ModelShape:
    # Under autocast a trace shows 16-bit operators, though the weights have 32 bits. So casts are asked first.
    element_bytes = (
        _element_bytes_by_casts(memory) or _element_bytes_by_precision(memory) or width_by_squares(memory.table)
    )
    built = memory.table.filter(has_role(Role.BUILT_WEIGHT) & RECORDED)
    # A tied output layer's own weight is dropped at once, and a weight that is cast leaves its first copy.
    last_built = built["born"].max() if built.height else 0
    if memory.facts.zero_init:
        whole = _weights_that_were_sharded(built, memory.table)
    else:
        whole = built.filter(pl.col("freed") > last_built)
    sizes = whole.filter(SIZE >= _SMALLEST_MATRIX)["size"].to_list()
    if sizes:
        if not memory.facts.zero_init and len(sizes) > 2 and _last_is_tied(whole):
            sizes.pop()
        return ModelShape(tuple(sizes), _layer_count(sizes), element_bytes)
    return _from_gathers(memory, element_bytes)


def _weights_that_were_sharded(built: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    """Returns the weights that zero.Init sharded, without the 32-bit ones that were cast and freed before that."""
    shards_made = table.filter(has_role(Role.WEIGHT_SHARD) & RECORDED)["born"].sort()
    sharded = built.filter(
        pl.lit(shards_made).search_sorted(pl.col("freed")) > pl.lit(shards_made).search_sorted(pl.col("born"))
    )
    return sharded if sharded.height else built


def _last_is_tied(built: pl.DataFrame) -> bool:
    """Tells whether the last matrix is an output layer's own, which was freed for the embedding that it shares."""
    matrices = built.filter(SIZE >= _SMALLEST_MATRIX)
    first, last = matrices.row(0, named=True), matrices.row(-1, named=True)
    return bool(
        last["size"] == first["size"] and last["freed"] < min(first["freed"], last["born"] + _EVENTS_UNTIL_TIED)
    )


def _layer_count(sizes: list[int]) -> int | None:
    """Counts the layers, as the most times that one run of sizes repeats. Embeddings are left out."""
    counts = [count for count in pl.Series(sizes).value_counts()["count"] if count > _MAX_EMBEDDINGS]
    if not counts:
        return None
    for layers in range(gcd(*counts), 1, -1):
        period, repeated = sum(counts) // layers, [size for size in sizes if sizes.count(size) > _MAX_EMBEDDINGS]
        if gcd(*counts) % layers == 0 and repeated[period:] == repeated[:-period]:
            return layers
    return None


def _element_bytes_by_precision(memory: Memory) -> int | None:
    if memory.capture.half_precision is None:
        return None
    return 2 if memory.capture.half_precision else 4


def _element_bytes_by_casts(memory: Memory) -> int | None:
    """Returns 4 bytes an element if autocast copied the model's weights, which it does only to 32-bit ones."""
    casts = memory.table.filter(has_role(Role.WEIGHT_CAST))
    in_one_pass = max(casts.group_by("micro_step").agg(SIZE.sum())["size"], default=0)
    # A few copies are an adapter's, or activations that happen to be half a weight's size.
    return 4 if in_one_pass > _LEAST_CAST_SHARE * memory.weights.built_bytes else None


def _from_gathers(memory: Memory, element_bytes: int | None) -> ModelShape:
    """Reads the shape from a ZeRO-3 trace.

    That shows the embedding and some layers as they are gathered, and the total by its shards.
    """
    ranks, end = memory.facts.world_size, memory.lifetimes.events.height - 1
    layers = find_layers(memory.table, memory.capture.stacks, 0) if memory.steps.starts(phases.FORWARD) else None
    if memory.facts.zero_stage != 3 or not ranks or not layers:
        return ModelShape(element_bytes=element_bytes)
    gathered = memory.table.filter(labelled(categories.PARAMETER_GATHERED) & IN_FORWARD & (SIZE >= _SMALLEST_MATRIX))
    before = gathered.filter(pl.col("born") < layers.starts[0])["size"].top_k(1).to_list()
    layer = gathered.filter(pl.col("born").is_between(layers.starts[0], layers.starts[1], "left"))
    total = memory.by_category(end).get(categories.PARAMETER, 0) * ranks
    count = round((total - 2 * sum(before)) / bytes_of(layer)) if layer.height else 0
    if count < len(layers.starts):
        return ModelShape(element_bytes=element_bytes)
    return ModelShape((*before, *layer["size"].to_list() * count, *before), count, element_bytes)
