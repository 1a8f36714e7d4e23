"""The data of the page's timeline, as `assets/script/timeline.js` reads it: levels, strips, blocks and stacks."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import polars as pl

from tracekit.attribution.block_modules import BlockModules
from tracekit.evidence.graph_profile import Node
from tracekit.evidence.stacks import Stacks, is_model_code, is_user_code
from tracekit.memory.graph_nodes import levels_by_node
from tracekit.memory.levels import TOTALS
from tracekit.privacy import short_path
from tracekit.report.labels import shown
from tracekit.report.limits import Bounds
from tracekit.report.page.gauge import ELSEWHERE_COLOURS
from tracekit.report.page.tables import pack
from tracekit.report.palette import ACTIVITIES, PHASES, themed, themed_colour_of
from tracekit.runs.timeline import MemoryTimeline
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.activities import NOUNS, OUTSIDE_TRAINING
from tracekit.vocabulary.frames import NO_SITE, NO_STACK, Frame, Kind

# To keep a page quick, a long history is cut into this many stretches, and up to three events of each are kept.
_STRETCHES = 40_000
_FEWEST_STRETCHES = 100
_HOME_FOLDER_DEPTH = len(PurePosixPath("/home/name").parts)
# Blocks that agree in these columns form a group, which the script calls a holder. "blamed" marks the culprit's.
_GROUP_COLUMNS = ("category", "module", "isModuleInferred", "stack", "operator", "blamed", "reference")
_ONLY_LAYERS = "Layers are found from repetition. To name modules, record with `tracekit record --stacks`."

# The strips above the chart show what the job was doing, what the trace covers, the steps, and their phases.
_STRIPS = ("activities", "traced", "steps", "phases")
_Interval = dict[str, Any]
_NEUTRAL = "var(--grid)"
_PHASE_NAMES = {phases.SETUP: "set-up", phases.BETWEEN: "between steps"}
_INK_ON_OPTIMIZER = "#ffffff"  # That phase is dark in both themes.


def pack_history(
    history: MemoryTimeline, landmarks: dict[str, Any], context: pl.DataFrame, modules: BlockModules, budget: int
) -> str:
    """Returns a timeline packed into about `budget` bytes.

    It has every event if there is room, and otherwise a sample that keeps the extremes. The figures at each event that
    is kept are exact. `context` and `modules` give each allocation's operator and module.
    """
    blocks, stretches = _blocks(history, context, modules), _STRETCHES
    landmarks = landmarks | {"moduleRemark": "" if context["module"].is_not_null().any() else _ONLY_LAYERS}
    while True:
        rows = history.thinned(stretches)
        holders = _block_groups(blocks, rows["event"], history.memory.capture.stacks, modules)
        payload = pack(landmarks | _levels(rows, history.categories) | holders)
        if len(payload) <= budget or stretches <= _FEWEST_STRETCHES:
            return payload
        stretches = min(stretches, history.last) * budget // (2 * len(payload)) + 1


def pack_graph(nodes: Sequence[Node]) -> str:
    """Packs a graph profile as a timeline whose events are its nodes. It has no blocks, phases or failure."""
    levels, peaks = levels_by_node(nodes), [node.peak for node in nodes]
    return pack(
        {
            **_levels(levels, levels.columns[len(TOTALS) :]),
            **{name: [] for name in (*_STRIPS, "limits", "bands", "holders")},
            "nodes": [shown(node.name) for node in nodes],
            "top": max(peaks),
            "peak": peaks.index(max(peaks)),
            "failure": None,
            "blocks": {"first": []},
        }
    )


def _levels(rows: pl.DataFrame, category_names: list[str]) -> dict[str, Any]:
    """Returns the curves of the chart, from a table of the bytes in use after each event."""
    times, reserved = rows["time_ns"], rows["reserved_bytes"]
    return {
        "events": _delta_encoded(rows["event"]),
        "microseconds": None if times.has_nulls() else _delta_encoded((times - times[0]) // 1000),
        "allocated": _delta_encoded(rows["allocated_bytes"]),
        "reserved": None if reserved.has_nulls() else _delta_encoded(reserved),
        "categories": [
            {"name": categories.in_words(name), "colour": themed_colour_of(name), "levels": _delta_encoded(rows[name])}
            for name in category_names
        ],
    }


def landmarks_of(history: MemoryTimeline, bounds: Bounds, profiler_names: Mapping[int, str]) -> dict[str, Any]:
    """Returns what is drawn beside the curves: the strips, the limits, the peak and the failure.

    `profiler_names` has what the trace calls each step that it covers, by the step's number.
    """
    oom, shortage = history.device.oom, bounds.shortage
    strips = _activities(history), _traced(history), _steps(history, profiler_names), _phases(history)
    return {
        **dict(zip(_STRIPS, strips, strict=True)),
        "top": bounds.top,
        "limits": [limit._asdict() for limit in bounds.limits],
        "bands": [band._asdict() | {"colour": ELSEWHERE_COLOURS[band.name]} for band in bounds.bands],
        "peak": history.peak,
        "failure": history.failure,
        "request": shortage
        and {
            "size": shortage.request,
            "start": shortage.reserved,
            "end": shortage.reserved + shortage.wanted,
            "crossesLimit": shortage.missing > 0,
        },
        "hasCulprit": bool(oom and oom.culprit and oom.culprit.rows),
    }


def _activities(history: MemoryTimeline) -> list[_Interval]:
    return [
        {
            "start": start,
            "stop": stop,
            "name": NOUNS[activity],
            "colour": themed(str(activity.value), ACTIVITIES[activity]),
        }
        for start, stop, activity in history.activities
    ]


def _traced(history: MemoryTimeline) -> list[_Interval]:
    """Returns the part of a snapshot's history that the trace covers too. A trace's own history needs no mark."""
    seen = history.tables.places["born"].sort()
    if seen.is_empty() or history.memory.capture.contents.operator_clock:
        return []
    return [{"start": seen[0], "stop": seen[-1] + 1, "name": "traced", "colour": _NEUTRAL}]


def _steps(history: MemoryTimeline, profiler_names: Mapping[int, str]) -> list[_Interval]:
    """Returns the steps. Each ends where the next begins, or where the job turns to something other than training."""
    breaks = [start for start, _, activity in history.activities if activity in OUTSIDE_TRAINING]
    edges = sorted([*breaks, *(start for start, _ in history.steps), history.last + 1])
    return [
        {
            "start": start,
            "stop": edges[bisect_right(edges, start)],
            "name": str(number),
            "words": f"step {number} ({profiler_names[number]})" if number in profiler_names else f"step {number}",
            "colour": _NEUTRAL,
        }
        for start, number in history.steps
        if start <= history.last
    ]


def _phases(history: MemoryTimeline) -> list[_Interval]:
    """Returns the phases, with the passes numbered as in a verdict, such as "backward pass 2"."""
    found = []
    for start, stop, phase in history.phases:
        name, number = _PHASE_NAMES.get(phase, phase), max(history.memory.steps.at(start)[1], 0) + 1
        stretch = {"start": start, "stop": stop, "name": name, "number": number, "colour": themed(phase, PHASES[phase])}
        if phase in (phases.FORWARD, phases.BACKWARD) and history.memory.activities.at(start) not in OUTSIDE_TRAINING:
            stretch["words"] = f"{phase} pass {number}"
        if phase == phases.OPTIMIZER:
            stretch["ink"] = _INK_ON_OPTIMIZER
        found.append(stretch)
    return found


def _blocks(history: MemoryTimeline, context: pl.DataFrame, modules: BlockModules) -> pl.DataFrame:
    """Returns each block's lifetime and size, with its reference, category, module and stack."""
    oom = history.device.oom
    is_culprit = pl.col("row").is_in(oom.culprit.rows if oom and oom.culprit else ())
    blocks = history.memory.table.filter(~pl.col("failed"))
    blocks = blocks.join(
        history.memory.walked.names.select("row", reference="holder"), "row", "left", maintain_order="left"
    )
    blocks = blocks.select("reference", "born", "released", "size", "category", "stack", blamed=is_culprit)
    for more in (modules.table.rename({"is_inferred": "isModuleInferred"}), context.select("born", "operator")):
        blocks = blocks.join(more, on="born", how="left", maintain_order="left")
    # Backward has no Python stacks, and there a trace's operator is all that tells its blocks apart.
    return blocks.with_columns(pl.when(pl.col("stack") == NO_STACK).then("operator"))


def _block_groups(blocks: pl.DataFrame, events: pl.Series, stacks: Stacks, modules: BlockModules) -> dict[str, Any]:
    """Returns the blocks that are alive at any of the `events`, with their groups, modules, stacks and frames."""
    # A block is alive from row `first` up to row `stop`. One that lives between two rows is never seen.
    seen = blocks.with_columns(
        first=pl.lit(events).search_sorted(pl.col("born"), "left").cast(pl.Int64),
        stop=pl.lit(events).search_sorted(pl.col("released"), "left").cast(pl.Int64),
    ).filter(pl.col("first") < pl.col("stop"))
    holders = seen.select(_GROUP_COLUMNS).unique(maintain_order=True).with_row_index("holder")
    seen = seen.join(holders, on=_GROUP_COLUMNS, nulls_equal=True, maintain_order="left").sort(
        "first", maintain_order=True
    )
    paths = {path: number for number, path in enumerate(holders["module"].drop_nulls().unique(maintain_order=True))}
    used = holders["stack"].unique().sort().to_list()
    frames = sorted({frame for stack in used for frame in stacks.stacks[stack]})
    project = _project_root(stacks)
    return {
        "blocks": {
            "first": _delta_encoded(seen["first"]),
            "length": (seen["stop"] - seen["first"]).to_list(),
            "size": seen["size"].to_list(),
            "holder": seen["holder"].to_list(),
        },
        "holders": [_group(row, paths) for row in holders.drop("holder").iter_rows(named=True)],
        "modules": [[shown(name) for name in modules.names(path)] for path in paths],
        "stacks": {stack: _stack(stacks, stack) for stack in used},
        "frames": {frame: _frame(stacks.frames[frame], project) for frame in frames},
    }


def _group(row: dict[str, Any], paths: Mapping[str, int]) -> dict[str, Any]:
    texts = {name: row[name] and shown(row[name]) for name in ("operator", "reference")}
    return row | texts | {"module": paths.get(row["module"]), "category": categories.in_words(row["category"])}


def _stack(stacks: Stacks, stack: int) -> dict[str, Any]:
    """Returns a stack's site, all its frames, and the few that a flame graph shows at first."""
    site = stacks.site_frames(stack)[0]

    def is_brief(frame: Frame) -> bool:
        is_torch_call = frame.kind is Kind.OPERATOR or frame.kind is Kind.MODULE
        return frame == site or is_torch_call or is_user_code(frame) or is_model_code(frame)

    numbers = stacks.stacks[stack]
    brief = [number for number in numbers if is_brief(stacks.frames[number])]
    return {"site": shown(stacks.site(stack) or NO_SITE), "all": numbers, "brief": brief}


def _project_root(stacks: Stacks) -> str | None:
    """Returns the folder of the job's script, or its parent if the job runs code of its own from there too."""
    own = [frames for stack in range(len(stacks.stacks)) if (frames := stacks.frames_of(stack, is_user_code))]
    if not own:
        return None
    folder = PurePosixPath(Counter(frames[-1].file for frames in own).most_common(1)[0][0]).parent
    files = {PurePosixPath(frame.file) for frames in own for frame in frames}
    has_siblings = any(file.is_relative_to(folder.parent) and not file.is_relative_to(folder) for file in files)
    # A folder near the root is a home or a mount point, and no project.
    return str(folder.parent if has_siblings and len(folder.parent.parts) > _HOME_FOLDER_DEPTH else folder)


def _frame(frame: Frame, project: str | None) -> dict[str, Any]:
    """Returns a frame's `text` in full, its short `name`, and a `key` to match it in another run.

    The key has no line number, since an edit of the program moves lines.
    """
    name = f"nn.Module: {frame.name}" if frame.kind is Kind.MODULE else frame.name
    file = short_path(frame.file, project)
    place = f"{file}:{frame.line}" if frame.line else file
    words = {
        "text": f"{name}  {place}",
        "name": f"{frame.name}  {frame.place()}",
        "key": f"{frame.name}  {frame._replace(line=0).place()}",
    }
    return {"own": is_user_code(frame), "line": frame.line} | {
        form: shown(text.rstrip()) for form, text in words.items()
    }


def _delta_encoded(values: pl.Series) -> list[int]:
    """Returns each value minus the one before.

    Differences repeat from one training step to the next, and so compress far better than the values.
    """
    return (values - values.shift(fill_value=0)).to_list()
