"""Blocks drawn as Markdown, for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from tracekit.privacy import shareable
from tracekit.prose import capitalised
from tracekit.report.blocks import Advice, Block, Headline, Notes, Screen, Table, is_empty
from tracekit.report.first_screen import MOST_NOTES

# An underscore inside a word is no markup, and nor is the > of an arrow.
_MARKUP = re.compile(r"[\\`*\[\]<|~&$]|(?<!-)>|(?<!\w)_|_(?!\w)|__")
# GitHub makes mentions and links of these, unless a zero-width space follows.
_AUTOLINK = re.compile(r"(@|#(?=\d)|:(?=//)|(?<=www)\.)")
# Only tracekit's own commands are set as code. Any other backtick may be from a capture, and is escaped.
_OWN_COMMAND = re.compile(r"(?<!`)(`(?:tracekit|record) [\w -]+`)(?!`)")
_LEAST_FENCE = 3


def render(blocks: Iterable[Block]) -> str:
    """Returns the blocks as Markdown, with a blank line between them."""
    return "\n\n".join("\n".join(_lines(block)) for block in blocks if not is_empty(block))


def render_folded(screen: Screen, opening: Sequence[Block], ending: str) -> str:
    """Returns the answer and its first notes, and the rest of the screen behind a fold."""
    shown = [*opening, *screen.answer, Notes(screen.also, "Also"), Notes(screen.notes[:MOST_NOTES])]
    rest = render([*screen.details, Notes(screen.notes[MOST_NOTES:])])
    fold = rest and f"<details><summary>Details</summary>\n\n{rest}\n\n</details>"
    return "\n\n".join(filter(None, [render(shown), fold, render([Notes([ending])])]))


def _escaped(text: str) -> str:
    """Escapes text, so that no name from a capture becomes markup, a link or a mention."""
    parts = _OWN_COMMAND.split(shareable(text))
    parts[::2] = map(_escaped_prose, parts[::2])
    return "".join(parts)


def _escaped_prose(text: str) -> str:
    escaped = _MARKUP.sub(lambda markup: "".join(f"\\{character}" for character in markup[0]), text)
    return _AUTOLINK.sub("\\1\u200b", escaped)


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Headline):
        if block.code:
            yield f"#### {_escaped(block.title)} (`{block.code}`)"
        else:
            yield f"### {_escaped(block.title)}"
        yield from (f"- {_escaped(line)}" for line in block.lines)
        yield from (f"- **Caution:** {_escaped(line)}" for line in block.doubts)
    elif isinstance(block, Advice):
        yield "\n\n".join(_paragraphs_of(block))
    elif isinstance(block, Notes):
        opening = "" if block.label == Notes.label else f"{block.label}: "
        yield from (f"> {opening}{_escaped(line)}  " for line in block.lines)
    else:
        yield from _table(block)


def _paragraphs_of(advice: Advice) -> Iterator[str]:
    for label, fix in advice.labelled:
        yield f"**{label}:** {_escaped(capitalised(fix.claim))}" + (
            f" ({_escaped(fix.outcome)})" if fix.outcome else ""
        )
        if fix.source:
            yield _fenced(fix.source)
        for edit in fix.edits:
            yield f"{_escaped(capitalised(edit.heading))}:\n{_fenced(edit.code)}"
        if fix.caveats:
            yield "\n".join(f"- {_escaped(caveat)}" for caveat in fix.caveats)
    if advice.wont_help:
        yield f"**Won't help:** {_escaped('; '.join(advice.wont_help))}"


def _fenced(code: str) -> str:
    """Returns a block of code, in a fence that is longer than any run of backticks inside it."""
    text = "\n".join(map(shareable, code.split("\n")))
    fence = "`" * max([_LEAST_FENCE, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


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
