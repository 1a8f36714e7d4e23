"""Graph profiles: DeepCompile's CSV, and the JSON of tracekit.profile_graph()."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import Annotated

import msgspec

from tracekit.errors import TracekitError
from tracekit.graph import Graph, Node
from tracekit.parsers.versions import check_version
from tracekit.record.formats import GRAPH_FORMAT, GRAPH_VERSION

# A spreadsheet may have put a few lines above the header, and changed its delimiter, quotes and case.
_HEADER = re.compile(
    r'(?i)(?:[^\r\n]{0,200}(?:\r\n|\r(?!\n)|\n)){0,5}? ?"?node"? ?([,;\t|]) ?"?memory"? ?\1 ?"?delta"? ?\1 ?"?max_mem"?'
    r"[ ,;\t]*(?:\r\n?|\n|$)"
)
_BYTE_COUNT = re.compile(r"-?\d{1,16}(\.0{1,2})?|-?\d(\.\d{1,20})?[eE]\+?\d{1,2}")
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
    return _deepcompile(path, text, header) if header else _own(path, text)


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


def _deepcompile(path: Path, text: str, header: re.Match[str]) -> Graph:
    nodes, remedy = [], "Give the file as DeepCompile's MemoryProfilingInterpreter.dump() wrote it"
    rows = csv.reader(io.StringIO(text[header.end() :], None), delimiter=header[1], skipinitialspace=True)
    try:
        for cells in filter(any, ([cell.strip() for cell in row] for row in rows)):
            name, *figures = cells[:4]
            # "1.024" or "1,024" would be a guess.
            if not all(map(_BYTE_COUNT.fullmatch, figures)) or any(cells[4:]):
                raise ValueError("not a byte count")
            after, change, peak = (round(float(figure)) for figure in figures)
            if not (0 <= after < 1 << 50 and 0 <= peak < 1 << 50 and abs(change) < 1 << 50):
                raise ValueError("a size is impossible")
            nodes.append(Node(name, None, change, max(0, peak - (after - change)), max(peak, after)))
    except (ValueError, csv.Error) as error:
        line = len(header[0].splitlines()) + rows.line_num
        raise TracekitError(path, f"line {line} is not a node and three plain byte counts", remedy) from error
    if not nodes:
        raise TracekitError(path, "the graph profile lists no nodes", remedy)
    rank = _RANK.search(path.name)
    return Graph(path, tuple(nodes), rank=int(rank[1]) if rank else None)
