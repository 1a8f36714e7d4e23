"""Blocks drawn for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

import click

from tracekit.prose import printable
from tracekit.report.blocks import Advice, Block, Headline, Notes, Table

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan", "good": "green"}
# This is chosen. It does not follow the terminal, so that a report reads the same wherever it is pasted.
_WIDTH = 110
# The longest built-in category, activation_gradient, has this length, so the tables of one screen line up.
_LABEL_WIDTH = 19
_ADVICE_LABEL_WIDTH = 11  # It holds "Won't help".


def render(blocks: Iterable[Block], colour: bool = False) -> str:
    """Returns the blocks as text, with a blank line between them."""
    screen: list[str] = []
    previous = None
    for block in blocks:
        if lines := [line.rstrip() for line in _lines(block)]:
            # A short finding's advice stays with it.
            joined = isinstance(block, Advice) and isinstance(previous, Headline)
            if screen and not joined:
                screen.append("")
            screen += lines
            previous = block
    text = "\n".join(screen)
    return text if colour else click.unstyle(text)


def _lines(block: Block) -> Iterator[str]:
    """Yields the coloured lines of one block."""
    if isinstance(block, Headline):
        title = click.style(printable(block.title), fg=_COLOURS[block.severity], bold=True)
        yield f"{title}  [{block.code}]" if block.code else title
        yield from (line for text in block.lines for line in _wrapped(text, "  ", "    "))
    elif isinstance(block, Advice):
        for index, (label, text) in enumerate(_advice(block)):
            lines = _wrapped(text, f"  {label:<{_ADVICE_LABEL_WIDTH}}  ", f"  {'':<{_ADVICE_LABEL_WIDTH}}  ")
            yield from (click.style(line, fg="green") if index == 0 else line for line in lines)
    elif isinstance(block, Notes):
        yield from (click.style(line, dim=True) for text in block.lines for line in _wrapped(text, "Note: ", "      "))
    elif block.rows:
        yield from _table(block)


def _table(table: Table) -> Iterator[str]:
    """Yields the lines of a table, with each column as wide as its widest cell.

    The columns are padded by hand, since importing a library for tables would noticeably slow a short command.
    """
    labels = [printable(row.label) for row in table.rows]
    label_width = max(_LABEL_WIDTH, *map(len, labels))
    rows = (table.header, *(row.cells for row in table.rows))
    grid = [[printable(cell) for cell in table.padded(cells)] for cells in rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]

    def line(label: str, cells: list[str], remark: str = "") -> str:
        figures = "  ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        return f"  {label:<{label_width}}  {figures}   {printable(remark)}".rstrip()

    if table.title:
        yield click.style(printable(table.title), bold=True)
    if table.header:
        yield click.style(line("", grid[0]), dim=True)
    for row, label, cells in zip(table.rows, labels, grid[1:], strict=True):
        yield click.style(line(label, cells, row.remark), bold=True) if row.strong else line(label, cells, row.remark)


def _wrapped(text: str, first: str, later: str) -> list[str]:
    """Wraps text, with `first` before its first line and `later` before the others. Paths and flags stay whole."""
    wrapper = textwrap.TextWrapper(_WIDTH, first, later, break_on_hyphens=False, break_long_words=False)
    return wrapper.wrap(printable(text))


def _advice(advice: Advice) -> list[tuple[str, str]]:
    lines = [(label, fix.claim) for label, fix in advice.labelled]
    return [*lines, ("Won't help", "; ".join(advice.wont_help))] if advice.wont_help else lines
