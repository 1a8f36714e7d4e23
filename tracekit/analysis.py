"""The library's view of one run."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.report import document, of_run, tables, terminal
from tracekit.rules.categories.custom import Rule, read_rules
from tracekit.run import Run, load_run
from tracekit.workers import Workers

PathLike = str | os.PathLike[str]
Rules = PathLike | Rule | Iterable[PathLike | Rule]


class Analysis:
    """What `analyze` found. `print()` it for the command's report. Tables are made on first use."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def allocations(self) -> pl.DataFrame:
        """One row per lifetime, for each device in the order of allocation."""
        return tables.allocations(self._run)

    @cached_property
    def operators(self) -> pl.DataFrame:
        """Time and memory by operator, with backward charged to its forward operator."""
        return tables.operators(self._run)

    @cached_property
    def modules(self) -> pl.DataFrame:
        """Time and memory by module, each including those inside it."""
        return tables.modules(self._run)

    @cached_property
    def timeline(self) -> pl.DataFrame:
        """Bytes by category after each of the allocator's events."""
        return tables.timeline(self._run)

    @cached_property
    def steps(self) -> pl.DataFrame:
        """Each steady step's time, by part."""
        return tables.steps(self._run)

    @cached_property
    def ranks(self) -> pl.DataFrame:
        """Each device's peak by category and step time by part."""
        return tables.ranks(self._run)

    @cached_property
    def findings(self) -> pl.DataFrame:
        """The findings, most important first."""
        return tables.findings(self._run)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit analyze --json` prints."""
        return document.run_document(self._run)

    def __str__(self) -> str:
        return terminal.render(of_run.blocks(self._run))

    def __repr__(self) -> str:
        titles = [finding.claim.title for finding in self._run.findings]
        return f"<Analysis {titles[0]!r}>" if titles else "<Analysis>"


def analyze(*paths: PathLike, rules: Rules = (), jobs: int | None = None, scheduler: str | None = None) -> Analysis:
    """Explains one run.

    Args:
        paths: Files or folders with its traces, snapshots, DeepSpeed config and logs, of any number of ranks.
        rules: Category rules of your own, tried in order before the built-in ones: `Rule` objects,
            or paths of TOML files.
        jobs: How many ranks to read at once, each in a process of its own. By default one per core, up to 8.
        scheduler: The address of a Dask scheduler whose workers read the ranks instead.

    Raises:
        TracekitError: An input cannot be used.
    """
    if not paths:
        raise TypeError("analyze() needs at least one path")
    return Analysis(load_run([Path(path).expanduser() for path in paths], load_rules(rules), Workers(jobs, scheduler)))


def load_rules(rules: Rules) -> list[Rule]:
    given = [rules] if isinstance(rules, str | os.PathLike | Rule) else rules
    return [rule for one in given for rule in ([one] if isinstance(one, Rule) else read_rules(Path(one)))]
