"""Blocks drawn as Markdown, for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from tracekit.report.layout import Advice, Block, Headline, Notes, Table
from tracekit.report.text import printable


def render(blocks: Iterable[Block]) -> str:
    return "\n\n".join(text for block in blocks if (text := "\n".join(_lines(block))))


def _plain(text: str) -> str:
    """No name from a capture becomes markup, a link or a mention. An underscore inside a word is inert."""
    escaped = re.sub(
        r"[\\`*\[\]<|~&$]|(?<!-)>|(?<!\w)_|_(?!\w)|__", lambda m: "".join(f"\\{c}" for c in m[0]), printable(text)
    )
    return re.sub(r"(@|#(?=\d)|:(?=//)|(?<=www)\.)", "\\1\u200b", escaped)


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Headline):
        yield f"{'####' if block.code else '###'} {_plain(block.title)}" + f" (`{block.code}`)" * bool(block.code)
        yield from (f"- {_plain(line)}" for line in block.lines)
    elif isinstance(block, Advice):
        yield from (f"- **{label}:** {_plain(text)}" for label, text in block.lines)
    elif isinstance(block, Notes):
        yield from (f"> {_plain(line)}  " for line in block.lines)
    elif block.rows:
        yield from _table(block)


def _table(table: Table) -> Iterator[str]:
    count = max(len(table.header), *(len(row.cells) for row in table.rows))

    def line(label: str, cells: Sequence[str], remark: str, mark: str = "") -> str:
        texts = [label, *cells, *[""] * (count - len(cells))]
        return (
            "| "
            + " | ".join([*(f"{mark}{_plain(t.strip())}{mark}" if t.strip() else "" for t in texts), _plain(remark)])
            + " |"
        )

    yield line(table.title, table.header, "")
    yield "|---|" + "--:|" * count + "---|"
    yield from (line(row.label, row.cells, row.remark, "**" * row.strong) for row in table.rows)
