"""Which objects refer to which, as the garbage collector sees it. No code of theirs runs."""

from __future__ import annotations

import gc
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import chain, compress, islice, repeat, starmap
from operator import is_not
from types import FrameType
from typing import Any

from tracekit.record.holders.frames import variables_of

# A reader gives the references of an object that keeps some of them in C++, where the collector cannot see.
Reader = Callable[[Any], list[object]]

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# A container this long is a data set more often than not. It is entered last, so that it cannot use up the limits.
_LONG_CONTAINER = 20_000
# Looking through so many items for those that refer to others takes about a second, and no memory.
_MOST_SCANNED = 50_000_000
_REFERENCES_BETWEEN_CHECKS = 10_000
# A walk leaves this key in the metadata of some of autograd's nodes, and later walks pass over those dictionaries.
EARLIER_NODES = "tracekit_earlier_nodes"


@dataclass(frozen=True)
class Limits:
    """The walk takes about 250 bytes for an object, and 8 for a reference."""

    objects: int = 1_500_000
    references: int = 20_000_000
    seconds: float = 10


def tracked_objects() -> list[object]:
    """Returns all that the collector knows, except for tuples. Those are found through what refers to them.

    While `tuple(generator)` runs, its tuple has empty places, and reading one would crash the process. The call also
    fails if anything else refers to the tuple. So they are dropped within one call to C, when no other thread can run.
    """
    everything: list[Any] = []
    # These three steps are lazy, and `list` runs one after the other.
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    sift = compress(everything, map(is_not, map(type, everything), repeat(tuple)))
    empty = starmap(everything.clear, [()])
    found = list(chain(fill, sift, empty))
    others = [thing for thing in found if thing is not found and not (type(thing) is dict and EARLIER_NODES in thing)]
    found.clear()  # It is among its own items, and would be left as garbage that holds everything.
    return others


class Heap:
    """The objects that a walk has met, and what refers to each.

    Objects are known by their ids, called keys. They are kept alive until this is dropped, so that no id is reused.
    """

    def __init__(self, reader_for: Callable[[type], Reader | None], skipped: Iterable[object], limits: Limits) -> None:
        """`skipped` objects are never entered. They are modules and running frames, whose variables are roots."""
        self.objects: dict[int, object] = {}
        self.referrers: dict[int, Any] = {id(thing): deque(maxlen=0) for thing in skipped}
        self.long_containers: dict[int, list[object]] = {}  # This has the items that were followed in each.
        self.stopped_by: str | None = None  # This names the limit that ended the walk early.
        self.limits = limits
        self.set_deadline(limits.seconds)
        self._reader_for = reader_for
        # Hashing a class could run its metaclass's code, so classes are known by their ids too.
        self._types: dict[int, tuple[type, Reader | None, Any]] = {}
        self._references = 0

    def set_deadline(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def is_out_of_time(self) -> bool:
        if time.monotonic() > self._deadline:
            self.stopped_by = self.stopped_by or "seconds"
            return True
        return False

    def variables_in(self, frame: FrameType) -> dict[str, object]:
        """Returns the variables of a frame that has ended or is paused. Those of a running one are roots."""
        is_running = id(frame) in self.referrers and id(frame) not in self.objects
        return {} if is_running else variables_of(frame, held=self.objects)

    def is_native(self, key: int) -> bool:
        """Tells whether an object has a reader, so that C++ may hold it or hold through it."""
        return self._reader_for(type(self.objects[key])) is not None

    def explore(self, roots: Iterable[object]) -> None:
        """Adds all that the roots lead to, nearest first."""
        objects, referrers, kinds = self.objects, self.referrers, self._types
        queue: deque[object] = deque()
        long_ones: dict[int, object] = {}
        for root in filter(gc.is_tracked, roots):
            if id(root) not in referrers:
                if len(objects) >= self.limits.objects:
                    break
                objects[id(root)], referrers[id(root)] = root, []
                queue.append(root)
        until_check = 0
        while queue or long_ones:
            if until_check <= 0 or not queue:
                until_check = _REFERENCES_BETWEEN_CHECKS
                if self._is_at_a_limit():
                    return
            is_postponed = not queue
            thing = long_ones.popitem()[1] if is_postponed else queue.popleft()
            parent = id(thing)
            _, reader, container = kinds.get(id(type(thing))) or self._classify(type(thing))
            if container and container.__len__(thing) > _LONG_CONTAINER:
                if not is_postponed:
                    long_ones[parent] = thing
                    continue
                children = self.long_containers[parent] = self._items_within_limit(thing, container)
            else:
                children = reader(thing) if reader else gc.get_referents(thing)
            until_check -= 1 + len(children)
            # An autograd graph is thousands of nodes deep, and would otherwise be finished last.
            add = queue.appendleft if reader else queue.append
            for child in filter(gc.is_tracked, children):
                self._references += 1
                key = id(child)
                if key in referrers:
                    referrers[key].append(parent)
                else:
                    objects[key], referrers[key] = child, [parent]
                    add(child)

    def _classify(self, kind: type) -> tuple[type, Reader | None, Any]:
        """Notes a type's reader, and the built-in container that it derives from, if it has either."""
        container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        self._types[id(kind)] = kind, self._reader_for(kind), container
        return self._types[id(kind)]

    def instances_of(self, *bases: type) -> list[object]:
        wanted = {key for key, (kind, _, _) in self._types.items() if issubclass(kind, bases)}
        return [thing for thing in self.objects.values() if id(type(thing)) in wanted]

    def _items_within_limit(self, thing: Any, container: Any) -> list[object]:
        """Returns a long container's items that can refer to others, up to half of the objects still allowed."""
        room, length = (self.limits.objects - len(self.objects)) // 2, container.__len__(thing)
        if length <= room:
            return list(filter(gc.is_tracked, gc.get_referents(thing)))
        every = chain(dict.values(thing), dict.keys(thing)) if container is dict else container.__iter__(thing)
        # Numbers and strings lead nowhere, so they take no room.
        items = list(islice(filter(gc.is_tracked, islice(every, _MOST_SCANNED)), room))
        if len(items) == room or length > _MOST_SCANNED:
            self.stopped_by = "objects"
        return items

    def is_short(self, thing: object) -> bool:
        """Tells whether an object is short enough to be copied, without which its keys or indices cannot be named."""
        _, _, container = self._types.get(id(type(thing))) or self._classify(type(thing))
        return not container or container.__len__(thing) <= _LONG_CONTAINER

    def _is_at_a_limit(self) -> bool:
        if len(self.objects) >= self.limits.objects or self._references >= self.limits.references:
            self.stopped_by = "objects"
            return True
        return self.is_out_of_time()

    def leading_to(self, keys: Iterable[int], within: Collection[int] | None = None) -> list[int]:
        """Returns the objects and all that refer to them, however indirectly, nearest first."""
        found = list(dict.fromkeys(keys))
        seen = set(found)
        for key in found:
            for parent in self.referrers[key]:
                if parent not in seen and (within is None or parent in within):
                    seen.add(parent)
                    found.append(parent)
        return found

    def held_from_outside(self, keys: Iterable[int]) -> set[int]:
        """Returns those of the objects that have more references than the heap explains, as the collector would find.

        C code or the interpreter's stack has the others. The caller must hold none of the objects itself.
        """
        # Counting adds a reference or two, by Python's release. An object that only a dictionary holds shows how many.
        probe: dict[int, object] = {0: []}
        own = sys.getrefcount(probe[0])
        return {key for key in keys if sys.getrefcount(self.objects[key]) - own > len(self.referrers[key])}
