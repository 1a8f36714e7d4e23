"""Blocks drawn as HTML, for the page and for notebooks. The markup is in the templates under `assets`."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.resources import files

import jinja2

from tracekit.privacy import shareable
from tracekit.report.blocks import Advice, Block, Headline, Notes
from tracekit.report.palette import themed_colour_of
from tracekit.vocabulary import categories


def asset(name: str) -> str:
    """Returns the text of a template, a style sheet or a script that ships with tracekit."""
    return (files("tracekit.report") / "assets" / name).read_text(encoding="utf-8")


def fill(template: str, **values: object) -> str:
    """Returns a template's markup. Each value is escaped, and its control characters are spelled out."""
    return _TEMPLATES.get_template(template).render(values)


def for_notebook(blocks: Iterable[Block]) -> str:
    """Returns the blocks with their own style sheet. No script is needed to read them."""
    return fill("notebook.html", blocks=blocks)


def _shareable_text(value: object) -> object:
    """Escapes a string's control characters and shortens its paths. Markup from a template is left alone."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return shareable(value)
    return value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(asset),
    autoescape=True,
    finalize=_shareable_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(asset=asset, themed_colour_of=themed_colour_of, built_in_categories=categories.MEANINGS)
_TEMPLATES.tests.update(
    headline=lambda block: isinstance(block, Headline),
    advice=lambda block: isinstance(block, Advice),
    notes=lambda block: isinstance(block, Notes),
)
