"""Graph profiles: DeepCompile's CSV, and the JSON of tracekit.profile_graph()."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import Annotated

import msgspec

from tracekit.errors import TracekitError
from tracekit.graph import Graph, Node
from tracekit.parsers.versions import check_version
from tracekit.record.formats import GRAPH_FORMAT, GRAPH_VERSION

_HEADER = re.compile(r'\s*"?node"?([,;\t])"?memory"?\1"?delta"?\1"?max_mem"?\s*\n')
_RANK = re.compile(r"mem_prof_r(\d{1,7})_")
_Bytes = Annotated[int, msgspec.Meta(gt=-(1 << 50), lt=1 << 50)]
_Ms = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]


class _Node(msgspec.Struct):
    name: str
    target: str
    change_bytes: _Bytes
    peak_bytes: _Bytes
    level_bytes: _Bytes
    output_bytes: _Bytes
    device_ms: _Ms
    wall_ms: _Ms


class _Profile(msgspec.Struct):
    device: Annotated[str, msgspec.Meta(pattern=r"^[a-z]+(:\d+)?$")]
    outside_torch_bytes: _Bytes
    nodes: Annotated[list[_Node], msgspec.Meta(min_length=1)]


def is_graph(opening: str) -> bool:
    return bool(_HEADER.match(opening) or re.search(rf'"format"\s*:\s*"{GRAPH_FORMAT}"', opening))


def read_graph(path: Path, text: str) -> Graph:
    header = _HEADER.match(text)
    return _deepcompile(path, text[header.end() :], header[1]) if header else _own(path, text)


def _own(path: Path, text: str) -> Graph:
    profile = check_version(path, text, GRAPH_VERSION, _Profile, "graph profile")
    nodes = tuple(
        Node(
            n.name,
            n.target,
            n.change_bytes,
            n.peak_bytes,
            max(0, n.level_bytes + n.peak_bytes),
            n.output_bytes,
            n.device_ms,
            n.wall_ms,
        )
        for n in profile.nodes
    )
    return Graph(path, nodes, profile.device, outside_torch=profile.outside_torch_bytes)


def _deepcompile(path: Path, body: str, delimiter: str) -> Graph:
    nodes, remedy = [], "Give the file as DeepCompile's MemoryProfilingInterpreter.dump() wrote it"
    rows = csv.reader(body.splitlines(), delimiter=delimiter)
    try:
        for name, *figures in filter(any, rows):
            after, change, peak = (round(float(figure)) for figure in figures)
            if not (0 <= after < 1 << 50 and 0 <= peak < 1 << 50 and abs(change) < 1 << 50):
                raise ValueError("a size is impossible")
            nodes.append(Node(name, None, change, max(0, peak - (after - change)), max(peak, after)))
    except (ValueError, OverflowError, csv.Error) as error:
        raise TracekitError(path, f"line {rows.line_num + 1} is not a node and three byte counts", remedy) from error
    if not nodes:
        raise TracekitError(path, "the graph profile lists no nodes", remedy)
    rank = _RANK.search(path.name)
    return Graph(path, tuple(nodes), rank=int(rank[1]) if rank else None)
