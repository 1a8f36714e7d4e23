"""The figure that --plot writes: which plots a run or a diff has the evidence for, one above the other."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracekit.device import shown_devices
from tracekit.memory.segments import segments_at
from tracekit.report.blocks import Block, title_of
from tracekit.report.curves import curves_of
from tracekit.report.files import writing
from tracekit.report.palette import INK
from tracekit.report.plots import bars, segments, series, timeline, tuning, waterfall
from tracekit.report.plots.style import WIDTH, safe_text
from tracekit.runs.compare import ComparedRuns
from tracekit.runs.run import Run
from tracekit.runs.timeline import MemoryTimeline

if TYPE_CHECKING:
    from tracekit.runs.tuning import TuneAnswer

# These are chosen by eye. The heights are in inches.
_DPI = 130
_ACCOUNT_HEIGHT, _STEP_TIME_HEIGHT, _EMPTY_HEIGHT, _TITLE_HEIGHT = 2.8, 2.6, 0.8, 0.4
_TITLE_CHARACTERS = 105
# With a fixed salt and no date, one input always gives the same SVG.
_STYLE = ["default", {"svg.hashsalt": "tracekit"}]


class Panel(NamedTuple):
    """One plot of the figure: its height in inches, and how to draw it."""

    height: float
    draw: Callable[[Axes], None]


def of_run(run: Run, history: MemoryTimeline | None) -> Iterator[Panel]:
    """Yields the panels that a run has the evidence for. `history` is the timeline of its main device."""
    main_device, devices = run.devices[0], shown_devices(run.devices)
    if main_device.oom and (history is None or history.device is not main_device or history.failure is None):
        yield Panel(
            _ACCOUNT_HEIGHT,
            partial(bars.oom_account, device=main_device, account=main_device.oom.account),
        )
    if history and history.last >= 0:
        yield Panel(timeline.HEIGHT, partial(timeline.draw, history=history))
    if history and history.failure is not None and (found := segments_at(history.memory, history.failure)):
        yield Panel(segments.HEIGHT, partial(segments.draw, history=history, segments=found, instant=history.failure))
    if main_device.nodes and main_device.peak and main_device.peak.size:
        yield Panel(timeline.NODES_HEIGHT, partial(timeline.draw_nodes, nodes=main_device.nodes))
    peaks = sum(device.peak is not None for device in devices)
    if peaks > 1 or (peaks and not main_device.oom and not main_device.nodes and (history is None or history.last < 0)):
        yield Panel(bars.HEIGHT, partial(bars.ranks, devices=devices))
    for device in devices:
        if (time := device.steady_time) and len(time.breakdown) > 1:
            yield Panel(_STEP_TIME_HEIGHT, partial(bars.step_time, device=device, time=time))
            break
    for curves in curves_of(devices):
        yield Panel(series.HEIGHT, partial(series.draw, curves=curves))


def of_diff(comparison: ComparedRuns) -> list[Panel]:
    """Returns the waterfalls of a comparison. Time comes first if it changed beyond noise."""
    memory, time, panels = comparison.change.memory, comparison.change.time, []
    if memory:
        panels.append(Panel(waterfall.HEIGHT, partial(waterfall.memory, change=memory)))
    if time:
        panels.append(Panel(waterfall.HEIGHT, partial(waterfall.step_time, change=time)))
    return panels[::-1] if time and time.significant else panels


def of_tuning(answer: TuneAnswer) -> Panel:
    return Panel(tuning.HEIGHT, partial(tuning.draw, answer=answer))


def _render(panels: Sequence[Panel], title: str, kind: str) -> bytes:
    """Returns a PNG or SVG file with the panels one above the other."""
    heights = [panel.height for panel in panels] or [_EMPTY_HEIGHT]
    height = sum(heights)
    if title:
        height += _TITLE_HEIGHT
    # A user's matplotlibrc may ask for LaTeX or a dark background, which these pictures are not made for.
    with matplotlib.style.context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((WIDTH, height), _DPI, layout="constrained")
        if title:
            figure.suptitle(
                safe_text(title, _TITLE_CHARACTERS), x=0.005, ha="left", fontsize=12, fontweight="bold", color=INK
            )
        # Each panel is in a figure of its own, so that one panel's long labels do not narrow the others.
        places = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for panel, place in zip(panels, places, strict=False):
            panel.draw(place.subplots())
        if not panels:
            places[0].text(0.005, 0.4, "The input has no memory history, peak or step time to draw.")
        buffer = io.BytesIO()
        # A later plot replaces only a file that names tracekit as its maker.
        metadata = {"Date": None, "Creator": "tracekit"} if kind == "svg" else {"Software": "tracekit"}
        figure.savefig(buffer, format=kind, metadata=metadata)
    return buffer.getvalue()


def write(panels: Iterable[Panel], blocks: Iterable[Block], path: Path) -> None:
    """Writes the panels under the report's verdict, in the format that the path ends in."""
    content = _render(list(panels), title_of(blocks), path.suffix[1:].lower())
    with writing(path) as file:
        file.write(content)
