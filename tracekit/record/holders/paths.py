"""The best path from a root to each object, and the holder that the path belongs to."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tracekit.record.holders.heap import Heap
from tracekit.record.holders.links import ANY_ITEM, DICT_KEY, VIEW_BASE, Link, Reference, Via, class_name, links_of
from tracekit.record.holders.roots import Reach, Root, has_users_class

# These are chosen on the scale of the roots' costs. A model's links to its own weights are free, so it names them.
_COSTS = {Via.SUBMODULE: 0, Via.PARAMETER: 0, Via.BUFFER: 0, Via.GRADIENT: 0, Via.CLOSURE: 8, Via.TRACEBACK: 20}
_USUAL_COST = 1
_PRIVATE_COST = 4
_LONGEST_PATH = 40
# From such a link on, a path only says where a tensor lies inside its holder.
_ENDS_OF_A_HOLDER = (Via.ITEM, Via.GRAPH, Via.TRACEBACK, Via.PARAMETER, Via.BUFFER)

Edge = tuple[int, int]  # The ids of what refers and of what is referred to. A root refers by its own id.


class Path(NamedTuple):
    """A way from a root to an object. Its first links name the holder, and the rest lead on inside that."""

    root: Root
    links: tuple[Link, ...]
    edge: Edge  # The reference that the holder would have to drop.
    inside_from: int | None = None  # The position of the first link that is inside the holder.

    def has(self, via: Via) -> bool:
        return any(link.via is via for link in self.links)

    def exact(self) -> str:
        """Returns the path of one tensor, such as `model.layers[3].fc.weight`."""
        return self.root.name + "".join(link.text for link in self.links)

    def general(self, stop: int | None = None) -> str:
        """Returns the path up to link `stop`, with [*] in place of each index that has many like it."""
        return self.root.name + "".join(map(_generalised, self.links[:stop]))


def _generalised(link: Link) -> str:
    is_numbered = link.via in (Via.ITEM, Via.SUBMODULE) and link.text.startswith("[")
    return ANY_ITEM if is_numbered else link.text


class PathFinder:
    """Searches the part of the heap that leads to blocks."""

    def __init__(
        self,
        heap: Heap,
        keys: Collection[int],
        native_links: Callable[[object], list[Reference]],
        sequence_number: Callable[[Any], int],
    ) -> None:
        """`native_links` gives the references that torch keeps in C++. `sequence_number` orders autograd's nodes."""
        self._heap, self._keys = heap, keys
        self._native_links, self._sequence_number = native_links, sequence_number
        self._links: dict[int, list[tuple[Link, int]]] = {}

    def links(self, key: int) -> list[tuple[Link, int]]:
        if key not in self._links:
            thing = self._heap.objects[key]
            found = links_of(thing, self._heap, self._keys, self._native_links(thing))
            self._links[key] = [(link, id(child)) for link, child in found]
        return self._links[key]

    def best_paths(self, roots: Iterable[Root], without: Collection[Edge] = ()) -> dict[int, Path]:
        """Returns each object's cheapest path, in the order of their costs. One through a graph is a last resort."""
        order = itertools.count()
        queue = [
            ((root.reach, False, root.cost), next(order), root.key, Path(root, (), (id(root), root.key)))
            for root in roots
            if (id(root), root.key) not in without
        ]
        heapq.heapify(queue)
        paths: dict[int, Path] = {}
        while queue and not self._heap.is_out_of_time():
            cost, _, key, path = heapq.heappop(queue)
            if key in paths:
                continue
            paths[key] = path
            reach, is_in_graph, so_far = cost
            for link, child in self.links(key):
                if child in paths or (key, child) in without:
                    continue
                if is_in_graph:
                    heapq.heappush(queue, (cost, next(order), child, path))
                    continue
                enters_graph = link.via is Via.GRAPH
                further = self._graph_cost(path.root, (key, child)) if enters_graph else so_far + _cost_of(link)
                longer = self._shortened(_extended(path, link, (key, child)), child)
                heapq.heappush(queue, ((reach, enters_graph, further), next(order), child, longer))
        return paths

    def _shortened(self, path: Path, key: int) -> Path:
        """Restarts the path as `(ClassName)` at an object of the user's class that only a library's internals reach."""
        if path.inside_from is not None or path.root.reach is not Reach.NAMED:
            return path
        is_obscure = not path.root.is_users or any(link.text.startswith("._") for link in path.links[:-1])
        if not is_obscure or not has_users_class(thing := self._heap.objects[key]):
            return path
        return Path(replace(path.root, name=f"({class_name(thing)})", is_users=True, call=None), (), path.edge)

    def _graph_cost(self, root: Root, edge: Edge) -> int:
        """Returns the cost of entering autograd's graph, which decides the tensor that a shared node is counted under.

        Of the user's own it is the oldest, since a newer one only keeps the node by way of that one. Among the
        variables of a model's calls it is the newest, so that the pass is one holder and not dozens.
        """
        # The edge leads from a tensor to its node, or from a node that a variable has to what that node holds.
        number = max(self._sequence_number(self._heap.objects[key]) for key in edge)
        return number if root.is_users and not root.is_in_model else (1 << 65) - number

    def reached_from(self, keys: Iterable[int], avoiding: Collection[int] = ()) -> set[int]:
        found = list(keys)
        seen = set(found)
        for key in found:
            fresh = {child for _, child in self.links(key) if child not in avoiding} - seen
            seen |= fresh
            found += fresh
        return seen


def _cost_of(link: Link) -> int:
    if link.via is Via.HIDDEN or link == DICT_KEY:
        return _PRIVATE_COST
    return _COSTS.get(link.via, _PRIVATE_COST if link.text.startswith("._") else _USUAL_COST)


def _extended(path: Path, link: Link, edge: Edge) -> Path:
    """Returns the path with one more link, and notes whether the holder ends there."""
    links: Sequence[Link] = path.links
    if link.via is Via.ATTRIBUTE and link in links:
        # A linked list or a tree repeats an attribute, and all its nodes are one holder.
        links = links[: links.index(link)]
    if link.via is Via.GRAPH and VIEW_BASE in links[-1:]:
        links = links[:-1]  # A view's own graph leads to that of its base.
    if link.text and len(links) < _LONGEST_PATH:
        links = (*links, link)
    if path.inside_from is not None:
        return Path(path.root, tuple(links), path.edge, min(path.inside_from, len(links)))
    if link.via is Via.GRAPH:
        return Path(path.root, tuple(links), path.edge, len(links) - 1)
    return Path(path.root, tuple(links), edge, len(links) - 1 if link.via in _ENDS_OF_A_HOLDER else None)
