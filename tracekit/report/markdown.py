"""Blocks drawn as Markdown, for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from tracekit.privacy import shareable
from tracekit.report.blocks import Advice, Block, Headline, Notes, Table

# An underscore inside a word is no markup, and nor is the > of an arrow.
_MARKUP = re.compile(r"[\\`*\[\]<|~&$]|(?<!-)>|(?<!\w)_|_(?!\w)|__")
# GitHub makes mentions and links of these, unless a zero-width space follows.
_AUTOLINK = re.compile(r"(@|#(?=\d)|:(?=//)|(?<=www)\.)")


def render(blocks: Iterable[Block]) -> str:
    """Returns the blocks as Markdown, with a blank line between them."""
    return "\n\n".join(text for block in blocks if (text := "\n".join(_lines(block))))


def _escaped(text: str) -> str:
    """Escapes text, so that no name from a capture becomes markup, a link or a mention."""
    escaped = _MARKUP.sub(lambda markup: "".join(f"\\{character}" for character in markup[0]), shareable(text))
    return _AUTOLINK.sub("\\1\u200b", escaped)


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Headline):
        if block.code:
            yield f"#### {_escaped(block.title)} (`{block.code}`)"
        else:
            yield f"### {_escaped(block.title)}"
        yield from (f"- {_escaped(line)}" for line in block.lines)
    elif isinstance(block, Advice):
        yield from (f"- **{label}:** {_escaped(fix.claim)}" for label, fix in block.labelled)
        if block.wont_help:
            yield f"- **Won't help:** {_escaped('; '.join(block.wont_help))}"
    elif isinstance(block, Notes):
        yield from (f"> {_escaped(line)}  " for line in block.lines)
    elif block.rows:
        yield from _table(block)


def _table(table: Table) -> Iterator[str]:
    yield _row(table.title, table.padded(table.header))
    yield "|---|" + "--:|" * table.columns + "---|"
    yield from (_row(row.label, table.padded(row.cells), row.remark, row.strong) for row in table.rows)


def _row(label: str, cells: Sequence[str], remark: str = "", strong: bool = False) -> str:
    """Returns one line of a table. A strong row is bold, apart from its remark."""
    texts = [_escaped(text.strip()) for text in (label, *cells)]
    if strong:
        texts = [f"**{text}**" if text else "" for text in texts]
    return f"| {' | '.join([*texts, _escaped(remark)])} |"
