"""Which plots a run or a diff has the evidence for, and one picture of them all."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracekit.comparison import Comparison
from tracekit.history import History
from tracekit.ranks import shown_devices
from tracekit.report.files import writing
from tracekit.report.html import headline
from tracekit.report.layout import Block
from tracekit.report.palette import INK
from tracekit.report.plots import bars, segments, timeline, waterfall
from tracekit.report.plots.style import WIDTH, plain
from tracekit.run import Run
from tracekit.segments import segments_at

TIMELINE = "Memory by category"
_DPI = 130
# With a fixed salt and no date, one input always gives the same SVG.
_STYLE = ["default", {"svg.hashsalt": "tracekit"}]


class Panel(NamedTuple):
    name: str
    height: float
    draw: Callable[[Axes], None]


def of_run(run: Run, history: History | None) -> Iterator[Panel]:
    lead, devices = run.devices[0], shown_devices(run.devices)
    if lead.oom and (history is None or history.device is not lead or history.failure is None):
        yield Panel("Memory at the failure", 2.8, partial(bars.account, device=lead, found=lead.oom.account))
    if history and history.last >= 0:
        yield Panel(TIMELINE, timeline.HEIGHT, partial(timeline.draw, history=history))
    if history and history.failure is not None and (found := segments_at(history.memory, history.failure)):
        draw = partial(segments.draw, history=history, segments=found, instant=history.failure)
        yield Panel("Segments at the failure", segments.HEIGHT, draw)
    peaks = sum(device.peak is not None for device in devices)
    if peaks > 1 or (peaks and not lead.oom and (history is None or history.last < 0)):
        yield Panel("Each device at its peak", bars.HEIGHT, partial(bars.ranks, devices=devices))
    for device in devices:
        if time := device.steady_time:
            yield Panel("Step time by part", 2.6, partial(bars.step_time, device=device, time=time))
            break


def of_diff(comparison: Comparison) -> list[Panel]:
    """The side that changed comes first."""
    memory, time, panels = comparison.change.memory, comparison.change.time, []
    if memory:
        panels.append(Panel("Change in peak memory", waterfall.HEIGHT, partial(waterfall.memory, change=memory)))
    if time:
        panels.append(Panel("Change in step time", waterfall.HEIGHT, partial(waterfall.step_time, change=time)))
    return panels[::-1] if time and time.significant else panels


def picture(panels: Sequence[Panel], title: str = "", kind: str = "png") -> bytes:
    heights = [panel.height for panel in panels] or [0.8]
    # A user's matplotlibrc may ask for LaTeX or a dark background, which these pictures are not made for.
    with matplotlib.style.context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((WIDTH, sum(heights) + 0.4 * bool(title)), _DPI, layout="constrained")
        if title:
            figure.suptitle(plain(title, 105), x=0.005, ha="left", fontsize=12, fontweight="bold", color=INK)
        # Each in a figure of its own, so that one panel's long labels do not narrow the others.
        places = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for panel, place in zip(panels, places, strict=False):
            panel.draw(place.subplots())
        if not panels:
            places[0].text(0.005, 0.4, "The input has no memory history, peak or step time to draw.")
        buffer = io.BytesIO()
        figure.savefig(buffer, format=kind, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def write(panels: Iterable[Panel], blocks: Iterable[Block], path: Path) -> None:
    content = picture(list(panels), headline(blocks), path.suffix[1:].lower())
    with writing(path) as file:
        file.write(content)
