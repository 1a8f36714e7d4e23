"""`tracekit.holders()`, which finds the Python references that hold the running process's tensors."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import polars as pl

from tracekit.evidence.walk import Walk
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.holders import account_of, blocks_of
from tracekit.parsers.sidecar import read_walk
from tracekit.report import terminal
from tracekit.report.blocks import Screen
from tracekit.report.export import json_documents, run_tables
from tracekit.report.screens import holders as holders_screen


class Holders:
    """What `holders` found. It refers to no tensor, so keeping it keeps no memory."""

    def __init__(self, walk: Walk, allocated: int) -> None:
        blocks = blocks_of(walk)
        self._walk = walk
        self._holders = account_of(blocks, walk.holders, max(allocated, bytes_of(blocks)))

    @cached_property
    def table(self) -> pl.DataFrame:
        """One row for each holder, largest first, with the columns of an analysis's `holders`."""
        return run_tables.holders_of(self._holders)

    def to_dict(self) -> dict[str, Any]:
        """The device, and its holders in the form that `oom.holders` has in the JSON."""
        return json_documents.holders_document(self._walk, self._holders)

    def _screen(self) -> Screen:
        return Screen(list(holders_screen.blocks(self._walk, self._holders)))

    def __repr__(self) -> str:
        return terminal.render(self._screen().everything())

    def _repr_html_(self) -> str:
        from tracekit.report import html

        return html.for_notebook(self._screen())


def holders(device: str | int | None = None) -> Holders:
    """Finds which of this process's references hold its tensors. It needs no recording, and works after an error too.

    It runs none of your code, allocates nothing on the GPU and keeps nothing alive.

    Args:
        device: Such as "cuda:1" or 1. By default the GPU on which the process has reserved most, or else the CPU.
    """
    from tracekit.record.holders.walk import walk_now

    document, allocated = walk_now(device)
    return Holders(read_walk(document), allocated)
