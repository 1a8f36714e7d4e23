"""What the shell offers for values that click cannot know. Each function imports only what it lists."""

from __future__ import annotations

from collections.abc import Iterable

import click
from click.shell_completion import CompletionItem


def gates(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Offers the gates that the command takes."""
    from tracekit.findings import catalogue
    from tracekit.gates.gate import MEASURES, REGRESSION, is_about_one_run

    limits = [f"{name}=" for name in MEASURES]
    if context.command.name == "diff":
        return _starting_with(typed, [*limits, REGRESSION, *catalogue()])
    return _starting_with(typed, [*limits, *(code for code, check in catalogue().items() if is_about_one_run(check))])


def topics(_context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Offers the findings, categories and rules that `explain` knows."""
    from tracekit.report import catalogue

    return _starting_with(typed, catalogue.topics())


def settings(_context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offers the keys of --set, with their help for the shells that show it."""
    from tracekit.settings import SETTINGS

    offered = _starting_with(typed, (f"{key}=" for key in SETTINGS))
    return [CompletionItem(word, help=SETTINGS[word.removesuffix("=")].help) for word in offered]


def gpus(_context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Offers the cards of --gpu."""
    from tracekit.gpus import GPU_NAMES

    return _starting_with(typed, GPU_NAMES)


def _starting_with(typed: str, words: Iterable[str]) -> list[str]:
    return sorted(word for word in words if word.startswith(typed))
