"""The model's weights in the order that they were built, for the part of a step that a capture never reached."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

import polars as pl

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.layers import find_layers
from tracekit.lifetimes import bytes_of
from tracekit.memory import Memory
from tracekit.rules.categories import rule as r

_SMALLEST_MATRIX = 1 << 16


@dataclass(frozen=True)
class ModelShape:
    weights: tuple[int, ...] = ()  # bytes
    layers: int | None = None
    element_bytes: int | None = None

    @property
    def total_bytes(self) -> int:
        return sum(self.weights)

    @property
    def embedding_bytes(self) -> int:
        """A language model with an output layer of its own builds its largest weight twice."""
        largest = max(self.weights, default=0)
        return largest if self.weights.count(largest) == 2 and self.weights[0] == largest else 0


def model_shape(memory: Memory) -> ModelShape:
    width = None if memory.capture.half_precision is None else 2 if memory.capture.half_precision else 4
    width = width or _width_by_casts(memory) or _width_by_squares(memory)
    built = memory.table.filter(pl.col("rule").is_in(["model.weights", "model.weights-by-lifetime"]) & r.RECORDED)
    # A tied output layer's own weight is dropped at once, and a weight that is cast leaves its first copy.
    last_built = built["born"].max() if built.height else 0
    whole = built if memory.settings.zero_init else built.filter(pl.col("freed") > last_built)
    sizes = whole.filter(r.SIZE >= _SMALLEST_MATRIX)["size"].to_list()
    if sizes:
        if not memory.settings.zero_init and len(sizes) > 2 and _drops_its_last(whole):
            sizes.pop()
        return ModelShape(tuple(sizes), _layer_count(sizes), width)
    return _from_gathers(memory, width)


def _drops_its_last(built: pl.DataFrame) -> bool:
    matrices = built.filter(r.SIZE >= _SMALLEST_MATRIX)
    first, last = matrices.row(0, named=True), matrices.row(-1, named=True)
    return bool(last["size"] == first["size"] and last["freed"] < min(first["freed"], last["born"] + 50))


def _layer_count(sizes: list[int]) -> int | None:
    """Each size that layers have comes a whole number of times in each. Embeddings come once or twice."""
    counts = [count for count in pl.Series(sizes).value_counts()["count"] if count > 2]
    if not counts:
        return None
    for layers in range(gcd(*counts), 1, -1):
        period, repeated = sum(counts) // layers, [size for size in sizes if sizes.count(size) > 2]
        if gcd(*counts) % layers == 0 and repeated[period:] == repeated[:-period]:
            return layers
    return None


def _width_by_casts(memory: Memory) -> int | None:
    """Autocast copies only 32-bit weights."""
    return 4 if (memory.table["rule"] == "autograd.autocast-weight").any() else None


def _width_by_squares(memory: Memory) -> int | None:
    """A norm's weight is H elements and a square projection H x H, which gives the size of an element."""
    weights = memory.table.filter(pl.col("rule").is_in(["model.weights", "autograd.gradient-freed"]))["size"]
    vectors, sizes = weights.filter(weights.is_between(64, _SMALLEST_MATRIX)), set(weights.unique())
    vector = max(vectors.mode(), default=0)
    widths = [width for width in (2, 4) if vector and vector**2 // width in sizes]
    return widths[0] if len(widths) == 1 else None


def _from_gathers(memory: Memory, width: int | None) -> ModelShape:
    """A ZeRO-3 trace shows the embedding and some layers as they are gathered, and the total by its shards."""
    ranks, end = memory.settings.world_size, memory.lifetimes.events.height - 1
    layers = find_layers(memory.table, memory.capture.stacks, 0) if memory.steps.starts(s.FORWARD) else None
    if memory.settings.zero_stage != 3 or not ranks or not layers:
        return ModelShape(element_bytes=width)
    gathered = memory.table.filter(r.labelled(cat.PARAMETER_GATHERED) & r.IN_FORWARD & (r.SIZE >= _SMALLEST_MATRIX))
    before = gathered.filter(pl.col("born") < layers.starts[0])["size"].top_k(1).to_list()
    layer = gathered.filter(pl.col("born").is_between(layers.starts[0], layers.starts[1], "left"))
    total = memory.by_category(end).get(cat.PARAMETER, 0) * ranks
    count = round((total - 2 * sum(before)) / bytes_of(layer)) if layer.height else 0
    if count < len(layers.starts):
        return ModelShape(element_bytes=width)
    return ModelShape((*before, *layer["size"].to_list() * count, *before), count, width)
