"""Which variable holds each block, since when, and whether it keeps gaining more.

`tracekit record` walks the job's Python objects to find the holders. This joins its walks to the blocks' lifetimes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import polars as pl

from tracekit.evidence.walk import Walk, WalkedHolder
from tracekit.frameworks.predicates import RECORDED, SIZE
from tracekit.lifetimes.replay import Lifetimes, bytes_of, instant_of, live_at
from tracekit.lifetimes.steps.intervals import Steps
from tracekit.vocabulary import holder_kinds, phases

# These are the columns that a walk adds to a block's row. docs/sidecar.md says what each means.
_BLOCK_COLUMNS = {
    "address": pl.UInt64(),
    "shape": pl.List(pl.Int64),
    "dtype": pl.String(),
    "used_bytes": pl.Int64(),
    "layer": pl.String(),
    "is_shared": pl.Boolean(),
    "is_unused": pl.Boolean(),
    "trains_nothing": pl.Boolean(),
}
_HOLDER_COLUMNS = {
    **dict.fromkeys(("variable", "function", "holds", "reach"), pl.String()),
    **dict.fromkeys(("is_users", "is_in_model", "is_in_traceback"), pl.Boolean()),
}
_WALKED = pl.Schema(
    {
        **_BLOCK_COLUMNS,
        **_HOLDER_COLUMNS,
        "size": pl.Int64(),
        "holder": pl.String(),  # The holder's path, or for a large block its own.
        "weight_role": pl.String(),
        "number": pl.Int64(),  # The holder's position in the list that was given with the blocks.
    }
)

# Growth takes so many forward passes to show. Any loop keeps the previous pass's results beside the current ones.
LEAST_PASSES = 3
# A variable's tensors matter, beside the graphs behind them, above its bytes divided by this. It is chosen.
_OWN_TENSORS_DIVISOR = 20
# A summary lists so many holders, and then the sum of the others.
_MOST_LISTED = 40
_OTHERS = "(other holders)"


IS_GRAPH = pl.col("holds") == holder_kinds.GRAPH
IS_WEIGHT = pl.col("holds") == holder_kinds.WEIGHTS
IS_OF_A_MODEL = pl.col("holds").is_in(holder_kinds.OF_A_MODEL)
# A block counts as a view's if the tensors on it cover at most half of it.
_IS_VIEW = (2 * pl.col("used_bytes") <= SIZE).fill_null(False) & (pl.col("holds") == holder_kinds.TENSORS)
# The number of different forward passes in which some blocks were made. Blocks older than the history do not count.
PASSES = pl.col("passes_before").drop_nulls().n_unique()


@dataclass(frozen=True)
class Holder:
    """The bytes held through one reference, such as `outputs[*]`. `path` is None for what no reference leads to."""

    path: str | None
    size: int
    count: int
    shape: tuple[int, ...] | None = None  # This and the type are given where all its tensors have the same.
    dtype: str | None = None
    found: WalkedHolder | None = None  # What the recorder stored about it.
    used: int | None = None  # Where its tensors are views, the bytes that they cover.
    shared: int = 0  # The bytes that another reference would still keep.
    per_pass: int | None = None  # What it gains with each forward pass, if it grows.


class Keeps(Enum):
    """What most of a variable's bytes are. It decides the fix."""

    GRAPHS = auto()
    VIEWS = auto()
    MODELS = auto()
    TENSORS = auto()


@dataclass(frozen=True)
class HoldingVariable:
    """A variable, an attribute or a container that keeps blocks from one pass to the next."""

    holder: WalkedHolder  # What the recorder stored about it.
    passes: int  # So many forward passes added to it.
    keeps: Keeps
    is_scalar: bool  # The tensors in it, as against those in the graphs behind them, have one element each.
    own_tensors_grow: bool  # Those tensors take much room by themselves, and it gains more of them.
    outlived_backward: bool  # A backward pass has come and gone since its oldest block was made.
    also: str | None  # Another reference, if that keeps most of the same blocks.
    tensors_beside: frozenset[str]  # These variables of its function were seen to be tensors.
    is_on_host: bool  # The job runs on the CPU.

    @property
    def name(self) -> str:
        return self.holder.variable


def blocks_of(walk: Walk, first_number: int = 0) -> pl.DataFrame:
    """Returns a row for each block that a walk found. Its holders are numbered from `first_number`."""
    holders = [walk.holders[block.holder] for block in walk.blocks]
    columns = {name: [getattr(block, name) for block in walk.blocks] for name in _BLOCK_COLUMNS}
    columns |= {name: [getattr(holder, name) for holder in holders] for name in _HOLDER_COLUMNS}
    columns["size"] = [block.bytes for block in walk.blocks]
    columns["holder"] = [block.path or holder.path for block, holder in zip(walk.blocks, holders, strict=True)]
    columns["weight_role"] = [holder.role for holder in holders]
    columns["number"] = [first_number + block.holder for block in walk.blocks]
    return pl.DataFrame(columns, _WALKED).unique("address", keep="first", maintain_order=True)


def account_of(blocks: pl.DataFrame, found: Sequence[WalkedHolder], total: int, count: int = 0) -> tuple[Holder, ...]:
    """Sums blocks by holder, largest first. One more sum, with no path, makes up `total` bytes and `count` blocks."""
    if "passes_before" not in blocks.columns:
        blocks = blocks.with_columns(passes_before=pl.lit(None, pl.Int64))

    def if_alike(name: str) -> pl.Expr:
        return pl.when(pl.col(name).n_unique() == 1).then(pl.col(name).first()).alias(name)

    sums = blocks.group_by("holder", "function", "weight_role", "holds", maintain_order=True).agg(
        SIZE.sum(),
        if_alike("shape"),
        if_alike("dtype"),
        count=pl.len(),
        number=pl.first("number"),
        used=pl.when(_IS_VIEW.all()).then(pl.sum("used_bytes")),
        shared=SIZE.filter("is_shared").sum(),
        per_pass=pl.when(PASSES >= LEAST_PASSES, ~(IS_OF_A_MODEL | pl.col("is_in_model")).any()).then(
            SIZE.sum() // PASSES
        ),
    )
    sums = sums.sort("size", descending=True, maintain_order=True)
    rows = [
        Holder(
            row["holder"],
            row["size"],
            row["count"],
            None if row["shape"] is None else tuple(row["shape"]),
            row["dtype"],
            found[row["number"]],
            row["used"],
            row["shared"],
            row["per_pass"],
        )
        for row in sums.head(_MOST_LISTED).iter_rows(named=True)
    ]
    if (others := sums[_MOST_LISTED:]).height:
        rows.append(Holder(_OTHERS, bytes_of(others), int(others["count"].sum())))
    if (rest := total - bytes_of(blocks)) > 0:
        rows.append(Holder(None, rest, max(0, count - blocks.height)))
    return tuple(sorted(rows, key=lambda row: -row.size))


class WalkedBlocks:
    """The recorder's walks, joined to a device's table.

    A walk's block is the row that was alive at the time of the walk with the same address and size.
    """

    def __init__(self, walks: Sequence[Walk], table: pl.DataFrame, lifetimes: Lifetimes, steps: Steps) -> None:
        # Where walks disagree about a block, that of the last failure says most.
        self.walks = sorted(walks, key=lambda walk: -walk.time_ns if walk.failure else 0)
        self._table, self._lifetimes, self._steps = table, lifetimes, steps
        self._holders = [holder for walk in self.walks for holder in walk.holders]

    def main_holder(self, blocks: pl.DataFrame) -> WalkedHolder:
        """Returns the holder of most of the bytes of `blocks`, which come from `named`."""
        return self._holders[int(blocks.group_by("number").agg(SIZE.sum()).sort(-SIZE, "number")["number"][0])]

    def _instant_of(self, time_ns: int) -> int:
        return min(instant_of(time_ns, self._lifetimes.events["time_ns"]), self._lifetimes.events.height - 1)

    @cached_property
    def _by_walk(self) -> list[pl.DataFrame]:
        named, first_number = [], 0
        for walk in self.walks:
            alive = self._table.filter(live_at(self._instant_of(walk.time_ns)) & ~pl.col("failed"))
            blocks = blocks_of(walk, first_number)
            named.append(alive.select("row", "address", "size").join(blocks, on=["address", "size"]).sort("row"))
            first_number += len(walk.holders)
        return named

    @cached_property
    def names(self) -> pl.DataFrame:
        """The walks' columns for each block that they found, with its `row` in the table."""
        nothing = _WALKED.to_frame().with_columns(row=pl.lit(0, self._table.schema["row"]))
        names = pl.concat([nothing, *self._by_walk], how="diagonal").drop("address", "size")
        return names.unique("row", keep="first", maintain_order=True)

    def named(self, rows: pl.DataFrame, names: pl.DataFrame | None = None) -> pl.DataFrame:
        """Returns those of the table's `rows` that a walk found, with the walks' columns added.

        It also adds `passes_before`: the number of forward passes that had begun when the block was made.
        """
        starts = pl.lit(pl.Series(self._steps.starts(phases.FORWARD), dtype=pl.Int64))
        rows = rows.with_columns(passes_before=pl.when(RECORDED).then(starts.search_sorted(pl.col("born"), "right")))
        return rows.join(self.names if names is None else names, on="row", maintain_order="left")

    def holders_at(self, instant: int, names: pl.DataFrame | None = None) -> tuple[Holder, ...]:
        """Returns the live bytes by holder, or nothing if the walks name none of them, or more than is allocated."""
        live = self._table.filter(live_at(instant) & ~pl.col("failed"))
        named, total = self.named(live, names), self._lifetimes.allocated_at(instant)
        return account_of(named, self._holders, total, live.height) if 0 < bytes_of(named) <= total else ()

    def holders_at_fullest_walk(self) -> tuple[Holder, ...]:
        """Returns the holders at the walk that named most. That at a job's exit misses its functions' variables."""
        if not self.walks:
            return ()
        walk, names = max(zip(self.walks, self._by_walk, strict=True), key=lambda pair: bytes_of(pair[1]))
        return self.holders_at(self._instant_of(walk.time_ns), names.drop("address", "size"))

    def main_variable(self, rows: pl.DataFrame) -> HoldingVariable | None:
        """Returns the variable outside any model that holds most of the bytes of the table's `rows`."""
        if not self.walks:
            return None
        named = self.named(rows).filter(~pl.col("is_in_model"), pl.col("reach") == holder_kinds.NAMED)
        if named.is_empty():
            return None
        sizes = named.with_columns(total=SIZE.sum().over("variable", "function"))
        variable, function = sizes.sort(-pl.col("total"), "row").select("variable", "function").row(0)
        is_own = (pl.col("variable") == variable) & pl.col("function").eq_missing(function)
        own, size = named.filter(is_own), bytes_of(named.filter(is_own))
        tests = {Keeps.GRAPHS: IS_GRAPH, Keeps.VIEWS: _IS_VIEW, Keeps.MODELS: IS_OF_A_MODEL}
        keeps = next((kind for kind, test in tests.items() if 2 * bytes_of(own.filter(test)) > size), None)
        # A running total is made anew in each pass, so its own tensor may not be among `rows`.
        shapes = self.names.filter(is_own, pl.col("holds") == holder_kinds.TENSORS)["shape"].drop_nulls()
        holder, tensors, oldest = self.main_holder(own), own.filter(~IS_GRAPH), min(own["born"])
        return HoldingVariable(
            holder=holder,
            passes=own.select(PASSES).item(),
            keeps=keeps or Keeps.TENSORS,
            is_scalar=len(shapes) > 0 and all(set(shape) <= {1} for shape in shapes.to_list()),
            own_tensors_grow=_OWN_TENSORS_DIVISOR * bytes_of(tensors) > size and tensors.select(PASSES).item() > 1,
            outlived_backward=any(start > oldest for start in self._steps.starts(phases.BACKWARD)),
            also=holder.also if 2 * bytes_of(own.filter("is_shared")) > size else None,
            is_on_host=self.walks[0].device == "cpu",
            tensors_beside=frozenset(
                one.path for one in self._holders if one.function == function and one.holds == holder_kinds.TENSORS
            ),
        )
