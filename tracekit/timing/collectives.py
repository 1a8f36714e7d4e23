"""The collectives of a trace: the kind of each, its size, and the bytes that it puts on the links between GPUs."""

from __future__ import annotations

import json
from contextlib import suppress
from math import prod

import polars as pl

from tracekit.evidence.capture import COLLECTIVE, GPU_WORK, table_of
from tracekit.evidence.spans import NAME, enclosing, named, outermost
from tracekit.frameworks.communication import WORDS_OF_KIND
from tracekit.vocabulary import collectives
from tracekit.vocabulary.elements import ELEMENT_BYTES

# These libraries move the data on the host's threads, so their spans are the collectives themselves.
_ON_HOST = r"^(gloo|mpi|ccl):"
# torch puts a span such as "nccl:all_reduce" around each launch, with the shapes of the message.
_BACKEND_SPAN = r"^(nccl|xccl|ucc|gloo|mpi|ccl):"
# A larger tensor than this can only come from a damaged trace.
_IMPOSSIBLE_ELEMENTS = 1 << 48


def host_collectives(spans: pl.DataFrame) -> pl.DataFrame:
    """Returns the collectives that ran on the host's threads, as gloo's do, as rows of `GPU_WORK` with no stream."""
    found = outermost(named(spans, _ON_HOST).drop_nulls("thread"))
    columns = {name: found[name] for name in ("name", "start_ns", "end_ns", "thread")}
    launch = dict.fromkeys(("launch_ns", "launched_ns"), found["start_ns"])
    return table_of(GPU_WORK, found.height, kind=[COLLECTIVE] * found.height, **columns, **launch)


def with_kind_and_size(work: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """Fills in each collective's kind (`collective`), its `size` where the kernel gave none, and its `bus_size`.

    `work` has the operator that launched each row as `call`, and that operator's `call_shapes`.
    """
    is_collective = pl.col("kind") == COLLECTIVE
    found = work.filter(is_collective)
    if found.is_empty():
        return work.with_columns(pl.col("collective").cast(pl.String), bus_size=pl.lit(None, pl.Float64))
    backend_spans = outermost(named(spans, _BACKEND_SPAN))
    found = enclosing(
        found, "launch_ns", backend_spans, backend_span=NAME, shapes=pl.col("shapes"), element=pl.col("element")
    )
    # NCCL runs an all-to-all as a kernel called SendRecv, so the kernel's name is asked last.
    kind = pl.coalesce(*map(_kind_in, ("collective", "backend_span", "call", "name")), pl.lit(collectives.OTHER))
    found = found.with_columns(collective=kind)
    # The backend's span of an all-gather has the shape of one shard. Only the operator has the whole output's.
    shapes = pl.when(collective=collectives.ALL_GATHER).then("call_shapes").otherwise("shapes").cast(pl.String)
    counts = {text: _count_elements(text) for text in found.select(shapes.drop_nulls().unique()).to_series()}
    width = pl.col("element").cast(pl.String).replace_strict(ELEMENT_BYTES, default=None, return_dtype=pl.Int64)
    size = shapes.replace_strict(counts, default=None, return_dtype=pl.Int64) * width if counts else None
    found = found.select("work_row", "collective", size=pl.coalesce("size", size))
    work = work.with_columns(pl.col("collective").cast(pl.String)).update(found, on="work_row")
    return work.with_columns(bus_size=pl.when(is_collective).then(pl.col("size") * _bus_factor()))


def _kind_in(column: str) -> pl.Expr:
    """Gives the kind of collective that the name in a column spells, or null."""
    text = pl.col(column).cast(pl.String).str.replace(r"[(<].*", "")
    kinds = WORDS_OF_KIND.items()
    return pl.coalesce(pl.when(text.str.contains(f"(?i){words}")).then(pl.lit(kind)) for kind, words in kinds)


def _count_elements(shapes: str) -> int | None:
    """Counts the elements of a call's first input, or returns None where that is a list whose shapes are not given."""
    with suppress(ValueError, LookupError, TypeError):
        first = json.loads(shapes)[0]
        if first and all(isinstance(length, int) for length in first) and prod(first) < _IMPOSSIBLE_ELEMENTS:
            return int(prod(first))
    return None


def _bus_factor() -> pl.Expr:
    """Gives the bytes that cross each link for one byte of the message, as nccl-tests counts them."""
    kind, others = pl.col("collective"), (pl.col("group_size") - 1) / pl.col("group_size")
    spread = kind.is_in([collectives.ALL_GATHER, collectives.REDUCE_SCATTER, collectives.ALL_TO_ALL])
    return pl.when(kind == collectives.ALL_REDUCE).then(2 * others).when(spread).then(others).otherwise(1.0)
