"""The device that graph profiles describe."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit import categories as cat
from tracekit.device import Device
from tracekit.graph import Graph
from tracekit.logged import Job
from tracekit.memory import Holder, Moment
from tracekit.settings import settings_from_job
from tracekit.timing import model as m
from tracekit.units import format_bytes, listed


def devices_from_graphs(graphs: Sequence[Graph], job: Job) -> list[Device]:
    """For each rank, the graph that goes highest."""
    by_rank: dict[int | None, list[Graph]] = {}
    for graph in sorted(graphs, key=lambda graph: -max(node.peak for node in graph.nodes)):
        by_rank.setdefault(graph.rank, []).append(graph)
    return [_device(found[0], found[1:], job) for found in by_rank.values()]


def _device(graph: Graph, others: Sequence[Graph], job: Job) -> Device:
    top = max(graph.nodes, key=lambda node: node.peak)
    before = graph.nodes[: graph.nodes.index(top) + 1]
    largest = sorted((node for node in before if node.change > 0), key=lambda node: -node.change)[:5]
    notes = ["DeepCompile's figures include memory outside PyTorch, and other processes'."]
    if graph.outside_torch is not None:
        notes = [f"Another {format_bytes(graph.outside_torch)} was in use outside PyTorch."] * bool(graph.outside_torch)
    if others:
        notes.append(
            f"{graph.path.name} goes higher than {listed([other.path.name for other in others])}, and was used."
        )
    peak = Moment(
        size=top.peak,
        by_category={cat.UNKNOWN: top.peak} if top.peak else {},
        inferred={},
        when=f"at node {top.name}",
        holders=tuple(Holder(node.name, cat.UNKNOWN, node.change, 1) for node in largest),
    )
    return Device(
        graph.rank,
        graph.device,
        settings_from_job(job),
        job,
        peak,
        time=_timing(graph),
        nodes=graph.nodes,
        notes=tuple(notes),
    )


def _timing(graph: Graph) -> m.Timing | None:
    by_operator: dict[tuple[str, str], float] = {}
    for node in graph.nodes:
        busy = node.device_ms or 0
        for part, length in ((m.COMPUTE, busy), (m.OTHER, max(0, (node.wall_ms or 0) - busy))):
            key = part, node.target or node.name
            by_operator[key] = by_operator.get(key, 0) + length
    step = {part: sum(ms for (owner, _), ms in by_operator.items() if owner == part) for part in (m.COMPUTE, m.OTHER)}
    return m.Timing((step,), by_operator, marked=False) if any(step.values()) else None
