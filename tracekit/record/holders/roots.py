"""Where paths begin: at variables, and failing that at objects that no variable leads to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import FrameType, ModuleType
from typing import Any

from tracekit.record.holders.frames import Call, is_users_file
from tracekit.record.holders.heap import Heap
from tracekit.record.holders.links import ANY_ITEM, class_name, instance_dict, is_name

# A path is the cheapest way to a block. These costs are chosen so that a name which the user wrote beats a library's,
# and a caller's variable, which lives longer, beats that of the function which it called.
_LOCAL_COST = 1
_SELF_COST = 2
_IN_MODEL_COST = 5
_PRIVATE_COST = 4
_LAST_ERROR_COST = 50
_LIBRARY_CALL_COST = 100
_LIBRARY_DEPTH_COST = 10
_LIBRARY_MODULE_COST = 5000
_LAST_ERROR = ("last_value", "last_exc", "last_traceback")
# IPython puts these among the user's variables, and they lead to all that its shell keeps.
_IPYTHON_NAMES = ("get_ipython", "exit", "quit")


class Reach(IntEnum):
    """How the job can get at an object. A block is named by the first of these that leads to it."""

    NAMED = 0
    UNNAMED = 1  # Only C code or the interpreter's stack holds it, as with an operand.
    GARBAGE = 2  # It is in a cycle of references that nothing else leads to.


@dataclass(frozen=True, eq=False)
class Root:
    """The start of a path: a variable, or an object that no variable leads to."""

    name: str
    key: int  # The id of its object.
    cost: int = 0
    reach: Reach = Reach.NAMED
    is_users: bool = False
    is_in_model: bool = False  # It is a variable of a module's call, and ends with that call.
    call: Call | None = None  # The call in progress whose variable it is. For a global that is the script's top level.

    @property
    def function(self) -> str | None:
        return None if self.call is None or self.call.is_top_level else self.call.function

    @property
    def is_lasting(self) -> bool:
        """Tells whether it outlives the calls into models and libraries, whose variables mostly repeat the user's."""
        is_passing = self.call is not None and (self.is_in_model or not self.is_users)
        return self.reach is Reach.NAMED and not is_passing


def namespaces(threads: Sequence[list[Call]]) -> list[dict[str, Any]]:
    """Returns the globals of every module, and of any running code that has no module."""
    found = {id(call.frame.f_globals): call.frame.f_globals for calls in threads for call in calls}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = vars(ModuleType)["__dict__"].__get__(module)
            found[id(namespace)] = namespace
    return list(found.values())


def named_roots(
    threads: Sequence[list[Call]], is_model_call: Callable[[Call], bool], handled: BaseException | None
) -> Iterator[tuple[Root, object]]:
    """Yields the variables of the calls in progress, and then the error that is being handled."""
    for calls in threads:
        is_in_model = False
        for depth, call in enumerate(calls):
            is_in_model = is_in_model or is_model_call(call)
            is_users = is_users_file(call.file)
            cost = _LOCAL_COST if is_users else _LIBRARY_CALL_COST + _LIBRARY_DEPTH_COST * depth
            cost += _IN_MODEL_COST * is_in_model
            for name, value in () if call.frame.f_code.co_name == "<module>" else call.variables.items():
                own_cost = cost + _SELF_COST * (name == "self") + _PRIVATE_COST * name.startswith(("_", "."))
                yield Root(name, id(value), own_cost, Reach.NAMED, is_users, is_in_model, call), value
    if handled is not None:
        yield Root("sys.exception()", id(handled), _LAST_ERROR_COST), handled


def global_roots(namespace: dict[str, Any], top_level: Mapping[int, Call], keys: set[int]) -> Iterator[Root]:
    """Yields those of a module's variables whose objects are among `keys`."""
    variables = {name: value for name, value in list(dict.items(namespace)) if type(name) is str}
    module, file, call = variables.get("__name__"), variables.get("__file__"), top_level.get(id(namespace))
    is_script = type(module) is not str or module in ("__main__", "__mp_main__", "<run_path>")
    is_users = is_users_file(file) if type(file) is str else is_script
    is_users = is_users or (call is not None and is_users_file(call.file))
    for name, value in variables.items():
        if id(value) not in keys or name == "__builtins__":
            continue
        cost = _PRIVATE_COST * name.startswith("_")
        if namespace is vars(sys) and name in _LAST_ERROR:
            cost += _LAST_ERROR_COST + _LAST_ERROR.index(name)
        elif not is_users or name in _IPYTHON_NAMES:
            cost += _LIBRARY_MODULE_COST
        elif not is_script:
            cost += _SELF_COST
        shown = name if is_name(name) else f"globals(){ANY_ITEM}"
        yield Root(shown if is_script else f"{module}.{shown}", id(value), cost, is_users=is_users, call=call)


def unnamed_roots(heap: Heap, unreached: list[int]) -> Iterator[Root]:
    """Yields an object to begin at for each group that leads to a block, and that no variable leads to.

    A group is garbage only if it is a cycle of Python's own references, and those are all that its members have. So
    gc.collect() is sure to free it.
    """
    within = set(unreached)
    # What a tensor or a node leads to has references in C++ and in the walk's own links, so its count says nothing.
    countable = [key for key in unreached if not any(map(heap.is_native, heap.referrers[key]))]
    outside = heap.held_from_outside(countable)
    referents: dict[int, list[int]] = {key: [] for key in unreached}
    for key in unreached:
        for parent in heap.referrers[key]:
            if parent in within:
                referents[parent].append(key)
    uncovered = set(unreached)
    for start in reversed(unreached):
        if start not in uncovered or heap.is_out_of_time():
            continue
        group = _topmost_group(heap, start, within, referents)
        uncovered -= _below(group[0], referents, uncovered)
        is_cycle = any(parent in within for parent in heap.referrers[group[0]])
        is_garbage = is_cycle and outside.isdisjoint(group) and not any(map(heap.is_native, group))
        key = min(group, key=lambda key: _naming_rank(heap.objects[key]))
        yield _unnamed_root(heap, key, Reach.GARBAGE if is_garbage else Reach.UNNAMED)
    yield from (_unnamed_root(heap, key, Reach.UNNAMED, _PRIVATE_COST) for key in outside)


def _topmost_group(heap: Heap, start: int, within: set[int], referents: Mapping[int, list[int]]) -> list[int]:
    """Returns objects above `start` that all lead to each other and have nothing above them."""
    while True:
        above = heap.leading_to([start], within)
        in_cycle = _below(start, referents, set(above))
        higher = [key for key in above if key not in in_cycle]
        if not higher:
            return above
        start = higher[-1]


def _below(start: int, referents: Mapping[int, list[int]], within: set[int]) -> set[int]:
    """Returns `start` and all that it leads to. Staying `within` some objects saves searching a large graph again."""
    found, queue = {start}, [start]
    for key in queue:
        fresh = within.intersection(referents[key]) - found
        found |= fresh
        queue += fresh
    return found


def _naming_rank(thing: object) -> tuple[bool, bool, bool]:
    """Orders a cycle's members by how well they would name it: an error first, then an object of the user's class."""
    is_plain = "__module__" not in instance_dict(type(thing)) and type(thing) is not FrameType
    return not issubclass(type(thing), BaseException), not has_users_class(thing), is_plain


def has_users_class(thing: object) -> bool:
    module = instance_dict(type(thing)).get("__module__")
    file = instance_dict(sys.modules.get(module)).get("__file__") if type(module) is str else None
    return is_users_file(file) if type(file) is str else type(module) is str and module == "__main__"


def _unnamed_root(heap: Heap, key: int, reach: Reach, cost: int = 0) -> Root:
    return Root(f"({reach.name.lower()} {class_name(heap.objects[key])})", key, cost, reach)
