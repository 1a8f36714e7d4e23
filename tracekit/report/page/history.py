"""A device's history as `assets/script/timeline.js` reads it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import polars as pl

from tracekit.attribution.block_modules import BlockModules
from tracekit.evidence.stacks import Stacks, is_model_code, is_user_code
from tracekit.privacy import shareable, short_path
from tracekit.report.page.strips import strips_of
from tracekit.report.page.tables import packed
from tracekit.report.palette import themed_colour_of
from tracekit.runs.timeline import MemoryTimeline
from tracekit.vocabulary.frames import NO_SITE, NO_STACK, Frame, Kind

# These are chosen to keep a page quick in a browser. Thinning keeps up to three events of each stretch.
_STRETCHES = 40_000
_FEWEST_STRETCHES = 100
_PARTS_OF_A_HOME = len(PurePosixPath("/home/name").parts)
_HOLDER = ("category", "module", "isModuleInferred", "stack", "operator", "blamed", "reference")
_ONLY_LAYERS = "Layers are found from repetition. To name modules, record with `tracekit record --stacks`."


def pack_history(history: MemoryTimeline, context: pl.DataFrame, modules: BlockModules, budget: int) -> str:
    """Returns a timeline packed into about `budget` bytes. `context` and `modules` place its allocations.

    It has every instant if there is room, or else those that thinning keeps. Each one that is kept is exact.
    """
    blocks, landmarks, stretches = _blocks(history, context, modules), _landmarks(history), _STRETCHES
    landmarks["moduleRemark"] = "" if context["module"].is_not_null().any() else _ONLY_LAYERS
    while True:
        rows = history.thinned(stretches)
        holders = _holders(blocks, rows["event"], history.memory.capture.stacks, modules)
        payload = packed(landmarks | levels_of(rows, history.categories) | holders)
        if len(payload) <= budget or stretches <= _FEWEST_STRETCHES:
            return payload
        stretches = min(stretches, history.last) * budget // (2 * len(payload)) + 1


def levels_of(rows: pl.DataFrame, categories: list[str]) -> dict[str, Any]:
    """Returns what the chart draws of a table of levels."""
    times, reserved = rows["time_ns"], rows["reserved_bytes"]
    return {
        "events": _differences(rows["event"]),
        "microseconds": None if times.has_nulls() else _differences((times - times[0]) // 1000),
        "allocated": _differences(rows["allocated_bytes"]),
        "reserved": None if reserved.has_nulls() else _differences(reserved),
        "categories": [
            {"name": name, "colour": themed_colour_of(name), "levels": _differences(rows[name])} for name in categories
        ],
    }


def _landmarks(history: MemoryTimeline) -> dict[str, Any]:
    oom = history.device.oom
    return {
        **strips_of(history),
        "top": history.top,
        "ceilings": [{"name": name, "bytes": size} for name, size, _ in history.ceilings()],
        "peak": history.peak,
        "failure": history.failure,
        "request": oom.account.request if oom else None,
        "culprit": oom.culprit.name if oom and oom.culprit and oom.culprit.rows else None,
    }


def _blocks(history: MemoryTimeline, context: pl.DataFrame, modules: BlockModules) -> pl.DataFrame:
    """Returns each block's lifetime and size, with its reference, category, module and stack."""
    oom = history.device.oom
    blamed = pl.col("row").is_in(oom.culprit.rows if oom and oom.culprit else ())
    blocks = history.memory.table.filter(~pl.col("failed"))
    blocks = blocks.join(
        history.memory.walked.names.select("row", reference="holder"), "row", "left", maintain_order="left"
    )
    blocks = blocks.select("reference", "born", "released", "size", "category", "stack", blamed=blamed)
    for more in (modules.table.rename({"is_inferred": "isModuleInferred"}), context.select("born", "operator")):
        blocks = blocks.join(more, on="born", how="left", maintain_order="left")
    # Backward has no Python stacks, and there a trace's operator is all that tells its blocks apart.
    return blocks.with_columns(pl.when(pl.col("stack") == NO_STACK).then("operator"))


def _holders(blocks: pl.DataFrame, events: pl.Series, stacks: Stacks, modules: BlockModules) -> dict[str, Any]:
    """Returns the blocks that are alive at any of the `events`, and the modules, stacks and frames that they name."""
    # A block is alive from row `first` up to row `stop`. One that lives between two rows is never seen.
    seen = blocks.with_columns(
        first=pl.lit(events).search_sorted(pl.col("born"), "left").cast(pl.Int64),
        stop=pl.lit(events).search_sorted(pl.col("released"), "left").cast(pl.Int64),
    ).filter(pl.col("first") < pl.col("stop"))
    holders = seen.select(_HOLDER).unique(maintain_order=True).with_row_index("holder")
    seen = seen.join(holders, on=_HOLDER, nulls_equal=True, maintain_order="left").sort("first", maintain_order=True)
    paths = {path: number for number, path in enumerate(holders["module"].drop_nulls().unique(maintain_order=True))}
    used = holders["stack"].unique().sort().to_list()
    frames = sorted({frame for stack in used for frame in stacks.stacks[stack]})
    project = _project_root(stacks)
    return {
        "blocks": {
            "first": _differences(seen["first"]),
            "length": (seen["stop"] - seen["first"]).to_list(),
            "size": seen["size"].to_list(),
            "holder": seen["holder"].to_list(),
        },
        "holders": [_holder(row, paths) for row in holders.drop("holder").iter_rows(named=True)],
        "modules": [[shareable(name) for name in modules.names(path)] for path in paths],
        "stacks": {stack: _stack(stacks, stack) for stack in used},
        "frames": {frame: _frame(stacks.frames[frame], project) for frame in frames},
    }


def _holder(row: dict[str, Any], paths: Mapping[str, int]) -> dict[str, Any]:
    texts = {name: row[name] and shareable(row[name]) for name in ("operator", "reference")}
    return row | texts | {"module": paths.get(row["module"])}


def _stack(stacks: Stacks, stack: int) -> dict[str, Any]:
    """Returns a stack's site, all its frames, and the few that a flame graph shows at first."""
    site = stacks.site_frames(stack)[0]

    def is_telling(frame: Frame) -> bool:
        is_torch_call = frame.kind is Kind.OPERATOR or frame.kind is Kind.MODULE
        return frame == site or is_torch_call or is_user_code(frame) or is_model_code(frame)

    numbers = stacks.stacks[stack]
    brief = [number for number in numbers if is_telling(stacks.frames[number])]
    return {"site": shareable(stacks.site(stack) or NO_SITE), "all": numbers, "brief": brief}


def _project_root(stacks: Stacks) -> str | None:
    """Returns the folder of the job's script, or the one above it if the script's own code is there too."""
    own = [frames for stack in range(len(stacks.stacks)) if (frames := stacks.frames_of(stack, is_user_code))]
    if not own:
        return None
    folder = PurePosixPath(Counter(frames[-1].file for frames in own).most_common(1)[0][0]).parent
    files = {PurePosixPath(frame.file) for frames in own for frame in frames}
    has_siblings = any(file.is_relative_to(folder.parent) and not file.is_relative_to(folder) for file in files)
    # A folder near the root is a home or a mount point, and no project.
    return str(folder.parent if has_siblings and len(folder.parent.parts) > _PARTS_OF_A_HOME else folder)


def _frame(frame: Frame, project: str | None) -> dict[str, Any]:
    """Words a frame in full, briefly, and without what differs between two runs of one program."""
    name = f"nn.Module: {frame.name}" if frame.kind is Kind.MODULE else frame.name
    file = short_path(frame.file, project)
    place = f"{file}:{frame.line}" if frame.line else file
    words = {
        "text": f"{name}  {place}",
        "name": f"{frame.name}  {frame.place()}",
        "key": f"{frame.name}  {frame._replace(line=0).place()}",
    }
    return {"own": is_user_code(frame)} | {form: shareable(text.rstrip()) for form, text in words.items()}


def _differences(values: pl.Series) -> list[int]:
    """Returns each value less the one before.

    Differences repeat from one training step to the next, and so compress far better than levels.
    """
    return (values - values.shift(fill_value=0)).to_list()
