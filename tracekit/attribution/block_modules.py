"""Finds the module that made each allocation of a history, though a trace may have seen only a few of its steps."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from tracekit.frameworks.predicates import HAS_STACK, IN_BACKWARD, IN_FORWARD, RECORDED
from tracekit.memory.labelled import Memory
from tracekit.memory.layers import layer_names
from tracekit.vocabulary import phases

# torch ends each module's name with a number, and a name may hold a slash of its own.
_BETWEEN_NAMES = re.compile(r"(?<=\d)/")
# Two allocations of different passes are the same call if they agree in these, and in their order within the pass.
_SAME_CALL = ("phase", "stack", "category")
_ModulePath = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class BlockModules:
    """`table` has the `module` of each allocation that has one, by `born`, and whether it `is_inferred`."""

    table: pl.DataFrame
    layers: Mapping[_ModulePath, str]  # The modules that are repeated layers, with names such as "layer 3".

    def names(self, module: str) -> list[str]:
        """Returns the names from the outermost module down to this one. A layer reads like "layer 3 (Block_2)"."""
        path = _split(module)
        layers = (self.layers.get(path[:depth]) for depth in range(1, len(path) + 1))
        return [f"{layer} ({name})" if layer else name for name, layer in zip(path, layers, strict=True)]


def find_block_modules(memory: Memory, context: pl.DataFrame) -> BlockModules:
    """Returns the module of each allocation, from the best source that has one.

    The sources are the trace, as `Attribution.context` gives it, then the same call in a pass that was traced, and last
    the repetition of the model's layers.
    """
    passes = memory.steps.intervals.filter(phase=phases.FORWARD)["micro_step"].to_list()
    in_layers = layer_names(memory.built_in.table, memory.capture.stacks, passes).drop_nulls()
    traced = context.select("born", "module").drop_nulls()
    if traced.is_empty():
        return BlockModules(in_layers.with_columns(is_inferred=False), {})
    layers = _modules_of_layers(traced.join(in_layers.select("born", layer="module"), on="born"))
    paths = {layer: "/".join(path) for path, layer in layers.items()}
    untraced = pl.concat(
        [_as_in_a_traced_pass(memory, context), in_layers.with_columns(pl.col("module").replace(paths))]
    )
    untraced = untraced.join(context, on="born", how="anti", maintain_order="left").unique("born", keep="first")
    table = pl.concat([traced.with_columns(is_inferred=False), untraced.with_columns(is_inferred=True)])
    return BlockModules(table, layers)


def _split(module: str) -> _ModulePath:
    return tuple(_BETWEEN_NAMES.split(module))


def _modules_of_layers(blocks: pl.DataFrame) -> dict[_ModulePath, str]:
    """Finds each layer's module: the outermost that made most of its blocks, and most of no other layer's."""
    counts: defaultdict[str, Counter[_ModulePath]] = defaultdict(Counter)
    for layer, module, count in blocks.group_by("layer", "module").len().sort("layer", "module").iter_rows():
        path = _split(module)
        counts[layer].update({path[:depth]: count for depth in range(len(path) + 1)})
    holding = {
        layer: [path for path, count in by_path.items() if count > by_path[()] / 2] for layer, by_path in counts.items()
    }
    if len(holding) < 2:  # Nothing then tells the layer from the model around it.
        return {}
    uses = Counter(path for paths in holding.values() for path in paths)
    own = {layer: [path for path in paths if uses[path] == 1] for layer, paths in holding.items()}
    return {min(paths, key=len): layer for layer, paths in own.items() if paths}


def _as_in_a_traced_pass(memory: Memory, context: pl.DataFrame) -> pl.DataFrame:
    """Gives each allocation the module of the same call in a traced pass.

    A pass must make that call as often as the traced one did, or the order would prove nothing. Only the last forward
    pass may make it less often, since the history's end cuts it short.
    """
    calls = (
        memory.table.filter(RECORDED, IN_FORWARD | IN_BACKWARD)
        .select("born", "micro_step", *_SAME_CALL, "size")
        .join(context.select("born", "module", is_traced=True), on="born", how="left", maintain_order="left")
        # Backward has no stacks, and there the size stands in for one.
        .with_columns(size=pl.when(HAS_STACK).then(0).otherwise("size"))
    )
    call = [*_SAME_CALL, "size"]
    in_pass = ["micro_step", *call]
    calls = calls.with_columns(order=pl.int_range(pl.len()).over(in_pass), times=pl.len().over(in_pass))
    known = calls.filter(pl.col("is_traced").fill_null(False).all().over(in_pass))
    known = known.select(*call, "order", "module", traced_times="times").unique(
        [*call, "order", "traced_times"], keep="last"
    )
    is_cut_short = (
        IN_FORWARD & (pl.col("micro_step") == calls["micro_step"].max()) & (pl.col("times") < pl.col("traced_times"))
    )
    matched = calls.drop("module").join(known, on=[*call, "order"])
    matched = matched.filter((pl.col("times") == pl.col("traced_times")) | is_cut_short)
    return matched.sort("born", "traced_times").select("born", "module").drop_nulls()
