"""The repeated layers of a forward pass, found from the repetition in its allocations."""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple

import polars as pl

from tracekit.evidence.stacks import Stacks
from tracekit.frameworks.predicates import IN_FORWARD, RECORDED, SIZE, labelled
from tracekit.vocabulary import categories
from tracekit.vocabulary.frames import Frame, Kind

_MIN_LAYERS = 2
# Layers must make this share of a pass's allocations. It is chosen to be a clear majority.
_LEAST_COVERAGE = 0.6
# A loop must run for this many periods. It is chosen to accept a pass that stopped halfway through its second layer.
_LEAST_PERIODS = 1.5
_MADE_BY_LAYERS = IN_FORWARD & RECORDED & labelled(categories.ACTIVATION, categories.TEMPORARY)
_INSTANCE = re.compile(r"_\d+$")
_LAYER_CLASS = re.compile(r"(\w*(Layer|Block|Bottleneck))_\d+")


@dataclass(frozen=True)
class Layers:
    """The layers of one forward pass: what to call them, and the instant at which each starts."""

    noun: str
    starts: list[int]
    # Where the last layer ends, or None if the pass stopped inside it.
    end: int | None
    bytes_each: int  # activations that one layer keeps

    def name_at(self, instant: int) -> str | None:
        """Names the layer that runs at an instant, such as "decoder layer 3", or returns None outside them all."""
        number = bisect_right(self.starts, instant)
        inside = number and (self.end is None or instant < self.end)
        return f"{self.noun} {number}" if inside else None


class _LayerRows(NamedTuple):
    """The layers as rows of a pass's allocations: where each starts, and the row after the last."""

    noun: str
    starts: list[int]
    stop: int


def find_layers(table: pl.DataFrame, stacks: Stacks, micro_step: int) -> Layers | None:
    """Finds the layers of one micro-step's forward pass, by the names of modules or else by repetition."""
    rows = table.filter(_MADE_BY_LAYERS & (pl.col("micro_step") == micro_step))
    found = _as_stated(rows) or _find_by_modules(rows, stacks) or _find_by_repetition(rows, stacks)
    if not found or len(found.starts) < _MIN_LAYERS:
        return None
    noun, starts, stop = found
    kept = rows.select(pl.when(labelled(categories.ACTIVATION)).then(SIZE).otherwise(0)).to_series()
    each = median(int(kept[first:last].sum()) for first, last in pairwise(starts))
    born = rows["born"]
    return Layers(noun, [born[start] for start in starts], born[stop] if stop < len(born) else None, int(each))


def layer_names(table: pl.DataFrame, stacks: Stacks, micro_steps: list[int]) -> pl.DataFrame:
    """Returns the `module` of each activation and temporary, by `born`, that those passes made inside a layer."""
    forward = table.filter(_MADE_BY_LAYERS).partition_by("micro_step", as_dict=True)
    found = [pl.DataFrame(schema={"born": pl.Int64, "module": pl.String})]
    for micro_step in micro_steps:
        rows = forward.get((micro_step,))
        if rows is not None and (layers := find_layers(rows, stacks, micro_step)):
            names = pl.Series([layers.name_at(born) for born in rows["born"]], dtype=pl.String)
            found.append(rows.select("born", module=names))
    return pl.concat(found)


def _as_stated(rows: pl.DataFrame) -> _LayerRows | None:
    """Returns the layers of a plan, which gives each block's."""
    if "layer" not in rows:
        return None
    inside = rows.select("layer").with_row_index().drop_nulls()
    starts = inside.filter(pl.col("layer").ne_missing(pl.col("layer").shift()))["index"].to_list()
    return _LayerRows("layer", starts, inside["index"][-1] + 1) if starts else None


def _is_layer(frame: Frame) -> bool:
    return frame.kind is Kind.MODULE and bool(_LAYER_CLASS.fullmatch(frame.name))


def _find_by_modules(rows: pl.DataFrame, stacks: Stacks) -> _LayerRows | None:
    """Finds the layers in a trace with stacks, which names each module. The outermost layer or block counts."""
    layer_of = {
        stack: next((frame.name for frame in reversed(stacks.frames_of(stack, _is_layer))), None)
        for stack in rows["stack"].unique()
    }
    layers = [layer_of[stack] for stack in rows["stack"]]
    firsts: dict[str, int] = {}
    for index, layer in enumerate(layers):
        if layer:
            firsts.setdefault(layer, index)
    if len(firsts) < _MIN_LAYERS:
        return None
    classes = {_INSTANCE.sub("", name) for name in firsts}
    role = re.search("Decoder|Encoder", classes.pop()) if len(classes) == 1 else None
    stop = max(index for index, layer in enumerate(layers) if layer) + 1
    noun = f"{role[0].lower()} layer" if role else "layer"
    return _LayerRows(noun, list(firsts.values()), stop)


def _find_by_repetition(rows: pl.DataFrame, stacks: Stacks) -> _LayerRows | None:
    """Finds the layers as the turns of a loop: the longest stretch in which the sites repeat with one period."""
    if rows.is_empty():
        return None
    sites = _number_sites(rows, stacks)
    loop = _longest_loop(sites, 0, len(sites))
    if loop.length < _LEAST_COVERAGE * len(sites):
        return _find_encoder_and_decoder(sites, loop)
    if not loop.repeats:
        return None
    whole_layers_only = loop.stop < len(sites)
    count = round(loop.length / loop.period) if whole_layers_only else -(-loop.length // loop.period)
    end = loop.start + loop.period * count
    # What follows the last layer often begins as a layer does, with a norm and a projection.
    return _LayerRows("layer", list(range(loop.start, end, loop.period)), min(loop.stop, end))


def _number_sites(rows: pl.DataFrame, stacks: Stacks) -> pl.Series:
    """Gives each allocation a number for the code that made it. Without stacks, its size stands in."""
    sites = rows["stack"]
    if sites.n_unique() == 1:
        return rows["size"]
    if not stacks.has(lambda frame: frame.kind is Kind.MODULE):
        return sites
    # The same code under another instance of a module is the same site.
    plain = {stack: tuple(_INSTANCE.sub("", frame.name) for frame in stacks[stack]) for stack in sites.unique()}
    numbers = {site: number for number, site in enumerate(plain.values())}
    return pl.Series([numbers[plain[stack]] for stack in sites])


def _find_encoder_and_decoder(sites: pl.Series, longest: _Loop) -> _LayerRows | None:
    """Finds the layers of two loops: the longest, and the longest before or after it.

    Each one's first layer may do more than the others, so a layer is counted by the site that opens it.
    """
    others = _longest_loop(sites, 0, longest.start), _longest_loop(sites, longest.stop, len(sites))
    starts: list[int] = []
    covered = stop = 0
    for loop in sorted([longest, max(others, key=lambda loop: loop.length)]):
        body = sites[loop.start : loop.start + loop.period]
        if not loop.repeats:
            return None
        opening = sites.filter(sites.is_in(body.implode()))[0]
        opens = (sites == opening) & sites.shift().ne_missing(opening)  # One line may allocate several times.
        found = opens.arg_true().to_list()
        if opens[loop.start + 1 : loop.start + loop.period + 1].sum() != 1 or found[0] < stop:
            return None
        stop = min(found[-1] + loop.period, len(sites))
        starts, covered = starts + found, covered + stop - found[0]
    # Less than most of the pass is some of several loops, and their count would mislead.
    return _LayerRows("layer", starts, stop) if covered >= _LEAST_COVERAGE * len(sites) else None


class _Loop(NamedTuple):
    """A stretch of rows whose sites repeat every `period` rows."""

    start: int
    stop: int
    period: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def repeats(self) -> bool:
        return self.length >= _LEAST_PERIODS * self.period


def _longest_loop(sites: pl.Series, first: int, last: int) -> _Loop:
    """Finds the longest loop from `first` up to `last`. Each site's usual distance to its next visit is tried."""
    sites = sites[first:last]
    visits = pl.DataFrame({"site": sites}).with_row_index().group_by("site").agg(pl.col("index").diff().drop_nulls())
    periods = sorted({median_low(gaps) for gaps in visits["index"].to_list() if gaps})
    repeats = {period: _longest_repeat(sites, period) for period in periods}
    loops = [_Loop(first + start, first + stop, period) for period, (start, stop) in repeats.items()]
    return max(loops, key=lambda loop: loop.length, default=_Loop(first, first, 1))


def _longest_repeat(sites: pl.Series, period: int) -> tuple[int, int]:
    """Returns the start and stop of the longest stretch that repeats with this period."""
    runs = (sites == sites.shift(-period)).fill_null(False).rle().struct.unnest()
    repeats = runs.with_columns(stop=pl.col("len").cum_sum()).filter("value").sort("len", maintain_order=True)
    if repeats.is_empty():
        return 0, 0
    return repeats["stop"][-1] - repeats["len"][-1], repeats["stop"][-1] + period
