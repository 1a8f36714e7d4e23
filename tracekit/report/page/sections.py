"""What a page is made of: a header, the answer, and a few sections of panels. `assets/page.html` has the markup."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tracekit._version import __version__
from tracekit.device import Device
from tracekit.report import html
from tracekit.report.blocks import Screen, title_of
from tracekit.report.files import writing
from tracekit.report.page.bars import Chart
from tracekit.report.page.gauge import Gauge
from tracekit.report.page.header import Header
from tracekit.report.page.lines import LineChart
from tracekit.report.page.script import bundled
from tracekit.report.page.segments import SegmentChart
from tracekit.report.palette import ON_DARK

# A panel's content is stored by `key_of(device)`, or under this key if it is the same for every device.
EVERY_DEVICE = ""
# This is chosen to leave a page small enough to send by mail. All of a page's timelines share it.
TIMELINE_BYTES = 3_500_000


class Timelines(NamedTuple):
    payloads: Mapping[str, str]
    top: int  # All of a page's timelines are drawn on one scale.
    prefix: str = ""  # This sets their keys in the page's URL apart from those of another panel.
    opens_at: Literal["failure", "peak"] = "failure"


@dataclass(frozen=True)
class Panel:
    """A heading and one thing under it. `kind` names the macro of `assets/panels.html` that draws the `content`."""

    name: str
    kind: Literal["gauge", "bars", "bars_by_device", "lines", "segments", "explorer", "difference", "table", "tabs"]
    content: Gauge | Chart | LineChart | SegmentChart | Timelines | Mapping[str, str | Chart] | Sequence[Panel] | None
    remark: str = ""
    follows_device: bool = False  # It has a menu, and shows the device that is chosen there.

    @property
    def anchor(self) -> str:
        return _slug(self.name)


@dataclass(frozen=True)
class Section:
    """The panels under one link of the page's bar."""

    name: str
    panels: Sequence[Panel]
    remark: str = ""
    folded_under: str = ""  # Where nothing changed, this sentence says so, and the panels are folded away under it.

    @property
    def anchor(self) -> str:
        return _slug(self.name)


@dataclass(frozen=True)
class Page:
    header: Header
    screen: Screen
    picture: Panel | None  # It stands under the verdict, and backs it.
    sections: Sequence[Section]
    asides: Sequence[Panel] = ()  # These are folded away among the screen's details.
    devices: Sequence[Device] = ()  # These are in the menu.

    def write(self, path: Path) -> None:
        script = bundled()
        markup = html.fill(
            "page.html",
            page=self,
            title=title_of(self.screen.answer),
            outline=html.outline_of(self.screen),
            sections=[section for section in self.sections if section.panels],
            devices={key_of(device): device.label() for device in self.devices},
            on_dark=ON_DARK,
            version=__version__,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        with writing(path) as file:
            file.write(markup.encode())


def key_of(device: Device) -> str:
    """Returns a device's name in the page's URL, such as "rank-3-cuda-0"."""
    return _slug(device.label())


def table_panel(name: str, payload: str | None, remark: str = "") -> list[Panel]:
    """Returns the panel of a table that is about the whole run, or none for an empty table."""
    return [Panel(name, "table", {EVERY_DEVICE: payload}, remark)] if payload else []


def tabbed(name: str, panels: Sequence[Panel]) -> list[Panel]:
    """Returns one panel with a tab for each of these. A single one needs no tabs."""
    if len(panels) < 2:
        return list(panels)
    return [Panel(name, "tabs", panels, follows_device=any(panel.follows_device for panel in panels))]


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower())
