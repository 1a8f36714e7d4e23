"""Tables and other data, packed as the page's script reads them."""

from __future__ import annotations

import base64
import gzip
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import polars as pl

from tracekit.report.labels import part_in_words, shown
from tracekit.report.page.columns import Columns
from tracekit.report.palette import themed_colour_of
from tracekit.vocabulary import categories

_GZIP_LEVEL = 6  # This is zlib's own default. Python's, 9, is slower.
_MOST_ROWS = 20_000  # This is chosen to keep a page quick in a browser.
# In these columns, a module's figure is the sum of its submodules' and its own.
_ADDITIVE = ("device_ms", "backward_device_ms", "wall_ms", "backward_wall_ms", "allocated_bytes")
_OWN_CODE = "(its own code)"
_LEAST_MS = 0.005  # Less than this many milliseconds would be shown as zero.
_Row = dict[str, Any]
# The columns with these names hold identifiers, which a reader is given in words.
_IN_WORDS: dict[str, Callable[[str], str]] = {
    "category": categories.in_words,
    "part": part_in_words,
    "cause": part_in_words,
    "oom_cause": lambda cause: cause.replace("_", " "),
}


def pack(content: object) -> str:
    """Returns the content as JSON, gzipped and in base64, which `assets/script/payload.js` reads."""
    return base64.b64encode(gzip.compress(msgspec.json.encode(content), _GZIP_LEVEL, mtime=0)).decode()


def pack_table(frame: pl.DataFrame, columns: Columns) -> str | None:
    """Returns a frame's `columns` packed for the page, without those that are empty. An empty frame gives None."""
    if frame.is_empty():
        return None
    names = _informative_columns(frame, columns)
    rows = [_row(values) for values in frame.select(names).head(_MOST_ROWS).iter_rows(named=True)]
    return pack({"columns": [columns[name] for name in names], "rows": rows, "leftOut": frame.height - len(rows)})


def _row(values: dict[str, Any]) -> _Row:
    """Returns a row's cells, with a swatch for its category. In a diff, it says whether it changed."""
    in_words = [_IN_WORDS[name](value) if value and name in _IN_WORDS else value for name, value in values.items()]
    row: _Row = {"cells": [_cell(value) for value in in_words]}
    if values.get("category"):
        row["colours"] = [themed_colour_of(value) if name == "category" else None for name, value in values.items()]
    if values.get("delta_bytes") == 0 or abs(values.get("delta_ms", _LEAST_MS)) < _LEAST_MS:
        row["isUnchanged"] = True
    return row


def pack_module_tree(frame: pl.DataFrame, columns: Columns, names_of: Callable[[str], list[str]]) -> str | None:
    """Returns a table of modules packed as a tree. `names_of` turns a module's path into names, outermost first."""
    if frame.is_empty():
        return None
    names, kept = _informative_columns(frame, columns), frame.head(_MOST_ROWS)
    root: _Row = {}
    rows: dict[tuple[str, ...], _Row] = {(): root}
    for module, *figures in kept.select(names).iter_rows():
        path = tuple(names_of(module))
        for depth, name in enumerate(path, 1):
            if path[:depth] not in rows:
                rows[path[:depth]] = {"cells": [_cell(name), *[None] * len(figures)]}
                rows[path[: depth - 1]].setdefault("children", []).append(rows[path[:depth]])
        rows[path]["cells"][1:] = figures
    _open_outer_modules(root["children"])
    for row in rows.values():
        if "cells" in row and "children" in row:
            row["children"] += _own_code_row(row, names)
    left_out = frame.height - kept.height
    return pack({"columns": [columns[name] for name in names], "rows": root["children"], "leftOut": left_out})


def _open_outer_modules(siblings: Sequence[_Row]) -> None:
    """Makes the tree start open down to the first level at which several modules have submodules."""
    parents = [row for row in siblings if "children" in row]
    if len(parents) == 1:
        parents[0]["startsOpen"] = True
        _open_outer_modules(parents[0]["children"])


def _own_code_row(row: _Row, names: Sequence[str]) -> list[_Row]:
    """Returns a row for what a module did outside its submodules, if anything, so that the rows under it sum to it."""
    rests = [
        whole - sum(child["cells"][index] or 0 for child in row["children"])
        if name in _ADDITIVE and whole is not None
        else None
        for index, (name, whole) in enumerate(zip(names, row["cells"], strict=True))
    ]
    if all(abs(rest or 0) < _LEAST_MS for rest in rests):
        return []
    return [{"cells": [_OWN_CODE, *rests[1:]]}]


def _informative_columns(frame: pl.DataFrame, columns: Columns) -> list[str]:
    """Lists the columns that have a value, except a rank or a device that is the same throughout."""
    filled = [name for name in columns if name in frame.columns and frame[name].is_not_null().any()]
    return [name for name in filled if name not in ("rank", "device") or frame[name].n_unique() > 1]


def _cell(value: object) -> object:
    return "\n".join(map(shown, value.split("\n"))) if isinstance(value, str) else value
