"""The strips above the page's timeline: what the job was doing, what the trace saw, the steps and their phases."""

from __future__ import annotations

from bisect import bisect_right
from typing import Any

from tracekit.report.palette import ACTIVITIES, PHASES, themed
from tracekit.runs.timeline import MemoryTimeline
from tracekit.vocabulary import phases
from tracekit.vocabulary.activities import NOUNS, OUTSIDE_TRAINING

STRIPS = ("activities", "traced", "steps", "phases")
_Stretch = dict[str, Any]
_PLAIN = "var(--grid)"
_PHASE_NAMES = {phases.SETUP: "set-up", phases.BETWEEN: "between steps"}
_INK_ON_OPTIMIZER = "#ffffff"  # That phase is dark in both themes.


def strips_of(history: MemoryTimeline) -> dict[str, list[_Stretch]]:
    return dict(zip(STRIPS, (_activities(history), _traced(history), _steps(history), _phases(history)), strict=True))


def _activities(history: MemoryTimeline) -> list[_Stretch]:
    return [
        {
            "start": start,
            "stop": stop,
            "name": NOUNS[activity],
            "colour": themed(str(activity.value), ACTIVITIES[activity]),
        }
        for start, stop, activity in history.activities
    ]


def _traced(history: MemoryTimeline) -> list[_Stretch]:
    """Marks what the trace saw of a snapshot's history. A trace's own history needs no mark."""
    seen = history.detail.places["born"].sort()
    if seen.is_empty() or history.memory.capture.contents.operator_clock:
        return []
    return [{"start": seen[0], "stop": seen[-1] + 1, "name": "traced", "colour": _PLAIN}]


def _steps(history: MemoryTimeline) -> list[_Stretch]:
    """Ends each step where the next begins, or where the job turns to something else."""
    breaks = [start for start, _, activity in history.activities if activity in OUTSIDE_TRAINING]
    edges = sorted([*breaks, *(start for start, _ in history.steps), history.last + 1])
    return [
        {"start": start, "stop": edges[bisect_right(edges, start)], "name": f"step {number}", "colour": _PLAIN}
        for start, number in history.steps
        if start <= history.last
    ]


def _phases(history: MemoryTimeline) -> list[_Stretch]:
    """Numbers the passes as a verdict does, as in "backward pass 2"."""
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
