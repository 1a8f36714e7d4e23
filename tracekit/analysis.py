"""The library's entry point, and the object that it returns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.inputs import read_inputs
from tracekit.parsers import Progress
from tracekit.report.document import document
from tracekit.report.tables import allocations_table
from tracekit.report.terminal import render
from tracekit.rules.categories.custom import Rule, compile_rule, read_rules
from tracekit.run import Run, analyse_run

PathLike = str | os.PathLike[str]


class Analysis:
    """What `analyze` found. `print()` it for the command's report."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def allocations(self) -> pl.DataFrame:
        """One row per lifetime, for each device in the order of allocation."""
        return allocations_table(self._run)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit analyze --json` prints."""
        return document(self._run)

    def __str__(self) -> str:
        return render(self._run)

    def __repr__(self) -> str:
        titles = [finding.claim.title for finding in self._run.findings]
        return f"<Analysis {titles[0]!r}>" if titles else "<Analysis>"


def analyze(*paths: PathLike, rules: PathLike | Rule | Iterable[PathLike | Rule] = ()) -> Analysis:
    """Explains one run.

    Args:
        paths: Files or folders with its traces, snapshots, DeepSpeed config and logs.
        rules: Category rules of your own, tried in order before the built-in ones: `Rule` objects,
            or paths of TOML files.

    Raises:
        TracekitError: An input cannot be used.
    """
    if not paths:
        raise TypeError("analyze() needs at least one path")
    return Analysis(load_run(paths, [rules] if isinstance(rules, str | os.PathLike | Rule) else rules))


def load_run(paths: Sequence[PathLike], rules: Iterable[PathLike | Rule], progress: Progress | None = None) -> Run:
    custom = [rule for given in rules for rule in ([given] if isinstance(given, Rule) else read_rules(Path(given)))]
    inputs = read_inputs([Path(path).expanduser() for path in paths], progress)
    return analyse_run(inputs, [compile_rule(rule) for rule in custom])
