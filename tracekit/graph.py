"""A graph profile: an FX graph's nodes, each measured alone."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Node(NamedTuple):
    name: str
    target: str | None
    change: int  # in allocated bytes
    peak_above_start: int
    peak: int  # of the whole process while it ran
    output: int | None = None
    device_ms: float | None = None
    wall_ms: float | None = None


@dataclass(frozen=True)
class Graph:
    path: Path
    nodes: tuple[Node, ...]
    device: str = "cuda:0"
    rank: int | None = None
    outside_torch: int | None = None  # None where it is inside every figure, as in DeepCompile's
