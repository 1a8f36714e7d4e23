"""What a reader sees and does on a page."""

import io
import re
from typing import NamedTuple
from urllib.parse import parse_qsl

import numpy as np
from matplotlib.image import imread

import tracekit
from tracekit.report.screens import run as run_screen

_ROWS = """rows => rows.map(row => [
    [...row.cells].map(cell => cell.textContent),
    [...row.cells].map(cell => cell.title ? Number(cell.title.split(" ")[0].replaceAll(",", "")) : null),
    Number(row.cells[0].style.getPropertyValue("--depth")),
])"""
_BOXES = """boxes => boxes.map(box => [
    box.title, Number(box.style.getPropertyValue("--row")), parseFloat(box.style.width) / 100,
])"""
_EDGES = "one => (({left, top, right, bottom}) => [left, top, right, bottom])(one.getBoundingClientRect())"
# A picture of the chart has only what the chart itself paints.
_CHART_ALONE = "body, .card { background: none !important; } nav, .tip { visibility: hidden; }"


class Row(NamedTuple):
    text: dict  # by the column's title
    bytes: dict  # likewise, for sizes
    depth: int

    @property
    def name(self):
        return next(iter(self.text.values()))


class Box(NamedTuple):
    title: str
    depth: int
    width: float


class Edges(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float


class Reader:
    def __init__(self, page):
        self.page = page

    def rows(self, within=".alive"):
        titles = self.page.locator(f"{within} thead th").all_text_contents()
        found = self.page.locator(f"{within} tbody tr:not(.frames)").evaluate_all(_ROWS)
        return [
            Row(dict(zip(titles, text, strict=True)), dict(zip(titles, sizes, strict=True)), depth)
            for text, sizes, depth in found
        ]

    def names(self, within=".alive"):
        return [row.name for row in self.rows(within)]

    def sizes(self, column="size"):
        """The outermost rows of what is alive."""
        return {row.name: row.bytes[column] for row in self.rows() if not row.depth}

    def open_every_row(self, within=".alive"):
        self.page.locator(within).evaluate(
            """table => {
                for (let shut; (shut = table.querySelector("[aria-expanded=false]")); ) shut.click();
            }"""
        )

    def bars(self, within):
        """The name and the figure of each bar."""
        rows = self.page.locator(f"{within} .bars tr")
        return [
            tuple(row)
            for row in rows.evaluate_all("all => all.map(({cells}) => [cells[0].textContent, cells[2].textContent])")
        ]

    def box(self, selector):
        """The edges of the first element that matches, in pixels."""
        return Edges(*self.page.locator(selector).first.evaluate(_EDGES))

    def switch(self, rank):
        self.page.locator("select").first.select_option(label=f"rank {rank}, cuda:0")
        self.page.wait_for_url(f"**device=rank-{rank}-*")

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def open_every_fold(self):
        self.page.locator("details").evaluate_all("all => all.forEach(fold => fold.open = true)")

    def boxes(self, within=".explorer"):
        return [Box(*box) for box in self.page.locator(f"{within} .boxes button").evaluate_all(_BOXES)]

    @property
    def chart(self):
        return self.page.locator(".chart svg").first

    def pixels(self, colour, across=(0, 1)):
        """Where the chart has a colour such as "#c1121f", within these shares of its width."""
        picture = imread(io.BytesIO(self.chart.screenshot(style=_CHART_ALONE, omit_background=True))) * 255
        differences = np.abs(picture - [*bytes.fromhex(colour[1:]), 255][: picture.shape[2]])
        rows, columns = np.nonzero((differences[..., :3] < 3).all(axis=2) & (differences[..., 3:] < 55).all(axis=2))
        first, last = (share * picture.shape[1] for share in across)
        return [(x, y) for x, y in zip(columns.tolist(), rows.tolist(), strict=True) if first <= x < last]

    @property
    def instant(self):
        return self.page.inner_text(".instant")

    @property
    def event(self):
        return int(re.search(r"event ([\d,]*\d)", self.instant)[1].replace(",", ""))

    @property
    def address(self):
        return dict(parse_qsl(self.page.evaluate("location.hash.slice(1)")))

    def click(self, share, **options):
        """Clicks the chart at a share of its width."""
        self.chart.click(position={"x": share * self.chart.bounding_box()["width"], "y": 250}, **options)

    def drag(self, first, last):
        self.chart.scroll_into_view_if_needed()
        box = self.chart.bounding_box()
        self.page.mouse.move(box["x"] + first * box["width"], box["y"] + 250)
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + last * box["width"], box["y"] + 250)
        self.page.mouse.up()

    def press(self, *keys):
        self.chart.focus()
        for key in keys:
            self.page.keyboard.press(key)


def as_read(sentence):
    """One of the product's sentences as a page shows it."""
    return sentence.replace("`", "").replace(" -> ", " → ").replace(" <- ", " ← ")


def screen_of(path):
    return run_screen.screen(tracekit.analyze(path, jobs=1)._run)


def children_of(rows):
    """Yields each row of a tree that has rows under it, with those rows."""
    for index, parent in enumerate(rows):
        children = []
        for row in rows[index + 1 :]:
            if row.depth <= parent.depth:
                break
            if row.depth == parent.depth + 1:
                children.append(row)
        if children:
            yield parent, children
