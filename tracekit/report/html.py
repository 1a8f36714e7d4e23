"""Screens drawn as HTML, for the page and for notebooks. The markup is in the templates under `assets`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import filterfalse

import jinja2
from markupsafe import Markup, escape

from tracekit.privacy import shareable
from tracekit.report.blocks import Advice, Block, Headline, Notes, Screen, Table, is_empty
from tracekit.report.labels import plain, with_arrows
from tracekit.report.palette import themed_colour_of

_CODE = re.compile(r"`([^`]+)`")
_FILE_AND_LINE = re.compile(r"(\w{1,32}\.\w+:\d+)")


@dataclass
class Topic:
    """A headline with its tables and its advice, or a table that stands alone."""

    headline: Headline | None
    tables: list[Table] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)


@dataclass(frozen=True)
class Outline:
    """A screen's blocks, gathered by topic."""

    answer: list[Topic]
    explained_as: str | None  # `tracekit explain` says more of the answer under this name.
    also: list[Topic]  # These are the other findings that a reader of the answer should hear of.
    details: list[Topic]
    notes: list[str]


def outline_of(screen: Screen) -> Outline:
    also, details = [], []
    for topic in _topics(screen.details, titled_tables_stand_alone=True):
        if topic.headline and any(line.startswith(topic.headline.title) for line in screen.also):
            also.append(topic)
        else:
            details.append(topic)
    notes = [line for block in screen.everything() if isinstance(block, Notes) for line in block.lines]
    return Outline(_topics(screen.answer, titled_tables_stand_alone=False), screen.topic, also, details, notes)


def _topics(blocks: Iterable[Block], titled_tables_stand_alone: bool) -> list[Topic]:
    current = Topic(None)
    topics = [current]
    for block in filterfalse(is_empty, blocks):
        if isinstance(block, Headline):
            current = Topic(block)
            topics.append(current)
        elif isinstance(block, Advice):
            current.advice.append(block)
        elif isinstance(block, Table):
            if block.title and titled_tables_stand_alone:
                topics.append(Topic(None, [block]))
            else:
                current.tables.append(block)
    return [topic for topic in topics if topic.headline or topic.tables or topic.advice]


def for_notebook(screen: Screen) -> str:
    """Returns a screen with its own style sheet, and its details folded. No script is needed to read it."""
    return fill("notebook.html", outline=outline_of(screen))


def asset(name: str) -> str:
    """Returns the text of a template, a style sheet or a script that ships with tracekit."""
    return (files("tracekit.report") / "assets" / name).read_text(encoding="utf-8")


def fill(template: str, **values: object) -> str:
    """Returns a template's markup. Each value is escaped, and its control characters are spelled out."""
    return _TEMPLATES.get_template(template).render(values)


def _shareable_text(value: object) -> object:
    """Escapes a string's control characters and shortens its paths. Markup from a template is left alone."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return shareable(value)
    return value


def _prose(sentence: str) -> Markup:
    """Sets what stands between backticks as code, draws arrows, and keeps a line number with its file."""
    parts = []
    for index, part in enumerate(_CODE.split(shareable(sentence))):
        is_code = index % 2 == 1
        escaped = str(escape(part if is_code else with_arrows(part)))
        text = Markup(_FILE_AND_LINE.sub(r'<span class="place">\1</span>', escaped))
        parts.append(Markup("<code>{}</code>").format(text) if is_code else text)
    return Markup().join(parts)


def _code(source: str) -> Markup:
    """Keeps the line breaks of code, which in other text are spelled out."""
    return Markup("\n").join(shareable(line) for line in source.split("\n"))


def _capitalised(claim: str) -> str:
    """Gives a capital to a first word that is a plain word, and no name from the code."""
    return claim[0].upper() + claim[1:] if claim.partition(" ")[0].isalpha() else claim


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(asset),
    autoescape=True,
    finalize=_shareable_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(asset=asset, themed_colour_of=themed_colour_of)
_TEMPLATES.filters.update(prose=_prose, code=_code, plain=plain, capitalised=_capitalised)
