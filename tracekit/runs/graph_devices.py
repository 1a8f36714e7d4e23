"""Devices made from graph profiles, which give the memory and time at each node of a model's graph."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit.device import Device
from tracekit.evidence.graph_profile import Graph
from tracekit.evidence.job import JobFacts
from tracekit.memory.graph_nodes import with_categories
from tracekit.memory.job_facts import stated_facts
from tracekit.memory.labelled import Moment
from tracekit.timing.step_time import Timing
from tracekit.vocabulary import categories, step_parts
from tracekit.vocabulary.note import Importance, NoteKind

_GRAPH_COUNTS_EVERYTHING = NoteKind("DeepCompile's figures include memory outside PyTorch, and other processes'.")
_OLDER_THAN_THE_GRAPH = NoteKind(
    "'Older than the capture' is what else the process held, such as an optimizer's state."
)
_WEIGHTS_BEFORE_THE_GRAPH = NoteKind(
    "'Older than the capture' is all that was held before the first node: weights, inputs and any optimizer's state."
)
_GRADIENTS_OF_A_GRAPH = NoteKind(
    "In a backward graph, the activation gradients include the weights' unreduced gradients.", Importance.ROUTINE
)
_OUTSIDE_THE_GRAPH = NoteKind("Another {size:bytes} was in use outside PyTorch.")
_HIGHEST_GRAPH = NoteKind("{name} goes higher than {others:list}, and was used.")


def devices_from_graphs(graphs: Sequence[Graph], facts: JobFacts) -> list[Device]:
    """Returns a device for each rank, made from its graph that goes highest."""
    by_rank: dict[int | None, list[Graph]] = {}
    for graph in sorted(graphs, key=lambda graph: -max(node.peak for node in graph.nodes)):
        by_rank.setdefault(graph.rank, []).append(graph)
    return [_device(found[0], found[1:], facts) for found in by_rank.values()]


def _device(graph: Graph, others: Sequence[Graph], facts: JobFacts) -> Device:
    nodes = with_categories(graph)
    top = max(nodes, key=lambda node: node.peak)
    notes = []
    if graph.outside_torch is None:
        notes.append(_GRAPH_COUNTS_EVERYTHING())
    elif graph.outside_torch:
        notes.append(_OUTSIDE_THE_GRAPH(size=graph.outside_torch))
    if others:
        notes.append(_HIGHEST_GRAPH(name=graph.path.name, others=tuple(other.path.name for other in others)))
    by_category = dict(top.at_peak or {})
    if categories.BEFORE_CAPTURE in by_category:
        notes.append(_OLDER_THAN_THE_GRAPH() if graph.is_named else _WEIGHTS_BEFORE_THE_GRAPH())
    if categories.ACTIVATION_GRADIENT in by_category and not graph.is_named:
        notes.append(_GRADIENTS_OF_A_GRAPH())
    guessed = {name: size for name, size in by_category.items() if name != categories.BEFORE_CAPTURE}
    peak = Moment(top.peak, by_category, inferred={} if graph.is_named else guessed, when=f"at node {top.name}")
    return Device(
        graph.rank,
        graph.device,
        stated_facts(facts),
        peak,
        time=_timing(graph),
        nodes=nodes,
        notes=tuple(notes),
    )


def _timing(graph: Graph) -> Timing | None:
    by_operator: dict[tuple[str, str], float] = {}
    for node in graph.nodes:
        busy = node.device_ms or 0
        for part, length in ((step_parts.COMPUTE, busy), (step_parts.OTHER, max(0, (node.wall_ms or 0) - busy))):
            key = part, node.target or node.name
            by_operator[key] = by_operator.get(key, 0) + length
    step = {
        part: sum(ms for (owner, _), ms in by_operator.items() if owner == part)
        for part in (step_parts.COMPUTE, step_parts.OTHER)
    }
    return Timing((step,), by_operator, marked=False) if any(step.values()) else None
