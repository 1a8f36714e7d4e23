"""The polars queries that turn batches of a trace's rows into tables, and read the JSON that is left in them."""

from __future__ import annotations

import polars as pl

from tracekit.evidence.capture import ALLOC, EVENTS, FREE, OOM
from tracekit.parsers.trace.stacks import BUILT_IN_PREFIX
from tracekit.parsers.trace.tables import RowBatch, SpanKind, Table
from tracekit.vocabulary.elements import ELEMENT_OF_SPELLING

# These are the columns of each kind of batch, as `tables.py` makes them.
_COMMON = {"name": pl.String, "ts": pl.String, "dur": pl.String, "args": pl.String}
_RAW_CALLS = {"name": pl.String, "thread": pl.UInt32, "ts": pl.Float64, "dur": pl.Float64}
_RAW_SPANS = {**_COMMON, "kind": pl.UInt8, "thread": pl.UInt32}
_RAW_GPU_WORK = {
    **_COMMON,
    "gpu": pl.UInt32,
    "stream": pl.UInt32,
    "is_kernel": pl.Boolean,
    "size": pl.Int64,
    "collective": pl.String,
    "group": pl.String,
    "group_size": pl.Int64,
}
_RAW_MEMORY = {
    "device": pl.String,
    "failed": pl.Boolean,
    "address": pl.UInt64,
    "size": pl.Int64,
    "ts": pl.String,
    "thread": pl.UInt32,
    "total_allocated": pl.Int64,
    "total_reserved": pl.Int64,
}
_SPANS = pl.Schema(
    {
        "name": pl.Categorical(),
        "kind": pl.UInt8(),
        "thread": pl.UInt32(),
        "link": pl.Int64(),  # an operator's sequence number, or a runtime call's correlation
        "shapes": pl.Categorical(),
        "element": pl.Categorical(),
        "causal": pl.Boolean(),
        "half_precision": pl.Boolean(),  # for a tracked operator whose inputs' types were recorded
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
    }
)

# These patterns search the JSON of args. The flag (?-u) keeps classes such as \d to ASCII, which is several
# times as fast.
_SEQUENCE = r'(?-u)"Sequence number"\s*:\s*"?(\d{1,18})'
_CORRELATION = r'(?-u)"correlation"\s*:\s*"?(\d+)'
_SHAPES = r'(?-u)"Input [Dd]ims"\s*:\s*(\[[\[\]\d,\s]*\])\s*(?:,\s*"|\})'
_COPIED_BYTES = r'(?-u)"bytes"\s*:\s*"?(\d{1,15})\b'
_ATTENTION = r"^aten::_scaled_dot_product_(?-u:\w)+_attention"
# Only these have their operands read, since reading every operator's would slow the parser.
_HAS_OPERANDS = (
    r"^aten::(mm|addmm|bmm|baddbmm|_addmm_activation|_scaled_mm|_convolution|convolution_backward)$"
    rf"|{_ATTENTION}|^(nccl|gloo|mpi|ccl|xccl|ucc):"
)
_FIRST_TYPE = r'(?-u)"Input type"\s*:\s*\[\s*"(?:c10::)?([\w ]+)"'
# In every fused attention operator, is_causal is the first flag after the dropout's probability.
_CAUSAL = r'(?-u)"0\.\d*"\s*,\s*(?:"\[[\w, .-]*\]"\s*,\s*)?"(True|False)"'
# Longer shapes are those of lists of tensors. The length is chosen to keep the table small.
_SHAPE_CHARACTERS = 402
_DIGITS_IN_64_BITS = 18
_NAME, _ARGS = pl.col("name"), pl.col("args")

# A base, a time and a duration must add up within 64 bits. Epoch nanoseconds pass this in the year 2064.
MAX_NS = 3 * 10**18


def query_for(batch: RowBatch) -> pl.LazyFrame:
    """Returns the query that makes a table of a batch. polars runs it without holding the GIL."""
    schema, finish = {
        Table.CALLS: (_RAW_CALLS, _finish_calls),
        Table.SPANS: (_RAW_SPANS, _finish_spans),
        Table.GPU_WORK: (_RAW_GPU_WORK, _finish_gpu_work),
        Table.MEMORY: (_RAW_MEMORY, _finish_memory),
    }[batch.table]
    plain = (pl.Series(name, batch.columns.get(name), schema[name]) for name in schema if name not in batch.texts)
    # Args may hold bytes that are no UTF-8, and all that is read of them is ASCII.
    texts = (pl.Series(name, [text.decode("latin-1") for text in parts]) for name, parts in batch.texts.items())
    split = [pl.lit(parts).str.split("\0").explode() for parts in texts]
    return finish(pl.DataFrame(list(plain)).lazy().with_columns(split))


def _finish_calls(calls: pl.LazyFrame) -> pl.LazyFrame:
    """Makes spans of Python calls. Built-in ones are left out, since no stack uses them."""
    calls = calls.filter(~_NAME.str.starts_with(BUILT_IN_PREFIX)).with_columns(ns_from_floats(pl.col("ts", "dur")))
    return _in_schema(_SPANS, _with_start_and_end(calls).with_columns(kind=SpanKind.PYTHON.value))


def _finish_spans(spans: pl.LazyFrame) -> pl.LazyFrame:
    """Reads the sequence numbers, correlation ids, shapes and types from the args of the host's spans."""
    kind, shapes, sequence = pl.col("kind"), pl.col("shapes"), pl.col("sequence")
    is_runtime = kind == SpanKind.RUNTIME.value
    spans = spans.with_columns(
        _ns_from_text(pl.col("ts", "dur")),
        shapes=pl.when(~is_runtime & (kind != SpanKind.PYTHON.value)).then(_ARGS).str.extract(_SHAPES),
        sequence=pl.when(kind=SpanKind.OPERATOR.value).then(_ARGS).str.extract(_SEQUENCE).cast(pl.Int64),
        link=_correlation(pl.when(is_runtime).then(_ARGS)),
    )
    has_shapes, tracked_args = shapes.str.len_bytes() <= _SHAPE_CHARACTERS, pl.when(sequence.is_not_null()).then(_ARGS)
    has_types = tracked_args.str.contains('"Input type"', literal=True)
    spans = _with_start_and_end(spans).with_columns(
        kind=pl.when(sequence.is_not_null()).then(SpanKind.TRACKED_OPERATOR.value).otherwise(kind),
        link=pl.coalesce(sequence, "link"),
        shapes=pl.when(has_shapes).then(shapes).str.replace_many(dict.fromkeys(" \t\r\n", "")),
        element=pl.when(has_shapes).then(_element_of(_NAME, _ARGS)),
        causal=pl.when(has_shapes).then(_is_causal(_NAME, _ARGS)),
        half_precision=pl.when(has_types).then(tracked_args.str.contains("c10::(BFloat16|Half)")),
    )
    return _in_schema(_SPANS, spans)


def _finish_gpu_work(work: pl.LazyFrame) -> pl.LazyFrame:
    copied = pl.when(~pl.col("is_kernel")).then(_ARGS).str.extract(_COPIED_BYTES).cast(pl.Int64)
    work = work.with_columns(
        _NAME.cast(pl.Categorical),
        _ns_from_text(pl.col("ts", "dur")),
        link=_correlation(_ARGS),
        size=pl.coalesce(copied, "size"),
    )
    return _with_start_and_end(work).drop("ts", "dur", "args")


def _finish_memory(events: pl.LazyFrame) -> pl.LazyFrame:
    size = pl.col("size")
    action = pl.when("failed").then(pl.lit(OOM)).when(size > 0).then(pl.lit(ALLOC)).otherwise(pl.lit(FREE))
    return _in_schema(EVENTS, events.with_columns(size.abs(), action=action, time_ns=_ns_from_text(pl.col("ts"))))


def _element_of(name: pl.Expr, args: pl.Expr) -> pl.Expr:
    """Gives the type of the first input, for the operators where it matters."""
    spelling = pl.when(name.str.contains(_HAS_OPERANDS)).then(args).str.extract(_FIRST_TYPE)
    return spelling.str.to_lowercase().replace_strict(ELEMENT_OF_SPELLING, default=None, return_dtype=pl.String)


def _is_causal(name: pl.Expr, args: pl.Expr) -> pl.Expr:
    """Tells for a fused attention operator whether it is causal, where that was recorded."""
    return pl.when(name.str.contains(_ATTENTION)).then(args).str.extract(_CAUSAL) == "True"


def _correlation(args: pl.Expr) -> pl.Expr:
    """Gives the id that ties a runtime call to its kernel. One that is too long for the column keeps its end."""
    return args.str.extract(_CORRELATION).str.tail(_DIGITS_IN_64_BITS).cast(pl.Int64)


def _with_start_and_end(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.with_columns(start_ns=pl.col("ts"), end_ns=pl.col("ts") + pl.col("dur").clip(0))


def _in_schema(schema: pl.Schema, rows: pl.LazyFrame) -> pl.LazyFrame:
    """Gives the rows the columns of `schema`. Those that they lack are null."""
    known = rows.collect_schema()
    return rows.select(
        (pl.col(name) if name in known else pl.lit(None)).cast(dtype).alias(name) for name, dtype in schema.items()
    )


def _ns_from_text(microseconds: pl.Expr) -> pl.Expr:
    """Converts microseconds, written as JSON, to nanoseconds. The result is null for what is no number, or absurd."""
    text = microseconds.str.strip_chars('"')
    exact = text.cast(pl.Decimal(38, 3), strict=False).to_physical().cast(pl.Int64, strict=False)
    # Older releases of polars read no exponent into a decimal.
    exact = exact.fill_null((text.cast(pl.Float64, strict=False) * 1000).round().cast(pl.Int64, strict=False))
    return pl.when(exact.is_between(-MAX_NS, MAX_NS)).then(exact)


def ns_from_floats(microseconds: pl.Expr) -> pl.Expr:
    """Converts microseconds to nanoseconds, for times that were small enough to be decoded as floats without loss."""
    whole = microseconds.floor()  # The fraction is taken apart, since the whole number times 1000 would be rounded.
    return whole.cast(pl.Int64) * 1000 + ((microseconds - whole) * 1000).round().cast(pl.Int64)
