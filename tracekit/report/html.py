"""Blocks drawn as HTML, for the page and for notebooks. No script is needed to read them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from tracekit import categories as cat
from tracekit.report.layout import Advice, Block, Headline, Notes, Row, Table
from tracekit.report.palette import colour_of
from tracekit.report.text import printable


def asset(name: str) -> str:
    return (files("tracekit.report") / "assets" / name).read_text(encoding="utf-8")


def text(words: str) -> str:
    return escape(printable(words))


def headline(blocks: Iterable[Block]) -> str:
    return next((block.title for block in blocks if isinstance(block, Headline | Table) and block.title), "")


def render(blocks: Iterable[Block]) -> str:
    return '<div class="tracekit">' + "\n".join(piece for block in blocks for piece in _pieces(block)) + "</div>"


def for_notebook(blocks: Iterable[Block]) -> str:
    # The classes stop MathJax from typesetting what lies between two dollar signs.
    return f'<style>{asset("blocks.css")}</style><div class="tex2jax_ignore mathjax_ignore">{render(blocks)}</div>'


def _pieces(block: Block) -> Iterator[str]:
    if isinstance(block, Headline):
        code = f" <code>{text(block.code)}</code>" if block.code else ""
        lines = "".join(f"<p>{text(line)}</p>" for line in block.lines)
        yield f'<div class="headline {block.severity}"><h3>{text(block.title)}{code}</h3>{lines}</div>'
    elif isinstance(block, Advice):
        if block.lines:
            entries = "".join(f"<dt>{text(label)}</dt><dd>{text(words)}</dd>" for label, words in block.lines)
            yield f'<dl class="advice">{entries}</dl>'
    elif isinstance(block, Notes):
        yield from (f'<p class="note">Note: {text(line)}</p>' for line in block.lines)
    elif block.rows:
        yield from _table(block)


def _table(table: Table) -> Iterator[str]:
    width = max(len(table.header), *(len(row.cells) for row in table.rows))
    if table.title:
        yield f"<h4>{text(table.title)}</h4>"
    yield "<table>"
    if table.header:
        yield "<tr><th></th>" + "".join(f'<th class="figure">{text(name)}</th>' for name in table.header) + "</tr>"
    yield from (_row(row, width) for row in table.rows)
    yield "</table>"


def _row(row: Row, width: int) -> str:
    swatch = f'<span class="swatch" style="background:{colour_of(row.label)}"></span>' * (row.label in cat.MEANINGS)
    cells = "".join(f'<td class="figure">{text(cell)}</td>' for cell in [*row.cells, *[""] * width][:width])
    opening = '<tr class="strong">' if row.strong else "<tr>"
    label, remark = f'<td class="label">{swatch}{text(row.label)}</td>', f'<td class="remark">{text(row.remark)}</td>'
    return f"{opening}{label}{cells}{remark}</tr>"
