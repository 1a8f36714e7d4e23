"""What a page is made of. `assets/page.html` has the markup of each kind of section."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tracekit._version import __version__
from tracekit.device import Device
from tracekit.report import html
from tracekit.report.blocks import Advice, Block, Table, title_of
from tracekit.report.page.bars import Chart
from tracekit.report.page.lines import LineChart
from tracekit.report.page.script import bundled
from tracekit.report.palette import ON_DARK

# A section's content is stored by `key_of(device)`, or under this key if it is the same for every device.
EVERY_DEVICE = ""
# This is chosen to leave a page small enough to send by mail. All of a page's timelines share it.
TIMELINE_BYTES = 3_500_000


class Timelines(NamedTuple):
    payloads: Mapping[str, str]
    top: int  # All of a page's timelines are drawn on one scale.
    prefix: str = ""  # This sets their keys in the page's URL apart from those of another section.
    opens_at: Literal["failure", "peak"] = "failure"


class Tables(NamedTuple):
    payloads: Mapping[str, str]


class Charts(NamedTuple):
    charts: Mapping[str, Chart]


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it."""

    name: str
    kind: Literal["explorer", "difference", "picture", "table", "bars", "lines", "blocks"]
    content: Timelines | Tables | Charts | LineChart | str | Sequence[Block] | None = None
    remark: str = ""
    follows_device: bool = False  # It shows the device that is chosen in the menu.
    opening: Sequence[Block] = ()  # These stand above the content.

    @property
    def anchor(self) -> str:
        return _slug(self.name)


def key_of(device: Device) -> str:
    """Returns a device's name in the page's URL, such as "rank-3-cuda-0"."""
    return _slug(device.label())


def table_section(name: str, payload: str | None, remark: str = "") -> list[Section]:
    """Returns the section of a table that is about the whole run, or none for an empty table."""
    return [Section(name, "table", Tables({EVERY_DEVICE: payload}), remark)] if payload else []


def chart_section(name: str, chart: Chart) -> Section:
    return Section(name, "bars", Charts({EVERY_DEVICE: chart}))


def assemble(
    inputs: str,
    blocks: Sequence[Block],
    pictures: Sequence[Section],
    tables: Sequence[Section],
    devices: Sequence[Device] = (),
) -> str:
    """Returns the whole page, with a menu of the `devices`.

    The verdict, the findings and their fixes come first. The rest of the blocks follow the pictures.
    """
    cut = max((index + 1 for index, block in enumerate(blocks) if isinstance(block, Advice)), default=len(blocks))
    details = []
    if any(
        block.rows if isinstance(block, Table) else isinstance(block, Advice) or block.lines for block in blocks[cut:]
    ):
        details.append(Section("Details", "blocks", blocks[cut:], _details_remark(devices)))
    script = bundled()
    return html.fill(
        "page.html",
        title=title_of(blocks),
        inputs=inputs,
        verdict=blocks[:cut],
        sections=[*pictures, *details, *tables],
        devices={key_of(device): device.label() for device in devices},
        on_dark=ON_DARK,
        version=__version__,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _details_remark(devices: Sequence[Device]) -> str:
    return f"Like the verdict, these are about {devices[0].label()}." if len(devices) > 1 else ""


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower())
