"""Blocks drawn for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

import click

from tracekit.prose import capitalised, printable
from tracekit.report.blocks import Advice, Block, Headline, Notes, Table, is_empty

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan", "good": "green"}
# This is chosen. It does not follow the terminal, so that a report reads the same wherever it is pasted.
_WIDTH = 110
# The longest built-in category has this length in words, so the tables of one screen line up.
_LABEL_WIDTH = 22
_FIX_INDENT, _CODE_INDENT = " " * 7, " " * 11


def render(blocks: Iterable[Block], colour: bool = False) -> str:
    """Returns the blocks as text, with a blank line between them."""
    screen: list[str] = []
    previous = None
    for block in blocks:
        if is_empty(block):
            continue
        if screen and not (isinstance(block, Notes) and isinstance(previous, Notes)):
            screen.append("")
        screen += [line.rstrip() for line in _lines(block)]
        previous = block
    text = "\n".join(screen)
    return text if colour else click.unstyle(text)


def _lines(block: Block) -> Iterator[str]:
    """Yields the coloured lines of one block."""
    if isinstance(block, Headline):
        yield from _headline(block)
    elif isinstance(block, Advice):
        yield from _advice(block)
    elif isinstance(block, Notes):
        lines = (
            line for text in block.lines for line in _wrapped(text, f"{block.label}: ", " " * (len(block.label) + 2))
        )
        yield from (click.style(line, dim=True) for line in lines)
    else:
        yield from _table(block)


def _headline(headline: Headline) -> Iterator[str]:
    title = click.style(printable(headline.title), fg=_COLOURS[headline.severity], bold=True)
    yield f"{title}  [{headline.code}]" if headline.code else title
    for text in headline.lines:
        yield from _wrapped(text, "  ", "    ")
    for text in headline.doubts:
        yield from (click.style(line, fg="yellow") for line in _wrapped(text, "  Caution: ", "    "))


def _advice(advice: Advice) -> Iterator[str]:
    for index, (label, fix) in enumerate(advice.labelled):
        claim = _wrapped(capitalised(fix.claim), f"  {label}".ljust(len(_FIX_INDENT)), _FIX_INDENT)
        yield from (click.style(line, fg=None if index else "green", bold=True) for line in claim)
        yield from _wrapped(fix.outcome, _FIX_INDENT, _FIX_INDENT)
        if fix.source:
            yield f"{_FIX_INDENT}at {printable(fix.source)}"
        for edit in fix.edits:
            yield from _wrapped(f"{edit.heading}:", _FIX_INDENT, _FIX_INDENT)
            # Code is never wrapped, so that it can be copied as it stands.
            yield from (click.style(_CODE_INDENT + printable(line), fg="cyan") for line in edit.code.split("\n"))
        for caveat in fix.caveats:
            yield from _wrapped(caveat, _FIX_INDENT, _FIX_INDENT)
    if advice.wont_help:
        yield from _wrapped("; ".join(advice.wont_help), "  Won't help: ", _FIX_INDENT)


def _table(table: Table) -> Iterator[str]:
    """Yields the lines of a table, with each column as wide as its widest cell."""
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
