"""The interactive report: one HTML file with its style, script, pictures and data inside it."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl

from tracekit._version import __version__
from tracekit.comparison import Comparison
from tracekit.history import History, history_of
from tracekit.ranks import shown_devices
from tracekit.report import change_tables, html, tables
from tracekit.report import of_diff as diff_report
from tracekit.report import of_run as run_report
from tracekit.report.files import writing
from tracekit.report.layout import Advice, Block, Notes, Table
from tracekit.report.page import data
from tracekit.report.plots import sheet
from tracekit.run import Run
from tracekit.units import plural

_SCRIPTS = ("common.js", "table.js", "chart.js", "alive.js", "main.js")
_TIMELINES = 8
_TIMELINE_BYTES = 3_500_000  # for all of a page's together
_Section = tuple[str, str]  # a heading and its markup


def of_run(run: Run, main: History | None) -> str:
    devices = [device for device in shown_devices(run.devices) if device.footprint]
    payloads = {}
    # One rank's detail at a time, so that memory does not grow with their number.
    for device in devices[:_TIMELINES]:
        if history := main if main and main.device is device else history_of(run, device):
            payloads[device.label()] = data.timeline(history, _TIMELINE_BYTES // len(devices[:_TIMELINES]))
    sections = [("Memory over time", _explorer(payloads, len(devices)))] if payloads else []
    panels = [panel for panel in sheet.of_run(run, main) if panel.name != sheet.TIMELINE]
    # Operators and modules are much alike from rank to rank, so the page has those of the first device only.
    lead = run.devices[0]
    detail = main.detail if main and main.device is lead else run.detail_of(lead)
    operators, modules = tables.attributed(lead, detail)
    frames = {"Modules": modules, "Operators": operators, "Steps": tables.steps(run), "Findings": tables.findings(run)}
    frames |= {"Ranks": tables.ranks(run)} if len(shown_devices(run.devices)) > 1 else {}
    return _document(f"Input: {run.name}", list(run_report.blocks(run)), [*sections, *_pictures(panels)], frames)


def of_diff(comparison: Comparison) -> str:
    sections, memory = list(_pictures(sheet.of_diff(comparison))), comparison.change.memory
    devices = (memory.a, memory.b) if memory else (comparison.change.a, comparison.change.b)
    histories = [history_of(run, device) for run, device in zip(comparison.runs, devices, strict=True)]
    top = max((history.top for history in histories if history), default=0)  # one scale for both
    for side, history in zip("AB", histories, strict=True):
        if history:
            payload = data.timeline(history, _TIMELINE_BYTES // 2, top)
            sections.append((f"Memory over time in {side}", _explorer({history.device.label(): payload}, 1)))
    frames = {
        "Categories": change_tables.categories(comparison),
        "Allocation sites": change_tables.sites(comparison),
        "Parts of the step": change_tables.parts(comparison),
        "Operators": change_tables.operators(comparison),
    }
    return _document(diff_report.sides(comparison), list(diff_report.blocks(comparison)), sections, frames)


def write(page: str, path: Path) -> None:
    with writing(path) as file:
        file.write(page.encode())


def _explorer(payloads: Mapping[str, str], devices: int) -> str:
    scripts = "".join(
        f'<script type="application/octet-stream" data-device="{html.text(label)}">{payload}</script>'
        for label, payload in payloads.items()
    )
    left_out = f"{plural(devices - len(payloads), 'more device')} left out. Analyse a rank's own files to see it."
    return html.asset("explorer.html").replace("<!--data-->", scripts) + (
        html.render([Notes([left_out])]) if devices > len(payloads) else ""
    )


def _pictures(panels: Iterable[sheet.Panel]) -> Iterator[_Section]:
    for panel in panels:
        encoded = base64.b64encode(sheet.picture([panel])).decode()
        yield panel.name, f'<img alt="{panel.name}" src="data:image/png;base64,{encoded}">'


def _document(
    inputs: str, blocks: Sequence[Block], sections: list[_Section], frames: Mapping[str, pl.DataFrame]
) -> str:
    """The verdict, the findings and their fixes come first. The rest of the blocks follow the pictures."""
    cut = max((index + 1 for index, block in enumerate(blocks) if isinstance(block, Advice)), default=len(blocks))
    if any(block.rows if isinstance(block, Table) else block.lines for block in blocks[cut:]):
        sections = [*sections, ("Details", html.render(blocks[cut:]))]
    sections = sections + [
        (name, f'<div class="frame"><script type="application/octet-stream">{data.table(frame)}</script></div>')
        for name, frame in frames.items()
        if frame.height
    ]
    script = '"use strict";\n' + "\n".join(map(html.asset, _SCRIPTS))
    anchors = [name.lower().replace(" ", "-") for name, _ in sections]
    named = list(zip(anchors, sections, strict=True))
    return html.asset("page.html").format(
        title=html.text(html.headline(blocks)),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=html.asset("blocks.css") + html.asset("page.css"),
        links="".join(f'<a href="#{anchor}">{name}</a>' for anchor, (name, _) in named),
        inputs=html.text(inputs),
        verdict=html.render(blocks[:cut]),
        sections="\n".join(f'<section id="{anchor}"><h2>{name}</h2>{body}</section>' for anchor, (name, body) in named),
        version=__version__,
        script=script,
    )
