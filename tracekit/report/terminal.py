"""Blocks drawn for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

import click

from tracekit.report.layout import Advice, Block, Headline, Notes, Table
from tracekit.report.text import printable

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan", "good": "green"}
_WIDTH = 110
_LABEL_WIDTH = 19


def render(blocks: Iterable[Block], colour: bool = False) -> str:
    text, previous = "", None
    for block in blocks:
        if lines := [line.rstrip() for line in _lines(block)]:
            # A short finding's advice stays with it.
            joined = isinstance(block, Advice) and isinstance(previous, Headline)
            text += "\n" * (0 if not text else 1 if joined else 2) + "\n".join(lines)
            previous = block
    return text if colour else click.unstyle(text)


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Headline):
        title = click.style(printable(block.title), fg=_COLOURS[block.severity], bold=True)
        yield f"{title}  [{block.code}]" if block.code else title
        yield from (line for text in block.lines for line in _wrapped(text, "  ", "    "))
    elif isinstance(block, Advice):
        for index, (label, text) in enumerate(block.lines):
            lines = _wrapped(text, f"  {label:<11}  ", " " * 15)
            yield from (click.style(line, fg="green") if index == 0 else line for line in lines)
    elif isinstance(block, Notes):
        yield from (click.style(line, dim=True) for text in block.lines for line in _wrapped(text, "Note: ", " " * 6))
    elif block.rows:
        yield from _table(block)


def _table(table: Table) -> Iterator[str]:
    labels = [printable(row.label) for row in table.rows]
    width = max(_LABEL_WIDTH, *map(len, labels))
    grid = [[printable(cell) for cell in cells] for cells in (table.header, *(row.cells for row in table.rows))]
    widths = [max(len(cells[i]) for cells in grid if i < len(cells)) for i in range(max(map(len, grid)))]

    def line(label: str, cells: list[str], remark: str = "") -> str:
        padded = [f"{cell:>{size}}" for cell, size in zip([*cells, *[""] * len(widths)], widths, strict=False)]
        return f"  {label:<{width}}  {'  '.join(padded)}   {printable(remark)}".rstrip()

    if table.title:
        yield click.style(printable(table.title), bold=True)
    if table.header:
        yield click.style(line("", grid[0]), dim=True)
    for row, label, cells in zip(table.rows, labels, grid[1:], strict=True):
        yield click.style(line(label, cells, row.remark), bold=True) if row.strong else line(label, cells, row.remark)


def _wrapped(text: str, first: str, later: str) -> list[str]:
    options = {"break_on_hyphens": False, "break_long_words": False}
    return textwrap.TextWrapper(_WIDTH, first, later, **options).wrap(printable(text))  # type: ignore[arg-type]
