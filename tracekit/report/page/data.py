"""What the page's script reads: JSON, gzipped and in base64, which leaves no way for a name to become markup."""

from __future__ import annotations

import base64
import gzip
from typing import Any

import msgspec
import polars as pl

from tracekit import steps as s
from tracekit.attribution import Attribution
from tracekit.history import History
from tracekit.layers import layer_names
from tracekit.report.palette import PHASES, colour_of
from tracekit.report.text import printable
from tracekit.stacks import NO_STACK, Frame, Kind, is_user_code

_STRETCHES = 40_000
_FEWEST_STRETCHES = 100
_TABLE_ROWS = 20_000


def table(frame: pl.DataFrame) -> str:
    """Without the columns that say nothing."""
    empty = [name for name in frame.columns if frame[name].is_null().all()]
    alike = [name for name in ("rank", "device") if name in frame.columns and frame[name].n_unique() == 1]
    frame = frame.drop(*{*empty, *alike})
    rows = [
        ["\n".join(map(printable, cell.split("\n"))) if isinstance(cell, str) else cell for cell in row]
        for row in frame.head(_TABLE_ROWS).iter_rows()
    ]
    columns = [{"name": name, "kind": _kind(name, dtype)} for name, dtype in frame.schema.items()]
    return _packed({"columns": columns, "rows": rows, "leftOut": frame.height - len(rows)})


def _kind(name: str, dtype: pl.DataType) -> str:
    if not dtype.is_numeric():
        return "text"
    return "ms" if name.endswith("_ms") else "count" if name in ("rank", "step", "calls") else "bytes"


def timeline(history: History, budget: int, top: int | None = None) -> str:
    """Every instant if there is room, or else those that thinning keeps. Each one that is kept is exact."""
    blocks, stretches = _blocks(history), _STRETCHES
    while len(packed := _packed(_timeline(history, blocks, stretches, top))) > budget and stretches > _FEWEST_STRETCHES:
        stretches = min(stretches, history.last) * budget // (2 * len(packed)) + 1
    return packed


def _blocks(history: History) -> pl.DataFrame:
    memory = history.memory
    blocks = memory.table.filter(~pl.col("failed")).select("born", "released", "size", "category", "stack")
    context = Attribution(history.detail).context()
    named = context.select("born", "module").drop_nulls()
    if named.is_empty():
        passes = memory.steps.intervals.filter(phase=s.FORWARD)["micro_step"].to_list()
        named = layer_names(memory.table, memory.capture.stacks, passes)
    for more in (named, context.select("born", "operator")):
        blocks = blocks.join(more, on="born", how="left", maintain_order="left")
    # Backward has no Python stacks, and there a trace's operator is all that tells its blocks apart.
    return blocks.with_columns(pl.when(pl.col("stack") == NO_STACK).then("operator"))


def _timeline(history: History, blocks: pl.DataFrame, stretches: int, top: int | None) -> dict[str, Any]:
    rows, stacks, oom = history.thinned(stretches), history.memory.capture.stacks, history.device.oom
    events = pl.lit(rows["event"])
    # A block is alive from row `first` up to row `stop`. One that lives between two rows is never seen.
    seen = blocks.with_columns(
        first=events.search_sorted(pl.col("born"), "left").cast(pl.Int64),
        stop=events.search_sorted(pl.col("released"), "left").cast(pl.Int64),
    ).filter(pl.col("first") < pl.col("stop"))
    holder = ["category", "module", "stack", "operator"]
    holders = seen.select(holder).unique(maintain_order=True).with_row_index("holder")
    seen = seen.join(holders, on=holder, nulls_equal=True, maintain_order="left").sort("first", maintain_order=True)
    used = holders["stack"].unique().sort().to_list()
    frames = sorted({frame for stack in used for frame in stacks.stacks[stack]})
    times = rows["time_ns"]
    return {
        "events": _steps_of(rows["event"]),
        "microseconds": None if times.has_nulls() else _steps_of((times - times[0]) // 1000),
        "allocated": _steps_of(rows["allocated_bytes"]),
        "reserved": None if rows["reserved_bytes"].has_nulls() else _steps_of(rows["reserved_bytes"]),
        "categories": [
            {"name": name, "colour": colour_of(name), "levels": _steps_of(rows[name])} for name in history.categories
        ],
        "top": top or history.top,
        "ceilings": history.ceilings(),
        "phases": history.phases,
        "phaseColours": PHASES,
        "steps": history.steps,
        "peak": history.peak,
        "failure": history.failure,
        "request": oom.account.request if oom else None,
        "blocks": {
            "first": _steps_of(seen["first"]),
            "length": (seen["stop"] - seen["first"]).to_list(),
            "size": seen["size"].to_list(),
            "holder": seen["holder"].to_list(),
        },
        "holders": [[printable(one) if isinstance(one, str) else one for one in row[1:]] for row in holders.rows()],
        "stacks": {stack: (printable(stacks.site(stack) or ""), stacks.stacks[stack]) for stack in used},
        "frames": {frame: _frame(stacks.frames[frame]) for frame in frames},
    }


def _frame(frame: Frame) -> tuple[str, bool]:
    place = f"{frame.file}:{frame.line}" if frame.line else frame.file
    name = f"nn.Module: {frame.name}" if frame.kind is Kind.MODULE else frame.name
    return printable(f"{name}  {place}".rstrip()), is_user_code(frame)


def _steps_of(values: pl.Series) -> list[int]:
    """Differences repeat from one training step to the next, and so compress far better than levels."""
    return (values - values.shift(fill_value=0)).to_list()


def _packed(content: object) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode(content), 6, mtime=0)).decode()
